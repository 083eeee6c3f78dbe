"""An iterable dataset under `attach`: an `ElasticStream` over copies of the user's dataset."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, cast

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from torchkeel.state._attach import workers
from torchkeel.state._attach.carried import Carried, Values
from torchkeel.state._attach.feed import (
    Source,
    Steps,
    draw_base_seed,
    loader_options,
    peek_seed,
    workers_at,
)
from torchkeel.state._attach.position import Position
from torchkeel.state._attach.set_epoch import epochs_of, restore_epochs
from torchkeel.state._errors import StateError
from torchkeel.state._lockstep import Lockstep, Ranks
from torchkeel.state._schema.job import Shape, read_job
from torchkeel.state._schema.stream import Origin, Share, Slots
from torchkeel.state._streams import hugging_face, plan, trials
from torchkeel.state._streams.copies import copy_of
from torchkeel.state._streams.dataset import ElasticStream
from torchkeel.state._streams.ranks import global_place
from torchkeel.state._streams.rng import Rng
from torchkeel.state._streams.running import Recipe, Seeding
from torchkeel.state._values import derived_seed

Split = Callable[[Any, int, int], Any]
"""Gives one rank's part of a Hugging Face stream."""


class _Builder:
    """`make_dataset` for a dataset that the user has built already.

    The first stream reads that very object, since it may change itself from epoch to epoch.
    """

    def __init__(self, dataset: Any, split: Split | None, lends: bool) -> None:
        self._dataset, self._split = dataset, split
        self._lends = lends and hasattr(dataset, "__dict__")
        self.unread: Any = None

    def __call__(self, rank: int, world_size: int) -> Any:
        dataset = self._dataset
        if hugging_face.is_stream(dataset):
            part = self._split(dataset, rank, world_size) if self._split else dataset
            (part := hugging_face.clone(part)).set_epoch(dataset.epoch)
            return part
        if self._lends:
            self.unread, self._lends = copy_of(dataset), False
            return dataset
        return copy_of(dataset if self.unread is None else self.unread)

    def take_back(self, dataset: Any) -> None:
        """Undo what was read of the user's object, and lend it again."""
        if dataset is self._dataset and self.unread is not None:
            epochs = epochs_of(dataset) if hasattr(dataset, "set_epoch") else {}
            vars(dataset).clear()
            vars(dataset).update(vars(self.unread))
            self.unread, self._lends = None, True
            restore_epochs(dataset, epochs)


@dataclass(frozen=True, slots=True)
class Layout:
    """How the trainer shares a stream among its ranks."""

    readers: Ranks
    """The ranks whose streams are dealt anew at a resize."""
    lockstep: Ranks
    """Those that must end together."""
    split: Split | None = None
    in_turns: bool = False
    """All readers read the whole stream, and take its batches in turns."""
    pretends_rank: bool = False
    sets_epoch: bool = False
    """The trainer calls the dataset's `set_epoch` before a resumed pass too."""
    needs_all_rows: bool = False
    """The trainer deals the rows out to several ranks, so the dataset must not."""


class _Stream(ElasticStream[Any]):
    seeding: dict[int, Seeding]
    turn: Slots | None
    pretends_rank: bool
    ends: list[Rng]
    """The generators of the streams that this process has read to their end."""

    def _recipe(self, epoch: int, place: Origin) -> Recipe:
        recipe = super()._recipe(epoch, place)
        pretends = self.pretends_rank and recipe.pretends_rank
        take_back = cast(_Builder, self.make_dataset).take_back
        return replace(
            recipe,
            trainers_seeding=self.seeding,
            pretends_rank=pretends,
            take_back=take_back,
            on_end=self.ends.append,
        )

    def _fresh_shares(self, place: Origin) -> Iterator[Share]:
        if self.turn is None:
            yield Share(place)
        else:
            yield Share(place._replace(rank=0, world_size=1), self.turn)


def _trial_recipe(dataset: Any, place: Origin, pretends: bool) -> Recipe:
    builder = _Builder(dataset, None, lends=False)
    return Recipe(builder, 0, 0, True, place, None, pretends, pretends, {})


def asks_for_its_rank(dataset: Any, ranks: Ranks) -> bool:
    """Whether it begins differently under two pretended ranks."""
    recipe = _trial_recipe(dataset, Origin(ranks.rank, ranks.world_size), pretends=True)
    first, second = (trials.beginning(recipe, Origin(r, 2), rng=Rng.seeded(0)) for r in range(2))
    return first != second


