"""What `set_epoch` has done to a dataset, which a resume in mid-epoch must find again."""

from collections.abc import Sized
from typing import Any

import numpy as np
import torch

from torchkeel.state._errors import StateError
from torchkeel.state._streams.fingerprint import fingerprint

_MARKS = 32


def epochs_of(dataset: Any) -> dict[str, int]:
    """The dataset's own count. Lightning runs no hook that would set it in a resumed epoch."""
    found = {name: getattr(dataset, name, None) for name in ("epoch", "_epoch", "current_epoch")}
    return {name: value for name, value in found.items() if type(value) is int}


def restore_epochs(dataset: Any, epochs: dict[str, int]) -> None:
    for name, epoch in list(epochs.items())[:1]:
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        elif name in getattr(dataset, "__dict__", ()):  # It counts its passes by itself.
            setattr(dataset, name, epoch)


def noted(dataset: Any, epoch: int) -> dict[str, Any] | None:
    """A map-style dataset's epoch, and fingerprints that show the order of its rows."""
    if not hasattr(dataset, "set_epoch"):
        return None
    marks = {name: _marks(column) for name, column in _columns(dataset).items()}
    return {"epoch": epoch, "epochs": epochs_of(dataset), "marks": marks}


def bring_back(dataset: Any, saved: dict[str, Any], refuses: bool) -> None:
    """Call `set_epoch` if nobody has. The saved indices are of no use in another order of rows."""
    if not hasattr(dataset, "set_epoch"):
        return
    counts = [n for name, n in saved["epochs"].items() if epochs_of(dataset).get(name) != n]
    if counts or _reordered(dataset, saved["marks"], 2):
        dataset.set_epoch(counts[0] if counts else saved["epoch"])
        # Two values, as of a coin toss for each row, may be drawn anew: they are not the rows.
        if refuses and (name := _reordered(dataset, saved["marks"], 3)):
            raise StateError(
                f"after set_epoch, the dataset's `{name}` is in another order than when the "
                "checkpoint was saved, so samples would be lost",
                "make set_epoch's order depend on the epoch alone, as by shuffling a new copy with "
                "random.Random(epoch), and resume from a checkpoint at the end of an epoch",
            )


def _columns(dataset: Any) -> dict[str, Any]:
    """The attributes that have an item for each row."""
    size = len(dataset) if isinstance(dataset, Sized) else None
    return {
        name: value
        for name, value in getattr(dataset, "__dict__", {}).items()
        if (type(value) is list and len(value) == size)
        or (type(value) in (np.ndarray, torch.Tensor) and value.shape[:1] == (size,))
    }


def _marks(column: Any) -> list[int]:
    return [fingerprint(item) for item in column[:: len(column) // _MARKS + 1]]


def _reordered(dataset: Any, saved: dict[str, list[int]], least_values: int) -> str | None:
    """An attribute with the saved items in other places. A cache, say, has other items."""
    for name, column in _columns(dataset).items():
        missing = set(marks := saved.get(name, []))
        if len(missing) >= least_values and _marks(column) != marks:
            for item in column:
                missing.discard(fingerprint(item))
                if not missing:
                    return name
    return None
