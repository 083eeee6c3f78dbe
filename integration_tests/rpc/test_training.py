import contextlib
import copy
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel

from integration_tests.rpc.helper import init, run, start
from torchkeel import rpc
from torchkeel.rpc import autograd


class Model(nn.Module):
    def __init__(self, branches):
        super().__init__()
        torch.manual_seed(0)
        self.rows, self.dense = nn.Embedding(5, 3, sparse=not branches), nn.Linear(3, 3)
        self.sometimes = nn.ModuleList(nn.Linear(3, 3) for _ in range(branches))

    def forward(self, x, index):
        y = self.dense(x) * self.rows(torch.tensor([index]))
        return self.sometimes[0](y) if self.sometimes and index else y


def test_ddp_gives_the_gradients_in_a_context_that_it_gives_outside():
    def body(rank, settings):
        x = torch.full((2, 3), rank.index + 1.0, requires_grad=True)
        branches = 2 if settings.get("find_unused_parameters") else 0
        ours, theirs = (DistributedDataParallel(Model(branches), **settings) for _ in range(2))
        for _ in range(2):
            theirs.zero_grad()
            with autograd.context() as context_id:
                for sync in (False, True):
                    with contextlib.nullcontext() if sync else ours.no_sync():
                        y = ours(rpc.rpc_sync(1 - rank.index, torch.sin, (x,)), rank.index)
                        autograd.backward(context_id, [y.square().sum()])
                found = autograd.get_gradients(context_id)
            for sync in (False, True):
                with contextlib.nullcontext() if sync else theirs.no_sync():
                    theirs(x.sin(), rank.index).square().sum().backward()
            for mine, reference in zip(ours.parameters(), theirs.parameters(), strict=True):
                assert mine.grad is None
                assert (mine in found) == (reference.grad is not None)
                if mine in found:
                    torch.testing.assert_close(found[mine].to_dense(), reference.grad.to_dense())

    def each(rank):
        before = {**vars(DistributedDataParallel), **vars(torch.autograd)}
        init(rank)
        for settings in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}):
            body(rank, settings)
        rpc.shutdown()
        assert before.items() <= {**vars(DistributedDataParallel), **vars(torch.autograd)}.items()

    run(each, 2, process_group=True)


def clip(state, bucket):
    flat = bucket.buffer().clamp_(-1, 1).div_(2)
    return dist.all_reduce(flat, async_op=True).get_future().then(lambda done: done.value()[0])


def wrapped(how):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    if how == "replicate":
        return replicate(module)
    model = DistributedDataParallel(module, static_graph=how == "static graph")
    if how in HOOKS:
        model.register_comm_hook(None, HOOKS[how])
    return copy.deepcopy(model) if how == "copied" else model


CPU = torch.device("cpu")
HOOKS = {"clipping hook": clip, "fp16 hook": default_hooks.fp16_compress_hook}
REDUCERS = [*HOOKS, "static graph", "join", "replicate", "copied"]


def check_tensor_parallel(rank):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 2)), torch.ones(1, 2)
    reference = copy.deepcopy(model)
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    optimizer = rpc.DistributedOptimizer(torch.optim.SGD, map(rpc.RRef, model.parameters()), lr=1)
    with autograd.context() as context_id:
        autograd.backward(context_id, [model(x).square().sum()])
        optimizer.step(context_id)
    reference(x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), theirs - theirs.grad)


def test_every_reducer_trains_in_a_context_as_it_does_outside():
    def train(rank, how, in_context):
        model = wrapped(how)
        with model.join() if how == "join" else contextlib.nullcontext():
            for step in range(3 + (rank.index if how == "join" else 0)):
                x = torch.full((1, 3), 10.0 * rank.index + step, requires_grad=True)
                if in_context:
                    with autograd.context() as context_id:
                        y = model(rpc.rpc_sync(1 - rank.index, torch.neg, (x,)))
                        autograd.backward(context_id, [y.sum()])
                        gradients = autograd.get_gradients(context_id)
                    assert x.grad is None
                else:
                    model.zero_grad()
                    model(-x).sum().backward()
                    gradients = {p: p.grad for p in (x, *model.parameters())}
                for parameter in model.parameters():
                    parameter.data -= 0.01 * gradients[parameter]
        return [gradients[x], *model.parameters()]

    def body(rank):
        init(rank)
        for how in REDUCERS:
            torch.testing.assert_close(train(rank, how, True), train(rank, how, False), msg=how)
        check_tensor_parallel(rank)
        delayed = nn.Linear(2, 2)
        refused = {
            "FSDP": fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,))),
            "delay_all_reduce": DistributedDataParallel(
                delayed,
                delay_all_reduce_named_params=[("bias", delayed.bias)],
                param_to_hook_all_reduce=delayed.weight,
            ),
        }
        first_version = [
            ("FSDP", FullyShardedDataParallel(nn.Linear(2, 2), device_id=CPU, use_orig_params=own))
            for own in (False, True)
        ]
        for name, model in [*refused.items(), *first_version]:
            with autograd.context() as context_id, pytest.raises(rpc.RpcError, match=name):
                autograd.backward(context_id, [model(torch.ones(2)).sum()])
        rpc.shutdown()

    run(body, 2, process_group=True)


def dies_in_backward(tensor):
    result = tensor * 2
    result.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    return result


@pytest.mark.parametrize("backend", ["socket", "process_group"])
def test_a_worker_killed_in_backward_is_named_and_the_rest_train_on(backend):
    def body(rank):
        init(rank, backend, rpc_timeout=0)
        if rank.index == 0:
            x = torch.ones(1, requires_grad=True)
            with autograd.context() as context_id:
                y = rpc.rpc_sync(1, rpc.rpc_sync, (2, dies_in_backward, (x,)))
                with pytest.raises(rpc.PeerLostError, match="'w2'"):
                    autograd.backward(context_id, [y.sum()])
            with autograd.context() as context_id:
                autograd.backward(context_id, [rpc.rpc_sync(1, torch.neg, (x,)).sum()])
                assert autograd.get_gradients(context_id)[x] == -1
        rpc.shutdown()

    with start(body, 3) as job:
        job.results([0, 1])


def test_tensors_and_gradients_stay_on_their_devices(ranks):
    def body(rank):
        devices = [None, None]
        torch.distributed.all_gather_object(devices, rank.device)
        other = 1 - rank.index
        init(rank, device_maps={f"w{other}": {rank.device: devices[other]}})
        x = torch.ones(100_000, device=rank.device, requires_grad=True)
        assert rpc.rpc_sync(other, getattr, (x, "device")) == devices[other]
        with autograd.context() as context_id:
            y = rpc.rpc_sync(other, torch.mul, (x, 3))
            autograd.backward(context_id, [y.sum()])
            assert y.device == rank.device
            assert torch.equal(autograd.get_gradients(context_id)[x], y)
        rpc.shutdown()

    ranks.run(body, 2)
