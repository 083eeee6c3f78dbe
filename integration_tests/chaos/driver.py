"""Play the cluster: start nodes under torchkeel-run and strike them, but restart no worker."""

import contextlib
import json
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from integration_tests.chaos import witness
from integration_tests.chaos.oracle import SAMPLES, read_lines
from integration_tests.debuginfo.launcher.helper import COMMAND, free_port
from integration_tests.harness import start_command

STORE_HOST = "node0"
"""The job cannot outlive this node's agent, so only its workers are struck."""
RECOVERY = 600
"""A hang before an attempt's first step takes five minutes to be stopped."""


@dataclass(frozen=True)
class Shape:
    features: tuple[str, ...]
    fewest: int
    most: int
    ranks_per_node: int = 1


class Cluster:
    def __init__(self, folder, shape, seed, stack):
        self.folder, self.shape, self.stack = folder, shape, stack
        self.rng, self.port, self.agents = random.Random(seed), free_port(), {}

    def note(self, kind, **facts):
        witness.append(self.folder / "history-driver.jsonl", kind, **facts)

    def add_a_node(self):
        name, shape = f"node{len(self.agents)}", self.shape
        argv = [
            *COMMAND,
            f"--nnodes={shape.fewest}:{shape.most}",
            f"--nproc-per-node={shape.ranks_per_node}",
            *("--max-restarts=1000", "--stall-timeout=10", f"--records={self.folder / name}"),
            *("--rdzv-backend=c10d", "--rdzv-id=chaos", f"--rdzv-endpoint=127.0.0.1:{self.port}"),
            f"--rdzv-conf=is_host={int(name == STORE_HOST)},last_call_timeout=5",
            "--local-addr=127.0.0.1",
            *(Path(__file__).with_name("job.py"), SAMPLES, *shape.features),
        ]
        env = {"CHAOS_FOLDER": str(self.folder), "CHAOS_NODE": name, "TORCHKEEL_RPC_KEY": "k" * 32}
        self.agents[name] = self.stack.enter_context(start_command(argv, env=env))
        return name

    def members(self, frozen=None):
        return [
            name
            for name, agent in self.agents.items()
            if agent.process.poll() is None
            and name != frozen
            and "runs no more workers" not in agent.stderr
        ]

    def wait_for(self, condition, what, frozen=None):
        """Meanwhile, a node is added whenever too few are left, as a scheduler would."""
        deadline = time.monotonic() + RECOVERY
        while not (found := condition()):
            if self.agents[STORE_HOST].process.poll() is not None or time.monotonic() > deadline:
                raise TimeoutError(f"the job did not reach {what}; see {self.folder}")
            if len(self.members(frozen)) < self.shape.fewest:
                self.note("replacement", node=self.add_a_node())
            time.sleep(0.3)
        return found

    def recover(self, since, frozen=None):
        """Wait until a new attempt on all nodes has saved a checkpoint."""

        def has_saved():
            heads = [head(path) for path in self.folder.glob("history-[0-9]*.jsonl")]
            newest = max((each["attempt"] for each in heads if each), default=0)
            born = [each for each in heads if each and each["attempt"] == newest]
            nodes = {each["node"] for each in born if each["time"] > since}
            return (
                nodes
                and nodes == {*self.members(frozen)}
                and any(self.folder.glob(f"step-*-{newest:03}/.metadata"))
                and [newest]
            )

        return self.wait_for(has_saved, "a checkpoint after a fault", frozen)[0]

    def order(self, action, phase):
        """Returns the file, which the worker removes when it obeys, and the node."""
        nodes = [n for n in self.members() if n != STORE_HOST or not action.endswith("node")]
        node, local_rank = self.rng.choice(nodes), self.rng.randrange(self.shape.ranks_per_node)
        (self.folder / "partial").write_text(json.dumps([action, self.rng.uniform(0, 0.1)]))
        return (self.folder / "partial").rename(
            self.folder / f"order-{phase}-{node}-{local_rank}"
        ), node

    def can(self, action):
        members = self.members()
        if action == "join":
            return len(members) < self.shape.most
        # If all nodes were replaced at once, the attempts would be numbered from 0 again.
        return not action.endswith("node") or len(members) > 1

    def strike(self, action, phase):
        """A fault in a restart comes after a kill, which counts as a fault too."""
        time.sleep(self.rng.uniform(0, 1))
        since, frozen = time.time(), None
        if action == "join":
            self.note("fault", action=action, phase=phase, node=self.add_a_node())
        elif phase == "rendezvous":
            self.kill_a_node_in_a_restart(since)
        else:
            order, node = self.order(action, phase)
            if phase in ("start", "load"):
                self.order("kill", "training")
            self.wait_for(lambda: not order.exists() or node not in self.members(), "the fault")
            order.unlink(missing_ok=True)  # The first fault has cost that node its place.
            frozen = node if action == "freeze node" else None
        attempt = self.recover(since, frozen)
        if frozen:  # It comes back with workers of an attempt that is long over.
            since = time.time()
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal.SIGCONT)
            attempt = self.recover(since)
        self.count_what_is_left(before=attempt)

    def kill_a_node_in_a_restart(self, since):
        members = self.members()
        victim = self.rng.choice([node for node in members if node != STORE_HOST])
        self.order("kill", "training")
        events = self.folder / victim / "events.jsonl"
        [restart] = self.wait_for(lambda: restarts(events, since), "a restart")
        if len(members) - bool(restart["left_out"]) > 1:
            time.sleep(self.rng.uniform(0, 1.5))
            self.note("fault", action="kill node", phase="rendezvous", node=victim)
            self.agents[victim].process.kill()

    def processes(self):
        everything = psutil.process_iter(["environ", "cmdline"])
        folder = str(self.folder)
        return [p for p in everything if (p.info["environ"] or {}).get("CHAOS_FOLDER") == folder]

    def count_what_is_left(self, before=None):
        for process in self.processes():
            env = process.info["environ"]
            if before is None or ("RANK" in env and witness.attempt_of(env) < before):
                self.note("left", pid=process.pid, command=process.info["cmdline"])

    def finish(self):
        (self.folder / "end").touch()
        for name, agent in self.agents.items():
            self.note("exit", node=name, code=agent.wait(RECOVERY, check=False).returncode)
        psutil.wait_procs(self.processes(), timeout=5)
        self.count_what_is_left()

    def keep_the_logs(self):
        for name, agent in self.agents.items():
            (self.folder / f"{name}.log").write_text(agent.stdout + agent.stderr)


def head(path):
    with path.open() as file:
        line = file.readline()
    return json.loads(line) if line.endswith("\n") else None


def restarts(events, since):
    return [e for e in read_lines(events) if e["event"] == "restart" and e["time"] > since]


def run(folder, shape, faults, seed):
    """Take one job through the faults, as `(action, phase)`, and leave its history in `folder`."""
    folder.mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        cluster, waiting = Cluster(folder, shape, seed, stack), list(faults)
        try:
            for _ in range(shape.most):
                cluster.add_a_node()
            cluster.recover(0)
            while waiting:
                if fault := next((each for each in waiting if cluster.can(each[0])), None):
                    waiting.remove(fault)
                else:  # Make it possible.
                    fault = ("join" if cluster.can("join") else "preempt node", "training")
                cluster.strike(*fault)
            cluster.finish()
        finally:
            cluster.keep_the_logs()
