"""A learner whose actors are killed and replaced while it trains, in a dynamic group.

python actor_learner.py
"""

import multiprocessing
import tempfile
import threading

import torch
from torch import nn

from torchkeel import rpc

DOORS = 4
finished = threading.Event()


def play(policy):
    """One of four doors is hinted at, and choosing it pays 1."""
    right = torch.randint(DOORS, (64,))
    hints = nn.functional.one_hot(right, DOORS).float()
    with torch.no_grad():
        chosen = torch.distributions.Categorical(logits=policy(hints)).sample()
    return hints, chosen, (chosen == right).float()


def finish():
    finished.set()


def actor(rank, options):
    rpc.init_rpc(f"actor{rank}", rank=rank, rpc_backend_options=options)
    finished.wait(timeout=600)
    rpc.shutdown()


def learn(options):
    def start(rank):
        process = multiprocessing.get_context("spawn").Process(target=actor, args=(rank, options))
        process.start()
        return process

    rpc.init_rpc("learner", rank=0, rpc_backend_options=options)
    processes = {rank: start(rank) for rank in (1, 2)}
    policy = nn.Linear(DOORS, DOORS)
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.1)
    misses, replaced = [], 0
    while len(misses) < 60:
        actors = rpc.list_workers()[1:]
        if len(actors) < 2 and len(misses) in (0, 59):  # Begin and end with both.
            finished.wait(0.05)
            continue
        if len(misses) == 20:
            processes[1].kill()
            processes[1].join()
            processes[1], replaced = start(1), replaced + 1
        episodes = []
        for future in [rpc.rpc_async(worker, play, (policy,)) for worker in actors]:
            try:
                episodes.append(future.wait())
            except rpc.PeerLostError as error:
                print(f"going on without {error.worker}")
        hints, chosen, rewards = map(torch.cat, zip(*episodes, strict=True))
        likelihood = torch.distributions.Categorical(logits=policy(hints)).log_prob(chosen)
        optimizer.zero_grad()
        (-likelihood * (rewards - rewards.mean())).mean().backward()
        optimizer.step()
        misses.append(1 - rewards.mean().item())
    for worker in rpc.list_workers()[1:]:
        rpc.rpc_sync(worker, finish)
    for process in processes.values():
        process.join()
    rpc.shutdown()
    print(f"{replaced} actor replaced; loss {misses[0]:.4f} -> {misses[-1]:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        learn(rpc.RpcBackendOptions(init_method=f"file://{folder}/store"))
