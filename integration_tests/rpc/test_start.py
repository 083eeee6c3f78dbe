"""Either every rank starts, or every rank raises, holds nothing, and can try again."""

import os
import signal
import socket
import time
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from integration_tests.harness import wait_until
from integration_tests.rpc.helper import holdings, init, meet, post, run, start, wait_for, whoami
from torchkeel import rpc

SOCKET = "torchkeel.rpc._backends.socket"
STEPS = [
    "torchkeel.rpc._registry.load",
    "torchkeel.rpc._rendezvous.key.find",
    "torchkeel.rpc._rendezvous.address.listening_host",
    f"{SOCKET}.tls.load",
    "pathlib.Path.chmod",
    f"{SOCKET}.backend.SocketBackend.address",
    "torchkeel.rpc._rendezvous.static.Round.publish",
    f"{SOCKET}.backend.SocketBackend.add_peer",
    f"{SOCKET}.backend.SocketBackend.start",
    "torchkeel.rpc._rendezvous.static.Round.commit",
]


def failure(rank, *args, **options):
    with pytest.raises(rpc.InitError) as caught:
        init(rank, *args, **options)
    return caught.value


def works(rank, *args, **options):
    init(rank, *args, **options)
    neighbour = (rank.index + 1) % rank.world_size
    assert rpc.rpc_sync(neighbour, whoami) == f"w{neighbour}"
    rpc.shutdown()


def leftovers(rank):
    return [
        path.name for path in (*rank.directory.glob("*.rendezvous"), *rank.directory.glob("tmp/*"))
    ]


def test_a_failure_at_any_step_reaches_all_and_leaves_nothing(url):
    def body(rank):
        works(rank, url=url)  # libuv keeps a few descriptors from its first use.
        meet(rank, "warm")
        before = holdings()
        for number, step in enumerate(STEPS):
            culprit = number % 3
            with mock.patch(step if rank.index == culprit else "os.getlogin") as broken:
                broken.side_effect = OSError(f"injected {number}")
                error = failure(rank, url=url)
            assert (error.rank, f"OSError: injected {number}" in str(error)) == (culprit, True), (
                error
            )
            assert f"rank {culprit} ('w{culprit}')" in str(error)
        meet(rank, "failed")
        wait_until(lambda: holdings() == before, f"a return to {before}")
        wait_until(lambda: not leftovers(rank), "the files to go")
        meet(rank, "counted")
        works(rank, url=url)

    run(body, 3)


def test_each_disagreement_is_named_on_every_rank(url):
    cases = [
        ({"backend": "sockt"}, "did you mean 'socket'"),
        ({"backend": 5}, "expected a name"),
        ({"name": "w0"}, "name 'w0' is not unique"),
        ({"name": "no spaces"}, "Worker name must match"),
        ({"index": 1, "name": "twin"}, "rank 1 is not unique"),
        ({"index": 7}, "expected 0 to 2, found 7"),
        ({"backend": "process_group"}, "backends differ"),
        ({"size": 4}, "world sizes differ"),
        ({"key": "another"}, "set TORCHKEEL_RPC_KEY"),
        ({"backend_options": {"transport": "udp"}}, "'auto' or 'tcp'"),
    ]

    def body(rank):
        for number, (options, text) in enumerate(cases):
            assert text in str(failure(rank, url=url, **(options if rank.index == 2 else {})))
            meet(rank, f"case{number}-")
        works(rank, url=url)

    run(body, 3)


def test_a_wrong_backend_name_does_not_wait_out_the_timeout_for_rank_0(tcp_url, monkeypatch):
    monkeypatch.setattr("torchkeel.rpc._rendezvous.launch.LINGER", 0.1)
    options = rpc.RpcBackendOptions(init_method=tcp_url, init_timeout=3600)
    with pytest.raises(rpc.UnknownBackendError, match="did you mean 'socket'"):
        rpc.init_rpc("w1", "sockt", 1, 2, options)


def test_a_second_rank_0_is_named_though_it_cannot_have_the_port(tcp_url):
    def body(rank):
        return str(failure(rank, url=tcp_url, index=0, name=f"w{rank.index}"))

    assert all("rank 0 is not unique" in text for text in run(body, 2))


