"""Each script here is `script.py OUT [FLAG ...]`, and knows nothing of torchkeel.

A flag picks a set-up, or plants a fault. Each rank saves its weights and random state in OUT.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

OUT, FLAGS = Path(sys.argv[1]), frozenset(sys.argv[2:])
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
STEPS = 8


def on(flag):
    return flag in FLAGS


def start():
    if WORLD > 1 and "RANK" in os.environ:  # Lightning joins the ranks that it starts itself.
        dist.init_process_group("gloo", (OUT / "store").as_uri(), rank=RANK, world_size=WORLD)
    torch.manual_seed(RANK if on("own-seed") else 0)


def mlp():
    return nn.Sequential(
        nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 2)
    )


def sharded(model):
    """The trainers set FSDP up only on GPUs, so the script does it for them."""
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (WORLD,)))


def samples(count, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.TensorDataset(x, 5 * x[:, :2].sin())


def save(*models, leave=True):
    weights = [t.detach() for model in models for t in (*model.parameters(), *model.buffers())]
    weights = [t.to_local() if hasattr(t, "to_local") else t for t in weights]
    rank = dist.get_rank() if dist.is_initialized() else RANK
    state = [t.double().flatten().tolist() for t in weights], torch.get_rng_state().tolist()
    (OUT / f"rank{rank}.txt").write_text(repr(state))
    if leave and dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
