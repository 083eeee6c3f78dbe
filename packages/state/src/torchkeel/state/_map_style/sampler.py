"""A distributed sampler whose state is one global position."""

import operator
from collections.abc import Iterator, Sized
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from torch.utils.data import DistributedSampler

from torchkeel.state._blocks import BlockIterator
from torchkeel.state._epochs import Epoch
from torchkeel.state._errors import StateError
from torchkeel.state._map_style.permutation import indexed_order, torch_order
from torchkeel.state._map_style.position import rank_length
from torchkeel.state._schema.sampler import ORDERS, ElasticPosition
from torchkeel.state._values import Fields, brief, checked

_FIRST_BLOCK, _BLOCK = 64, 4096


class ElasticSampler(DistributedSampler[int]):
    """A `DistributedSampler` that resumes on any number of ranks, from the state of any one rank.

    The state records the epoch, the seed and the dataset's size, and a change of any of them is an
    error. The rest of the epoch is padded, or cut with `drop_last`, so that all ranks take equally
    many steps.

    `order="torch"` is `DistributedSampler`'s order, and can take over that sampler's checkpoints.
    `order="indexed"` is another order, which needs no time or memory to set up at any size.

    Examples:
        >>> from torchdata.stateful_dataloader import StatefulDataLoader
        >>> def make_loader(rank, world_size):
        ...     sampler = state.ElasticSampler(range(100), num_replicas=world_size, rank=rank)
        ...     return StatefulDataLoader(range(100), 5, sampler=sampler)
        >>> first_batch = next(iter(loader := make_loader(0, 4)))
        >>> state.resume(make_loader(2, 3), loader.state_dict())
        Resumed(epoch=0, samples_consumed=20, repeated=0, old_world_size=4)
    """

    def __init__(
        self,
        dataset: Sized,
        *,
        num_replicas: int,
        rank: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        order: Literal["torch", "indexed"] = "torch",
    ) -> None:
        if order not in ORDERS:
            raise StateError(f"`order` should be one of {ORDERS}, found {brief(order)}")
        if not isinstance(dataset, Sized):
            raise StateError("the dataset has no length", "use ElasticStream for an iterable one")
        num_replicas = checked("num_replicas", num_replicas)
        rank = checked("rank", rank, 0, num_replicas - 1)
        seed = checked("seed", seed, None, 2**64 - 1)
        self._epoch = Epoch([0, 0, 0])
        self._cursor: _Cursor | None = None
        self._sized = dataset
        self.order = order
        any_dataset: Any = dataset
        super().__init__(any_dataset, num_replicas, rank, bool(shuffle), seed, bool(drop_last))
        self._epoch = Epoch([0, 0, 0])  # The base class's `epoch = 0` is not the caller's choice.

    @property
    def epoch(self) -> int:
        """The epoch that `set_epoch` or a restored state chose."""
        return self._epoch.value

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        before = self._epoch.value
        self._epoch.set(epoch)
        if self._cursor and epoch != before:
            self._cursor.interrupt()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order. Right after `resume`, only the restored epoch is accepted."""
        self.epoch = epoch

    def __len__(self) -> int:
        return rank_length(len(self._sized), self.num_replicas, self.drop_last)

    def __iter__(self) -> Iterator[int]:
        # The position lives in the iterator: a loader makes several, and prefetches from one.
        self._cursor = _Cursor(self)
        return BlockIterator.over(self._cursor)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cursor": None}


def position_of(sampler: Any, position: int = 0, epoch: int | None = None) -> ElasticPosition:
    """A position in the order of this `ElasticSampler` or `DistributedSampler`."""
    return ElasticPosition(
        position=position,
        epoch=epoch,
        world_size=sampler.num_replicas,
        size=len(sampler.dataset),
        seed=sampler.seed,
        shuffle=bool(sampler.shuffle),
        order=getattr(sampler, "order", "torch"),
        drop_last=bool(sampler.drop_last),
    )


def require_same_order(saved: ElasticPosition, sampler: Any) -> None:
    now = position_of(sampler)
    for name in ("size", "shuffle", "seed", "order"):
        if getattr(saved, name) != getattr(now, name):
            raise StateError(
                f"the sampler's {name} is {getattr(now, name)!r}, but was "
                f"{getattr(saved, name)!r} when saved, so the position means other samples",
                "restore that, or start a new epoch without the state",
            )


class _Cursor:
    """One pass. Nothing is computed before the first index, since most passes never start."""

    def __init__(self, sampler: ElasticSampler) -> None:
        self._sampler = sampler
        self._start = position_of(sampler)
        self._saved = self._start.to_dict()
        self._epoch: int | None = None
        self._issued = 0
        self._block: list[int] = []
        self._rest: Iterator[int] = iter(())

    def blocks(self) -> Iterator[Iterator[int]]:
        start, epochs = self._start, self._sampler._epoch
        epoch = epochs.start()
        epoch = self._epoch = epoch if self._epoch is None else self._epoch
        count = rank_length(start.size - start.position, start.world_size, start.drop_last)
        make = torch_order if start.order == "torch" else indexed_order
        order = make(start.size, start.seed, epoch) if start.shuffle and count else None
        while self._issued < count:
            epochs.require(epoch)
            stop = min(self._issued + (_BLOCK if self._issued else _FIRST_BLOCK), count)
            turns = np.arange(self._issued, stop, dtype=np.int64)
            positions = (
                start.position + self._sampler.rank + turns * start.world_size
            ) % start.size
            self._block = (order(positions) if order else positions).tolist()
            self._rest = iter(self._block)
            self._issued += len(self._block)
            yield self._rest

    def interrupt(self) -> None:
        """Take back the rest of the block, so that the next index checks the epoch."""
        self._issued -= operator.length_hint(self._rest)
        self._block.clear()

    def state_dict(self) -> dict[str, Any]:
        start = self._start
        dealt = (self._issued - operator.length_hint(self._rest)) * start.world_size
        return {
            **self._saved,
            "position": min(start.position + dealt, start.size),
            "epoch": self._sampler.epoch if self._epoch is None else self._epoch,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = ElasticPosition.read(Fields(state_dict, None))
        require_same_order(saved, self._sampler)
        epochs = self._sampler._epoch
        epochs.adopt(saved.epoch)
        left = rank_length(saved.size - saved.position, saved.world_size, saved.drop_last)
        if saved.epoch is not None:
            if not left and epochs.value == saved.epoch + 1:
                return
            epochs.require(saved.epoch)
        self._epoch = saved.epoch
        self._start = replace(self._start, position=saved.position)
