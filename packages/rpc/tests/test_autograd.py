import random
import threading

import pytest
import torch
from torch import nn

from packages.rpc.tests.helper import echo, eventually
from torchkeel import rpc
from torchkeel.rpc import autograd, testing
from torchkeel.rpc._core import current
from torchkeel.rpc._training import copies

WORKERS = [f"worker{rank}" for rank in range(3)]
weights = {}
runs = []


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, label):
        ctx.label = label
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        runs.append(ctx.label)
        if callable(ctx.label):
            ctx.label()
        return gradient, None


def program(draw, depth):
    """A random function of a list of tensors, as plain data."""
    steps = []
    for _ in range(draw.randint(1, 4)):
        picks = [draw.randrange(100) for _ in range(3)]
        if depth and draw.random() < 0.7:
            how = draw.choice(["sync", "async", "remote", "relayed"])
            steps.append((how, picks, draw.choice(WORKERS), program(draw, depth - 1)))
        else:
            steps.append((draw.choice(["mix", "weight", "frozen"]), picks, draw.random(), None))
    return steps


def evaluate(steps, boxed, worker, distributed):
    values = list(boxed["tensors"])
    for how, picks, detail, inner in steps:
        a, b, c = (values[pick % len(values)] for pick in picks)
        args = (inner, {"tensors": (a, b, c)}, detail, distributed)
        if how == "mix":
            values.append(Counted.apply(torch.tanh(a * b + c), detail))
        elif how == "weight":
            values.append(torch.sin(a * weights[worker]))
        elif how == "frozen":
            with torch.no_grad():
                values.append(rpc.rpc_sync(1, torch.mul, (a, b)) if distributed else a * b)
        elif not distributed:
            values += evaluate(*args)
        elif how == "sync":
            values += rpc.rpc_sync(detail, evaluate, args)
        elif how == "async":
            values += rpc.rpc_async(detail, evaluate, args).wait()
        elif how == "remote":
            values += rpc.remote(detail, evaluate, args).to_here()
        else:
            values += rpc.rpc_sync(
                WORKERS[picks[0] % 3], rpc.remote(detail, evaluate, args).to_here
            )
    return values[-3:]


def gradients_everywhere(cluster, context_id):
    found = {}
    for name in WORKERS:
        rpc.rpc_sync(name, echo, (None,))
        with cluster.on(name):
            found |= autograd.get_gradients(context_id)
    return found


def no_context_is_left(cluster, names=WORKERS):
    for name in names:
        with cluster.on(name):
            eventually(lambda: not current.agent().training.table, f"{name} to free its contexts")


@pytest.mark.parametrize(("reorder", "seeds"), [(False, range(60)), (True, range(60, 72))])
def test_random_graphs_give_local_gradients_and_run_each_node_once(reorder, seeds):
    with testing.Cluster(3, reorder=reorder) as cluster:
        for seed in seeds:
            torch.manual_seed(seed)
            leaves = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(5)]
            weights.update(zip(WORKERS, leaves[2:], strict=True))
            steps = program(random.Random(seed), 3)

            def loss(distributed, steps=steps, leaves=leaves):
                runs.clear()
                out = evaluate(steps, {"tensors": leaves[:2]}, "worker0", distributed)
                return (out[-1] + out[0] * leaves[0]).sum()

            expected = torch.autograd.grad(loss(False), leaves, allow_unused=True)
            expected_runs = sorted(runs)
            with autograd.context() as context_id:
                autograd.backward(context_id, [loss(True)])
                found = gradients_everywhere(cluster, context_id)
            torch.testing.assert_close([found.get(leaf) for leaf in leaves], list(expected))
            assert sorted(runs) == expected_runs, seed
            assert all(leaf.grad is None for leaf in leaves)
        no_context_is_left(cluster)


def test_a_ladder_of_shared_results_is_not_exponential(cluster):
    x = torch.ones(1, dtype=torch.float64, requires_grad=True)
    runs.clear()
    with autograd.context() as context_id:
        y = x
        for step in range(30):
            y = Counted.apply(y, step)
            y = rpc.rpc_sync(1, torch.mul, (y, 0.75)) + rpc.rpc_sync(2, torch.mul, (y, 0.25))
        autograd.backward(context_id, [y.sum()])
        assert autograd.get_gradients(context_id)[x] == 1
    assert runs == list(reversed(range(30)))