def _refuse_a_second_split(dataset: Any, check_rows: bool) -> None:
    remedy, splits = "leave split_dataset_by_node out", False
    if hugging_face.is_stream(dataset):
        splits = (hugging_face.node_of(dataset) or (0, 1))[1] > 1
    elif check_rows:
        remedy = "yield all rows on every rank; if the rank only seeds them, pass check_rows=False"
        with suppress(Exception):  # It may need a worker. If it fails there too, it says so.
            recipe = _trial_recipe(dataset, Origin(*global_place()), pretends=True)
            begin = partial(trials.beginning, recipe, rng=Rng.seeded(0))
            first = begin(Origin(0, 2))
            splits = first != begin(Origin(1, 2)) and first == begin(Origin(0, 2))
    if splits:
        raise StateError(
            "the stream gives each rank a part of its rows, and the trainer splits that part among "
            "the ranks again, so rows would be lost",
            remedy,
        )


class StreamSource(Source):
    kind = "stream"

    def __init__(
        self,
        loader: Any,
        layout: Layout,
        batch_size: int | None,
        length: int | None,
        check_rows: bool,
        fixed: str | None = None,
    ) -> None:
        """`length` is the steps that the dataset claims for an epoch."""
        self._stock, self._layout, self._batch_size = loader, layout, batch_size
        self._length, self._check_rows, self.fixed = length, check_rows, fixed
        self.batch_size = batch_size or 1
        self.per_step = self.batch_size * layout.lockstep.world_size
        self._builder: _Builder | None = None
        self._exhausted = self._restored = False
        self._read, self._may_split_twice = 0, layout.needs_all_rows
        self._carried = Carried(loader.dataset)
        self._carried_over: Values = {}
        """From a checkpoint, for the start of an epoch."""
        self._handed_back = False
        """Whether the process's generators have moved on by what the last pass drew."""

    def restore(self, later_epochs: dict[str, Any]) -> None:
        self._restored, self._handed_back = True, later_epochs["handed_back"]
        self._carried_over = later_epochs.get("carried", {})
        if later_epochs.get("generator") is not None and self._stock.generator:
            self._stock.generator.set_state(later_epochs["generator"])

    def later_epochs(self) -> dict[str, Any]:
        generator = self._stock.generator
        return {
            "generator": generator and generator.get_state(),
            "handed_back": self._handed_back,
            "carried": self._carried_over or self._carried.save(),
        }

    def take_over(self, earlier: Source, resumed: bool) -> None:
        assert isinstance(earlier, StreamSource)
        self._handed_back = earlier._handed_back
        if earlier._stock.dataset is self._stock.dataset:
            self._carried, self._carried_over = earlier._carried, earlier._carried_over

    def goes_on(self) -> bool:
        unread = self._builder and self._builder.unread
        if self._exhausted or unread is None:
            return False
        recipe = _trial_recipe(unread, Origin(0, 1), pretends=False)
        return trials.next_pass_continues(recipe, recipe.place)

    def open(self, start: Position, ranks: Sequence[Position | None]) -> Steps:
        stock, readers = self._stock, self._layout.readers
        # The unfinished pass is taken up from its cursor, or was dropped before its first step.
        if self._builder and not self._exhausted and (start.cursor or self._read <= 1):
            self._builder.take_back(stock.dataset)
        lives_on = stock.persistent_workers and (self._builder or self._restored)
        generator = draw_base_seed(stock, advance=start.cursor is None and not lives_on)
        cursors, own = [], {}
        if start.cursor is None:
            self._carried.restore(self._carried_over)
            shared = self._shared(start.epoch, generator, bool(lives_on))
        else:
            everyones = [at.cursor for at in ranks if at and at.cursor]
            cursors = [start.cursor] if self.fixed else everyones
            cursors = cursors[: cursors[0]["readers"]]
            shared = cursors[0]["shared"]
            own = cursors[readers.rank] if len(cursors) == readers.world_size else {}
            self._carried.restore((own or cursors[0])["carried"])
            if not self._layout.sets_epoch or epochs_of(stock.dataset) != shared["epochs"]:
                restore_epochs(stock.dataset, shared["epochs"])
        self._carried_over = {}
        self._carried.begin_pass()
        # torchdata itself goes on with the worker whose turn it is.
        saved = workers_at(start if start.steps else Position(), stock, generator) | {"next": 0}
        loader = self._loader(shared, generator, saved)
        if end := own.get("end"):
            loader.dataset.ends.append(Rng.unpack(end))
        if cursors:
            job = read_job([cursor["state"] for cursor in cursors])
            # A rank that has run out waits for the others, and does not begin the next epoch.
            job = replace(job, states=tuple(replace(each, finished=False) for each in job.states))
            shape = Shape(readers.world_size, loader.num_workers, self.batch_size)
            moved = plan.plan(job, shape, may_idle=True)
            loader.load_state_dict(moved.state_for(readers.rank).to_dict())
        self._exhausted, self._read, self.padding = False, 0, 0
        self._handed_back = False
        steps = self._steps(loader, shared, saved, self._carried.save())
        if self._length is None:
            return steps
        return self._cut(steps, max(self._length - start.samples // self.per_step, 1))

    def _shared(self, epoch: int, generator: torch.Generator, reseed: bool) -> dict[str, Any]:
        """What all streams of this epoch are built from. They are seeded as stock's would be."""
        seed, rng, in_step = peek_seed(generator), None, not epoch or self._handed_back
        if not self._stock.num_workers:  # Stock then draws from the process's generators.
            rng = (Rng.current() if in_step else Rng.current().derived(epoch)).pack()
        if reseed:  # Persistent workers draw no new seed, but their generators move on.
            seed = derived_seed("epoch", seed, epoch)
        seeds = self._layout.readers.gather([seed, rng])
        return {"seeds": seeds, "epochs": epochs_of(self._stock.dataset), "in_step": in_step}

    def _hand_back(self, shared: dict[str, Any], ends: list[Rng]) -> None:
        """Move the process's generators on as a stock pass does, unless training draws from them.

        All ranks do so or none, since a stream may count on their shuffling alike.
        """
        readers, seeds = self._layout.readers, shared["seeds"]
        start = seeds[readers.rank][1] if len(seeds) == readers.world_size else None
        if all(readers.gather(bool(start and ends and shared.get("in_step")))):
            assert start is not None
            Rng.current().moved(Rng.unpack(start), ends[-1]).swap_in()
            self._handed_back = True

    def _loader(
        self, shared: dict[str, Any], generator: torch.Generator, saved: workers.Workers
    ) -> Any:
        stock, layout = self._stock, self._layout
        rank, world_size = layout.readers.rank, layout.readers.world_size
        self._builder = _Builder(stock.dataset, layout.split, lends=not stock.num_workers)
        stream = _Stream(
            self._builder,
            rank=rank,
            world_size=world_size,
            check_rows=self._check_rows,
            worker_init_fn=stock.worker_init_fn,
        )
        stream.seeding = {r: Seeding(*seeds) for r, seeds in enumerate(shared["seeds"])}
        stream.pretends_rank, stream.turn, stream.ends = layout.pretends_rank, None, []
        if layout.in_turns and world_size > 1:
            size = self.batch_size
            stream.turn = Slots(world_size * size, rank * size, (rank + 1) * size)
        with warnings.catch_warnings():  # torchdata warns in each loader, and this one is ours.
            warnings.filterwarnings("ignore", ".*set_vital")
            return StatefulDataLoader(
                stream,
                self._batch_size,
                drop_last=stock.drop_last,
                generator=generator,
                worker_init_fn=workers.Init(None, saved),
                **loader_options(stock),
            )

    def _steps(
        self, loader: Any, shared: dict[str, Any], saved: workers.Workers, carried: Values
    ) -> Steps:
        if self._may_split_twice:  # Here, since all ranks hear of an error in the first step.
            _refuse_a_second_split(self._stock.dataset, self._check_rows)
            self._may_split_twice = False
        layout, batches, ends = self._layout, iter(loader), loader.dataset.ends
        if loader.num_workers:
            batches = workers.unpacked(batches, saved, self.note_workers)
        steps = Lockstep(batches, layout.lockstep)
        for batch in steps:
            self._read += 1
            self.padding = steps.padding * self.batch_size
            cursor = {
                "state": loader.state_dict(),
                "readers": layout.readers.world_size,
                "shared": None if layout.readers.rank else shared,
                "end": ends[-1].pack() if ends else None,
                "carried": carried,
            }
            yield batch, cursor
        self._exhausted = True
        self._carried.end_pass()
        self._hand_back(shared, ends)

    def _cut(self, steps: Steps, length: int) -> Steps:
        """End where the dataset's length says, unless only workers' short batches are left."""
        yield from islice(steps, length)
        rest = list(islice(steps, 8 + 2 * self._stock.num_workers))
        if self._exhausted:
            yield from rest