def test_a_failure_inside_a_collective_start_ends_the_others_wait():
    def body(rank):
        target = "torchkeel.rpc._upstream.gloo_group" if rank.index == 1 else "os.getlogin"
        with mock.patch(target, side_effect=OSError("no fabric")):
            assert "no fabric" in str(failure(rank, "process_group", init_timeout=600))
        works(rank, "process_group")

    run(body, 3)


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_that_comes_after_the_failure_learns_it_and_joins_the_retry(url, culprit):
    def body(rank):
        if rank.index == 2:
            wait_for(rank, "raised0")
        error = failure(rank, "sockt" if rank.index == culprit else None, url)
        post(rank, f"raised{rank.index}")
        works(rank, url=url)
        return error.rank

    assert run(body, 3) == [culprit] * 3


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_arrives_is_named_at_the_timeout(url, absent):
    def body(rank):
        if rank.index != absent:
            meet_present = [r for r in range(3) if r != absent]
            post(rank, f"here{rank.index}")
            for other in meet_present:
                wait_for(rank, f"here{other}")
            text = str(failure(rank, url=url, init_timeout=1.5))
            assert f"rank {absent}" in text, text
        meet(rank, "failed")
        assert not leftovers(rank)
        meet(rank, "checked")
        works(rank, url=url)

    run(body, 3)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_while_starting_is_named(url, victim):
    def body(rank):
        with mock.patch(f"{SOCKET}.backend.SocketBackend.start") as step:
            if rank.index == victim:
                step.side_effect = lambda: os.kill(os.getpid(), signal.SIGKILL)
            return failure(rank, url=url, init_timeout=600).rank

    with start(body, 3) as job:
        assert job.results({0, 1, 2} - {victim}) == [victim] * 2


def test_a_short_rpc_timeout_does_not_limit_the_start():
    def body(rank):
        if rank.index == 1:
            wait_for(rank, "waiting")
        with mock.patch("torchkeel.rpc._rendezvous.launch.time") as clock:
            clock.monotonic = lambda: time.monotonic() - 100  # As if it had begun long ago.
            post(rank, "waiting")
            init(rank, rpc_timeout=1)
        rpc.shutdown()

    run(body, 2)


def test_a_frozen_store_does_not_hang_the_start(tcp_url):
    def body(rank):
        if rank.index == 0:
            store = dist.TCPStore(
                "127.0.0.1",
                int(tcp_url.rpartition(":")[2]),
                is_master=True,
                master_listen_fd=listener(tcp_url),
            )
            post(rank, "up")
            os.kill(os.getpid(), signal.SIGSTOP)
            return store.port
        wait_for(rank, "stopped")
        return str(failure(rank, url=tcp_url, init_timeout=0.5))

    with start(body, 2) as job:
        wait_until(lambda: psutil.Process(job.pids[0]).status() == "stopped", "rank 0 to stop")
        post(job, "stopped")
        assert "rank 0" in job.results([1])[0]


def listener(url):
    return socket.create_server(("127.0.0.1", int(url.rpartition(":")[2]))).detach()


def test_a_file_left_by_a_killed_job_does_not_stop_the_next(tmp_path):
    url = (tmp_path / "store").as_uri()
    with start(lambda rank: init(rank, url=url, size=2), 1):
        wait_until(
            lambda: (
                (tmp_path / "store").exists() and b"arrived/0" in (tmp_path / "store").read_bytes()
            ),
            "its record",
        )
    run(lambda rank: works(rank, url=url), 2)


def test_the_environment_gives_rank_and_master_and_only_loopback_listens(tcp_url):
    def body(rank):
        rpc.init_rpc(f"w{rank.index}")
        with pytest.raises(rpc.InitError, match="already initialized"):
            rpc.init_rpc("again")
        listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
        dist.init_process_group("gloo")  # On the same port.
        dist.barrier()
        rpc.shutdown()
        dist.destroy_process_group()
        return listening

    env = {"MASTER_ADDR": "localhost", "MASTER_PORT": tcp_url.rpartition(":")[2]}
    assert run(body, 2, env=env) == [{"127.0.0.1"}] * 2


@pytest.mark.parametrize(
    ("url", "text"),
    [
        ("env://", "MASTER_ADDR is not set"),
        ("tcp://localhost", "port"),
        ("tcp://localhost:70000", "1 to 65535"),
        ("file:///no/such/folder/store", "a folder that you can write to"),
        ("pigeon://loft", "pigeon"),
    ],
)
def test_a_bad_rendezvous_is_explained(url, text, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(rpc.InitError, match=text):
        rpc.init_rpc("w0", None, 0, 2, rpc.RpcBackendOptions(init_method=url))


def test_workers_that_torchrun_restarts_ignore_the_entries_of_the_last_attempt(tcp_url):
    port = int(tcp_url.rpartition(":")[2])
    agents_store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener(tcp_url)
    )
    env = {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}

    def on_its_own_host(rank, body):
        """It cannot see that a process is dead. Its agent has counted no restart."""
        with mock.patch("torchkeel.rpc._rendezvous.worker_record.process_space", str):
            body(rank)

    def rank_0_comes_last(rank):
        if rank.index == 0:
            wait_until(
                lambda: int(dist.TCPStore("127.0.0.1", port).add("torchkeel.rpc/tickets", 0)) > 1,
                "rank 1",
            )
        works(rank, url=tcp_url)

    with start(on_its_own_host, 2, lambda rank: init(rank, url=tcp_url, size=3), env=env):
        wait_until(lambda: sum("arrived" in key for key in agents_store.list_keys()) == 2, "both")
    run(on_its_own_host, 2, rank_0_comes_last, env=env)
