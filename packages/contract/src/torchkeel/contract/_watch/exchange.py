"""Bring the ranks' records to rank 0 through a store, in a thread, while the job goes on.

No collective is used: it could pair up with one of the job's own, or wait for ever.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from torchkeel.contract._agree.store_exchange import LINGER, fetch, post, wait_for
from torchkeel.contract._options import Verdict
from torchkeel.contract._upstream.store import PrefixStore, Store, TCPStore, store_of
from torchkeel.contract._watch.judge import judge
from torchkeel.contract._watch.record import Record

LONGEST_WAIT = 120.0


def this_host() -> str:
    """Equal for processes that can see each other's ids."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.exists() else ''}"


@dataclass(slots=True)
class Peers:
    """The job's ranks, and the store that they share."""

    rank: int
    size: int
    on_launcher: bool
    """The store is the launcher's, and so outlives every rank."""
    since: float
    """When this attempt began, or 0 for a store that is new. torchrun's outlives restarts."""
    _connect: Callable[[], Store]
    _store: Store | None = None

    @property
    def store(self) -> Store:
        if self._store is None:
            self._store = self._connect()
        return self._store

    def forget(self) -> None:
        """Delete what this rank's predecessor left, before the job's first collective.

        An entry's time shows that it is old only on the host that wrote it, since clocks differ.
        """
        keys = [f"{kind}/{self.rank}" for kind in ("record", "informed", "ended")]
        for key in keys if self.rank else [*keys, "verdict"]:
            self.store.delete_key(key)

    def put(self, key: str, value: object) -> None:
        self.store.set(key, json.dumps([time.time(), this_host(), os.getpid(), value]))
        self.store.check([key])  # `set` does not wait for the store, and this process may end.

    def get(self, keys: list[str]) -> dict[str, tuple[str, int, Any]]:
        """The host, process and value of those that are there."""
        if not self.store.check(keys):
            keys = [key for key in keys if len(keys) > 1 and self.store.check([key])]
        entries = zip(
            keys, map(json.loads, self.store.multi_get(keys) if keys else ()), strict=True
        )
        here = this_host()
        return {
            key: (host, pid, value)
            for key, (at, host, pid, value) in entries
            if host != here or at >= self.since
        }

    def keys(self, kind: str) -> list[str]:
        return [f"{kind}/{rank}" for rank in range(self.size)]

    def all_have(self, kind: str) -> bool:
        keys = self.keys(kind)
        return self.store.check(keys) and len(self.get(keys)) == self.size


def launcher_peers(name: str, started: float) -> Peers | None:
    """A connection of our own to torchrun's store, which needs no process group."""
    env = dict(os.environ)
    if env.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or int(env.get("WORLD_SIZE", 1)) < 2:
        return None

    def connect() -> Store:
        wait = timedelta(seconds=30)
        store = TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=wait)
        return PrefixStore(f"torchkeel.contract/{name}", store)

    return Peers(int(env["RANK"]), int(env["WORLD_SIZE"]), True, started, connect)


def group_peers(name: str, started: float) -> Peers | None:
    if (world := dist.group.WORLD) is None or world.size() < 2:
        return None
    store = PrefixStore(f"torchkeel.contract/{name}", store_of(world))
    since = started if "TORCHELASTIC_RUN_ID" in os.environ else 0
    return Peers(dist.get_rank(), dist.get_world_size(), False, since, lambda: store)


class Exchange:
    """One rank's part. `publish` gets the verdict on rank 0, and then `settled` on every rank."""

    def __init__(
        self,
        peers: Peers,
        record: Record,
        ignore: Container[str],
        publish: Callable[[Verdict], None],
        settled: Callable[[Verdict], None],
    ) -> None:
        self.verdict: Verdict | None = None
        self.processes: dict[int, tuple[str, int]] = {}
        """The host and id of each rank that this one has heard from."""
        self._rank, self._size, self._record, self._ignore = peers.rank, peers.size, record, ignore
        self._publish, self._settled = publish, settled
        self._deadline = time.monotonic() + LONGEST_WAIT
        self._lock = threading.Lock()
        # Only the thread holds the store, which must be free to close with the process group.
        self._thread = threading.Thread(
            target=self._run, args=(peers,), name="torchkeel-contract", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError:  # From Python 3.12 on, no thread can start at exit.
            self._deadline = time.monotonic() + 2 * LINGER
            self._thread.run()

    def wait(self, patience: float) -> None:
        """For about this long at most. Rank 0 then reports on the records that it has."""
        self._deadline = min(self._deadline, time.monotonic() + patience)
        if self._thread.is_alive():
            # A store whose host is frozen blocks a call for its own, much longer, timeout.
            self._thread.join(patience + 3 * LINGER)
        if self._thread.is_alive():
            self._judge_alone()

    def _wait_for(self, ready: Callable[[], bool]) -> None:
        wait_for(lambda: ready() or time.monotonic() > self._deadline, self._deadline)

    def _run(self, peers: Peers) -> None:
        try:
            peers.put(f"record/{peers.rank}", post(peers.store, self._record.to_parts()))
            if peers.rank == 0:
                self._collect(peers)
                return
            self._wait_for(lambda: bool(peers.get(["verdict"])))
            for host, pid, text in peers.get(["verdict"]).values():
                self.processes[0] = host, pid
                self._settle(Verdict.from_json(text))
            peers.store.set(f"informed/{peers.rank}", "")
        except RuntimeError:  # The store has gone with its host.
            pass
        finally:
            self._judge_alone()

    def _collect(self, peers: Peers) -> None:
        self._wait_for(lambda: peers.all_have("record"))
        entries = peers.get(peers.keys("record"))
        ranks = [int(key.rpartition("/")[2]) for key in entries]
        self.processes = {rank: e[:2] for rank, e in zip(ranks, entries.values(), strict=True)}
        parts = fetch(peers.store, [value.encode() for _, _, value in entries.values()])
        records = dict(zip(ranks, map(Record.from_parts, parts), strict=True))
        absent = [rank for rank in range(peers.size) if rank not in records]
        self._settle(verdict := judge(records, absent, self._ignore))
        peers.put("verdict", verdict.to_json())
        informed = [f"informed/{rank}" for rank in ranks if rank]
        if informed and not peers.on_launcher:  # The store may end with this rank.
            wait_for(lambda: peers.store.check(informed), time.monotonic() + LINGER)

    def _judge_alone(self) -> None:
        if self._rank == 0 and self.verdict is None:
            self._settle(judge({0: self._record}, range(1, self._size), self._ignore))

    def _settle(self, verdict: Verdict) -> None:
        with self._lock:
            if self.verdict is None:
                if self._rank == 0:
                    self._publish(verdict)
                self.verdict = verdict
                self._settled(verdict)
