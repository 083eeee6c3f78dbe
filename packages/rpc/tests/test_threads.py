import threading

import pytest
import torch

from packages.rpc.tests.helper import echo, eventually
from torchkeel import rpc
from torchkeel.rpc import testing
from torchkeel.rpc._core import current, threads

gate = threading.Event()


@pytest.fixture
def callee():
    gate.clear()
    with testing.Cluster(2, options=rpc.RpcBackendOptions(num_worker_threads=4)) as cluster:
        with cluster.on("worker1"):
            found = current.agent().callee
        try:
            yield found
        finally:
            gate.set()


def slowly(value):
    assert gate.wait(60)
    return value


@pytest.mark.parametrize("grad", [False, True])
def test_a_callback_has_the_grad_mode_in_which_it_was_added(callee, grad):
    for _ in range(8):  # This leaves the caller's threads in the other mode.
        rpc.rpc_async(0, torch.set_grad_enabled, (not grad,)).wait()
    with torch.set_grad_enabled(grad):
        future = rpc.rpc_async(1, slowly, (None,)).then(lambda _: torch.is_grad_enabled())
    gate.set()
    assert future.wait() is grad


class Tagged(torch.Tensor):
    pass


def test_a_call_under_no_grad_costs_no_later_answer_its_gradient(callee):
    x = torch.ones(1, requires_grad=True)
    with rpc.autograd.context() as context_id:
        for _ in range(8):
            with torch.no_grad():
                rpc.rpc_async(0, int).wait()
            y = rpc.rpc_async(1, torch.neg, (x.as_subclass(Tagged),)).wait()
            rpc.autograd.backward(context_id, [y.sum() + 0 * x.sum()])
        assert rpc.autograd.get_gradients(context_id)[x] == -8


def test_calls_that_await_a_slow_constructor_add_no_threads(callee, monkeypatch):
    monkeypatch.setattr(threads, "STALL", 600)
    made = rpc.remote(1, slowly, (7,))
    eventually(lambda: any(call.func for call in callee.running()), "the constructor")
    futures = [rpc.rpc_async(1, rpc.RRef.local_value, (made,)) for _ in range(100)]
    eventually(lambda: len(callee.incoming) == 101, "the calls to arrive")
    eventually(lambda: callee._pool(0)._watching, "the pool to be full")
    assert sum(call.has_started for call in callee.running()) <= 4
    gate.set()
    assert torch.futures.wait_all(futures) == [7] * 100


def test_functions_that_never_end_delay_other_calls_only_once(callee, monkeypatch):
    monkeypatch.setattr(threads, "STALL", 0.05)
    for _ in range(4):
        rpc.remote(1, slowly, (None,))
    assert rpc.rpc_async(1, echo, (1,)).wait() == 1
    monkeypatch.setattr(threads, "STALL", 600)
    eventually(lambda: callee._pool(0)._active == 4, "the new thread to be idle")
    eventually(lambda: not callee._pool(0)._watching, "the stall to be over")
    assert rpc.rpc_async(1, echo, (2,), timeout=20).wait() == 2


def test_functions_that_meet_in_each_step_stop_waiting_for_threads(callee, monkeypatch):
    monkeypatch.setattr(threads, "STALL", 0.4)
    barrier = rpc.remote(1, threading.Barrier, (8,))

    def step():
        futures = [barrier.rpc_async(timeout=20).wait(20) for _ in range(8)]
        return sorted(torch.futures.wait_all(futures)) == list(range(8))

    eventually(lambda: step() and callee._pool(0)._size >= 8, "the limit to stay raised")
    monkeypatch.setattr(threads, "STALL", 600)
    assert step()
