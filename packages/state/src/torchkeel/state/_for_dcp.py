"""A loader as an item of `torch.distributed.checkpoint`."""

import pickle
from dataclasses import dataclass, replace
from typing import Any

from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.stateful import Stateful

from torchkeel.state import _pickles
from torchkeel.state._checkpoints.files import reading
from torchkeel.state._errors import StateError
from torchkeel.state._live import look_at
from torchkeel.state._map_style.repair import repair
from torchkeel.state._restore import is_at_end, require_recorded_order, restore
from torchkeel.state._schema.facts import Facts
from torchkeel.state._schema.loader import counts_batches, parse
from torchkeel.state._streams.dataset import ElasticStream
from torchkeel.state._values import checked


def for_dcp(
    loader: StatefulDataLoader[Any],
    *,
    rank: int | None = None,
    world_size: int | None = None,
    trust: bool = False,
) -> Stateful:
    """Wrap a loader for `dcp.save`, so that the states of the data-parallel ranks stay apart.

    The layout is torchtitan's. It also records the number of ranks and the sampler's size, epoch,
    seed and order, so save before you call `set_epoch` for the next epoch. You may instead put its
    `state_dict()` into a file for each rank.

    Restore it at any size with `resume(loader, load(folder, key=...))`. At the same size,
    `dcp.load` works too. `rank` and `world_size` default to the sampler's or the stream's, and
    `trust` is as in `load`.

    Examples:
        >>> from torchdata.stateful_dataloader import StatefulDataLoader
        >>> def make_loader():
        ...     sampler = torch.utils.data.DistributedSampler(range(12), num_replicas=1, rank=0)
        ...     return StatefulDataLoader(range(12), 4, sampler=sampler)
        >>> (loader := make_loader()).sampler.set_epoch(3)
        >>> first_batch = next(iter(loader))
        >>> torch.save(state.for_dcp(loader).state_dict(), "rank_0.pt")
        >>> state.resume(make_loader(), state.load("rank_0.pt"))
        Resumed(epoch=3, samples_consumed=4, repeated=0, old_world_size=1)
    """
    live = look_at(loader)
    for name, given, shown in (
        ("rank", rank, live.rank),
        ("world_size", world_size, live.world_size),
    ):
        if given is None and shown is None:
            raise StateError(
                "the loader's sampler and dataset do not show their place in the job",
                "pass the data-parallel `rank` and `world_size`",
            )
        if given is not None and shown not in (None, given):
            raise StateError(f"`{name}` is {given}, but the loader's is {shown}", "leave it out")
    world_size = checked("world_size", live.world_size if world_size is None else world_size)
    rank = checked("rank", live.rank if rank is None else rank, 0, world_size - 1)
    return _Item(loader, f"dp_rank_{rank}", world_size, trust)


@dataclass(frozen=True, slots=True)
class _Item:
    loader: StatefulDataLoader[Any]
    key: str
    world_size: int
    trust: bool

    def state_dict(self) -> dict[str, Any]:
        live, state = look_at(self.loader), parse(self.loader.state_dict())
        facts = replace(live.facts, world_size=self.world_size)
        if self.world_size > 1 and facts.order is None:
            facts = Facts(self.world_size)  # The ranks may read datasets of their own.
        state = replace(state, facts=facts, sampler=state.sampler._with_epoch(facts.epoch))
        if counts_batches(state):
            state = replace(state, batch_size=live.batch_size)
        # As bytes, since dcp would take a dict apart and mix the ranks' fields.
        return {self.key: pickle.dumps(state.to_dict()), "world_size": self.world_size}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("world_size") != self.world_size or self.key not in state_dict:
            raise StateError(
                f"the loader was saved on {state_dict.get('world_size')} ranks, and dcp.load gives "
                f"each of these {self.world_size} only its own state",
                "leave it out of dcp.load, and call resume(loader, load(folder, key=...))",
            )
        with reading(self.key):
            saved = _pickles.loads(state_dict[self.key], self.trust)
        live, before = look_at(self.loader), parse(saved)
        require_recorded_order(before, live)
        epoch, count = before.facts.epoch, before.sampler.samples_yielded or 0
        at_end = is_at_end(live, count * self.world_size)
        # The state of an ElasticSampler or ElasticStream brings its own epoch.
        if isinstance(self.loader.dataset, ElasticStream) or before.sampler.elastic:
            self.loader.load_state_dict(repair(saved))
        else:
            epoch = None if before.finished else epoch
            restore(self.loader, live, parse(repair(saved)), epoch, at_end)
