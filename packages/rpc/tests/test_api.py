import asyncio
import contextvars
import gc
import json
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch

from packages.rpc.tests.helper import Box, echo, eventually, throw, whoami
from torchkeel import rpc
from torchkeel.rpc import testing
from torchkeel.rpc._core import agent, current, shutdown
from torchkeel.rpc._core.future import wait_all

variable = contextvars.ContextVar("variable", default="unset")


def test_the_public_names_are_pinned():
    names = """Backend BackendConfig DistributedOptimizer Inbox InitError Message Peer PeerLostError
        RRef RemoteModule RpcBackendOptions RpcError RpcTimeoutError TensorPipeRpcBackendOptions
        UnknownBackendError WorkerInfo autograd functions get_rpc_timeout get_worker_info init_rpc
        is_backend_registered list_backends list_workers patch_torch register_backend remote
        rpc_async rpc_sync shutdown testing"""
    assert rpc.__all__ == names.split()
    assert all(getattr(rpc, name) is not None for name in rpc.__all__)
    assert rpc.autograd.__all__ == ["backward", "context", "get_gradients"]
    assert rpc.testing.__all__ == ["CheckResult", "Cluster", "check_backend"]


def test_errors_are_runtime_errors_that_survive_pickle():
    lost = pickle.loads(pickle.dumps(rpc.PeerLostError("gone", "ps")))
    unknown = pickle.loads(pickle.dumps(rpc.UnknownBackendError("no", 3)))
    late = pickle.loads(pickle.dumps(rpc.RpcTimeoutError("late")))
    assert (str(lost), lost.worker, str(unknown), unknown.rank) == ("gone", "ps", "no", 3)
    assert isinstance(late, TimeoutError)
    assert all(isinstance(e, rpc.RpcError) for e in (lost, unknown, late))
    assert issubclass(rpc.RpcError, RuntimeError)


def test_a_worker_is_found_by_name_rank_or_info(cluster):
    for to in ("worker2", 2, np.int64(2), rpc.get_worker_info("worker2")):
        assert rpc.rpc_sync(to, whoami) == "worker2"
    with pytest.raises(rpc.RpcError, match="did you mean 'worker1'"):
        rpc.rpc_sync("wroker1", whoami)


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ({"func": None}, TypeError, "callable"),
        ({"args": torch.ones(2)}, TypeError, r"args=\(x,\)"),
        ({"timeout": -2}, ValueError, "0 or more"),
        ({"timeout": float("nan")}, ValueError, "0 or more"),
        ({"timeout": "1"}, TypeError, "seconds"),
        ({"args": (threading.Lock(),)}, TypeError, "pickle"),
    ],
)
@pytest.mark.parametrize("call", ["rpc_sync", "rpc_async", "remote"])
def test_bad_arguments_raise_at_the_call(cluster, call, arguments, kind, text):
    with pytest.raises(kind, match=text):
        getattr(rpc, call)(1, **{"func": echo, **arguments})


def test_lambdas_closures_and_operators_can_be_called(cluster):
    weight = torch.ones(100_000)
    assert rpc.rpc_sync(1, lambda x: (weight * x).sum().item(), (2,)) == 200_000
    assert rpc.rpc_sync(1, torch.ops.aten.add.Tensor, (torch.ones(1), torch.ones(1))) == 2


class Odd(Exception):
    def __init__(self, code, *, detail):
        super().__init__(code)
        self.code, self.detail, self.lock = code, detail, threading.Lock()


def raise_odd():
    raise Odd(7, detail=torch.ones(2))


def test_an_exception_keeps_its_type_and_attributes_though_one_cannot_travel(cluster):
    with pytest.raises(Odd, match=r"(?s)worker 'worker1'.*in raise_odd") as caught:
        rpc.rpc_sync(1, raise_odd)
    assert (caught.value.args, caught.value.detail.tolist()) == ((7,), [1, 1])


