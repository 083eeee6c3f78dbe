"""Paused peers, backlogs, and workers that run out of memory, threads or descriptors."""

import os
import resource
import signal
import threading
import time
from unittest import mock

import psutil
import pytest
import torch

from integration_tests.harness import wait_until
from integration_tests.rpc.helper import (
    echo,
    init,
    open_dedicated_connection,
    pid,
    post,
    run,
    start,
    stop,
    wait_for,
    whoami,
)
from torchkeel import rpc
from torchkeel.rpc._core import current

ROUTES = {
    "unix": (None, {}),
    "tcp": (None, {"transport": "tcp"}),
    "process_group": ("process_group", {}),
}
SLOW_GLOO = pytest.param("process_group", marks=pytest.mark.soak)
routes = pytest.mark.parametrize(
    "route", ["unix", pytest.param("tcp", marks=pytest.mark.soak), SLOW_GLOO]
)
MIB = 1 << 20
ran = []


def from_rank_0(calls, route="unix", **options):
    def body(rank):
        init(rank, ROUTES[route][0], backend_options=ROUTES[route][1], **options)
        if rank.index == 0:
            calls(rank)
            assert len(rpc.list_workers()) == len(rpc.rpc_sync(1, rpc.list_workers)) == 2
        rpc.shutdown()

    run(body, 2)


def note(label, *payload):
    ran.append(label)


def labels():
    return ran


def resident(process=None):
    return psutil.Process(process).memory_info().rss


@routes
def test_calls_to_a_paused_peer_are_bounded_and_those_never_sent_never_run(route):
    def calls(rank):
        other, tensor, kept = rpc.rpc_sync(1, pid), torch.ones(MIB), rpc.RRef("kept")
        stop(other)
        before, unsent = resident(), set()
        for label in range(60):
            call = rpc.rpc_sync if label % 2 else lambda *a, **k: rpc.rpc_async(*a, **k).wait()
            with pytest.raises(rpc.RpcTimeoutError) as caught:
                call(1, note, (label, tensor, kept), timeout=0.005)
            if "never sent" in str(caught.value):
                unsent.add(label)
        never_made = rpc.remote(1, note, ("remote", tensor), timeout=0.005)
        with pytest.raises(rpc.RpcTimeoutError, match="never sent"):
            never_made.to_here(timeout=0)
        assert resident() - before < 120 * MIB
        os.kill(other, signal.SIGCONT)
        sent = set(range(60)) - unsent
        wait_until(lambda: set(rpc.rpc_sync(1, labels)) >= sent, "the sent calls to run")
        assert (set(rpc.rpc_sync(1, labels)), len(sent) <= 17) == (sent, True)
        with pytest.raises(rpc.RpcTimeoutError, match="before it was sent"):
            rpc.rpc_sync(1, rpc.RRef.local_value, (never_made,))
        del kept, caught
        wait_until(lambda: not current.agent().refcounts._kept, "the unsent RRefs to be freed")

    from_rank_0(calls, route)


def test_a_caller_waits_for_a_slow_callee_and_calls_that_await_each_other_still_arrive():
    def calls(rank):
        tensor, barrier = torch.ones(MIB), rpc.remote(1, threading.Barrier, (24,))
        futures = [
            rpc.rpc_async(1, lambda b, _: b.local_value().wait(), (barrier, tensor))
            for _ in range(24)
        ]
        assert sorted(torch.futures.wait_all(futures)) == list(range(24))
        before = resident(other := rpc.rpc_sync(1, pid))
        futures = [rpc.rpc_async(1, lambda _: time.sleep(0.1), (tensor,)) for _ in range(120)]
        assert resident(other) - before < 280 * MIB
        assert sum(future.done() for future in futures) >= 120 - 24 - 17
        torch.futures.wait_all(futures)

    from_rank_0(calls, num_worker_threads=24)


def test_answers_for_a_paused_caller_are_bounded():
    def body(rank):
        init(rank, num_worker_threads=2)
        if rank.index == 0:
            futures = [rpc.rpc_async(1, large_answer, (rank,)) for _ in range(70)]
            assert sum(len(future.wait()) for future in futures) == 70 * MIB
        else:
            other, callee = rpc.rpc_sync(0, pid), current.agent().callee
            wait_until(lambda: len(callee.incoming) == 70, "all calls to arrive")
            stop(other)
            post(rank, "stopped")
            wait_until(lambda: callee._accounts, "the first call to start")
            account = next(iter(callee._accounts.values()))
            wait_until(lambda: len(account._held) == len(callee.incoming), "calls to be held")
            assert len(ran) < 60
            os.kill(other, signal.SIGCONT)
        rpc.shutdown()

    run(body, 2)


