"""A sparse embedding table on a server, below a dense model that DDP replicates on the trainers.

torchrun --standalone --nproc-per-node 3 embedding_ddp.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchkeel import rpc

WORDS = 40
trainer_group = None


def train(table):
    torch.manual_seed(rpc.get_worker_info().id)
    head = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
    dense = DistributedDataParallel(head, process_group=trainer_group)
    local = [rpc.RRef(parameter) for parameter in dense.parameters()]
    optimizers = [
        rpc.DistributedOptimizer(torch.optim.SparseAdam, table.remote_parameters(), lr=0.05),
        rpc.DistributedOptimizer(torch.optim.Adam, local, lr=0.02),
    ]
    losses = []
    for _ in range(80):
        words = torch.randint(WORDS, (64, 3))
        with rpc.autograd.context() as context_id:
            loss = nn.functional.mse_loss(dense(table(words))[:, 0], (words % 3 - 1.0).sum(1))
            rpc.autograd.backward(context_id, [loss])
            for optimizer in optimizers:
                optimizer.step(context_id)
        losses.append(loss.item())
    return losses, nn.utils.parameters_to_vector(dense.parameters()).detach()


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo")
    trainer_group = dist.new_group(list(range(1, dist.get_world_size())))
    rpc.init_rpc(f"trainer{rank}" if rank else "server")
    if rank == 0:
        table = rpc.RemoteModule("server", nn.EmbeddingBag, (WORDS, 8), {"sparse": True})
        futures = [rpc.rpc_async(trainer, train, (table,)) for trainer in rpc.list_workers()[1:]]
        (losses, weights), *others = torch.futures.wait_all(futures)
        assert all(torch.equal(weights, theirs) for _, theirs in others), "the replicas differ"
        print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    rpc.shutdown()
    dist.destroy_process_group()
