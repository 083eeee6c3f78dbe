"""One stream's dataset, running under the stream's own worker info and random generators."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

from torchdata.stateful_dataloader.stateful import Stateful

from torchkeel.state import _upstream
from torchkeel.state._errors import StateError
from torchkeel.state._schema.stream import Origin
from torchkeel.state._streams import hugging_face
from torchkeel.state._streams.fingerprint import fingerprint
from torchkeel.state._streams.ranks import PretendedRank
from torchkeel.state._streams.rng import Rng
from torchkeel.state._values import brief, derived_seed

MakeDataset = Callable[[int, int], Iterable[Any]]


class Seeding(NamedTuple):
    """How a stock loader would have seeded one rank's streams."""

    base_seed: int
    rng: list[Any] | None
    """The process's own generators, for a stream without workers."""


@dataclass(frozen=True, slots=True)
class Recipe:
    """What all streams of one pass are built from."""

    make_dataset: MakeDataset
    seed: int
    epoch: int
    check_rows: bool
    place: Origin
    """Of the consumer."""
    worker_init_fn: Callable[[int], object] | None = None
    pretends_rank: bool = False
    """The job's ranks are the global ones, so a stream can be shown another's."""
    invents_group: bool = False
    trainers_seeding: Mapping[int, Seeding] | None = None
    """Under `attach`, by rank. `make_dataset` then sees to the epoch and to telling ranks apart."""
    take_back: Callable[[Any], object] | None = None
    """Gets a dataset that was not read to its end."""
    on_end: Callable[[Rng], object] | None = None
    """Gets the generators of a stream that was."""
    _built: list[object] = field(default_factory=list)

    def pretended(self, origin: Origin) -> Callable[[], contextlib.AbstractContextManager[None]]:
        if not self.pretends_rank or origin[:2] == self.place[:2]:
            return contextlib.nullcontext
        return PretendedRank(origin.rank, origin.world_size, self.invents_group).active

    def build(self, origin: Origin) -> Any:
        # One random state for all streams and epochs, so that all ranks shuffle a list of files
        # alike before they split it.
        outer = Rng.seeded(derived_seed("build", self.seed)).swap_in()
        info = _upstream.swap_worker_info(None)
        try:
            dataset: Any = self.make_dataset(origin.rank, origin.world_size)
            if hugging_face.is_stream(dataset):
                dataset = hugging_face.clone(dataset)
            if self.epoch and self.trainers_seeding is None and hasattr(dataset, "set_epoch"):
                dataset.set_epoch(self.epoch)
        finally:
            _upstream.swap_worker_info(info)
            outer.swap_in()
        if not isinstance(dataset, Iterable):
            raise StateError(f"make_dataset should return an iterable, found {brief(dataset)}")
        if isinstance(dataset, Stateful | Iterator):
            if any(dataset is other for other in self._built):
                raise StateError(
                    "make_dataset returned the same object twice, so streams would share a state",
                    "return a new dataset each time, or a copy.deepcopy of one",
                )
            self._built[:] = [dataset]
        return dataset


class Running:
    """A freshly built dataset. `start` it once, then read it inside `active()`."""

    def __init__(self, recipe: Recipe, origin: Origin, base_seed: int | None) -> None:
        self._recipe, self._pretended = recipe, recipe.pretended(origin)
        with self._pretended():
            self.dataset = recipe.build(origin)
        own = derived_seed("stream", recipe.seed, recipe.epoch, origin.rank, origin.world_size)
        seeding = (recipe.trainers_seeding or {}).get(origin.rank, Seeding(own, None))
        self.rng = Rng.seeded(seeding.base_seed, origin.worker)
        if seeding.rng and not origin.num_workers:
            self.rng = Rng.unpack(seeding.rng)
        self.rows: Iterator[Any] = iter(())
        self.from_hugging_face = bool(hugging_face.streams_in(self.dataset))
        self.resumable = True
        if self.from_hugging_face:
            hugging_face.require_seeded(self.dataset)
            self.resumable = hugging_face.make_resumable(self.dataset)
        self._info = None
        self._worker_init_fn = recipe.worker_init_fn
        if origin.num_workers:
            seed = (seeding.base_seed if base_seed is None else base_seed) + origin.worker
            self._info = _upstream.worker_info(
                origin.worker, origin.num_workers, seed, self.dataset
            )
            # Trainers bind the rank into their functions for seeding.
            init, moved = self._worker_init_fn, origin[:2] != recipe.place[:2]
            if moved and isinstance(init, partial) and "rank" in init.keywords:
                self._worker_init_fn = partial(init, rank=origin.rank)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer, info = self.rng.swap_in(), _upstream.swap_worker_info(self._info)
        try:
            with self._pretended():
                yield
        finally:
            _upstream.swap_worker_info(info)
            self.rng = outer.swap_in()

    def start(self, dataset_state: Any = None, iterator_state: Any = None) -> None:
        """In torchdata's order: the dataset's state, then `iter`, then the iterator's state."""
        with self.active():
            if self._info is not None and self._worker_init_fn is not None:
                self._worker_init_fn(self._info.id)
            _load(self.dataset, dataset_state)
            self.rows = iter(self.dataset)
            _load(self.rows, iterator_state)

    def fingerprints(self, rows: int) -> list[int]:
        """Of the next rows, which are used up."""
        with self.active():
            return [fingerprint(row) for row in islice(self.rows, rows)]

    def close(self) -> None:
        """End a stream that is not read to its end."""
        with self.active(), hugging_face.closing_at_once():
            if isinstance(self.rows, Generator):
                self.rows.close()
            self.rows = iter(())
        if self._recipe.take_back:
            self._recipe.take_back(self.dataset)
            self._recipe._built.clear()

    def states(self) -> tuple[Any, Any]:
        """The dataset's and the iterator's, where they can be relied on. Call it while active."""
        if not self.resumable:
            return None, None
        return None if self.rows is self.dataset else _save(self.dataset), _save(self.rows)

    def skip(self, rows: int) -> int:
        """Read past `rows` rows, and return how many there were."""
        counter = count()
        with self.active():
            deque(zip(islice(self.rows, rows), counter, strict=False), maxlen=0)
        return next(counter)


def _save(holder: Any) -> Any:
    # `isinstance(holder, Stateful)` would take longer than most `state_dict`s.
    stateful = hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")
    return copy.deepcopy(holder.state_dict()) if stateful else None


def _load(holder: object, state: Any) -> None:
    if state is None:
        return
    if not isinstance(holder, Stateful):
        raise StateError(
            f"a state was saved for {type(holder).__name__}, which has no load_state_dict",
            "make_dataset must build the dataset that the old job read",
        )
    holder.load_state_dict(copy.deepcopy(state))


def describe(origin: Origin) -> str:
    worker = f", worker {origin.worker}" if origin.num_workers else ""
    return f"the stream of rank {origin.rank} of {origin.world_size}{worker}"
