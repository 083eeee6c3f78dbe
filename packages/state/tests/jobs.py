"""Jobs of stock loaders, one per rank, all in this process. They are the tests' oracle."""

import io
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch.utils.data import BatchSampler, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from torchkeel.state import ElasticSampler, reshard, resume


def as_is(batch):
    return batch


def saved(state):
    """As a new process would get it: through a file, with nothing of ours needed to read it."""
    buffer = io.BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def reshard_told(states, **options):
    """`reshard`, told what stock states do not show: the order, and that no file is missing."""
    if getattr(states, "counted", False):
        options.setdefault("old_world_size", len(states))
    return reshard(states, sampler="distributed", **options)


def rows(batches):
    return [row for batch in batches for row in (batch if isinstance(batch, list) else [batch])]


def all_rows(batches_by_rank):
    return [row for batches in batches_by_rank for row in rows(batches)]


def advance(loaders, steps):
    """Each rank's batches, and its state after them. None runs the epoch out."""
    batches = [list(islice(iter(loader), steps)) for loader in loaders]
    return batches, [saved(loader.state_dict()) for loader in loaders]


@dataclass(frozen=True)
class Job:
    size: int = 100
    world: int = 4
    workers: int = 0
    batch: int | None = 5
    sampler: str = "distributed"
    every: int | None = 1
    drop_last: bool = False
    sampler_drop_last: bool = False
    torch_batcher: bool = False
    epoch: int = 0

    def but(self, **changes):
        return replace(self, **changes)

    def loader(self, rank, dataset=None):
        dataset = range(self.size) if dataset is None else dataset
        options = {"batch_size": self.batch, "drop_last": self.drop_last}
        if self.sampler == "shuffle":
            options |= {"shuffle": True, "generator": torch.Generator().manual_seed(7)}
        elif self.sampler != "sequential":
            kind = {
                "distributed": DistributedSampler,
                "stateful": StatefulDistributedSampler,
                "elastic": ElasticSampler,
                "indexed": lambda *args, **kw: ElasticSampler(*args, order="indexed", **kw),
            }[self.sampler]
            place = {"num_replicas": self.world, "rank": rank}
            options["sampler"] = kind(dataset, **place, seed=3, drop_last=self.sampler_drop_last)
            options["sampler"].set_epoch(self.epoch)
        if self.torch_batcher:
            sampler = options.get("sampler", range(self.size))
            options = {"batch_sampler": BatchSampler(sampler, self.batch, self.drop_last)}
        return StatefulDataLoader(
            dataset,
            num_workers=self.workers,
            snapshot_every_n_steps=self.every,
            collate_fn=as_is,
            **options,
        )

    def loaders(self):
        return [self.loader(rank) for rank in range(self.world)]

    def run(self, steps=None):
        return advance(self.loaders(), steps)

    def states(self, steps):
        return self.run(steps)[1]

    def loaded(self, states):
        """Stock loaders after a stock `load_state_dict`."""
        loaders = self.loaders()
        for loader, state in zip(loaders, states, strict=True):
            loader.load_state_dict(saved(state))
        return loaders

    def resumed(self, states, **options):
        loaders = self.loaders()
        for loader in loaders:
            resume(loader, states, **options)
        return loaders
