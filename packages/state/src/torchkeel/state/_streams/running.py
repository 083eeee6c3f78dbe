"""One stream's dataset, running under the stream's own worker info and random generators."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any

from torchdata.stateful_dataloader.stateful import Stateful

from torchkeel.state import _upstream
from torchkeel.state._errors import StateError
from torchkeel.state._model.stream import Origin
from torchkeel.state._streams.rng import Rng
from torchkeel.state._values import brief, derived_seed

MakeDataset = Callable[[int, int], Iterable[Any]]


@dataclass(frozen=True, slots=True)
class Recipe:
    """What all streams of one pass are built from."""

    make_dataset: MakeDataset
    seed: int
    epoch: int
    check_rows: bool
    _built: list[object] = field(default_factory=list)

    def build(self, origin: Origin) -> Any:
        # One random state for all streams and epochs, so that all ranks shuffle a list of files
        # alike before they split it.
        outer = Rng.seeded(derived_seed("build", self.seed)).swap_in()
        info = _upstream.swap_worker_info(None)
        try:
            dataset: Any = self.make_dataset(origin.rank, origin.world_size)
            if self.epoch and hasattr(dataset, "set_epoch"):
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
        self.dataset = recipe.build(origin)
        own = derived_seed("stream", recipe.seed, recipe.epoch, origin.rank, origin.world_size)
        self.rng = Rng.seeded(own, origin.worker)
        self.rows: Iterator[Any] = iter(())
        self.resumable = not _upstream.has_shuffle_buffer(self.dataset)
        self._info = None
        if origin.num_workers:
            seed = (own if base_seed is None else base_seed) + origin.worker
            self._info = _upstream.worker_info(
                origin.worker, origin.num_workers, seed, self.dataset
            )

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer, info = self.rng.swap_in(), _upstream.swap_worker_info(self._info)
        try:
            yield
        finally:
            _upstream.swap_worker_info(info)
            self.rng = outer.swap_in()

    def start(self, dataset_state: Any = None, iterator_state: Any = None) -> None:
        """In torchdata's order: the dataset's state, then `iter`, then the iterator's state."""
        with self.active():
            _load(self.dataset, dataset_state)
            self.rows = iter(self.dataset)
            _load(self.rows, iterator_state)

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
