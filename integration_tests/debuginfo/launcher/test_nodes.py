"""Several agents, each with a folder of its own."""

import contextlib
import os
import shutil
import signal
import subprocess

import pytest

from integration_tests.debuginfo.launcher.helper import (
    events,
    free_port,
    kinds,
    named,
    results,
    start,
)
from integration_tests.harness import wait_until
from packages.debuginfo.tests.helper import status

HANG = "fault=time.sleep(3600)"
faults = pytest.mark.faults


@pytest.fixture
def nodes(tmp_path):
    with contextlib.ExitStack() as stack:
        port = free_port()

        def launch(count, *options, script, faulty=None, static=False, places=None):
            places = places or [([], "127.0.0.1", {})] * count
            agents = []
            for index, (prefix, address, env) in enumerate(places):
                meeting = [
                    f"--master-addr={places[0][1]}",
                    f"--master-port={port}",
                    f"--node-rank={index}",
                ]
                if not static:
                    meeting = [
                        "--rdzv-backend=c10d",
                        f"--rdzv-endpoint={places[0][1]}:{port}",
                        "--rdzv-id=job",
                    ]
                    meeting += [
                        f"--rdzv-conf=is_host={int(not index)},last_call_timeout=15",
                        f"--local-addr={address}",
                    ]
                more = {"records": f"node{index}", "prefix": prefix}
                more["env"] = {"FAULTY": str(index == faulty), **env}
                agents.append(
                    stack.enter_context(start(tmp_path, *meeting, *options, script=script, **more))
                )
            return agents

        yield launch


def struck(folder, attempt=0):
    return int((folder / f"struck-{attempt}").read_text())


def test_all_nodes_tell_the_same_verdict_and_restart_together(tmp_path, nodes):
    agents = nodes(
        2, "--nnodes=2", "--max-restarts=1", "--stall-timeout=3", script=[HANG], faulty=1
    )
    for index, agent in enumerate(agents):
        agent.wait(280)
        assert f"suspect: rank {struck(tmp_path)}" in agent.stderr
        assert kinds(tmp_path / f"node{index}") == ["start", "stall", "restart", "start", "finish"]
        assert named(tmp_path / f"node{index}", "stall") == [[(struck(tmp_path), "own-code")]]
    assert results(tmp_path) == [{"attempt": 1, "world_size": 2, "stale": False}] * 2


@faults
def test_static_nodes_restart_after_a_crash_on_one_and_end_with_its_error(tmp_path, nodes):
    script = ["fault=fail()", "times=2"]
    for agent in nodes(2, "--nnodes=2", "--max-restarts=1", script=script, faulty=1, static=True):
        assert agent.wait(280, check=False).returncode == 1
        assert agent.stderr.splitlines()[-1].endswith("ValueError: unreadable shard")
    assert named(tmp_path / "node0", "failure") == [[(1, "exception")]] * 2


@faults
@pytest.mark.parametrize("faulty", [0, 2], ids=["the store's host", "another"])
def test_a_node_that_held_the_culprit_twice_leaves(tmp_path, nodes, faulty):
    options = ["--nnodes=2:3", "--max-restarts=5", "--stall-timeout=2"]
    agents = nodes(3, *options, script=[HANG, "times=9"], faulty=faulty)
    assert [agent.wait(280).returncode for agent in agents] == [0, 0, 0]
    assert results(tmp_path) == [{"attempt": 2, "world_size": 2, "stale": False}] * 2
    assert "this node has left the job" in agents[faulty].stderr


def wait_for_a_step(folder):
    wait_until(lambda: any(p["steps"] for p in status(folder)["processes"]), "a step", 200)
    return status(folder)["processes"][0]["rank"]


@faults
def test_a_node_that_vanishes_is_named_and_the_others_go_on_also_if_it_judged(tmp_path, nodes):
    script = ["steps=100000", "until=stop"]
    agents = nodes(3, "--nnodes=2:3", "--max-restarts=1", script=script)
    ranks = [wait_for_a_step(tmp_path / f"node{index}") for index in range(3)]
    victim = min((1, 2), key=ranks.__getitem__)
    os.kill(agents[victim].process.pid, signal.SIGKILL)
    wait_until(lambda: "restart" in kinds(tmp_path / "node0"), "the restart", 100)
    (tmp_path / "stop").touch()
    agents[0].wait(200)
    for index in (0, 3 - victim):
        assert named(tmp_path / f"node{index}", "failure") == [[(ranks[victim], "killed")]]
    assert [result["world_size"] for result in results(tmp_path)] == [2, 2]


