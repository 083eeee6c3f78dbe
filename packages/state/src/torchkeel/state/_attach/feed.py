"""One loader's batches, with the position after the last one that was trained on.

Trainers read ahead, and accumulate gradients over several batches. So a position goes through
three stages: noted as its batch is read, `delivered` when the trainer takes that batch, and
`trained` once the optimizer has stepped on it. Only the last is saved.
"""

import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch

from torchkeel.state._attach import workers
from torchkeel.state._attach.position import Position, SavedLoader, missing_ranks
from torchkeel.state._errors import StateError
from torchkeel.state._lockstep import Ranks
from torchkeel.state._streams.rng import Rng

logger = logging.getLogger("torchkeel.state")
Cursor = dict[str, Any]
Steps = Iterator[tuple[Any, Cursor]]


class Source:
    """Where a feed's batches come from."""

    kind: str
    batch_size: int
    per_step: int
    """How far one step of all ranks moves `Position.samples`."""
    fixed: str | None = None
    """Why the ranks cannot change, if so. Each then has a position of its own."""
    padding = 0
    """Samples that the present pass has repeated to keep the ranks in step."""
    workers: dict[str, Any] | None = None
    """The loader workers' generators after the batch that was last read."""

    def note_workers(self, now: dict[str, Any]) -> None:
        self.workers = now

    def take_over(self, earlier: "Source", resumed: bool) -> None:
        """Between two epochs, the trainer has built its loader anew."""

    def open(self, start: Position, ranks: Sequence[Position | None]) -> Steps:
        """Each batch with the cursor after it. `ranks` has the positions of all old ranks."""
        raise NotImplementedError

    def steps_left(self, position: Position) -> int | None:
        """None if only reading tells."""
        return None

    def check(self, first: Position) -> None:
        """Refuse rank 0's position in mid-epoch, if it does not fit."""

    def later_epochs(self) -> dict[str, Any]:
        return {}

    def restore(self, later_epochs: dict[str, Any]) -> None:
        """Go on drawing orders as the saved run would have."""

    def between_epochs(self, saved: dict[str, Any] | None) -> dict[str, Any] | None:
        """`workers` for a save after an epoch's last batch. The script may have reseeded since."""
        return saved

    def restore_between_epochs(self, saved: dict[str, Any] | None) -> None:
        """At once, so that the script can still reseed its dataset for the next epoch."""

    def goes_on(self) -> bool:
        """After a pass was cut short: whether the dataset's next one would continue it."""
        return False

    def close(self) -> None:
        """Let go of any workers."""


def loader_options(loader: Any) -> dict[str, Any]:
    """What a loader of ours takes over from the user's."""
    names = ["num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor"]
    collate = workers.Collate(loader.collate_fn) if loader.num_workers else loader.collate_fn
    return {name: getattr(loader, name) for name in names} | {"collate_fn": collate}


def workers_at(start: Position, loader: Any, generator: torch.Generator) -> workers.Workers:
    """As they were saved, if they go on from there, or else as `generator` seeds them."""
    saved = start.workers
    if saved and len(saved["rngs"]) == loader.num_workers:
        if start.steps:
            return saved
        if loader.persistent_workers:
            return saved | {"next": 0}
    return workers.fresh(loader.num_workers, peek_seed(generator))


def peek_seed(generator: torch.Generator) -> int:
    own = torch.Generator(generator.device).set_state(generator.get_state())
    return int(torch.empty((), dtype=torch.int64, device=own.device).random_(generator=own))


def draw_base_seed(loader: Any, advance: bool) -> torch.Generator:
    """A generator that gives the workers' seed that `iter(loader)` would draw now."""
    source = loader.generator or torch.default_generator
    copy = torch.Generator(source.device).set_state(source.get_state())
    if advance:
        torch.empty((), dtype=torch.int64, device=source.device).random_(generator=source)
    return copy


class _Read(NamedTuple):
    rng: Rng
    cursor: Cursor
    workers: dict[str, Any] | None


