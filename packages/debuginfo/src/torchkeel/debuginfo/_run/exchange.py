"""Pass views and verdicts between agents, through the rendezvous store.

Each second, every node writes one key and reads three. One node, the judge, also reads all views
and writes the bulletin. Keys are overwritten, so the store does not grow. If the bulletin stands
still, the first node to notice becomes the judge.
"""

import contextlib
import dataclasses
import json
import time
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import PrefixStore

from torchkeel.debuginfo._run.messages import Bulletin, History, Node

VANISHED_AFTER = 8.0
_NOTHING = "-"
_STORE_TIMEOUT = timedelta(seconds=15)


def _pack(message: object) -> bytes:
    # The time makes it differ from the last, which is how others know that its writer lives.
    return zlib.compress(json.dumps([time.time(), message], separators=(",", ":")).encode())


def unpack(data: bytes) -> Any:
    return None if data == _NOTHING.encode() else json.loads(zlib.decompress(data))[1]


class UnwatchedError(Exception):
    """Another node's watch has failed, so all leave the attempt to torch's agent."""


class Exchange:
    """One node's end, for one attempt."""

    def __init__(self, store: Any, index: int, count: int) -> None:
        # The static rendezvous keeps its keys from one attempt to the next.
        round_ = (store.add("torchkeel/arrivals", 1) - 1) // count
        self._store: Any = PrefixStore(f"torchkeel/{round_}", store)
        self.index, self._count, self.is_first_round = index, count, round_ == 0
        self.nodes: list[Node] = []
        self._judge = "0"
        self._bulletin, self._bulletin_time = b"", time.monotonic()
        self._views: dict[int, tuple[bytes, float]] = {}

    def meet(self, node: Node, history: History, all_arrived: Callable[[], None]) -> History:
        """Agree on the nodes and the history. The first node calls `all_arrived` in between."""
        hello = {"node": dataclasses.asdict(node), "history": dataclasses.asdict(history)}
        self._store.set(f"view/{self.index}", _NOTHING)
        self._store.set(f"hello/{self.index}", _pack(hello))
        if self.index == 0:
            hellos = list(map(unpack, self._store.multi_get(self._keys("hello"))))
            all_arrived()
            oldest = max((h["history"] for h in hellos), key=lambda known: known["attempt"])
            self._store.multi_set(
                ["bulletin", "decision", "fault", "judge"], [*[_NOTHING] * 3, "0"]
            )
            self._store.set("roster", _pack([[h["node"] for h in hellos], oldest]))
        nodes, agreed = unpack(self._store.get("roster"))
        self.nodes = [Node(**each) for each in nodes]
        with contextlib.suppress(RuntimeError):  # etcd's store has no second connection.
            self._store = self._store.clone()
            self._store.set_timeout(_STORE_TIMEOUT)
        self._bulletin_time = time.monotonic()
        return History(**agreed)

    def _keys(self, kind: str) -> list[str]:
        return [f"{kind}/{index}" for index in range(self._count)]

    def publish_view(self, view: object) -> None:
        self._store.set(f"view/{self.index}", _pack(view))

    def is_judge(self) -> bool:
        own = str(self.index)
        if self._judge == own or time.monotonic() > self._bulletin_time + VANISHED_AFTER:
            self._judge = self._store.compare_set("judge", self._judge, own).decode()
            self._bulletin_time = time.monotonic()
        return self._judge == own

    def views(self) -> list[tuple[Any, float]]:
        """Each node's view, if any, and for how many seconds it has not been renewed."""
        found, now = self._store.multi_get(self._keys("view")), time.monotonic()
        for index, data in enumerate(found):
            if index not in self._views or self._views[index][0] != data:
                self._views[index] = data, now
        return [(unpack(data), now - since) for data, since in self._views.values()]

    def publish(self, bulletin: Bulletin) -> None:
        data = _pack(dataclasses.asdict(bulletin))
        if bulletin.decision is None:
            self._store.set("bulletin", data)
        else:  # A judge that was thought gone must not overrule its successor.
            self._store.compare_set("decision", _NOTHING, data)

    def latest(self) -> Bulletin | None:
        bulletin, decision, fault = self._store.multi_get(["bulletin", "decision", "fault"])
        if unpack(fault) and not unpack(decision):
            raise UnwatchedError(unpack(fault))
        if bulletin != self._bulletin:
            self._bulletin, self._bulletin_time = bulletin, time.monotonic()
        raw = unpack(decision) or unpack(bulletin)
        return Bulletin.from_json(raw) if raw else None

    def give_up_watching(self, why: str) -> None:
        """Or the others would take this node for vanished."""
        self._store.compare_set("fault", _NOTHING, _pack(why))

    def part(self, present: int, patience: float) -> None:
        """The store's host stays until the others are done with it."""
        deadline, gone = time.monotonic() + patience, self._store.add("parted", 1)
        while self.nodes[self.index].hosts_store and gone < present and time.monotonic() < deadline:
            time.sleep(0.05)
            gone = self._store.add("parted", 0)
