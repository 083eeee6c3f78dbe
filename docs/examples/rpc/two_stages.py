"""A model split over two workers. Micro-batches keep both busy, and flow from one to the other.

torchrun --standalone --nproc-per-node 3 two_stages.py
"""

import os

import torch
from torch import nn

from torchkeel import rpc


def make_stage(seed, inputs, outputs):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs))


def run_stage(stage, batch):
    """An RRef as the batch is fetched here, so activations never pass through the driver."""
    return stage.local_value()(batch.to_here() if isinstance(batch, rpc.RRef) else batch)


def train():
    first = rpc.RemoteModule("stage1", make_stage, (1, 2, 16))
    second = rpc.RemoteModule("stage2", make_stage, (2, 16, 2))
    parameters = first.remote_parameters() + second.remote_parameters()
    optimizer = rpc.DistributedOptimizer(torch.optim.Adam, parameters, lr=0.02)
    torch.manual_seed(0)
    losses = []
    for _ in range(80):
        points = torch.randn(128, 2)
        labels = (points.prod(1) > 0).long()
        with rpc.autograd.context() as context_id:
            outputs = []
            for micro in points.chunk(4):
                hidden = rpc.remote("stage1", run_stage, (first.get_module_rref(), micro))
                outputs.append(
                    rpc.rpc_async("stage2", run_stage, (second.get_module_rref(), hidden))
                )
            loss = nn.functional.cross_entropy(torch.cat(torch.futures.wait_all(outputs)), labels)
            rpc.autograd.backward(context_id, [loss])
            optimizer.step(context_id)
        losses.append(loss.item())
    print(f"loss {losses[0]:.4f} -> {sum(losses[-10:]) / 10:.4f}")


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    rpc.init_rpc(f"stage{rank}" if rank else "driver")
    if rank == 0:
        train()
    rpc.shutdown()