def test_separate_results_of_one_call_can_have_separate_backwards(cluster):
    x = torch.tensor([2.0], requires_grad=True)
    with autograd.context() as context_id:
        a, b = rpc.rpc_sync(1, lambda t: (t * t, t.exp()), (x,))
        autograd.backward(context_id, [a.mul_(2).sum()])
        autograd.backward(context_id, [b.sum()], retain_graph=True)
        autograd.backward(context_id, [b.sum()])
        torch.testing.assert_close(autograd.get_gradients(context_id)[x], 8 + 2 * x.detach().exp())
        with pytest.raises(RuntimeError, match="second time"):
            autograd.backward(context_id, [b.sum()])


def weigh(scale, x, offset, y):
    return x * scale.local_value() + y * y + offset.local_value()


@pytest.mark.parametrize("size", [3, 20_000])
@pytest.mark.parametrize("second", [echo, torch.clone, lambda x: x.repeat_interleave(2)[::2]])
def test_tensors_and_rrefs_as_direct_arguments_give_local_gradients(cluster, size, second):
    scale, offset = rpc.remote(1, float, (3,)), rpc.remote(1, float, (5,))
    x = torch.rand(size, requires_grad=True)
    with autograd.context() as context_id:
        y = rpc.rpc_sync(1, weigh, (scale, x, offset, second(x)))
        autograd.backward(context_id, [y.square().sum()])
        found = autograd.get_gradients(context_id)[x]
    expected = x * 3 + x * x + 5
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(found, torch.autograd.grad(expected.square().sum(), x)[0])


def test_gradients_are_safe_to_change_in_place(cluster):
    a, b = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    with autograd.context() as context_id:
        autograd.backward(context_id, [((a + b) * 2).sum()])
        gradients = autograd.get_gradients(context_id)
        gradients[a].mul_(5)
        assert gradients[b].tolist() == [2, 2, 2]


def test_a_bare_parameter_carries_its_gradient_and_a_module_is_a_copy(cluster):
    model, x = nn.Linear(3, 2, bias=False), torch.rand(4, 3)
    [expected] = torch.autograd.grad(model(x).sum(), model.weight)
    with autograd.context() as context_id:
        bare = rpc.rpc_sync(1, nn.functional.linear, (x, model.weight))
        copy = rpc.remote(1, echo, ({"model": model},)).to_here()["model"]
        autograd.backward(
            context_id, [bare.sum(), rpc.rpc_sync(1, model, (x,)).sum(), copy(x).sum()]
        )
        found = autograd.get_gradients(context_id)
    torch.testing.assert_close([found[model.weight], found[copy.weight]], [expected, expected])


@pytest.mark.parametrize("optimizer_first", [False, True])
def test_a_module_is_a_copy_wherever_it_stands_and_backward_says_so_once(
    cluster, caplog, optimizer_first
):
    copies._warn.cache_clear()
    model = nn.Linear(3, 2)
    parts = [model, torch.optim.SGD(model.parameters())][:: -1 if optimizer_first else 1]
    for _ in range(2):
        with autograd.context() as context_id:
            y = rpc.rpc_sync(1, lambda parts: parts[optimizer_first](torch.ones(3)), (parts,))
            autograd.backward(context_id, [y.sum()])
            assert autograd.get_gradients(context_id) == {}
    assert caplog.text.count("the original gets no gradient") == 1


def test_local_grad_is_refused_only_if_a_path_to_its_inputs_crosses_a_call(cluster):
    x, head = torch.tensor(2.0, requires_grad=True), torch.tensor(5.0, requires_grad=True)
    with autograd.context():
        inner = x * 1
        far = rpc.rpc_sync(1, torch.pow, (inner + 0, 3))
        y = far * head + inner**2
        for wanted in (x, inner):
            with pytest.raises(rpc.RpcError, match=r"cannot follow a call to worker 'worker1'"):
                torch.autograd.grad(y, wanted)
            with pytest.raises(rpc.RpcError, match="cannot follow"):
                y.backward(inputs=[wanted])
        assert torch.autograd.grad(y, (head, far), retain_graph=True) == (8, 5)
        assert torch.autograd.grad(inner**2, x) == (4,)
    with pytest.raises(rpc.RpcError, match="detach"):
        torch.autograd.grad(y, x)


def test_a_hook_that_waits_for_dot_grad_is_refused(cluster):
    weight = nn.Parameter(torch.ones(1))
    weight.register_post_accumulate_grad_hook(lambda parameter: parameter.grad.div_(2))
    with autograd.context() as context_id, pytest.raises(rpc.RpcError, match="is accumulated"):
        autograd.backward(context_id, [weight.sum()])


def fail():
    raise ZeroDivisionError("in backward")


