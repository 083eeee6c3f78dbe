"""What distributed autograd cannot do is refused, and the nearest thing that it can do works."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from packages.rpc.tests.helper import echo
from torchkeel import rpc
from torchkeel.rpc import autograd

pytestmark = pytest.mark.usefixtures("cluster")


def gradient(make_loss, leaf):
    with autograd.context() as context_id:
        autograd.backward(context_id, [make_loss().sum()])
        return autograd.get_gradients(context_id).get(leaf)


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_a_hook_on_the_accumulating_node_is_refused_until_it_is_removed(register):
    weight = nn.Parameter(torch.ones(1))
    node = torch.autograd.graph.get_gradient_edge(weight).node
    hook = getattr(node, register)(lambda *_: None)
    with hook, pytest.raises(rpc.RpcError, match="is accumulated"):
        gradient(lambda: rpc.rpc_sync(1, torch.neg, (weight,)), weight)
    assert gradient(lambda: rpc.rpc_sync(1, torch.neg, (weight,)), weight) == -1


def checkpointed_call(x):
    def noisy(v):
        return rpc.rpc_sync(2, nn.functional.dropout, (v,)).square()

    return checkpoint(noisy, x, use_reentrant=False)


@pytest.mark.parametrize("where", [0, 1])
def test_a_call_that_checkpointing_would_repeat_is_refused(where):
    x = torch.ones(4, requires_grad=True)
    with pytest.raises(rpc.RpcError, match="move the call out of the checkpointed"):
        gradient(lambda: rpc.rpc_sync(where, checkpointed_call, (x,)), x)


def test_checkpointing_between_calls_works_unless_it_is_reentrant():
    x, seen = torch.rand(4, requires_grad=True), []

    def loss(reentrant):
        y = checkpoint(torch.sin, rpc.rpc_sync(1, torch.exp, (x,)), use_reentrant=reentrant)
        y.register_hook(lambda _: seen.append(rpc.rpc_sync(2, echo, ("a hook may call",))))
        return y

    [expected] = torch.autograd.grad(x.exp().sin().sum(), x)
    torch.testing.assert_close(gradient(lambda: loss(False), x), expected)
    assert seen == ["a hook may call"]
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        gradient(lambda: loss(True), x)


def test_a_second_derivative_is_right_within_a_worker_and_refused_across_workers():
    def slope(v):
        return torch.autograd.grad(v**3, v, create_graph=True)[0]

    x = torch.tensor(2.0, requires_grad=True)
    assert gradient(lambda: rpc.rpc_sync(1, slope, (x,)), x) == 12
    with autograd.context(), pytest.raises(rpc.RpcError, match="cannot follow a call"):
        torch.autograd.grad(rpc.rpc_sync(1, torch.pow, (x, 3)) + x, x, create_graph=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("function", [echo, torch.neg], ids=["fast serializer", "pickle"])
def test_a_tensor_that_a_transform_tracks_is_refused(function):
    def call(v):
        return rpc.rpc_sync(1, function, (v,)).sum()

    x = torch.ones(2)
    for transform in (torch.func.grad, torch.func.vmap):
        with autograd.context(), pytest.raises(rpc.RpcError, match=r"torch\.func and forward"):
            transform(call)(x)
    with forward_ad.dual_level():
        assert call(x) == function(x).sum()
        with pytest.raises(rpc.RpcError, match="forward-mode AD cannot follow"):
            call(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("shape", [(2,), (8192, 2)])
def test_a_tensor_is_received_under_vmap_but_refused_under_grad(shape):
    def scale(v):
        return (v * rpc.rpc_sync(1, torch.ones, (shape,))).mean()

    with pytest.raises(rpc.RpcError, match="make the call before the transform"):
        torch.func.grad(scale)(torch.ones(2))
    assert torch.func.vmap(scale)(torch.ones(3, 2)).tolist() == [1, 1, 1]


class Unregistered(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = {"weights": [nn.Parameter(torch.ones(1))]}

    def forward(self):
        return self.hidden["weights"][0] * 2


def test_a_parameter_that_a_module_keeps_in_a_list_is_part_of_the_copy():
    model = Unregistered()
    [weight] = model.hidden["weights"]
    assert gradient(lambda: rpc.rpc_sync(1, model) + weight, weight) == 1


@pytest.mark.parametrize("copy_is", ["fetched", "sent", "frozen", "beside the original"])
def test_a_step_is_refused_if_a_copy_got_the_gradients_in_place_of_the_original(copy_is):
    far, near, x = rpc.RemoteModule("worker1", nn.Linear, (1, 1)), nn.Linear(1, 1), torch.ones(1)
    parameters = [*far.remote_parameters(), *map(rpc.RRef, near.parameters())]
    optimizer, before = rpc.DistributedOptimizer(torch.optim.SGD, parameters, lr=1), near(x).item()
    with autograd.context() as context_id:
        copy = far.get_module_rref().to_here().requires_grad_(copy_is != "frozen")
        loss = rpc.rpc_sync(2, near, (x,)) if copy_is == "sent" else copy(x) + near(x)
        loss = loss + far(x) if copy_is == "beside the original" else loss
        autograd.backward(context_id, [loss.sum()])
        if copy_is in ("fetched", "sent"):
            with pytest.raises(rpc.RpcError, match=r"copy got the gradients.*RemoteModule"):
                optimizer.step(context_id)
        else:
            optimizer.step(context_id)
            assert near(x).item() == pytest.approx(before - 2, abs=1e-5)
