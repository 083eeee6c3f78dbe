"""What `attach` saves for each process, and how it lies in a checkpoint's folder."""

import io
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from torchkeel.state import _pickles
from torchkeel.state._checkpoints.files import reading
from torchkeel.state._checkpoints.search import POSITION_PREFIX
from torchkeel.state._errors import StateError
from torchkeel.state._streams.rng import Rng
from torchkeel.state._values import MAX_RANKS, Fields, spans

_FORMAT = "torchkeel.attach"


@dataclass(frozen=True, slots=True)
class Position:
    """One rank's loader, after some batch."""

    epoch: int = 0
    steps: int = 0
    """Batches of this rank in this epoch."""
    samples: int = 0
    """Of all ranks in this epoch. A stream's batches count as full."""
    total: int = 0
    """The same over all epochs."""
    cursor: dict[str, Any] | None = None
    """Where the source is, or None before its first batch."""
    fetch_rng: Rng | None = None
    """The global generators under which the next batch was read, if it was read ahead."""
    workers: dict[str, Any] | None = None
    """The generators of this rank's loader workers."""


@dataclass(frozen=True, slots=True)
class SavedLoader:
    position: Position
    kind: str
    rank: int
    world_size: int
    batch_size: int
    fixed: str | None
    """Why the ranks cannot change, if so."""
    later_epochs: dict[str, Any]
    """What the source needs to draw the orders of an uninterrupted run."""

    @property
    def ranks_needed(self) -> int:
        """Of rank 0's record: a resume takes the records of the ranks below this number."""
        cursor = self.position.cursor
        if self.fixed and (cursor is not None or self._own_to_the_rank):
            return self.world_size
        return 1 if cursor is None or "all" in cursor else int(cursor.get("readers", 1))

    @property
    def _own_to_the_rank(self) -> list[str]:
        """What may set a rank's later orders apart, if it splits the data by itself."""
        return [
            name
            for name, value in self.later_epochs.items()
            if isinstance(value, torch.Tensor) or (name == "carried" and value)
        ]

    def later_epochs_for_any_rank(self) -> dict[str, Any]:
        """Without this rank's generators, which would give all ranks its rows."""
        own = self._own_to_the_rank
        return {name: value for name, value in self.later_epochs.items() if name not in own}

    def to_dict(self) -> dict[str, Any]:
        position = {name: getattr(self.position, name) for name in Position.__slots__}
        position["fetch_rng"] = self.position.fetch_rng and self.position.fetch_rng.pack()
        return {**{name: getattr(self, name) for name in self.__slots__}, "position": position}

    @classmethod
    def read(cls, fields: Fields) -> "SavedLoader":
        at = fields.child("position")
        position = Position(
            epoch=at.count("epoch"),
            steps=at.count("steps"),
            samples=at.count("samples"),
            total=at.count("total"),
            cursor=None if at.any("cursor") is None else at.typed("cursor", dict),
            fetch_rng=at.any("fetch_rng") and Rng.unpack(at.typed("fetch_rng", list)),
            workers=at.any("workers") and at.typed("workers", dict),
        )
        return cls(
            position,
            fields.typed("kind", str),
            fields.count("rank"),
            fields.count("world_size", 1, MAX_RANKS),
            fields.count("batch_size", 1),
            fields.any("fixed"),
            fields.typed("later_epochs", dict),
        )


@dataclass(frozen=True, slots=True)
class Saved:
    """One process's part of a checkpoint."""

    processes: int
    loaders: tuple[SavedLoader, ...]
    schedules: list[dict[str, Any] | None]
    trainer: dict[str, Any] = field(default_factory=dict)
    """What one trainer needs beyond that."""
    rng: Rng = field(default_factory=Rng.current)

    def to_bytes(self) -> bytes:
        content = {
            "format": _FORMAT,
            "version": 1,
            "processes": self.processes,
            "loaders": [loader.to_dict() for loader in self.loaders],
            "schedules": self.schedules,
            "trainer": self.trainer,
            "rng": self.rng.pack(),
        }
        torch.save(content, buffer := io.BytesIO())
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, raw: bytes, trust: bool, place: str) -> "Saved":
        with reading(place):
            top = Fields(dict(_pickles.torch_load(io.BytesIO(raw), trust)), place)
            if top.data.get("format") != _FORMAT:
                top.refuse("format", repr(_FORMAT))
            top.check_version("attach", 1)
            loaders = [Fields(each, place, "loaders.") for each in top.typed("loaders", list)]
            return cls(
                top.count("processes", 1, MAX_RANKS),
                tuple(map(SavedLoader.read, loaders)),
                top.typed("schedules", list),
                top.typed("trainer", dict),
                Rng.unpack(top.typed("rng", list)),
            )


Checkpoint = Sequence[Saved | None]
"""By process. The first is always there."""


def by_rank(checkpoint: Checkpoint, index: int) -> list[SavedLoader | None]:
    """One loader's records by data-parallel rank."""
    found = [saved.loaders[index] for saved in checkpoint if saved]
    ranks = {loader.rank: loader for loader in reversed(found)}
    return [ranks.get(rank) for rank in range(found[0].world_size)]


def missing_ranks(saved: Sequence[SavedLoader | None]) -> str:
    """The ranks whose records a resume needs and lacks, as text."""
    assert saved[0] is not None
    return spans(rank for rank, each in enumerate(saved[: saved[0].ranks_needed]) if each is None)


def _path(folder: str | os.PathLike[str], process: int) -> Path:
    return Path(folder, f"{POSITION_PREFIX}{process}.pt")


def write(folder: str | os.PathLike[str], process: int, saved: Saved) -> None:
    """Each process writes its own file, so that a save on one alone waits for nobody."""
    path = _path(folder, process)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(saved.to_bytes())
    partial.replace(path)


def exists(folder: str | os.PathLike[str], process: int) -> bool:
    return _path(folder, process).exists()


def all_arrive(
    folder: str | os.PathLike[str], processes: int, trust: bool, patience: float = 10
) -> bool:
    """Wait briefly for the file of every process. One of an earlier save does not count."""
    deadline = time.monotonic() + patience
    while not all(exists(folder, process) for process in range(processes)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    try:
        return None not in (read(folder, trust) or [None])
    except StateError:  # A resume will say why. It is no reason to fail a save.
        return False


def read(folder: str | os.PathLike[str], trust: bool) -> Checkpoint | None:
    def one(process: int) -> Saved | None:
        path = _path(folder, process)
        with reading(path):
            return Saved.from_bytes(path.read_bytes(), trust, str(path)) if path.exists() else None

    def stamp(saved: Saved) -> object:
        return saved.processes, [(at.position.epoch, at.position.total) for at in saved.loaders]

    if (first := one(0)) is None:
        if any(Path(folder).glob(f"{POSITION_PREFIX}*")):
            raise StateError("it is missing", "use another checkpoint", str(_path(folder, 0)))
        return None
    # A folder that is saved to again may still hold the file of an earlier save.
    others = map(one, range(1, first.processes))
    return [first, *(each if each and stamp(each) == stamp(first) else None for each in others)]
