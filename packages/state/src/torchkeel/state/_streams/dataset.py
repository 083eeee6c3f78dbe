"""`ElasticStream`, and the pass of one consumer over its shares."""

import itertools
import logging
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

from torchkeel.state import _upstream
from torchkeel.state._blocks import BlockIterator
from torchkeel.state._epochs import Epoch
from torchkeel.state._errors import StateError
from torchkeel.state._schema.stream import Consumer, Origin, Share, read_consumer
from torchkeel.state._streams.plan import deal
from torchkeel.state._streams.ranks import global_place
from torchkeel.state._streams.reader import Reader
from torchkeel.state._streams.running import MakeDataset, Recipe
from torchkeel.state._values import MAX_RANKS, brief, checked, collector_paused, optional

logger = logging.getLogger("torchkeel.state")
T = TypeVar("T")
Indices = NDArray[np.int64]
_NONE: Indices = np.empty(0, np.int64)
_INIT_PROBLEM = (
    "the loader's worker_init_fn finds the ElasticStream in place of your dataset, and tried"
)
_INIT_REMEDY = "give it to the stream instead: ElasticStream(..., worker_init_fn=function)"


class _HiddenDatasetError(StateError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


class ElasticStream(IterableDataset[T]):
    """Wraps an iterable dataset so that `resume` can move it to any number of ranks and workers.

    `make_dataset(rank, world_size)` builds your dataset, which splits itself among workers with
    `get_worker_info()` as usual. What one worker reads is called a stream. After a resume, the old
    job's streams are rebuilt with the old rank and world size and shared among the new workers,
    until that epoch ends. With `streams=n` there are always n streams, built by
    `make_dataset(i, n)`, and they see no worker info.

    A dataset that asks `torch.distributed` or the environment for its rank is told the stream's. If
    a `worker_init_fn` splits the dataset, pass that function here and not to the loader.

    Each stream has its own state of Python's, numpy's and torch's global generators. With those,
    the dataset must give the same rows every time, or `StateError` is raised at its first rows.
    Turn `check_rows` off if only the rows' content is random, as with unseeded augmentation.

    Every worker gets the same fraction of the streams, so several may have to read one stream.
    With `balance=False` each gets whole streams, if there are enough. No row is then read twice,
    but a worker with an extra stream ends later, and takes from each of its streams less often.

    Examples:
        >>> from torchdata.stateful_dataloader import StatefulDataLoader
        >>> def make_dataset(rank, world_size):
        ...     return range(rank, 8, world_size)
        >>> def make_loader(rank, world_size):
        ...     stream = state.ElasticStream(make_dataset, rank=rank, world_size=world_size)
        ...     return StatefulDataLoader(stream, 2)
        >>> old = [make_loader(rank, 2) for rank in range(2)]
        >>> [next(iter(loader)) for loader in old]
        [tensor([0, 2]), tensor([1, 3])]
        >>> resumed = state.resume(new := make_loader(0, 1), [each.state_dict() for each in old])
        >>> list(new)
        [tensor([4, 5]), tensor([6, 7])]
    """

    def __init__(
        self,
        make_dataset: MakeDataset,
        *,
        rank: int,
        world_size: int,
        streams: int | None = None,
        seed: int = 0,
        check_rows: bool = True,
        balance: bool = True,
        worker_init_fn: Callable[[int], object] | None = None,
    ) -> None:
        if not callable(make_dataset):
            raise StateError(
                f"`make_dataset` should be a function, found {brief(make_dataset)}",
                "pass one that takes a rank and a world size, and builds the dataset",
            )
        self.make_dataset = make_dataset
        self.world_size = checked("world_size", world_size, most=MAX_RANKS)
        self.rank = checked("rank", rank, 0, self.world_size - 1)
        self.streams = optional("streams", streams, most=MAX_RANKS)
        self.seed = checked("seed", seed, None, 2**64 - 1)
        self.check_rows = check_rows
        self.balance = bool(balance)
        self.worker_init_fn = worker_init_fn
        self._epoch = Epoch(torch.zeros(3, dtype=torch.int64, device="cpu"))
        self._share_epoch()

    def _share_epoch(self) -> None:
        """So that `set_epoch` reaches persistent workers. Without workers, it may well fail."""
        self._sharing_error: str | None = None
        try:
            self._epoch.cells.share_memory_()
        except RuntimeError as error:
            self._sharing_error = str(error)
            logger.warning("/dev/shm is full, so loader workers will fail: %s", error)

    @property
    def epoch(self) -> int:
        """The epoch that was last set or restored."""
        return self._epoch.value

    def set_epoch(self, epoch: int) -> None:
        """Choose the streams' random states, and pass the epoch on to datasets that take one."""
        self._epoch.set(epoch)

    def __iter__(self) -> Iterator[T]:
        if _upstream.is_loading_no_position(self):
            self.load_state_dict(None)
        return BlockIterator.over(_Pass(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._share_epoch()  # A copy has memory of its own.

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if self._in_worker_init():
                raise _HiddenDatasetError(_INIT_PROBLEM + f" to read {name!r}", _INIT_REMEDY)
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

        def __setattr__(self, name: str, value: Any) -> None:
            if self._in_worker_init():
                vars(self)["_set_in_worker"] = name
            super().__setattr__(name, value)

    def _in_worker_init(self) -> bool:
        info = get_worker_info()
        return info is not None and info.dataset is self

    def _recipe(self, epoch: int, place: Origin) -> Recipe:
        if name := vars(self).get("_set_in_worker"):
            raise StateError(_INIT_PROBLEM + f" to set {name!r}", _INIT_REMEDY)
        if self._sharing_error and place.num_workers:
            raise StateError(
                f"loader workers need shared memory, and /dev/shm has none ({self._sharing_error})",
                "free or enlarge /dev/shm (docker's --shm-size), or use num_workers=0",
            )
        return Recipe(
            self.make_dataset,
            self.seed,
            epoch,
            self.check_rows,
            place,
            self.worker_init_fn,
            pretends_rank=global_place() == (self.rank, self.world_size),
            invents_group=self.streams is None,
        )

    def _fresh_shares(self, place: Origin) -> Iterator[Share]:
        if self.streams is None:
            yield Share(place)
        else:
            for index, slots in deal(self.streams, place, self.balance):
                yield Share(Origin(index, self.streams), slots)

    def state_dict(self) -> None:
        """Nothing: the position is the iterator's, and part of the loader's state."""

    def load_state_dict(self, state_dict: object) -> None:
        """Refuse another dataset's state, which torchdata would otherwise drop silently."""
        raise StateError(
            "this state was not saved by an ElasticStream",
            "restore it with resume(loader, states) instead of loader.load_state_dict",
        )


def _merged(parts: dict[int, tuple[Indices, list[Any]]]) -> tuple[list[Any], Indices, Indices]:
    """The readers' rows by index and then by reader, with each row's index and reader."""
    numbers, (columns, lists) = list(parts), zip(*parts.values(), strict=True)
    if len(parts) == 1:
        return lists[0], columns[0], np.broadcast_to(numbers[0], len(lists[0]))
    if all(np.array_equal(columns[0], column) for column in columns[1:]):
        # Whole streams take turns, which costs far less than sorting.
        rows = lists[0] * len(lists)
        for turn, each in enumerate(lists):
            rows[turn :: len(lists)] = each
        return rows, columns[0].repeat(len(lists)), np.tile(numbers, len(columns[0]))
    indices = np.concatenate(columns)
    order = indices.argsort(kind="stable")
    joined = list(itertools.chain.from_iterable(lists))
    owners = np.repeat(numbers, [len(each) for each in lists])
    return list(map(joined.__getitem__, order.tolist())), indices[order], owners[order]


class _Pass:
    """Merges the shares' rows by index, then by stream, an order that needs no state of its own."""

    def __init__(self, stream: ElasticStream[Any]) -> None:
        self._stream = stream
        info = get_worker_info()
        worker = (info.id, info.num_workers) if info else ()
        self._place = Origin(stream.rank, stream.world_size, *worker)
        self._begin(Consumer(self._place, None, stream.seed, 0, None))

    def _begin(self, consumer: Consumer) -> None:
        if consumer.shares is None:
            shares = tuple(self._stream._fresh_shares(self._place))
            cursors, balance = (0,) * len(shares), self._stream.balance
            consumer = replace(consumer, shares=shares, cursors=cursors, balance=balance)
        self._saved = replace(consumer, shares=()).to_dict()
        self._epoch, self._rows = consumer.epoch, consumer.rows
        self._readers = [Reader(share, len(consumer.cursors)) for share in consumer.shares or ()]
        self._cursors = list(consumer.cursors)
        self._set_block([], _NONE, _NONE, 0)

    def _set_block(self, rows: list[Any], indices: Indices, owners: Indices, horizon: int) -> None:
        self._rest, self._horizon = iter(rows), horizon
        self._indices, self._owners = indices, owners

    def blocks(self) -> Iterator[Iterator[Any]]:
        stream = self._stream
        epoch = stream._epoch.start()
        epoch = self._epoch = epoch if self._epoch is None else self._epoch
        recipe = stream._recipe(epoch, self._place)
        for number in itertools.count():
            # Not when loading: torchdata loads a finished state only to discard it.
            stream._epoch.require(epoch)
            # Rows that wait in a window would age into full collections, at a third of the rate.
            with collector_paused(number > 0):  # The first block may follow a long replay.
                if not self._next_block(recipe):
                    return
            yield self._rest

    def _next_block(self, recipe: Recipe) -> bool:
        self._cursors, self._rows = self._progress()
        self._set_block([], _NONE, _NONE, 0)
        live = {
            number: reader
            for number, reader in enumerate(self._readers)
            if reader.fill(recipe, self._cursors[number])
        }
        if not live:
            return False
        horizon = min(reader.stop for reader in live.values())
        parts = {number: reader.take(horizon) for number, reader in live.items()}
        self._set_block(*_merged(parts), horizon)
        return True

    def _progress(self) -> tuple[list[int], int | None]:
        """The cursors and the count of rows, given how much of the block was taken."""
        taken = len(self._indices) - operator.length_hint(self._rest)
        index, owner = self._horizon, 0
        if taken < len(self._indices):
            index, owner = self._indices.item(taken), self._owners.item(taken)
        cursors = [max(at, index + (n < owner)) for n, at in enumerate(self._cursors)]
        return cursors, None if self._rows is None else self._rows + taken

    def state_dict(self) -> dict[str, Any]:
        cursors, rows = self._progress()
        return {
            **self._saved,
            "epoch": self._stream.epoch if self._epoch is None else self._epoch,
            "rows": rows,
            "shares": [reader.saved for reader in self._readers],
            "cursors": cursors,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        consumer = read_consumer(state_dict, None)
        if (consumer.place, consumer.seed) != (self._place, self._stream.seed):
            raise StateError(
                f"the state is of {consumer.place} with seed {consumer.seed}, but this is "
                f"{self._place} with seed {self._stream.seed}",
                "keep the seed, and call resume(loader, states) with the states of all ranks",
            )
        self._stream._epoch.adopt(consumer.epoch)
        self._begin(consumer)
