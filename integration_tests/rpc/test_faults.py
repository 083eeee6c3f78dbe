"""Real processes that are killed and stopped. The conformance suite has the basic cases."""

import ctypes
import os
import signal
import sys
import threading
import time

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

transports = pytest.mark.parametrize("transport", ["auto", "tcp"])


def signal_self(number):
    signal.raise_signal(number)


@pytest.mark.parametrize(("victim", "transport"), [(0, "auto"), (2, "tcp")])
def test_a_kill_fails_every_kind_of_wait_and_shutdown_returns(victim, transport, tcp_url):
    def body(rank):
        init(rank, url=tcp_url, backend_options={"transport": transport})
        if rank.index == 1:
            open_dedicated_connection(victim)
            value = rpc.remote(victim, time.sleep, (600,), timeout=0)
            future = rpc.rpc_async(victim, time.sleep, (600,), timeout=0)
            waits = [
                lambda: rpc.rpc_sync(victim, signal_self, (signal.SIGKILL,), timeout=0),
                future.wait,
                value.to_here,
                lambda: rpc.rpc_async(victim, whoami).wait(),
                lambda: rpc.rpc_sync(2 - victim, rpc.rpc_sync, (victim, whoami)),
            ]
            for wait in waits:
                with pytest.raises(rpc.PeerLostError, match=rf"'w{victim}' \(rank {victim}\)"):
                    wait()
        rpc.shutdown()

    with start(body, 3) as job:
        job.results({0, 1, 2} - {victim})


def test_a_forked_child_does_not_hide_its_parents_death():
    def fork_and_die():
        if os.fork() == 0:
            with pytest.raises(rpc.RpcError, match="not been initialized"):
                rpc.get_worker_info()
            time.sleep(600)
        signal_self(signal.SIGKILL)

    def body(rank):
        init(rank, heartbeat_timeout=0)
        if rank.index == 0:
            open_dedicated_connection(1)
            with pytest.raises(rpc.PeerLostError):
                rpc.rpc_sync(1, fork_and_die, timeout=0)
        rpc.shutdown()

    with start(body, 2) as job:
        job.results([0])


@transports
def test_a_stopped_peer_blocks_no_sender_and_gets_the_values_of_the_time(transport):
    def body(rank):
        init(rank, backend_options={"transport": transport})
        if rank.index == 0:
            open_dedicated_connection(1)
            stop(other := rpc.rpc_sync(1, pid))
            tensor, futures = torch.zeros(1 << 18), []
            for _ in range(40):  # More than there are segments.
                futures.append(rpc.rpc_async(1, torch.mean, (tensor,)))
                tensor += 1
            with pytest.raises(rpc.RpcTimeoutError):
                rpc.rpc_sync(1, echo, (torch.ones(1 << 23),), timeout=0.2)
            os.kill(other, signal.SIGCONT)
            assert [future.wait().item() for future in futures] == list(range(40))
            assert [rpc.rpc_sync(1, echo, (n,)) for n in range(20)] == list(range(20))
        rpc.shutdown()

    run(body, 2)


def test_a_frozen_leader_is_given_up_and_learns_so_when_it_thaws():
    def body(rank):
        init(rank, heartbeat_timeout=2)
        if rank.index == 0:
            wait_for(rank, "done1")
            with pytest.raises(rpc.PeerLostError):
                rpc.rpc_sync(1, whoami)
        elif rank.index == 1:
            open_dedicated_connection(0)
            with pytest.raises(rpc.PeerLostError, match="frozen or cut off"):
                rpc.rpc_sync(0, signal_self, (signal.SIGSTOP,), timeout=0)
        rpc.shutdown()
        post(rank, f"done{rank.index}")

    with start(body, 3) as job:
        job.results([1, 2])
        job.send_signal(0, signal.SIGCONT)
        job.results([0])


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)
    return "awake"


def test_a_held_gil_is_tolerated_by_the_peer_and_blames_no_peer():
    def body(rank):
        # Rank 1 holds it for longer than its own limit, and than a handshake may take.
        init(rank, heartbeat_timeout=[60, 2][rank.index])
        if rank.index == 1:
            future = rpc.rpc_async(0, whoami)
            hold_the_gil(3)
            assert future.wait() == "w0"
            post(rank, "done")
        wait_for(rank, "done")
        assert len(rpc.list_workers()) == 2
        rpc.shutdown()

    run(body, 2)


