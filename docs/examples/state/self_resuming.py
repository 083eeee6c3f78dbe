"""A tensor-parallel job that restarts from its own distributed checkpoint at any even size.

torchrun --nproc-per-node 4 self_resuming.py /tmp/run --steps 3
torchrun --nproc-per-node 2 self_resuming.py /tmp/run
"""

import argparse
import os
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchdata.stateful_dataloader import StatefulDataLoader

from torchkeel.state import ElasticSampler, ElasticStream, for_dcp, load, resume

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", type=int, help="stop early")
options = parser.parse_args()

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
# Tensor-parallel peers read the same batches, so the loaders get the data-parallel rank.
rank, world_size = mesh["dp"].get_local_rank(), mesh["dp"].size()

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Linear(8, 1))
parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)

samples = range(96)
sampler = ElasticSampler(samples, num_replicas=world_size, rank=rank)
held_out = ElasticStream(lambda r, w: range(r, 10**9, w), rank=rank, world_size=world_size)
train = StatefulDataLoader(samples, 8 // world_size, sampler=sampler)
validation = StatefulDataLoader(held_out, 4 // world_size)

weights = {"model": model, "step": 0}
if saved := sorted(options.folder.glob("step-*/.metadata")):
    latest = saved[-1].parent
    dcp.load(weights, checkpoint_id=latest)
    resume(train, load(latest, key="train"))
    resume(validation, load(latest, key="validation"))


def log(split: str, batch: torch.Tensor) -> None:
    words = [split, mesh["tp"].get_local_rank(), *batch.tolist()]
    os.write(1, f"{' '.join(map(str, words))}\n".encode())


checks = iter(validation)
for batch in islice(train, options.steps):
    model(batch.float()[:, None]).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad.to_local().div_(world_size), group=mesh["dp"].get_group())
    optimizer.step()
    optimizer.zero_grad()
    weights["step"] += 1
    log("train", batch)
    log("validation", next(checks))

loaders = {"train": for_dcp(train), "validation": for_dcp(validation)}
dcp.save(weights | loaders, checkpoint_id=options.folder / f"step-{weights['step']:06}")
dist.destroy_process_group()
