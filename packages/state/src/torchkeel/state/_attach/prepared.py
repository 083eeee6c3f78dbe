"""Put a feed inside a loader that Accelerate has prepared. Trainer's loaders are such, too."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NoReturn

import accelerate
import torch
from torch.utils.data import DataLoader, IterableDataset

from torchkeel.state._attach import map_style
from torchkeel.state._attach.counted import CountedSource, length_of
from torchkeel.state._attach.feed import Feed, Source, Steps, draw_base_seed
from torchkeel.state._attach.map_style import Dealing, MapSource, Shuffling
from torchkeel.state._attach.position import Position
from torchkeel.state._attach.streams import Layout, StreamSource
from torchkeel.state._errors import StateError
from torchkeel.state._live import behaves_as
from torchkeel.state._lockstep import Ranks
from torchkeel.state._upstream import replaced

upstream, utils = accelerate.data_loader, accelerate.utils


def is_prepared(loader: object) -> bool:
    return type(loader) in (upstream.DataLoaderShard, upstream.DataLoaderDispatcher)


def processes(accelerator: Any) -> Ranks:
    return Ranks(accelerator.process_index, accelerator.num_processes)


def data_parallel(accelerator: Any) -> Ranks:
    """As Accelerate works them out from its mesh."""
    trial: Any = range(1)
    shard = upstream.prepare_data_loader(
        DataLoader(trial),
        num_processes=accelerator.num_processes,
        process_index=accelerator.process_index,
        torch_device_mesh=accelerator._prepare_device_mesh(),
    ).batch_sampler
    return Ranks(getattr(shard, "process_index", 0), getattr(shard, "num_processes", 1))


def fed(accelerator: Any, original: Any, prepared: Any, check_rows: bool, fixed: str | None) -> Any:
    """`prepared` with a feed inside. `fixed` gives a reason to keep the number of ranks."""
    if not is_prepared(prepared):
        raise StateError(f"attach() does not support Accelerate's {type(prepared).__name__}")
    dispatches = type(prepared) is upstream.DataLoaderDispatcher
    ranks = processes(accelerator) if dispatches else data_parallel(accelerator)
    readers = Ranks() if dispatches else ranks
    if isinstance(original.dataset, IterableDataset):
        source = _stream_source(original, prepared, readers, ranks.world_size > 1, check_rows)
    else:
        source = _map_source(prepared.base_dataloader, readers, check_rows)
    if dispatches:
        source = _Dispatched(source, prepared, ranks)
    loader: Any = object.__new__(_FedDispatcher if dispatches else _FedShard)
    vars(loader).update(vars(prepared))
    loader.feed = Feed(source, ranks, fixed)
    loader.base_dataloader = _Base(prepared.base_dataloader)
    loader.original_dataset, loader.use_stateful_dataloader = original.dataset, False
    accelerator._dataloaders[:] = [loader if e is prepared else e for e in accelerator._dataloaders]
    return loader


def _shard(stream: Any, rank: int, world_size: int) -> Any:
    return stream.shard(num_shards=world_size, index=rank) if world_size > 1 else stream


def _stream_source(
    original: Any, prepared: Any, readers: Ranks, deals: bool, check_rows: bool
) -> Source:
    base = prepared.base_dataloader
    in_turns = isinstance(base.dataset, upstream.IterableDatasetShard)
    layout = Layout(readers, readers, _shard, in_turns, sets_epoch=True, needs_all_rows=deals)
    return StreamSource(original, layout, base.batch_size, length_of(base), check_rows)


def _map_source(base: Any, readers: Ranks, check_rows: bool) -> Source:
    shard = base.sampler if base.batch_sampler is None else base.batch_sampler
    inner, pads, parts = shard, True, 1
    if isinstance(shard, upstream.BatchSamplerShard):
        inner, pads = shard.batch_sampler, shard.even_batches
        parts = shard.num_processes if shard.split_batches else 1
    sampler, batch_size = inner, None
    if behaves_as(inner, *map_style.BATCH_SAMPLERS) and base.batch_sampler is not None:
        sampler, batch_size = inner.sampler, inner.batch_size // parts
    own_split = getattr(shard, "num_processes", 1) != readers.world_size
    seeded = behaves_as(sampler, upstream.SeedableRandomSampler) and not sampler.replacement
    seeded = seeded and len(sampler) == len(sampler.data_source) == length_of(base.dataset)
    if not (seeded or map_style.is_sequential(sampler, base.dataset)):
        if not map_style.can_be_drawn(sampler) or (batch_size is None and parts > 1):
            return CountedSource(base, f"its {type(sampler).__name__} cannot be listed", check_rows)
        if own_split:
            return map_style.local_source(base, f"its {type(inner).__name__} splits the data")
    shuffling = Shuffling(sampler)
    if seeded or map_style.is_sequential(sampler, base.dataset):
        shuffling = Shuffling(seed=sampler.initial_seed if seeded else None)
    drop_last = bool(getattr(inner, "drop_last", False))
    dealing = Dealing(readers, batch_size or 1, drop_last, pads=pads)
    return MapSource(base, shuffling, dealing, batch_size is None)


class _Dispatched(Source):
    """Rank 0 reads a batch for each rank, and Accelerate joins them and slices the result.

    It drops the rows that do not divide among the ranks, except in the last step. So we pad.
    """

    def __init__(self, inner: Source, dispatcher: Any, ranks: Ranks) -> None:
        self.inner, self._dispatcher, self._ranks = inner, dispatcher, ranks
        self._count = 1 if dispatcher.split_batches or dispatcher.submesh_tp else ranks.world_size
        self.kind, self.batch_size, self.fixed = inner.kind, inner.batch_size, inner.fixed
        self.per_step = inner.per_step * self._count

    def steps_left(self, position: Position) -> int | None:
        if (left := self.inner.steps_left(position)) is None:
            return None
        return left // self._count if self._dispatcher._drop_last else -(-left // self._count)

    def check(self, first: Position) -> None:
        self.inner.check(first)

    def later_epochs(self) -> dict[str, Any]:
        return self.inner.later_epochs()

    def restore(self, later_epochs: dict[str, Any]) -> None:
        self.inner.restore(later_epochs)

    def between_epochs(self, saved: dict[str, Any] | None) -> dict[str, Any] | None:
        return self.inner.between_epochs(saved)

    def restore_between_epochs(self, saved: dict[str, Any] | None) -> None:
        self.inner.restore_between_epochs(saved)

    def goes_on(self) -> bool:
        return self._ranks.from_first(self.inner.goes_on)

    def open(self, start: Position, ranks: Sequence[Position | None]) -> Steps:
        self.padding = 0
        if self._ranks.rank:
            draw_base_seed(self._dispatcher, advance=start.cursor is None)
            return self._placeholders()
        return self._groups(self.inner.open(start, ranks), start)

    def _placeholders(self) -> Steps:
        """The other ranks only count."""
        if self._ranks.from_first(bool):
            while True:
                yield [], {}

    def _groups(self, batches: Steps, start: Position) -> Steps:
        world, dispatcher = self._ranks.world_size, self._dispatcher
        least = self._count if dispatcher._drop_last else 1
        read: list[Any] = []

        def has_step() -> bool:
            read.extend(islice(batches, self._count))
            return len(read) >= least

        self._ranks.from_first(has_step)
        pads = world > 1 and not (dispatcher._drop_last or dispatcher.submesh_tp)
        head = (start.cursor or {}).get("head")
        while len(read) >= least:
            group, cursor, following = [batch for batch, _ in read], read[-1][1], []
            if pads and (head is None or utils.find_batch_size(head) < world):
                head = self._first_rows(group, world)
            if pads and (missing := -sum(map(utils.find_batch_size, group)) % world):
                self.padding += missing
                following = list(islice(batches, 1))
                # Accelerate pads the last step by itself, with the first rows that it has seen.
                if following or start.cursor is not None:
                    filler = self._first_rows([head] * missing, missing)
                    group[-1] = utils.concatenate([group[-1], filler])
            self.workers = self.inner.workers
            yield group, {**cursor, "head": head}
            read = following + list(islice(batches, self._count - len(following)))

    def _first_rows(self, batches: list[Any], count: int) -> Any:
        """As plain data with storage of its own, since it is saved."""
        world = self._ranks.world_size
        rows = self._dispatcher.slice_fn(
            utils.concatenate(batches), slice(0, count), process_index=0, num_processes=world
        )
        rows = utils.recursively_apply(torch.clone, rows)
        return dict(rows) if isinstance(rows, Mapping) else rows


class _Base:
    """Stands in for the `DataLoader` inside a prepared loader."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self.batches: Iterator[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        if name in ("stock", "state_dict"):
            raise AttributeError(name)
        return getattr(self.stock, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.stock)

    def __len__(self) -> int:
        return len(self.stock)

    def __iter__(self) -> Iterator[Any]:
        # Outside a pass of ours, only a copy of the prepared loader asks.
        return iter(self.stock) if self.batches is None else self.batches


