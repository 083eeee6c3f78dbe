"""What a running loader shows about its own shape."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader import sampler as stateful
from torchdata.stateful_dataloader.stateful import Stateful

from torchkeel.state._errors import StateError
from torchkeel.state._map_style.sampler import ElasticSampler
from torchkeel.state._schema.facts import DISTRIBUTED, Facts
from torchkeel.state._schema.sampler import SamplerKind
from torchkeel.state._streams.dataset import ElasticStream

_STRIDED = (data.DistributedSampler, stateful.StatefulDistributedSampler, ElasticSampler)
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_WHOLE = (data.SequentialSampler, stateful.RandomSampler, *_RANDOM, list, tuple, range)


@dataclass(frozen=True, slots=True)
class Live:
    sampler: Any
    """The sampler of single indices, below any batch sampler that we know."""
    kind: SamplerKind | None
    """The kind of state that this loader writes; None if its own code decides that."""
    rank: int | None
    world_size: int | None
    """Both None where neither the sampler nor the stream tells."""
    resizable: bool
    """The ranks deal from one order, so that their number can change."""
    size: int | None
    batched: bool
    batch_size: int | None
    """1 without batches, and None under a custom batch sampler."""
    drop_last: bool
    counts_samples: bool
    shares_generator: bool
    """The loader draws its workers' seed from the sampler's generator."""
    known_order: bool
    """The sampler is a stock one whose order depends on nothing but its seed and epoch."""

    @property
    def facts(self) -> Facts:
        """What the loader shows, and its state would not."""
        if not behaves_as(self.sampler, *_STRIDED):
            return Facts(self.world_size, self.size)
        sampler = self.sampler
        order = DISTRIBUTED if self.resizable else None
        flags = bool(sampler.shuffle), bool(sampler.drop_last)
        return Facts(
            self.world_size, self.size, int(sampler.epoch), int(sampler.seed), *flags, order
        )

    @property
    def unrepeatable(self) -> bool:
        """The order comes from a generator that nobody saves or seeds."""
        if isinstance(self.sampler, stateful.RandomSampler):
            return self.kind != "shuffle"
        return behaves_as(self.sampler, *_RANDOM) and self.sampler.generator is None


def look_at(loader: Any) -> Live:
    if not isinstance(loader, StatefulDataLoader):
        raise StateError(
            f"expected a StatefulDataLoader, found {type(loader).__name__}",
            "build the loader with torchdata.stateful_dataloader.StatefulDataLoader",
        )
    if loader.num_workers and not loader.in_order:
        raise StateError(
            "with in_order=False a loader's state does not tell which batches were delivered",
            "use in_order=True, before and after a checkpoint",
        )
    sampler: Any = loader.sampler
    batcher: Any = loader.batch_sampler
    if batcher is None and isinstance(sampler, data.BatchSampler):
        batcher = sampler
    counts_samples = behaves_as(batcher, stateful.BatchSampler)
    shard = None
    if type(batcher).__name__ == "BatchSamplerShard" and not batcher.split_batches:
        shard, batcher = batcher, batcher.batch_sampler  # Accelerate deals whole batches.
    known = batcher is None or behaves_as(batcher, stateful.BatchSampler, data.BatchSampler)
    if batcher is not None:
        sampler = batcher.sampler if known else batcher

    kind: SamplerKind | None = "plain"
    if batcher is None or counts_samples or not known:
        if isinstance(sampler, ElasticSampler):
            kind = "elastic"
        elif isinstance(sampler, stateful.StatefulDistributedSampler):
            kind = "distributed"
        elif isinstance(sampler, stateful.RandomSampler):
            kind = "shuffle"
        elif isinstance(sampler, Stateful) or not behaves_as(sampler, *_WHOLE, *_STRIDED):
            kind = None

    strided = behaves_as(sampler, *_STRIDED)
    rank, world_size = getattr(sampler, "rank", None), getattr(sampler, "num_replicas", None)
    if isinstance(loader.dataset, ElasticStream):
        rank, world_size = loader.dataset.rank, loader.dataset.world_size
    elif shard is not None:
        rank, world_size = shard.process_index, shard.num_processes
    if not (isinstance(rank, int) and isinstance(world_size, int)):
        rank = world_size = None
    sized = sampler.dataset if strided else sampler
    generator = getattr(sampler, "generator", None)
    return Live(
        sampler=sampler,
        kind=kind,
        rank=rank,
        world_size=world_size,
        resizable=(strided and shard is None) or (shard is not None and known and not strided),
        size=len(sized) if known and isinstance(sized, Sized) else None,
        batched=batcher is not None,
        batch_size=1 if batcher is None else batcher.batch_size if known else None,
        drop_last=bool(getattr(batcher, "drop_last", False)),
        counts_samples=counts_samples,
        shares_generator=generator is not None and generator is loader.generator,
        known_order=known and behaves_as(sampler, *_STRIDED, data.SequentialSampler, range),
    )


def reads_everything(live: Live) -> bool:
    """The sampler is known not to split the dataset among ranks."""
    return live.world_size is None and behaves_as(live.sampler, *_WHOLE)


def behaves_as(value: object, *classes: Any) -> bool:
    """A subclass that overrides `__iter__` may deal in any order."""
    own = getattr(type(value), "__iter__", None)
    return any(isinstance(value, kind) and own is kind.__iter__ for kind in classes)