@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        ValueError("a", "b"),
        FileNotFoundError(2, "missing", "/a"),
        TimeoutError("the function's own"),
        ConnectionResetError("the function's own"),
        ModuleNotFoundError("no module", name="m"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        ExceptionGroup("several", [KeyError(1)]),
        json.JSONDecodeError("bad", "{", 1),
    ],
    ids=repr,
)
def test_an_exception_keeps_its_type_over_two_hops_and_is_a_runtime_error_as_in_torch(
    cluster, error
):
    with pytest.raises(type(error), match=r"(?s)'worker1'.*'worker2'") as caught:
        rpc.rpc_sync(1, rpc.rpc_sync, (2, throw, (error,)))
    assert isinstance(caught.value, RuntimeError) == (type(error) is not ValueError)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), type(error))
    for name in ("errno", "filename", "name", "value", "reason", "message"):
        assert getattr(caught.value, name, None) == getattr(error, name, None)
    assert isinstance(error, ExceptionGroup) or caught.value.args == error.args
    assert len(rpc.list_workers()) == 3


def test_a_remote_stop_iteration_ends_no_loop(cluster):
    fetches = (
        lambda error: rpc.rpc_sync(1, throw, (error,)),
        lambda error: rpc.rpc_async(1, throw, (error,)).wait(),
        lambda error: rpc.remote(1, throw, (error,)).to_here(),
        lambda error: rpc.remote(0, throw, (error,)).local_value(),
    )
    for fetch in fetches:
        with pytest.raises(RuntimeError, match=r"StopIteration\(3\)"):
            list(map(fetch, [StopIteration(3)]))


def test_system_exit_ends_neither_worker(cluster):
    with pytest.raises(rpc.RpcError, match="SystemExit"):
        rpc.rpc_sync(1, throw, (SystemExit(1),))
    assert rpc.rpc_sync(1, whoami) == "worker1"


def test_a_result_that_cannot_travel_is_an_error_for_the_caller(cluster):
    with pytest.raises(TypeError, match="pickle"):
        rpc.rpc_async(1, threading.Lock).wait()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_is_refused_by_name(cluster):
    with pytest.raises(rpc.RpcError, match="TorchScript is out of scope"):
        rpc.rpc_sync(1, torch.jit.script(echo), (torch.ones(1),))


def test_futures_work_with_torchs_collectors_and_asyncio(cluster):
    good, bad = rpc.rpc_async(1, echo, (1,)), rpc.rpc_async(1, throw, (KeyError("k"),))
    assert [f.wait() for f in torch.futures.collect_all([good]).wait()] == [1]
    for waits in (lambda: torch.futures.wait_all([good, bad]), bad.then(lambda f: f.wait()).wait):
        with pytest.raises(KeyError, match="worker1"):
            waits()

    async def main():
        with pytest.raises(KeyError):
            await rpc.rpc_async(1, throw, (KeyError("k"),))
        return await asyncio.gather(*(rpc.rpc_async(2, echo, (n,)) for n in range(3)))

    assert asyncio.run(main()) == [0, 1, 2]


def test_a_chain_of_callbacks_may_be_longer_than_the_stack(cluster):
    box = rpc.remote(1, Box)
    future = box.rpc_async().wait(0)
    for _ in range(3000):
        future = future.then(lambda done: done.wait() + 1)
    box.rpc_sync().open()
    assert future.wait() == 3000


def test_callbacks_may_all_block_on_calls(cluster):
    futures = [rpc.rpc_async(1, echo, (n,)) for n in range(30)]
    chained = [f.then(lambda done: rpc.rpc_async(2, echo, (done.wait(),)).wait()) for f in futures]
    assert torch.futures.wait_all(chained) == list(range(30))


def test_a_callback_runs_in_the_context_where_it_was_added(cluster):
    box = rpc.remote(1, Box)
    future = box.rpc_async().wait()
    token = variable.set("at then")
    chained = future.then(lambda _: (variable.get(), whoami()))
    variable.reset(token)
    box.rpc_sync().open()
    assert chained.wait() == ("at then", "worker0")


