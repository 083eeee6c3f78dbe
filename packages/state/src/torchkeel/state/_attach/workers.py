"""Let loader workers draw the random numbers of an uninterrupted run, as for augmentation.

Each batch brings its worker's generators along: the global ones, and those that a map-style dataset
owns. After a resume at an unchanged shape, the new workers start from those that came with the last
batches that were trained on.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from torchkeel.state import _upstream
from torchkeel.state._attach import generators
from torchkeel.state._streams.rng import Rng

Workers = dict[str, Any]
"""Their `seed`, the packed `rngs` of those that have given a batch, and whose turn is `next`.

`owned` has the states of the dataset's generators by worker, or one entry without workers.
"""
_owned: list[Any] = []
"""In a worker process, the generators of its copy of the dataset."""


def fresh(count: int, seed: int) -> Workers:
    return {"seed": seed, "rngs": [None] * count, "next": 0, "owned": [[]] * count}


@dataclass(frozen=True, slots=True)
class Collate:
    stock: Callable[[Any], Any]

    def __call__(self, rows: Any) -> tuple[Any, int, list[Any], list[Any]]:
        batch, info = self.stock(rows), get_worker_info()
        assert info is not None
        return batch, info.id, Rng.current().pack(), list(map(generators.state_of, _owned))


@dataclass(frozen=True, slots=True)
class Init:
    """A `worker_init_fn`. A new loader begins at worker 0, which stands in for the `next` one."""

    stock: Callable[[int], object] | None
    saved: Workers

    def __call__(self, index: int) -> None:
        info, seed, rngs = get_worker_info(), self.saved["seed"], self.saved["rngs"]
        assert info is not None
        if self.saved["next"] or info.seed != seed + index:
            index = (index + self.saved["next"]) % len(rngs)
            old = _upstream.worker_info(index, len(rngs), seed + index, info.dataset)
            _upstream.swap_worker_info(old)
            Rng.seeded(seed, index).swap_in()
        if self.stock is not None:
            self.stock(index)
        is_stream = isinstance(info.dataset, IterableDataset)
        _owned[:] = () if is_stream else generators.owned_by(info.dataset)
        if rngs[index] is not None:
            generators.restore(_owned, self.saved["owned"][index])
            Rng.unpack(rngs[index]).swap_in()


def unpacked(
    items: Iterable[Any], workers: Workers, note: Callable[[Workers], None]
) -> Iterator[Any]:
    """The batches out of what `Collate` gave. `note` gets the workers as they were after each."""
    rngs, owned = list(workers["rngs"]), list(workers["owned"])
    for batch, index, rng, own in items:
        rngs[index], owned[index] = rng, own
        note(workers | {"rngs": list(rngs), "owned": list(owned), "next": (index + 1) % len(rngs)})
        yield batch


def of_this_process(owned: list[Any]) -> Workers:
    return fresh(0, 0) | {"owned": [list(map(generators.state_of, owned))]}


def restore_in_this_process(dataset: Any, saved: Workers | None) -> None:
    if saved and not saved["rngs"]:
        generators.restore(generators.owned_by(dataset), saved["owned"][0])


def without_workers(
    batches: Iterable[Any], dataset: Any, saved: Workers | None, note: Callable[[Workers], None]
) -> Iterator[Any]:
    """As `unpacked`, where this process reads the dataset. It goes on from `saved`, if given."""
    restore_in_this_process(dataset, saved)
    owned = generators.owned_by(dataset)
    for batch in batches:
        if owned:
            note(of_this_process(owned))
        yield batch
