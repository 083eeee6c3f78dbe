"""A map-style dataset under `attach`.

All ranks share one order of the epoch. It is saved as a seed where that gives it, and otherwise
index by index, so that any sampler will do. We count the samples consumed, and deal the rest.
"""

from collections import deque
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import data
from torchdata.stateful_dataloader import sampler as stateful

from torchkeel.state._attach import generators, set_epoch, workers
from torchkeel.state._attach.feed import (
    Source,
    Steps,
    draw_base_seed,
    loader_options,
    workers_at,
)
from torchkeel.state._attach.position import Position
from torchkeel.state._errors import StateError
from torchkeel.state._live import behaves_as
from torchkeel.state._lockstep import Ranks
from torchkeel.state._map_style.permutation import torch_order
from torchkeel.state._streams.rng import Rng

MAX_DRAWN = 10**8
BATCH_SAMPLERS = (data.BatchSampler, stateful.BatchSampler)


@dataclass(frozen=True, slots=True)
class Dealing:
    """How a trainer splits an order among its ranks."""

    ranks: Ranks
    batch_size: int
    drop_last: bool
    strided: bool = False
    """Rank r gets every W-th sample, as in Lightning, or else every W-th batch."""
    pads: bool = True
    """False if the last step may be short or missing on some ranks."""
    cuts: bool = False
    """A strided order is cut to a multiple of the ranks, not padded."""

    def length(self, left: int) -> int:
        """How many positions all ranks take of those left."""
        world, size = self.ranks.world_size, self.batch_size
        if self.strided:
            each = left // world if self.cuts else -(-left // world)
            return (each - each % size if self.drop_last else each) * world
        if self.drop_last:
            return left - left % (world * size)
        return left + -left % (world * size) if self.pads and world > 1 else left

    def steps(self, left: int) -> int:
        return -(-self.length(left) // (self.ranks.world_size * self.batch_size))

    def batches(self, start: int, total: int) -> Iterator[NDArray[np.int64]]:
        rank, world, size = self.ranks.rank, self.ranks.world_size, self.batch_size
        stop = start + self.length(total - start)
        own = np.arange(size) * world + rank if self.strided else np.arange(size) + rank * size
        for first in range(start, stop, world * size):
            if len(positions := first + own[own < stop - first]):
                yield positions % total


@dataclass(slots=True)
class Shuffling:
    """How the trainer orders an epoch: `sampler`'s indices or all of them, permuted by `seed`."""

    sampler: Any = None
    seed: int | None = None
    spare_sampler: Any = None
    """The user's, if the trainer replaces it on some numbers of ranks and not on others."""


def sampler_of(loader: Any) -> tuple[Any, int | None]:
    """The sampler of single indices and their batch size, or else that of whole batches."""
    batcher = loader.batch_sampler
    if behaves_as(batcher, *BATCH_SAMPLERS):
        return batcher.sampler, batcher.batch_size
    return (loader.sampler if batcher is None else batcher), None


def can_be_drawn(sampler: object) -> bool:
    """An endless sampler cannot be listed."""
    try:
        return isinstance(sampler, Sized) and len(sampler) <= MAX_DRAWN
    except (TypeError, NotImplementedError, OverflowError):
        return False


def is_sequential(sampler: Any, dataset: Any) -> bool:
    whole = behaves_as(sampler, data.SequentialSampler) and isinstance(dataset, Sized)
    return whole and len(sampler) == len(dataset)


class _Batches:
    """The index batches of the present pass. Persistent workers keep their loader's sampler."""

    present: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.present


class MapSource(Source):
    def __init__(
        self,
        loader: Any,
        shuffling: Shuffling,
        dealing: Dealing,
        whole_batches: bool,
        fixed: str | None = None,
    ) -> None:
        """With `whole_batches`, the sampler's items are dealt one to a rank, as they are."""
        self.kind = "batches" if whole_batches else "samples"
        self.batch_size, self.fixed = dealing.batch_size, fixed
        self.per_step = dealing.batch_size * dealing.ranks.world_size
        self.shuffling, self._dealing, self._stock = shuffling, dealing, loader
        if (seed := shuffling.seed) is not None:  # Ranks that were seeded apart would lose samples.
            shuffling.seed = dealing.ranks.from_first(lambda: seed)
        self._batches, self._restored = _Batches(), False
        self._draws = 0
        self._loader: Any = None
        self._shifted = False
        """Whether the loader's workers stand in for others, which holds for one pass."""
        self._rows: dict[str, Any] | None = None
        """The dataset as its readers have it. Persistent workers keep their first copy."""

    @property
    def _size(self) -> int | None:
        dataset = self._stock.dataset
        return len(dataset) if isinstance(dataset, Sized) else None

    def _length(self, position: Position) -> int:
        if position.cursor:
            return int(position.cursor["length"])
        sampler = self.shuffling.sampler
        return len(self._stock.dataset if sampler is None else sampler)

    @property
    def epoch_length(self) -> int:
        return self._length(Position())

    def steps_left(self, position: Position) -> int:
        return self._dealing.steps(max(self._length(position) - position.samples, 0))

    def seeded_cursor(self, epoch: int) -> dict[str, Any] | None:
        """The epoch's order, if a seed gives it."""
        if self.shuffling.sampler is not None:
            return None
        seed = None if self.shuffling.seed is None else self.shuffling.seed + epoch
        return {"size": self._size, "length": self._size, "seed": seed, "indices": None}

    def _draw(self, epoch: int) -> dict[str, Any]:
        seed = None if self.shuffling.seed is None else self.shuffling.seed + epoch
        indices: Any = list(self.shuffling.sampler)
        self._draws += 1
        if self.kind == "samples" and all(isinstance(i, int | np.integer) for i in indices):
            narrow = max(map(abs, indices), default=0) < 2**31
            indices = torch.from_numpy(np.array(indices, np.int32 if narrow else np.int64))
        return {"size": self._size, "length": len(indices), "seed": seed, "indices": indices}

    def check(self, first: Position) -> None:
        assert first.cursor is not None
        if not self.fixed and first.cursor["size"] != self._size:
            raise StateError(
                f"the dataset has {self._size} samples, but had {first.cursor['size']} when saved",
                "resume on the same dataset, or from a checkpoint at the end of an epoch",
            )
        self._note_padding(first)

    def _note_padding(self, position: Position) -> None:
        left = max(self._length(position) - position.samples, 0)
        self.padding = max(self._dealing.length(left) - left, 0)

    def open(self, start: Position, ranks: Sequence[Position | None]) -> Steps:
        stock = self._stock
        if rows := (start.cursor or {}).get("rows"):
            # Ranks may order their rows apart, and the cursor is the first one's.
            set_epoch.bring_back(stock.dataset, rows, not self._dealing.ranks.rank)
        workers_live_on = stock.persistent_workers and (self._loader is not None or self._restored)
        generator = draw_base_seed(stock, advance=start.cursor is None and not workers_live_on)
        saved = workers_at(start, stock, generator)
        if self._loader is None or self._shifted or saved["next"] or not stock.persistent_workers:
            self._shifted = bool(saved["next"])
            self._rows = rows or set_epoch.noted(stock.dataset, start.epoch)
            role = "batch_sampler" if stock.batch_sampler is not None else "sampler"
            self._loader = data.DataLoader(
                stock.dataset,
                **{role: self._batches},  # type: ignore[arg-type]
                batch_size=1 if role == "batch_sampler" else None,
                worker_init_fn=workers.Init(stock.worker_init_fn, saved),
                persistent_workers=stock.persistent_workers,
                **loader_options(stock),
            )
        self._loader.generator = generator
        orders: list[dict[str, Any]] = []
        self._batches.present = self._index_batches(start, orders)
        batches: Iterator[Any] = iter(self._loader)
        if stock.num_workers:
            batches = workers.unpacked(batches, saved, self.note_workers)
        else:
            restored = start.workers if ranks and start.cursor else None
            batches = workers.without_workers(batches, stock.dataset, restored, self.note_workers)
        return ((batch, orders[0]) for batch in batches)

    def _index_batches(self, start: Position, orders: list[dict[str, Any]]) -> Iterator[Any]:
        """As with a stock sampler, nothing is drawn until the first batch is asked for."""
        order = start.cursor or self.seeded_cursor(start.epoch)
        if order is None:
            # All ranks draw, to use their generators as stock does, but rank 0's order counts.
            drawn = self._draw(start.epoch)
            order = self._dealing.ranks.from_first(lambda: drawn)
        if not self._stock.num_workers:  # Lightning's hooks run between `iter` and here.
            self._rows = set_epoch.noted(self._stock.dataset, start.epoch)
        orders.append(order | {"rows": self._rows} if self._rows else order)
        indices, length = order["indices"], order["length"]
        self._note_padding(Position(samples=start.samples, cursor=order))
        permuted = None if order["seed"] is None else torch_order(length, order["seed"], 0)
        for positions in self._dealing.batches(start.samples, length):
            chosen = permuted(positions) if permuted else positions
            if isinstance(indices, list):
                batch = [indices[index] for index in chosen.tolist()]
            else:
                batch = (chosen if indices is None else indices.numpy()[chosen]).tolist()
            yield batch[0] if self.kind == "batches" else batch

    def _generators(self) -> dict[str, Any]:
        holders = {"loader": self._stock, "sampler": self.shuffling.sampler}
        return {
            name: holder
            for name, holder in holders.items()
            if isinstance(getattr(holder, "generator", 0), torch.Generator | None)
        }

    def later_epochs(self) -> dict[str, Any]:
        states = {
            name: None if holder.generator is None else holder.generator.get_state()
            for name, holder in self._generators().items()
        }
        shuffling = self.shuffling
        kind = {"seed": shuffling.seed, "sampled": shuffling.sampler is not None}
        return {**kind, **states, "draws": self._draws}

    def restore(self, later_epochs: dict[str, Any]) -> None:
        shuffling, self._restored = self.shuffling, True
        sampler = shuffling.sampler if shuffling.sampler is not None else shuffling.spare_sampler
        if later_epochs["sampled"] and sampler is not None:
            shuffling.sampler, shuffling.seed = sampler, later_epochs["seed"]
        elif not later_epochs["sampled"] and (
            shuffling.sampler is None or shuffling.spare_sampler is not None
        ):
            shuffling.sampler, shuffling.seed = None, later_epochs["seed"]
        self._catch_up(later_epochs.get("draws", 0))
        for name, holder in self._generators().items():
            if (state := later_epochs.get(name)) is not None:
                holder.generator = (holder.generator or torch.Generator()).set_state(state)
            elif name in later_epochs and behaves_as(holder, data.RandomSampler):
                holder.generator = None  # The old job drew from the global one.

    def between_epochs(self, saved: workers.Workers | None) -> workers.Workers | None:
        if not saved or saved["rngs"]:
            return saved
        return workers.of_this_process(generators.owned_by(self._stock.dataset))

    def restore_between_epochs(self, saved: workers.Workers | None) -> None:
        if not self._stock.num_workers:
            workers.restore_in_this_process(self._stock.dataset, saved)

    def take_over(self, earlier: Source, resumed: bool) -> None:
        if resumed:  # The kind of order stays. A new loader has generators of its own, as in stock.
            later = earlier.later_epochs()
            self.restore({key: later[key] for key in ("seed", "sampled")})

    def _catch_up(self, draws: int) -> None:
        """A sampler that moves on by itself would otherwise give the first epochs' orders again."""
        sampler, outer = self.shuffling.sampler, Rng.current()
        if not (
            sampler is None or hasattr(sampler, "set_epoch") or "sampler" in self._generators()
        ):
            for _ in range(self._draws, draws):
                deque(sampler, maxlen=0)
        self._draws = draws
        outer.swap_in()

    def close(self) -> None:
        self._loader, self._batches.present = None, iter(())


def local_source(loader: Any, fixed: str) -> MapSource:
    """For a loader that has split the data by itself: each rank keeps its own order."""
    sampler, batch_size = sampler_of(loader)
    drop_last = batch_size is not None and loader.batch_sampler.drop_last
    dealing = Dealing(Ranks(), batch_size or 1, drop_last)
    return MapSource(loader, Shuffling(sampler), dealing, batch_size is None, fixed)