@faults
@pytest.mark.parametrize("static", [False, True])
def test_when_the_stores_host_vanishes_the_others_name_it_and_end(tmp_path, nodes, static):
    agents = nodes(
        2, "--nnodes=2", "--max-restarts=3", script=["steps=100000", "until=never"], static=static
    )
    rank = wait_for_a_step(tmp_path / "node0")
    os.kill(agents[0].process.pid, signal.SIGKILL)
    assert agents[1].wait(120, check=False).returncode == 1
    assert f"rank {rank} on" in agents[1].stderr.splitlines()[-1]
    assert named(tmp_path / "node1", "failure") == [[(rank, "killed")]]


@faults
def test_a_node_that_joins_costs_no_restart(tmp_path):
    meeting = ["--nnodes=1:2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    meeting += ["--rdzv-id=job", "--local-addr=127.0.0.1"]
    script = ["steps=100000", "until=stop"]
    with start(
        tmp_path, *meeting, "--rdzv-conf=is_host=1,last_call_timeout=1", script=script
    ) as first:
        wait_for_a_step(tmp_path / "records")
        with start(
            tmp_path, *meeting, "--rdzv-conf=is_host=0,last_call_timeout=20", script=script
        ) as second:
            wait_until(lambda: events(tmp_path / "records")[-1].get("nodes") == 2, "the node", 200)
            (tmp_path / "stop").touch()
            first.wait(), second.wait()
    assert [result["world_size"] for result in results(tmp_path)] == [2, 2]
    assert kinds(tmp_path / "records")[-3:] == ["restart", "start", "finish"]


@faults
def test_a_node_that_slept_through_a_restart_blames_nobody_and_joins_again(tmp_path):
    meeting = ["--nnodes=1:3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    meeting += ["--rdzv-id=job", "--local-addr=127.0.0.1"]

    def node(is_host):
        conf = f"--rdzv-conf=is_host={is_host},last_call_timeout=5"
        return start(tmp_path, *meeting, conf, script=["steps=100000", "until=stop"])

    def wait_for_a_start_on(nodes):
        known = len(events(tmp_path / "records"))
        news = lambda: events(tmp_path / "records")[known:]  # noqa: E731
        wait_until(lambda: any(event.get("nodes") == nodes for event in news()), "a start", 200)

    with node(1) as host, node(0) as sleeper:
        wait_for_a_start_on(2)
        sleeper.process.send_signal(signal.SIGSTOP)
        with node(0) as newcomer:
            wait_for_a_start_on(2)
            sleeper.process.send_signal(signal.SIGCONT)
            wait_for_a_start_on(3)
            (tmp_path / "stop").touch()
            host.wait(), sleeper.wait(), newcomer.wait()
    assert "failure" not in kinds(tmp_path / "records")
    assert [result["world_size"] for result in results(tmp_path)] == [3, 3, 3]


@pytest.fixture
def hosts():
    """Two network namespaces with a wire between them, and a function that cuts it."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    names = [f"keel{os.getpid()}{side}" for side in "ab"]

    def ip(*arguments):
        subprocess.run(["ip", *arguments], check=True, timeout=30)

    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for index, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{index + 1}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        env = {"GLOO_SOCKET_IFNAME": "wire"}
        places = [
            (["ip", "netns", "exec", name], f"192.0.2.{n + 1}", env) for n, name in enumerate(names)
        ]
        yield places, lambda: ip("-n", names[1], "link", "set", "wire", "down")


@faults
def test_across_a_network_a_hang_is_named_on_both_hosts(tmp_path, hosts, nodes):
    options = ["--nnodes=2", "--max-restarts=1", "--stall-timeout=3"]
    for index, agent in enumerate(nodes(2, *options, script=[HANG], faulty=1, places=hosts[0])):
        agent.wait(280)
        assert named(tmp_path / f"node{index}", "stall") == [[(struck(tmp_path), "own-code")]]


@faults
def test_a_host_that_drops_off_the_network_is_named_and_the_job_goes_on(tmp_path, hosts, nodes):
    places, cut = hosts
    script = ["steps=100000", "until=stop"]
    agents = nodes(2, "--nnodes=1:2", "--max-restarts=1", script=script, places=places)
    rank = wait_for_a_step(tmp_path / "node1")
    cut()
    wait_until(lambda: "restart" in kinds(tmp_path / "node0"), "the restart", 100)
    (tmp_path / "stop").touch()
    agents[0].wait(200)
    (*_, stall) = (event for event in events(tmp_path / "node0") if event["event"] == "stall")
    assert [(s["rank"], "vanished" in s["reason"]) for s in stall["suspects"]] == [(rank, True)]
    assert results(tmp_path)[0]["world_size"] == 1