class Feed:
    def __init__(self, source: Source, ranks: Ranks, fixed: str | None = None) -> None:
        self.source, self.ranks, self.fixed = source, ranks, fixed or source.fixed
        self.delivered = self.trained = Position()
        self.restored: Sequence[Position | None] | None = None
        """The old ranks' positions, until the first batch after them is delivered."""
        self._ahead: deque[_Read] = deque()
        self._old_positions: Sequence[Position | None] = ()
        self._old_cursor: Cursor | None = None
        self.skip = 0
        self._reported_padding = 0
        self._was_resumed = False

    def warn_if_fixed(self) -> None:
        if self.fixed:
            warnings.warn(
                f"torchkeel: {self.fixed}, so this job cannot be resized: in mid-epoch it "
                f"resumes only on {self.ranks.world_size} ranks",
                stacklevel=2,
            )

    def saved(self) -> SavedLoader:
        source, ranks = self.source, self.ranks
        position = self.trained
        if position.cursor is None and position is self.delivered and not self._ahead:
            position = replace(position, workers=source.between_epochs(position.workers))
        if position.cursor and not source.fixed:
            if source.kind == "stream" and position.cursor is self._old_cursor:
                # No step has been taken since the resume, so the old ranks' streams still stand.
                cursors = [each and each.cursor for each in self._old_positions]
                position = replace(position, cursor={**position.cursor, "all": cursors})
            if ranks.rank and (source.kind != "stream" or "all" in (position.cursor or {})):
                position = replace(position, cursor={})  # Rank 0 saves it for all.
        return SavedLoader(
            position,
            source.kind,
            ranks.rank,
            ranks.world_size,
            source.batch_size,
            self.fixed,
            source.later_epochs(),
        )

    def restore(self, saved: Sequence[SavedLoader | None]) -> str:
        """Take the old ranks' records, and say what was resumed."""
        source, first = self.source, saved[0]
        assert first is not None
        same_ranks = len(saved) == self.ranks.world_size
        own = (saved[self.ranks.rank] if same_ranks else None) or first
        positions: Sequence[Position | None] = [each.position if each else None for each in saved]
        if cursors := (first.position.cursor or {}).get("all"):
            positions = [replace(first.position, cursor=cursor) for cursor in cursors]
        position = own.position
        if not same_ranks or first.batch_size != source.batch_size:
            position = replace(position, workers=None)
        if not source.fixed:
            position = replace(position, cursor=first.position.cursor)
        if position.cursor is not None:
            self._require_fit(first, same_ranks)
        if (position.cursor is not None or same_ranks) and (missing := missing_ranks(saved)):
            raise StateError(
                f"the checkpoint lacks the position of rank {missing}",
                "save on all ranks, to a file system that they share, and use a checkpoint that is "
                "whole",
            )
        if position.cursor is not None:
            source.check(first.position)
            if not same_ranks or first.batch_size != source.batch_size:
                steps = -(-position.samples // source.per_step)
                position = replace(position, steps=steps, fetch_rng=None)
            if source.steps_left(position) == 0:  # All that is left is for `drop_last` to drop.
                position = Position(position.epoch + 1, total=position.total)
        if first.kind == source.kind:
            later = (own if source.fixed else first).later_epochs
            resized = source.fixed and not same_ranks
            source.restore(first.later_epochs_for_any_rank() if resized else later)
            if position.cursor is None:
                source.restore_between_epochs(position.workers)
        self.start_at(position, positions)
        self._old_positions, self._old_cursor = positions, position.cursor
        return self.describe(len(saved), first.batch_size)

    def start_at(
        self, position: Position, ranks: Sequence[Position | None] = (), skip: int = 0
    ) -> None:
        """Begin the next pass there, and then read past `skip` steps."""
        self.delivered = self.trained = position
        self.restored, self.skip, self._was_resumed = ranks or [position], skip, True

    def take_over(self, earlier: "Feed") -> None:
        """Between two epochs, the trainer has built its loader anew."""
        self.delivered = self.trained = Position(earlier.trained.epoch, total=earlier.trained.total)
        self._was_resumed = earlier._was_resumed
        if earlier.source.kind == self.source.kind:
            self.source.take_over(earlier.source, self._was_resumed)
        earlier.source.close()

    def describe(self, old_ranks: int, old_batch_size: int) -> str:
        at, source = self.trained, self.source
        samples = at.samples + self.skip * source.per_step
        unit = "batches" if source.kind == "batches" else "samples"
        where = f"after {samples} {unit}" if samples else "from its start"
        padding = self._reported_padding = source.padding if at.cursor else 0
        return (
            f"resumed epoch {at.epoch} {where}: world size {old_ranks} to {self.ranks.world_size}, "
            f"batch size {old_batch_size} to {source.batch_size}"
        ) + (f" (the epoch's last step repeats {padding} as padding)" if padding else "")

    def _require_fit(self, saved: SavedLoader, same_ranks: bool) -> None:
        source, world_size = self.source, self.ranks.world_size
        if (reason := saved.fixed or self.fixed) and not same_ranks:
            raise StateError(
                f"the checkpoint is of {saved.world_size} ranks and cannot be resumed on "
                f"{world_size}, because {reason}",
                f"finish the epoch on {saved.world_size} ranks, and resize at its end",
            )
        if saved.kind != source.kind or (world_size > 1 and (not saved.fixed) != (not self.fixed)):
            raise StateError(
                "the checkpoint's position is of another kind of loader than this one",
                "build the dataset and the loader as the old job did",
            )

    def open(self, epoch: int) -> Iterator[Any]:
        """A pass. A restored position wins over `epoch`."""
        if self.restored is None:
            if self.delivered.cursor is not None:
                self.end_epoch()
            self.delivered = self.trained = replace(self.delivered, epoch=epoch)
            if self.delivered.cursor is not None:
                self.restored = self.ranks.gather(self.delivered)
        self._ahead = deque()
        return self._noted(self.source.open(self.delivered, self.restored or ()), self._ahead)

    def bookmark(self) -> Callable[[], None]:
        """A function that brings the feed back to where it is now."""
        before = dict(vars(self))
        return lambda: vars(self).update(before)

    def _noted(self, steps: Steps, ahead: deque[_Read]) -> Iterator[Any]:
        if self.skip:
            self._read_past(steps)
        first_rng = self.delivered.fetch_rng
        while True:
            outer = first_rng.swap_in() if first_rng else None
            rng, first_rng = Rng.current(), None
            try:
                batch, cursor = next(steps)
            except StopIteration:
                return
            finally:
                if outer:
                    outer.swap_in()
            ahead.append(_Read(rng, cursor, self.source.workers))
            yield batch

    def _read_past(self, steps: Steps) -> None:
        outer = Rng.current()
        for _, cursor in islice(steps, self.skip):
            self._advance(cursor, self.source.workers)
        outer.swap_in()
        self.trained, self.skip = self.delivered, 0

    @property
    def ahead(self) -> int:
        """Batches that were read and not yet delivered."""
        return len(self._ahead)

    def deliver(self, last: bool) -> None:
        """The trainer takes the next batch."""
        read = self._ahead.popleft()
        self._advance(read.cursor, read.workers)
        self.restored = None
        if last:
            self.end_epoch()

    def _advance(self, cursor: Cursor, workers: dict[str, Any] | None) -> None:
        at, step = self.delivered, self.source.per_step
        rng = self._ahead[0].rng if self._ahead else None
        self.delivered = Position(
            at.epoch, at.steps + 1, at.samples + step, at.total + step, cursor, rng, workers
        )

    def end_epoch(self) -> None:
        """The trainer is done with this epoch, whether or not batches are left."""
        at, source = self.delivered, self.source
        cursor = at.cursor if at.cursor is not None and source.goes_on() else None
        self.delivered = Position(at.epoch + 1, total=at.total, cursor=cursor, workers=at.workers)
        self.restored = None
        if source.padding not in (0, self._reported_padding) and not self.ranks.rank:
            # Stock pads a map-style epoch in the same way.
            news = self._was_resumed or source.kind == "stream"
            logger.log(
                logging.WARNING if news else logging.INFO,
                "padding: epoch %d repeated %d samples, so that all ranks end at the same step",
                at.epoch,
                source.padding,
            )
        self._reported_padding = 0

    def commit(self) -> None:
        """The optimizer has stepped on all that was delivered."""
        self.trained = self.delivered


def log_resume(process: int, text: str) -> None:
    # As a warning, since Python shows nothing less by default.
    if process == 0:
        logger.warning("torchkeel: %s", text)
