import contextlib
import copy
import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from torchkeel import rpc
from torchkeel.rpc import autograd
from torchkeel.rpc._core import endpoint

WORKERS = [f"worker{rank}" for rank in range(3)]
optimizers = importlib.import_module("torch.optim.optimizer")


def seeded(kind):
    torch.manual_seed(0)
    return nn.Embedding(4, 3, sparse=kind is torch.optim.SparseAdam)


OPTIMIZERS = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and torch.optim.Optimizer in kind.__mro__[1:]
]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_every_optimizer_steps_as_it_does_locally(cluster, kind):
    settings = {"lr": 0.1} | ({"max_iter": 1} if kind is torch.optim.LBFGS else {})
    local, far = seeded(kind), rpc.RemoteModule("worker1/cpu", seeded, (kind,))
    ours = rpc.DistributedOptimizer(kind, far.remote_parameters(), **settings)
    theirs, rows = kind(local.parameters(), **settings), torch.tensor([0, 2, 2])
    for _ in range(3):
        with autograd.context() as context_id:
            autograd.backward(context_id, [far(rows).sin().sum()])
            ours.step(context_id)
        theirs.zero_grad()
        loss = local(rows).sin().sum()
        loss.backward()
        theirs.step(loss.detach)
    torch.testing.assert_close(far.remote_parameters()[0].to_here(), local.weight)


def test_a_sparse_parameter_steps_as_it_does_locally(cluster):
    mine, reference = (nn.Parameter(torch.eye(2).to_sparse()) for _ in range(2))
    ours = rpc.DistributedOptimizer(torch.optim.SGD, [rpc.RRef(mine)], lr=0.1)
    theirs = torch.optim.SGD([reference], lr=0.1)
    for _ in range(2):
        with autograd.context() as context_id:
            autograd.backward(context_id, [torch.sparse.mm(mine, torch.ones(2, 2)).sum()])
            ours.step(context_id)
        theirs.zero_grad()
        torch.sparse.mm(reference, torch.ones(2, 2)).sum().backward()
        theirs.step()
    torch.testing.assert_close(mine.to_dense(), reference.to_dense())


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("on_all", [False, True])
def test_an_optimizers_hooks_run(cluster, when, on_all):
    seen, weight = [], nn.Parameter(torch.ones(1))

    def make(parameters):
        made = torch.optim.SGD(parameters, lr=1)
        register = getattr(made, f"register_step_{when}_hook")
        if on_all:
            register = getattr(optimizers, f"register_optimizer_step_{when}_hook")
        hooks.enter_context(register(lambda *_: seen.append(weight.item())))
        return made

    with contextlib.ExitStack() as hooks, autograd.context() as context_id:
        optimizer = rpc.DistributedOptimizer(make, [rpc.RRef(weight)])
        autograd.backward(context_id, [weight.sum()])
        optimizer.step(context_id)
    assert seen == [1 if when == "pre" else 0]


def test_a_scheduler_sees_the_steps(cluster, recwarn):
    schedulers, weight = [], nn.Parameter(torch.ones(1))

    def make(parameters):
        made = torch.optim.SGD(parameters, lr=1)
        schedulers.append(torch.optim.lr_scheduler.ExponentialLR(made, 0.5))
        return made

    optimizer = rpc.DistributedOptimizer(make, [rpc.RRef(weight)])
    for _ in range(2):
        with autograd.context() as context_id:
            autograd.backward(context_id, [weight.sum()])
            optimizer.step(context_id)
        schedulers[0].step()
    assert weight.item() == -0.5
    assert not [warning for warning in recwarn if "scheduler" in str(warning.message)]


def test_an_optimizers_state_and_learning_rate_can_be_read_and_set(cluster):
    far, near = rpc.RemoteModule("worker1", nn.Linear, (1, 1)), nn.Parameter(torch.ones(1))
    parameters = [rpc.RRef(near), *far.remote_parameters()]
    first, second = (
        rpc.DistributedOptimizer(torch.optim.SGD, parameters, lr=1, momentum=0.5) for _ in range(2)
    )

    def step(optimizer):
        with autograd.context() as context_id:
            autograd.backward(context_id, [near.sum() + far(torch.ones(1)).sum()])
            optimizer.step(context_id)

    step(first)
    first.set_lr(2)
    state = first.state_dict()
    assert state["worker1"]["state"][0]["momentum_buffer"] == 1
    second.load_state_dict(state)
    assert second.get_lr() == {"worker0": [2], "worker1": [2]}
    step(second)
    assert near.item() == 1 - 1 - 2 * 1.5
    assert state["worker0"]["state"][0]["momentum_buffer"] == 1
    with pytest.raises(ValueError, match=r"expected the states of the workers \['worker0', 'work"):
        second.load_state_dict({"worker1": state["worker1"]})


