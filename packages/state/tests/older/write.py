"""Writes this folder's files: `python write.py`, once with each older torchdata installed.

Each case holds how its loader was built, the state, and the rest of that epoch as it then ran.
"""

from importlib.metadata import version
from itertools import islice, product
from pathlib import Path

import torch
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader, sampler

SIZE = 24


def build(kind, workers):
    options = {}
    if kind in ("shuffle", "generator"):
        generator = torch.Generator().manual_seed(5) if kind == "generator" else None
        options = {"shuffle": True, "generator": generator}
    elif kind != "sequential":
        cls = sampler.StatefulDistributedSampler if kind == "stateful" else DistributedSampler
        options = {"sampler": cls(range(SIZE), 1, 0)}
    return StatefulDataLoader(range(SIZE), 4, num_workers=workers, collate_fn=list, **options)


if __name__ == "__main__":
    kinds = ["sequential", "shuffle", "generator", "distributed"]
    kinds += ["stateful"] * hasattr(sampler, "StatefulDistributedSampler")
    cases = []
    for kind, workers, (epoch, steps) in product(kinds, (0, 1), [(0, 2), (1, 0), (1, 2)]):
        loader = build(kind, workers)
        for _ in range(epoch):
            list(loader)
        batches = iter(loader)
        list(islice(batches, steps))
        state = loader.state_dict()
        rest = [row for batch in batches for row in batch]
        cases.append({"name": f"{kind}-{workers}-{epoch}-{steps}", "state": state, "rest": rest})
    torch.save(cases, Path(__file__).with_name(f"torchdata-{version('torchdata')}.pt"))