@pytest.mark.parametrize("hops", [1, 2])
def test_an_error_in_a_remote_backward_keeps_its_type_and_worker(cluster, hops):
    x = torch.ones(1, requires_grad=True)
    with autograd.context() as context_id:
        y = rpc.rpc_sync(2, lambda t: Counted.apply(t, fail), (x,))
        y = rpc.rpc_sync(1, torch.neg, (y,)) if hops == 2 else y
        with pytest.raises(ZeroDivisionError, match=r"(?s)in backward.*worker2"):
            autograd.backward(context_id, [y.sum()])
        autograd.backward(context_id, [rpc.rpc_sync(2, torch.neg, (x,)).sum()])
        assert autograd.get_gradients(context_id)[x] == -1
    no_context_is_left(cluster)


def die():
    current.agent().close(linger=0)


@pytest.mark.parametrize("during", [False, True])
def test_a_worker_lost_before_or_during_backward_is_named(cluster, during):
    x = torch.ones(1, requires_grad=True)
    with autograd.context() as context_id:
        y = rpc.rpc_sync(1, rpc.rpc_sync, (2, lambda t: Counted.apply(t, die), (x,)))
        if not during:
            cluster.kill("worker2")
        with pytest.raises(rpc.PeerLostError, match="worker2"):
            autograd.backward(context_id, [y.sum()])
    no_context_is_left(cluster, WORKERS[:2])


@pytest.mark.parametrize("victim", ["worker0", "worker1"])
def test_a_context_is_freed_though_its_creator_or_a_relay_dies(cluster, victim):
    with autograd.context():
        rpc.rpc_sync(1, rpc.rpc_sync, (2, torch.neg, (torch.ones(1, requires_grad=True),)))
        cluster.kill(victim)
    no_context_is_left(cluster, set(WORKERS) - {victim})


def test_calls_that_arrive_after_the_release_do_not_revive_the_context():
    with testing.Cluster(3, reorder=True) as cluster:
        futures = []
        for _ in range(50):
            with autograd.context():
                x = torch.ones(1, requires_grad=True)
                futures.append(rpc.rpc_async(1, rpc.rpc_sync, (2, torch.neg, (x,))))
        torch.futures.wait_all(futures)
        no_context_is_left(cluster)


def test_the_next_call_to_a_worker_finds_the_context_freed(cluster):
    for _ in range(20):
        with autograd.context() as context_id:
            assert rpc.rpc_sync(1, autograd.get_gradients, (context_id,)) == {}
        with pytest.raises(rpc.RpcError, match="Could not find autograd context"):
            rpc.rpc_sync(1, autograd.get_gradients, (context_id,))


@pytest.mark.parametrize("args", [(), (threading.Lock(),)], ids=["raises", "is not sent"])
def test_a_context_is_freed_though_the_next_call_fails(cluster, args):
    with autograd.context():
        rpc.rpc_sync(1, rpc.rpc_sync, (2, torch.neg, (torch.ones(1, requires_grad=True),)))
    with pytest.raises((ZeroDivisionError, TypeError)):
        rpc.rpc_sync(1, fail, args)
    no_context_is_left(cluster)


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_anomaly_mode_finds_a_nan_in_a_remote_backward(cluster):
    x = torch.tensor([-1.0], requires_grad=True)
    with torch.autograd.set_detect_anomaly(True), autograd.context() as context_id:
        y = rpc.rpc_sync(1, torch.sqrt, (x,))
        with pytest.raises(RuntimeError, match=r"(?s)Sqrt.*nan.*worker1"):
            autograd.backward(context_id, [y.sum()])


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (torch.neg, "not a scalar"),
        (torch.Tensor.tolist, "found a list"),
        (lambda x: x.sum() * 1j, "must be real"),
        (lambda x: x.detach().sum().requires_grad_(), "valid gradient function"),
    ],
)
def test_an_rref_that_is_no_loss_is_refused_as_a_root(cluster, make, complaint):
    with autograd.context() as context_id, pytest.raises(rpc.RpcError, match=complaint):
        rpc.remote(1, make, (torch.ones(2, requires_grad=True),)).backward(context_id)


def test_misuse_of_a_context_is_explained(cluster):
    x = torch.ones(1, requires_grad=True)
    with autograd.context() as closed:
        stale = rpc.rpc_sync(1, torch.neg, (x,))
    with pytest.raises(rpc.RpcError, match="Could not find autograd context"):
        autograd.get_gradients(closed)
    with pytest.raises(rpc.RpcError, match=r"use autograd\.backward"):
        stale.sum().backward()
    with autograd.context() as context_id, pytest.raises(rpc.RpcError, match="detach"):
        autograd.backward(context_id, [stale.sum()])


def test_an_rref_can_be_the_root(cluster):
    x = torch.ones(2, requires_grad=True)
    with autograd.context() as context_id:
        rpc.remote(1, torch.dot, (x, x)).backward(context_id)
        assert autograd.get_gradients(context_id)[x].tolist() == [2, 2]