def test_an_optimizer_of_another_worker_is_refused(cluster):
    far = rpc.RemoteModule("worker1", nn.Linear, (1, 1))
    optimizer = rpc.DistributedOptimizer(torch.optim.SGD, far.remote_parameters(), lr=1)
    refused = pytest.raises(rpc.RpcError, match="pass it in a call")
    with cluster.on("worker2"), autograd.context() as context_id, refused:
        optimizer.step(context_id)


def test_lbfgs_that_would_need_a_closure_is_refused(cluster):
    with pytest.raises(ValueError, match="max_iter=1"):
        rpc.DistributedOptimizer(torch.optim.LBFGS, [rpc.RRef(nn.Parameter(torch.ones(1)))])


def test_concurrent_trainers_lose_no_update_and_fail_no_backward(cluster):
    far = rpc.RemoteModule("rank:2", nn.Linear, (1, 1), {"bias": False, "dtype": torch.float64})
    [weight] = far.remote_parameters()
    start, all_forwards_done = weight.to_here().item(), threading.Barrier(4)

    def train(scale):
        optimizer = rpc.DistributedOptimizer(torch.optim.SGD, [weight], lr=1)
        for _ in range(15):
            with autograd.context() as context_id:
                x = torch.full((1, 1), scale, dtype=torch.float64, requires_grad=True)
                loss = far.forward_async(x).wait().sum()
                all_forwards_done.wait(60)
                autograd.backward(context_id, [loss])
                optimizer.step(context_id)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, [1, 2, 3, 4]))
    assert weight.to_here().item() == pytest.approx(start - 150)


def test_a_lone_trainers_backward_through_stepped_weights_raises(cluster, monkeypatch):
    far = rpc.RemoteModule("rank:2", nn.Linear, (1, 1))
    optimizer = rpc.DistributedOptimizer(torch.optim.SGD, far.remote_parameters(), lr=1)
    monkeypatch.setattr(endpoint, "_NOTE_DELAY", 60)
    with autograd.context():  # Its release stays with the relay, and is no other trainer.
        rpc.rpc_sync(1, far, (torch.ones(1, 1),))
    with autograd.context() as context_id:
        first, stale = (far(torch.ones(1, 1, requires_grad=True)).sum() for _ in range(2))
        autograd.backward(context_id, [first])
        optimizer.step(context_id)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            autograd.backward(context_id, [stale])


def test_a_step_skips_owners_that_the_context_did_not_reach(cluster):
    used, idle = (rpc.RemoteModule(name, nn.Linear, (1, 1)) for name in WORKERS[1:])
    parameters = used.remote_parameters() + idle.remote_parameters()
    before = [p.to_here() for p in parameters]
    optimizer = rpc.DistributedOptimizer(torch.optim.SGD, parameters, lr=1, weight_decay=1)
    with autograd.context() as context_id:
        autograd.backward(context_id, [used(torch.ones(1)).sum()])
        optimizer.step(context_id)
    same = [torch.equal(p.to_here(), old) for p, old in zip(parameters, before, strict=True)]
    assert same == [False, False, True, True]


def test_a_remote_module_nests_travels_and_follows_the_mode(cluster):
    model = nn.Sequential(rpc.RemoteModule("worker1", nn.Dropout, (1.0,)), nn.Linear(2, 2))
    assert len(list(model.parameters())) == 2
    assert rpc.rpc_sync(2, model[0], (torch.ones(2),)).tolist() == [0, 0]
    assert copy.deepcopy(model).eval()[0](torch.ones(2)).tolist() == [1, 1]
    for skipping in (model.state_dict, model.requires_grad_, model.double, model.share_memory):
        with pytest.raises(ValueError, match="get_module_rref"):
            skipping()
    with pytest.raises(ValueError, match="remote_parameters"):
        model[0].parameters()
    with pytest.raises(ValueError, match="NAME/DEVICE"):
        rpc.RemoteModule("worker1/gpu", nn.ReLU)
    with pytest.raises(rpc.RpcError, match="TorchScript"):
        rpc.RemoteModule("worker1", nn.ReLU, _module_interface_cls=object)


def test_a_module_that_a_worker_already_has_can_be_wrapped(cluster):
    layer, x = rpc.remote(1, nn.Linear, (2, 1)), torch.ones(2)
    far = rpc.RemoteModule.init_from_module_rref("worker1/cpu", layer)
    assert far(x) == layer.to_here()(x)
    assert "on='worker1'" in repr(far)