def dirty():
    found = variable.get(), torch.is_grad_enabled()
    variable.set("leaked")
    torch.set_grad_enabled(False)
    return found


def test_nothing_leaks_from_one_served_call_to_the_next(cluster):
    assert {rpc.rpc_sync(1, dirty) for _ in range(20)} == {("unset", True)}


def test_a_failed_future_does_not_keep_the_frame_that_waited(cluster):
    def wait_and_fail():
        local = Box()
        future = rpc.rpc_async(1, throw, (KeyError(),))
        with pytest.raises(KeyError):
            future.wait()
        return weakref.ref(local)

    local = wait_and_fail()
    gc.collect()
    assert local() is None


def test_an_error_that_nobody_looks_at_is_logged(cluster, caplog):
    rpc.rpc_async(1, throw, (KeyError("forgotten future"),))
    rpc.remote(1, throw, (KeyError("forgotten rref"),))
    eventually(lambda: "forgotten future" in caplog.text, "the future's warning")
    eventually(lambda: "forgotten rref" in caplog.text, "the RRef's warning")


@rpc.functions.async_execution
def when_all_have_come(box, count):
    future = torch.futures.Future()
    waiting = box.local_value().content
    waiting.append(future)
    if len(waiting) == count:
        for other in waiting:
            other.set_result(threading.active_count())
    return future


def test_async_execution_holds_no_thread(cluster):
    box = rpc.remote(1, Box, ([],))
    futures = [rpc.rpc_async(1, when_all_have_come, (box, 500)) for _ in range(500)]
    assert max(torch.futures.wait_all(futures)) < 250


def test_a_short_timeout_is_not_held_up_by_a_long_one(cluster):
    box = rpc.remote(1, Box)
    slow = box.rpc_async(timeout=600).wait("done")
    with pytest.raises(rpc.RpcTimeoutError, match=r"'worker1' \(rank 1\).*0.05 s.*wait"):
        box.rpc_async(timeout=0.05).wait().wait()
    late = rpc.remote(1, lambda: box.local_value().wait(), timeout=0.05)
    with pytest.raises(rpc.RpcTimeoutError):
        late.to_here(timeout=0)
    box.rpc_sync().open()
    assert slow.wait() == "done"


def relay(box, hops):
    if hops == 0:
        box.rpc_async().put("arrived")
    else:
        rpc.rpc_async(hops % 3, whoami).then(
            lambda _: rpc.rpc_async(hops % 3, relay, (box, hops - 1))
        )


def test_shutdown_waits_for_calls_that_calls_and_callbacks_start():
    with testing.Cluster(3, reorder=True):
        rpc.rpc_async(1, relay, (rpc.RRef(box := Box()), 15))
    assert box.content == "arrived"


def test_shutdown_names_the_worker_that_it_waits_for(cluster):
    with pytest.raises(rpc.RpcError, match="would wait for itself"):
        rpc.rpc_sync(1, rpc.shutdown)
    with pytest.raises(rpc.RpcTimeoutError, match=r"worker 'worker1' \(rank 1\), worker 'worker2'"):
        rpc.shutdown(timeout=0.05)
    with pytest.raises(rpc.RpcError, match="not been initialized"):
        rpc.get_worker_info()


def test_shutdown_waits_for_a_function_whose_call_timed_out(monkeypatch):
    monkeypatch.setattr(agent, "_LINGER", 0)
    with testing.Cluster(2) as cluster:
        with cluster.on("worker1"):
            reference = rpc.RRef(box := Box())
            with pytest.raises(rpc.RpcTimeoutError):
                rpc.rpc_sync(1, wait_and_finish, (reference,), timeout=0.01)
        threading.Timer(0.3, box.open).start()
    assert box.content == "finished"


def wait_and_finish(box):
    box.local_value().put(box.local_value().wait("finished"))