def large_answer(rank):
    wait_for(rank, "stopped")
    ran.append(None)
    return torch.ones(MIB)


def calls_back():
    rpc.rpc_sync(0, time.sleep, (0.005,))
    return threading.active_count()


def test_a_backlog_of_nested_calls_adds_no_threads():
    def calls(rank):
        futures = [
            rpc.rpc_async(1, calls_back).then(
                lambda done: (rpc.rpc_sync(1, calls_back), done.wait())
            )
            for _ in range(200)
        ]
        assert max(map(max, torch.futures.wait_all(futures))) < 60
        assert threading.active_count() < 60

    from_rank_0(calls, num_worker_threads=4)


def leave_free(size):
    limit = psutil.Process().memory_info().vms + size if size else resource.RLIM_INFINITY
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))


@routes
def test_a_message_that_does_not_fit_fails_its_call_alone(route):
    def calls(rank):
        if route != "process_group":
            open_dedicated_connection(1)
        large, larger = torch.empty(25 * MIB), torch.empty(40 * MIB)
        there = rpc.remote(1, torch.empty, (25 * MIB,))
        there.rpc_sync().numel()
        attempts = [
            (1, lambda: rpc.rpc_sync(1, len, (large,))),
            (1, lambda: rpc.remote(1, len, (bytes(100 * MIB),)).to_here()),
            (1, lambda: there.rpc_async().detach().wait()),
            (0, there.to_here),
            (0, lambda: rpc.rpc_async(1, len, (larger,)).wait()),
        ]
        for short, attempt in attempts:
            rpc.rpc_sync(short, leave_free, (60 * MIB,))
            with pytest.raises(MemoryError, match=f"'w{short}'.*out of memory"):
                attempt()
            rpc.rpc_sync(short, leave_free, (0,))

    from_rank_0(calls, route)


def use_up_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs shared memory")
def test_a_callee_without_descriptors_says_so():
    def calls(rank):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        rpc.rpc_async(1, use_up_descriptors).wait()
        with pytest.raises(rpc.RpcError, match=r"'w1'.*out of file descriptors"):
            rpc.rpc_async(1, len, (torch.ones(MIB),)).wait()
        rpc.rpc_async(1, resource.setrlimit, (resource.RLIMIT_NOFILE, limits)).wait()

    from_rank_0(calls)


def bounce(depth):
    return depth and rpc.rpc_sync(depth % 2, bounce, (depth - 1,))


@pytest.mark.parametrize("route", ["unix", SLOW_GLOO])
def test_without_new_threads_calls_take_turns_or_fail_with_the_cause(route):
    def body(rank):
        init(rank, ROUTES[route][0])
        refusal = RuntimeError("can't start new thread")
        with mock.patch("threading.Thread.start", side_effect=refusal):
            post(rank, f"short{rank.index}")
            wait_for(rank, f"short{1 - rank.index}")
            if rank.index == 0:
                assert [rpc.rpc_sync(1, echo, (n,)) for n in range(30)] == list(range(30))
                futures = [rpc.rpc_async(1, time.sleep, (0.01,)).then(echo) for _ in range(20)]
                torch.futures.wait_all(futures)
                with pytest.raises(rpc.RpcError, match=r"cannot start a thread.*can't start new"):
                    bounce(41)
                assert rpc.rpc_sync(1, whoami) == "w1"
            rpc.shutdown()

    run(body, 2)


def test_a_gloo_peer_that_dies_in_mid_reply_is_noticed():
    def body(rank):
        init(rank, "process_group", heartbeat_timeout=0)
        if rank.index == 0:
            other, before = rpc.rpc_sync(1, pid), resident()
            future = rpc.rpc_async(1, torch.ones, (40 * MIB,), timeout=0)
            while resident() - before < 20 * MIB:
                time.sleep(0.001)
            os.kill(other, signal.SIGKILL)
            try:
                assert len(future.wait()) == 40 * MIB  # The reply was quicker than the kill.
            except rpc.PeerLostError as error:
                assert error.worker == "w1"  # noqa: PT017
        rpc.shutdown()
        assert not [t for t in threading.enumerate() if t.name.endswith("gloo")]

    with start(body, 2) as job:
        job.results([0])
