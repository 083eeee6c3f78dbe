"""A parameter server that averages one gradient from each trainer into each update.

torchrun --standalone --nproc-per-node 3 parameter_server.py
"""

import os
import threading

import torch
from torch import nn

from torchkeel import rpc

STEPS = 60


class Server:
    def __init__(self, trainers):
        self.model = nn.Linear(8, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.trainers = trainers
        self.batch = []
        self.updated = torch.futures.Future()
        self.lock = threading.Lock()

    def weights(self):
        return {name: value.clone() for name, value in self.model.state_dict().items()}

    @rpc.functions.async_execution
    def push(self, gradients):
        """Answers with the new weights once all trainers have pushed. No thread waits for that."""
        with self.lock:
            updated = self.updated
            self.batch.append(gradients)
            if len(self.batch) == self.trainers:
                for parameter, *pushed in zip(self.model.parameters(), *self.batch, strict=True):
                    parameter.grad = torch.stack(pushed).mean(0)
                self.optimizer.step()
                self.batch, self.updated = [], torch.futures.Future()
                updated.set_result(self.weights())
        return updated


def train(server):
    torch.manual_seed(rpc.get_worker_info().id)
    model, weights, losses = nn.Linear(8, 1), server.rpc_sync().weights(), []
    for _ in range(STEPS):
        model.load_state_dict(weights)
        x = torch.randn(32, 8)
        loss = nn.functional.mse_loss(model(x)[:, 0], x @ torch.linspace(-2, 2, 8) + 1)
        weights = server.rpc_sync().push(torch.autograd.grad(loss, list(model.parameters())))
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    rpc.init_rpc(f"trainer{rank}" if rank else "server")
    if rank == 0:
        trainers = rpc.list_workers()[1:]
        server = rpc.RRef(Server(len(trainers)))
        curves = torch.futures.wait_all([rpc.rpc_async(t, train, (server,)) for t in trainers])
        print(f"loss {curves[0][0]:.4f} -> {curves[0][-1]:.4f}")
    rpc.shutdown()
