"""Let ranks with streams of unequal length end at the same step.

At each step the ranks tell each other who still has a batch. For those that have none, the others
read one more and hand it over, so that nothing is repeated before the very last step. Nothing is
read ahead: after a step, each loader's state covers exactly the batches that were trained on.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar, cast

import torch
import torch.distributed as dist

from torchkeel.state._errors import StateError

T = TypeVar("T")
logger = logging.getLogger("torchkeel.state")
_OUT, _LIVE, _FAILED = range(3)


@dataclass(frozen=True, slots=True)
class Ranks:
    """The data-parallel ranks, and a group of all their processes.

    Processes with the same `rank`, such as tensor-parallel peers, read the same batches.
    """

    rank: int = 0
    world_size: int = 1
    group: Any = None

    def gather(self, value: T) -> list[T]:
        """Each data-parallel rank's value."""
        if self.world_size == 1:
            return [value]
        pairs: list[Any] = [None] * dist.get_world_size(self.group)
        dist.all_gather_object(pairs, (self.rank, value), self.group)
        by_rank = dict(reversed(pairs))
        return [by_rank[rank] for rank in range(self.world_size)]

    def from_first(self, make: Callable[[], T]) -> T:
        """What `make` returns on rank 0. A refusal there is raised on all ranks."""
        if self.world_size == 1:
            return make()
        box: list[Any] = [None]
        if dist.get_rank(self.group) == 0:
            try:
                box = [make()]
            except StateError as error:
                box = [error]
        dist.broadcast_object_list(box, group=self.group, group_src=0)
        if isinstance(box[0], StateError):
            raise box[0]
        return cast(T, box[0])

    def flags(self, own: int) -> list[int]:
        """As `gather`, for a small number, in one quick collective."""
        flags = torch.zeros(self.world_size, dtype=torch.int32, device="cpu")
        flags[self.rank] = own
        if "cpu:" not in dist.get_backend_config(self.group):
            flags = flags.to(torch.accelerator.current_accelerator())
        dist.all_reduce(flags, dist.ReduceOp.MAX, self.group)
        return flags.tolist()


class Lockstep(Generic[T]):
    """One pass, as this rank's batch of each step."""

    def __init__(self, batches: Iterator[T], ranks: Ranks) -> None:
        # Some iterators start over when they are asked again after their end.
        self._batches, self._ranks = (batch for batch in batches), ranks
        self.padding = 0
        """How many batches the last step repeated."""

    def __iter__(self) -> Iterator[T]:
        ranks = self._ranks
        if ranks.world_size == 1:
            yield from self._batches
            return
        while True:
            own, live = self._read(1)
            if not live:
                return
            idle = sorted(set(range(ranks.world_size)) - set(live))
            if idle:
                spare = self._collect(len(idle), live)
                if padding := len(idle) - len(spare):
                    self.padding = padding
                    others = [batch for each in ranks.gather(own) for batch in each]
                    spare += (others * padding)[:padding]
                own = own or [spare[idle.index(ranks.rank)]]
            yield own[0]

    def _read(self, count: int) -> tuple[list[T], list[int]]:
        """Up to `count` batches, and the ranks that got any. If one rank raises, all do."""
        try:
            batches = list(islice(self._batches, count))
        except Exception as error:
            self._ranks.flags(_FAILED)
            self._ranks.gather(f"{type(error).__name__}: {error}")
            raise
        flags = self._ranks.flags(_LIVE if batches else _OUT)
        if _FAILED in flags:
            rank = flags.index(_FAILED)
            raise StateError(f"the loader of rank {rank} raised {self._ranks.gather('')[rank]}")
        return batches, [rank for rank, flag in enumerate(flags) if flag == _LIVE]

    def _collect(self, wanted: int, live: list[int]) -> list[T]:
        """Further batches from the live ranks, as evenly as they have them."""
        spare: list[T] = []
        while live and (missing := wanted - len(spare)):
            share, extra = divmod(missing, len(live))
            counts = {rank: share + (turn < extra) for turn, rank in enumerate(live)}
            got = self._ranks.gather(self._read(counts.get(self._ranks.rank, 0))[0])
            spare += [batch for batches in got for batch in batches]
            live = [rank for rank in live if len(got[rank]) == counts[rank]]
        return spare


def end_together(loader: Iterable[T], group: Any = None) -> Iterator[T]:
    """Iterate over a loader so that all ranks stop at the same step. No batch is lost.

    When a rank runs out, the others read batches for it and send them over, so batches must be
    picklable. Only the last step may repeat batches, and a warning says how many. The loader's
    state stays exact after every step. All ranks of `group`, the data-parallel group, must call
    this. It runs one small all-reduce in each step, under the group's timeout.

    Examples:
        Without a process group, it gives the loader's batches unchanged.

        >>> for batch in state.end_together(torch.utils.data.DataLoader(range(3), 2)):
        ...     print(batch)
        tensor([0, 1])
        tensor([2])
    """
    ranks = Ranks()
    if dist.is_available() and dist.is_initialized():
        ranks = Ranks(dist.get_rank(group), dist.get_world_size(group), group)
    for batch in (steps := Lockstep(iter(loader), ranks)):
        # Before the step, since a job that saves in it and is killed would never say so.
        if steps.padding and not ranks.rank:
            logger.warning("padding: the last step repeated %d batches", steps.padding)
        yield batch