@dataclass(slots=True)
class _Pass:
    undo: Callable[[], None] | None
    nested: bool
    """It began while another was open."""
    backward_passes: int
    """Of the loader, as it began."""
    batches: int = 0


class _Fed:
    feed: Feed
    base_dataloader: Any
    iteration: int
    end_of_dataloader: bool
    original_dataset: Any
    is_open = False
    before_delivery: Any = None
    trains = False
    backward_passes = 0
    catches_up_to = 0
    """After a resume, the epoch that the script is in. The restored position may be before it."""
    _latest: _Pass | None = None

    @property
    def dataset(self) -> Any:
        # It would build a loader without the feed out of this one's parts.
        if sys._getframe(1).f_code is upstream.skip_first_batches.__code__:
            raise StateError(
                "the function skip_first_batches() would lose the position that attach() keeps",
                "leave it out, or call accelerator.skip_first_batches(), which skips nothing more",
            )
        return self.base_dataloader.dataset

    def state_dict(self, *_: object) -> NoReturn:
        raise StateError(
            "under attach() the loader's position is kept in the Accelerator's checkpoint",
            "use accelerator.save_state() and load_state()",
        )

    load_state_dict = state_dict

    def _bookmark(self) -> Callable[[], None]:
        """A function that brings the loader and its feed back to here."""
        before, undo_feed = (
            (self._latest, self.is_open, self.end_of_dataloader),
            self.feed.bookmark(),
        )

        def undo() -> None:
            self._latest, self.is_open, self.end_of_dataloader = before
            undo_feed()

        return undo

    def _undo_a_look(self) -> None:
        """`next(iter(loader))` must not cost a restored position, or that of a running pass."""
        latest = self._latest
        if latest and latest.undo and latest.backward_passes == self.backward_passes:
            peeked = latest.batches == 1
            if (peeked and self.trains) or (latest.nested and (peeked or self.trains)):
                latest.undo()

    def __iter__(self) -> Iterator[Any]:
        self._undo_a_look()
        if self.feed.restored is not None:
            # The last batches of the epoch before, whose gradients were pending at the save.
            while self.feed.delivered.epoch < self.catches_up_to:
                yield from self._pass(ends_epoch=False)
            self.catches_up_to = 0
        yield from self._pass(ends_epoch=True)

    def _stock_pass(self) -> Iterator[Any]:
        """Accelerate's pass without its `set_epoch`, which we called before we began to read."""
        batches = super().__iter__()  # type: ignore[misc]
        with replaced(self, "set_epoch", lambda _: None):
            first = list(islice(batches, 1))
        if first:
            yield first.pop()
            yield from batches

    def _pass(self, ends_epoch: bool) -> Iterator[Any]:
        feed, stock = self.feed, super()
        matters = self.is_open or feed.restored is not None
        this = _Pass(self._bookmark() if matters else None, self.is_open, self.backward_passes)
        self._latest = this
        epoch = self.iteration if feed.restored is None else feed.delivered.epoch
        stock.set_epoch(epoch)  # type: ignore[attr-defined]
        if isinstance(dataset := self.original_dataset, IterableDataset):
            if hasattr(dataset, "set_epoch"):
                # Accelerate has passed it on, unless it reads a shard in the dataset's place.
                if self.dataset is not dataset is not getattr(self.dataset, "dataset", None):
                    dataset.set_epoch(epoch)
            elif isinstance(self.dataset, upstream.IterableDatasetShard) and isinstance(
                generator := getattr(dataset, "generator", None), torch.Generator
            ):
                generator.manual_seed(epoch)
        steps = feed.open(epoch)
        if not (first := list(islice(steps, 1))):
            feed.end_epoch()
            feed.commit()
            self.iteration, this.undo = self.iteration + 1, None
            return
        batches = chain(first, steps)
        del first
        dispatches = isinstance(feed.source, _Dispatched)
        self.base_dataloader.batches = chain.from_iterable(batches) if dispatches else batches
        self.is_open = True
        try:
            for batch in self._stock_pass():
                if self.before_delivery:
                    self.before_delivery(feed)
                if not feed.ahead:  # A rank that rank 0 reads for.
                    next(steps)
                feed.deliver(self.end_of_dataloader)
                self.end_of_dataloader &= ends_epoch
                this.batches += 1
                come_back = self._bookmark()
                yield batch
                if self._latest is not this:  # The script began another pass in between.
                    come_back()
            feed.commit()
            this.undo = this.undo if this.nested else None
        finally:
            if self._latest is this:
                self.is_open, self.base_dataloader.batches = False, None
                self._undo_a_look()
                this.undo = None


class _FedShard(_Fed, accelerate.data_loader.DataLoaderShard):  # type: ignore[misc]
    pass


class _FedDispatcher(_Fed, accelerate.data_loader.DataLoaderDispatcher):  # type: ignore[misc]
    pass


def map_source(feed: Feed) -> MapSource | None:
    source = feed.source.inner if isinstance(feed.source, _Dispatched) else feed.source
    return source if isinstance(source, MapSource) else None
