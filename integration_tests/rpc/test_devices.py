"""CUDA tensors between two workers that share one GPU. The CPU case keeps the body in order."""

import contextlib

import pytest
import torch
from torch import nn

from integration_tests.harness import lease_gpus
from integration_tests.rpc.helper import init, run
from torchkeel import rpc


def doubled(tensor):
    return str(tensor.device), tensor * 2


@contextlib.contextmanager
def busy_side_stream(device):
    """What is queued inside is still pending when Python gets to the next line."""
    if device == "cpu":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        yield


def check_calls(device):
    for size in (3, 1 << 20):
        tensor = torch.zeros(size, device=device)
        with busy_side_stream(device):
            future = rpc.rpc_async(1, doubled, (tensor.add_(1),))
            tensor.add_(1)
        there, back = future.wait()
        assert (there, str(back.device)) == (device, device)
        assert torch.equal(back.cpu(), torch.full((size,), 2.0))


def check_gradients(device):
    layer = rpc.RemoteModule(f"w1/{device}", nn.Linear, (4, 2))
    local = layer.get_module_rref().to_here()
    inputs = torch.rand(3, 4, device=device, requires_grad=True)
    local(inputs * 2).square().sum().backward()
    optimizer = rpc.DistributedOptimizer(torch.optim.SGD, layer.remote_parameters(), lr=1)
    with rpc.autograd.context() as context_id:
        outputs = layer(rpc.rpc_sync(1, doubled, (inputs,))[1])
        rpc.autograd.backward(context_id, [outputs.square().sum()])
        torch.testing.assert_close(rpc.autograd.get_gradients(context_id)[inputs], inputs.grad)
        optimizer.step(context_id)
    stepped = layer.get_module_rref().to_here().weight
    torch.testing.assert_close(stepped, local.weight - local.weight.grad)


def body(rank, device):
    init(rank, device_maps={"w0": {"cpu": device}})
    if rank.index == 0:
        check_calls(device)
        check_gradients(device)
    else:
        there, back = rpc.rpc_sync(0, doubled, (torch.ones(2),))
        assert (there, str(back.device), back.tolist()) == (device, "cpu", [2, 2])
    rpc.shutdown()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_tensors_and_gradients_keep_their_device_and_wait_for_their_stream(device):
    with contextlib.nullcontext([]) if device == "cpu" else lease_gpus(1) as card:
        run(body, 2, device, gpus=card * 2)