def test_ctrl_c_interrupts_a_wait_and_the_next_call_gets_its_own_answer():
    def body(rank):
        init(rank)
        if rank.index == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            open_dedicated_connection(1)

            def interrupt(process, flag):
                os.kill(process, signal.SIGINT)
                wait_for(rank, flag)
                return "late"

            for flag, call in (("a", rpc.rpc_sync), ("b", lambda *a: rpc.rpc_async(*a).wait())):
                with pytest.raises(KeyboardInterrupt):
                    call(1, interrupt, (pid(), flag))
                post(rank, flag)
                assert [rpc.rpc_sync(1, echo, (n,)) for n in range(10)] == list(range(10))
        rpc.shutdown()

    run(body, 2)


def test_more_blocked_callers_than_connections_or_threads_all_get_through():
    def body(rank):
        init(rank, num_worker_threads=16)
        if rank.index == 0:
            barrier, order = rpc.remote(1, threading.Barrier, (24,)), []
            threads = [
                threading.Thread(target=lambda: order.append(barrier.rpc_sync().wait()))
                for _ in range(24)
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            assert sorted(order) == list(range(24))
        rpc.shutdown()

    run(body, 2)


@transports
def test_memory_is_not_recycled_under_a_view_a_forked_child_or_after_shutdown(transport):
    def body(rank):
        init(rank, backend_options={"transport": transport})
        views = []
        if rank.index == 0:
            inherited = rpc.rpc_sync(1, torch.full, ((1 << 16,), -1.0))
            if (child := os.fork()) == 0:
                wait_for(rank, "overwritten")
                os._exit(int(inherited[5] != -1))
            del inherited
            views = [rpc.rpc_sync(1, torch.full, ((1 << 16,), n))[5:7].numpy() for n in range(150)]
            post(rank, "overwritten")
            assert os.waitpid(child, 0)[1] == 0
        rpc.shutdown()
        return [view[0] for view in views]

    assert run(body, 2)[0] == list(range(150))


def test_a_forked_child_and_its_parent_each_have_their_own_received_tensor():
    def fork_and_change(rank, tensor, flag):
        if (child := os.fork()) == 0:
            tensor.numpy()[:10] = 2
            wait_for(rank, flag)
            os._exit(int(tensor.numpy()[-1] != 1))
        tensor.numpy()[-1] = 3
        post(rank, flag)
        return os.waitpid(child, 0)[1], tensor[0].item()

    def body(rank):
        init(rank)
        first, second = (rpc.rpc_sync(1 - rank.index, torch.ones, (1 << 18,)) for _ in range(2))
        assert fork_and_change(rank, first, f"running{rank.index}") == (0, 1)
        third = rpc.rpc_sync(1 - rank.index, torch.ones, (1 << 18,))
        rpc.shutdown()
        for number, tensor in enumerate((second, third)):
            assert fork_and_change(rank, tensor, f"after{rank.index}{number}") == (0, 1)

    run(body, 2)


def test_a_function_that_the_callee_lacks_is_explained():
    def body(rank):
        if rank.index == 1:
            del sys.modules[__name__].hold_the_gil
        init(rank)
        if rank.index == 0:
            for args in ((0,), ([0],)):
                with pytest.raises(rpc.RpcError, match="define it on both workers"):
                    rpc.rpc_sync(1, hold_the_gil, args)
        rpc.shutdown()

    run(body, 2)


def names():
    return [worker.name for worker in rpc.list_workers()]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_newcomer_replaces_a_killed_worker_even_the_stores_host(url, victim):
    def body(rank):
        if rank.index == 3:
            wait_for(rank, "killed")
        init(rank, url=url, index=victim if rank.index == 3 else None, size=None)
        if rank.index == 2:
            wait_until(lambda: len(names()) == 3, "the first three")
            old = rpc.remote(victim, pid)
            os.kill(old.to_here(), signal.SIGKILL)
            wait_until(lambda: f"w{victim}" not in names(), "the loss")
            post(rank, "killed")
            wait_until(lambda: names() == ["w0", "w1", "w2"], "the newcomer")
            assert rpc.rpc_sync(victim, rpc.rpc_sync, (2, whoami)) == "w2"
            wait_until(lambda: len(rpc.rpc_sync(victim, names)) == 3, "it to know all")
            with pytest.raises(rpc.PeerLostError):
                old.to_here()
            post(rank, "done")
        wait_for(rank, "done")
        rpc.shutdown()

    with start(body, 4) as job:
        job.results({0, 1, 2, 3} - {victim})


def test_of_workers_that_race_for_a_name_one_gets_it():
    def body(rank):
        try:
            init(rank, name="only", size=None)
        except rpc.InitError as error:
            assert "not unique" in str(error)  # noqa: PT017
            post(rank, f"decided{rank.index}")
            return False
        post(rank, f"decided{rank.index}")
        for index in range(4):
            wait_for(rank, f"decided{index}")
        rpc.shutdown()
        return True

    assert sorted(run(body, 4)) == [False, False, False, True]
