"""What a worker holds does not grow with the work done, nor with the world."""

import gc
import sys

import psutil
import pytest
import torch

from integration_tests.harness import wait_until
from integration_tests.rpc.helper import echo, holdings, init, meet, run, whoami
from torchkeel import rpc
from torchkeel.rpc._core import current


def measure():
    return holdings() | {
        "objects": sys.getallocatedblocks(),
        "rss": psutil.Process().memory_info().rss,
    }


def is_settled():
    agent = current.agent()
    gc.collect()
    return len(agent.refcounts.values()) <= 4 and not agent.training.table


def work(module, optimizer, batches):
    """Per batch: 1,000 calls, 100 RRefs that pass through a third worker, and 10 steps."""
    small, large = torch.ones(16), torch.ones(1 << 16)
    for _ in range(batches):
        for number in range(400):
            rpc.rpc_sync(1, echo, (small if number else large,))
        torch.futures.wait_all([rpc.rpc_async(1, echo, (number,)) for number in range(600)])
        values = [rpc.remote(1, echo, (small,)) for _ in range(100)]
        rpc.rpc_sync(2, echo, (values,))[-1].to_here()
        for _ in range(10):
            with rpc.autograd.context() as context_id:
                hidden = rpc.rpc_sync(2, torch.tanh, (module(small),))
                rpc.autograd.backward(context_id, [hidden.sum()])
                optimizer.step(context_id)


@pytest.mark.parametrize(
    "batches", [5, pytest.param(1000, marks=[pytest.mark.soak, pytest.mark.timeout(3000)])]
)
def test_memory_threads_and_descriptors_stay_flat(batches):
    def body(rank):
        init(rank)
        samples = []
        if rank.index == 0:
            module = rpc.RemoteModule("w1", torch.nn.Linear, (16, 16))
            optimizer = rpc.DistributedOptimizer(torch.optim.SGD, module.remote_parameters(), 0.01)
            for count in (batches // 10 + 2, batches):
                work(module, optimizer, count)
                for worker in range(3):
                    wait_until(lambda w=worker: rpc.rpc_sync(w, is_settled), "all to be freed")
                samples.append([rpc.rpc_sync(worker, measure) for worker in range(3)])
        rpc.shutdown()
        return samples

    for before, after in zip(*run(body, 3, timeout=2900)[0], strict=True):
        print(before, after)
        # Pools come and go within their sizes. One object per call, RRef or step would show.
        assert after["threads"] <= before["threads"] + 24
        assert after["descriptors"] <= before["descriptors"] + 12
        assert after["objects"] <= before["objects"] + 4000
        assert after["rss"] <= before["rss"] + (32 << 20)


@pytest.mark.parametrize("world_size", [8, pytest.param(80, marks=pytest.mark.soak)])
def test_connections_are_made_on_demand(world_size):
    def body(rank):
        before = holdings()
        init(rank)
        started = holdings()
        meet(rank, "started")
        for other in range(world_size):
            assert rpc.rpc_sync(other, whoami) == f"w{other}"
        meet(rank, "called")
        threads = holdings()["threads"] - before["threads"]
        rpc.shutdown()
        return (
            started["threads"] - before["threads"],
            started["descriptors"] - before["descriptors"],
            threads,
        )

    at_start, descriptors, after_all_to_all = zip(*run(body, world_size, timeout=280), strict=True)
    assert max(at_start) <= 3
    assert max(descriptors) <= 6
    assert max(after_all_to_all) <= 30
