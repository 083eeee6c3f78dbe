"""Values on torch's own threads."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from torchkeel.debuginfo import (
    Key,
    NonFiniteError,
    current,
    install,
    instrument,
    push,
    scope,
)
from torchkeel.debuginfo._doctor.paths import backward_on_a_device_thread, prepare_device

LAYER = Key("paths.layer", int)


def in_backward(look=lambda: dict(current())):
    found = []
    backward_on_a_device_thread(lambda: found.append((threading.get_ident(), look())))
    assert found[0][0] != threading.get_ident()
    return found[0][1]


def test_a_device_thread_sees_each_callers_values_and_keeps_none(ranks):
    def nested():
        found = []
        with torch.enable_grad(), scope(inner=True):
            x = torch.ones(1, requires_grad=True)
            x.register_hook(lambda _: found.append(dict(current())))
            x.sum().backward()
        return found[0], dict(current())

    def push_and_fail():
        push(LAYER, 1)
        raise KeyError

    def body(rank):
        prepare_device()
        with scope(step=1):
            assert in_backward(nested) == ({"step": 1, "inner": True}, {"step": 1})
            with contextlib.suppress(KeyError):
                in_backward(push_and_fail)
        with scope(step=2):
            assert in_backward() == {"step": 2}
        assert in_backward() == {}

    ranks.run(body, 1, process_group=False)


@pytest.mark.parametrize("installed", [False, True])
def test_requests_that_share_a_device_thread_never_see_each_other(ranks, installed):
    async def request(number):
        with scope(request=number) if number % 4 else contextlib.nullcontext():
            found = set()
            for _ in range(5):
                await asyncio.sleep(0)
                found.add(in_backward().get("request"))
                found.add((await asyncio.to_thread(in_backward)).get("request"))
            return found

    async def serve():
        return await asyncio.gather(*map(request, range(24)))

    def body(rank):
        prepare_device()
        with install() if installed else contextlib.nullcontext(), ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda _: asyncio.run(serve()), range(3)))

    for results in ranks.run(body, 1, process_group=False)[0]:
        for number, found in enumerate(results):
            own = number if number % 4 else None
            assert found == {own} if installed else found <= {own, None}


def test_the_backward_pass_of_real_operators_sees_its_callers_values(ranks):
    def body(rank):
        seen, caller = [], threading.get_ident()

        def look(gradient):
            seen.append((dict(current()), threading.get_ident() != caller))

        layer = torch.nn.Linear(2, 2).to(rank.device)
        for values in ({"step": 0}, {"step": 1}, {}):
            with scope(phase="forward"):
                output = layer(torch.ones(2, device=rank.device))
                output.register_hook(look)
            with scope(**values) if values else contextlib.nullcontext():
                output.square().sum().backward()
        return seen

    elsewhere = ranks.device_type == "cuda"  # Autograd has a thread for each GPU.
    expected = [({"step": 0}, elsewhere), ({"step": 1}, elsewhere), ({}, elsewhere)]
    assert ranks.run(body, 1, process_group=False) == [expected]


def test_ddp_hooks_and_their_futures_see_the_step(ranks):
    def body(rank):
        seen = []

        def hook(state, bucket):
            seen.append(current()["step"])
            future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
            return future.then(lambda done: (seen.append(current()["step"]), done.value()[0])[1])

        model = DistributedDataParallel(torch.nn.Linear(2, 2).to(rank.device))
        model.register_comm_hook(None, hook)
        with install():
            for step in range(3):
                with scope(step=step):
                    model(torch.ones(2, device=rank.device)).sum().backward()
        return seen

    assert ranks.run(body, 2) == [[0, 0, 1, 1, 2, 2]] * 2


def test_under_ddp_the_rank_that_made_the_nan_names_it(ranks):
    class Root(torch.nn.Module):
        def forward(self, x):
            return (x * self.scale).abs().sqrt()

    def body(rank):
        layers = torch.nn.Sequential(torch.nn.Linear(2, 2), Root()).to(rank.device)
        model = DistributedDataParallel(layers)
        instrument(model)
        for step in range(3):
            layers[1].scale = 0 if (rank.index, step) == (1, 2) else 1
            try:
                with scope(step=step):
                    model(torch.ones(2, device=rank.device)).sum().backward()
            except NonFiniteError as error:
                return error.module, error.phase, error.step, error.rank
        return None

    with ranks.start(body, 2) as job:
        assert job.outcomes([1])[0].value == ("module.1", "backward", 2, 1)
