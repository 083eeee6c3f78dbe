"""torch's private `_all_gather`, on which its `_barrier` and many programs rest."""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torchkeel.rpc._core import current
from torchkeel.rpc._core.agent import Agent
from torchkeel.rpc._core.async_execution import async_execution
from torchkeel.rpc._core.failure import Failure
from torchkeel.rpc._core.future import Future
from torchkeel.rpc._core.peers import Contact

Names = tuple[str, ...]


class _Meetings:
    def __init__(self) -> None:
        self.turns: dict[Names, Iterator[int]] = collections.defaultdict(itertools.count)
        self.open: dict[tuple[Names, int], tuple[dict[str, Any], Future[Any]]] = {}

    def lost(self, contact: Contact) -> None:
        for key in [key for key in self.open.copy() if contact.peer.name in key[0]]:
            if meeting := self.open.pop(key, None):
                meeting[1].settle(None, Failure(contact.error()))


_meetings: weakref.WeakKeyDictionary[Agent, _Meetings] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def _of(agent: Agent) -> _Meetings:
    with _lock:
        if agent not in _meetings:
            _meetings[agent] = _Meetings()
            agent.membership.on_loss.append(_meetings[agent].lost)
        return _meetings[agent]


def all_gather(
    agent: Agent, value: object, workers: Iterable[str] | None, timeout: float
) -> dict[str, Any]:
    everyone = (name for name in list(agent.peers.named) if isinstance(name, str))
    names = tuple(sorted(everyone if workers is None else workers))
    args = (names, next(_of(agent).turns[names]), agent.me.peer.name, value)
    return agent.call(agent.peers.find(names[0]), _arrive, args, None, timeout)  # type: ignore[no-any-return]


@async_execution
def _arrive(names: Names, turn: int, name: str, value: object) -> Future[Any]:
    agent = current.agent()
    meetings = _of(agent)
    with _lock:
        values, future = meetings.open.setdefault((names, turn), ({}, Future()))
        values[name] = value
        complete = len(values) == len(names)
    if complete:
        meetings.open.pop((names, turn), None)
        future.settle(values)
    for contact in map(agent.peers.find, names):
        agent.membership.watch(contact)
        if contact.lost:
            meetings.lost(contact)
    return future