def test_shutdown_names_a_function_that_it_cannot_wait_for(monkeypatch):
    monkeypatch.setattr(shutdown, "MIN_PATIENCE", 0)
    monkeypatch.setattr(agent, "_LINGER", 0)
    with testing.Cluster(1, options=rpc.RpcBackendOptions(rpc_timeout=0.05)):
        box = Box()
        with pytest.raises(rpc.RpcTimeoutError):
            rpc.rpc_sync(0, wait_and_finish, (rpc.RRef(box),))
        eventually(lambda: any(c.func for c in current.agent().callee.running()), "it to start")
        with pytest.raises(rpc.RpcTimeoutError, match="still ran wait_and_finish, called by"):
            rpc.shutdown()
        box.open()


def test_a_cluster_leaves_no_thread():
    before = set(threading.enumerate())
    with testing.Cluster(["a", "b"], delay=0.001) as cluster, cluster.on("b"):
        assert rpc.rpc_sync("a", rpc.rpc_sync, ("b", whoami)) == "b"
    eventually(lambda: set(threading.enumerate()) <= before, "the threads to end")


def test_a_frozen_worker_is_given_up_and_stays_so():
    options = rpc.RpcBackendOptions(heartbeat_timeout=1)
    with testing.Cluster(2, options=options) as cluster:
        cluster.freeze("worker1")
        with pytest.raises(rpc.PeerLostError, match="sent nothing for 1 s"):
            rpc.rpc_sync(1, whoami)
        cluster.thaw("worker1")
        assert [worker.name for worker in rpc.list_workers()] == ["worker0"]
        with cluster.on("worker1"), pytest.raises(rpc.PeerLostError):
            rpc.rpc_sync(0, whoami)


def test_a_newcomer_takes_a_dead_workers_name_but_not_its_rrefs():
    with testing.Cluster(3, dynamic=True, reorder=True) as cluster:
        old = rpc.remote("worker1", Box, (1,))
        assert old.rpc_sync().get() == 1
        with pytest.raises(rpc.InitError, match="'worker1' is not unique"):
            cluster.add("worker1")
        cluster.kill("worker1")
        cluster.add("worker1")
        assert rpc.rpc_sync("worker2", rpc.rpc_sync, ("worker1", whoami)) == "worker1"
        for use in (old.to_here, lambda: rpc.rpc_sync("worker1", rpc.RRef.local_value, (old,))):
            with pytest.raises(rpc.PeerLostError, match="worker1"):
                use()
        assert [worker.id for worker in rpc.list_workers()] == [0, 1, 2]


def test_a_device_map_applies_to_arguments_and_in_reverse_to_results():
    options = rpc.RpcBackendOptions(device_maps={"b": {"cpu": "meta"}, "c": {"meta": "cpu"}})
    options.set_device_map("d", {"cpu": 99})
    with testing.Cluster(["w", "b", "c", "d"], options=options):
        assert rpc.rpc_sync("b", getattr, (torch.ones(1), "is_meta"))
        assert rpc.rpc_sync("c", torch.ones, (1,)).is_meta
        with pytest.raises(rpc.RpcError, match="meant for cuda:99"):
            rpc.rpc_sync("d", echo, (torch.ones(1),))


class Unreadable:
    def __reduce__(self):
        return next, (iter(()),)


def test_a_stop_iteration_while_an_answer_is_read_ends_no_loop(cluster):
    for call in (rpc.rpc_sync, lambda *args: rpc.rpc_async(*args).wait()):
        with pytest.raises(RuntimeError, match="unpickling the answer of worker 'worker1'"):
            call(1, Unreadable)


def test_wait_all_mixes_torchs_futures_with_ours_and_raises_the_first_error_at_once(cluster):
    theirs = torch.futures.Future()
    ours = rpc.rpc_async(1, echo, (1,))
    ours.then(lambda _: theirs.set_result(2))
    assert wait_all([ours, theirs]) == [1, 2]
    with pytest.raises(KeyError):
        wait_all([torch.futures.Future(), rpc.rpc_async(1, {}.pop, (0,))])
