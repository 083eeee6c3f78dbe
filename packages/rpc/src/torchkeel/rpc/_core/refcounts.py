"""When an RRef's value may be freed, whatever the order of messages and whoever dies.

Each RRef object away from the owner is a *hold*. For each value the owner sums these entries:

    (worker, hold, 0)     +1 when the worker reports the hold, -1 when it drops the hold
    (worker, hold, to)    +1 when `to` reports that it got a copy of that hold,
                          -n when the hold is dropped, having been sent to `to` n times

The value lives while any sum is not zero. Sums commute, so order does not matter. And a hold that
is still unreported has a parent, which is either live or has left a negative sum. No call waits
for any of this, and sending an RRef to its owner costs no message.

Entries that name a lost worker are dropped, after a grace in which its last copies get reported.
"""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from torchkeel.rpc._core import current
from torchkeel.rpc._core.failure import Failure
from torchkeel.rpc._core.future import Future
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._errors import PeerLostError, RpcError

if TYPE_CHECKING:
    from torchkeel.rpc._core.agent import Agent

ValueId = tuple[int, int, int]
"""The incarnation and rank of the worker that made the first RRef, and its serial number."""
Entry = tuple[int, int, int]
Change = tuple[ValueId, Entry, int]

GRACE = 2.0
_BATCH_DELAY = 0.002


class Owned:
    """A value on its owner. It may be asked for before the call that makes it has arrived."""

    __slots__ = ("__weakref__", "arrived", "failure", "id", "ready", "sums", "value", "waiters")

    def __init__(self, value_id: ValueId) -> None:
        self.id = value_id
        self.sums: dict[Entry, int] = {}
        self.arrived = self.ready = False
        self.value: Any = None
        self.failure: Failure | None = None
        self.waiters: list[Callable[[], object]] = []

    def get(self) -> Any:
        if self.failure is not None:
            raise self.failure.error()
        return self.value


class RefCounts:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.serials = itertools.count()
        self._lock = threading.Lock()
        self.values: weakref.WeakValueDictionary[ValueId, Owned] = weakref.WeakValueDictionary()
        self._kept: dict[ValueId, Owned] = {}
        self._in_grace: set[int] = set()
        self._outbox: collections.deque[tuple[Contact, list[Change]]] = collections.deque()
        self._flush_is_due = False

    def new_id(self) -> ValueId:
        me = self._agent.me.peer
        return me.incarnation, me.rank, next(self.serials)

    def owned(self, value_id: ValueId, *, arrived: bool = False) -> Owned:
        with self._lock:
            owned = self.values.get(value_id)
            if owned is None:
                owned = self.values[value_id] = Owned(value_id)
            owned.arrived |= arrived
        if not owned.arrived:
            if value_id[0] == self._agent.me.key:
                self.fill(owned, None, Failure(RpcError(f"{self._agent.me}: {_FREED}")))
            elif not self._counts(value_id[0]):
                self._orphan(owned)
        return owned

    def fill(self, owned: Owned, value: Any, failure: Failure | None) -> None:
        with self._lock:
            if owned.ready:
                return
            owned.value, owned.failure, owned.ready = value, failure, True
            waiters, owned.waiters = owned.waiters, []
        for waiter in waiters:
            self._agent.control_pool.submit(waiter)

    def when_ready(self, owned: Owned) -> Future[None]:
        future: Future[None] = Future()
        with self._lock:
            if not owned.ready:
                owned.waiters.append(lambda: future.settle(None))
                return future
        future.settle(None)
        return future

    def apply(self, changes: Iterable[Change]) -> None:
        """Changes of one report count together. No value is freed under the lock."""
        found = [(self.owned(value_id), entry, step) for value_id, entry, step in changes]
        with self._lock:
            for owned, entry, step in found:
                if self._counts(entry[0]) and (not entry[2] or self._counts(entry[2])):
                    if total := owned.sums.pop(entry, 0) + step:
                        owned.sums[entry] = total
                    self._keep_or_not(owned)

    def report(self, owner: Contact, changes: list[Change]) -> None:
        """Tell the owner soon. Safe in `__del__`."""
        self._outbox.append((owner, changes))
        if not self._flush_is_due:
            self._flush_is_due = True
            self._agent.clock.after(
                _BATCH_DELAY, lambda: self._agent.control_pool.submit(self.flush)
            )

    def flush(self) -> None:
        self._flush_is_due = False
        batches: dict[Contact, list[Change]] = {}
        while True:
            try:
                owner, changes = self._outbox.popleft()
            except IndexError:
                break
            batches.setdefault(owner, []).extend(changes)
        for owner, changes in batches.items():
            self._agent.notify(owner, _apply, changes)

    def losing(self, key: int) -> None:
        """Call this just before the worker counts as lost."""
        self._in_grace.add(key)
        self._agent.clock.after(
            GRACE, lambda: self._agent.control_pool.submit(self._write_off, key)
        )

    def close(self) -> None:
        with self._lock:
            kept, self._kept = self._kept, {}
            values = list(self.values.values())
        for owned in values:
            if not owned.ready:
                error = RpcError(f"{self._agent.me} shut down before this RRef had its value")
                self.fill(owned, None, Failure(error))
        kept.clear()

    def _counts(self, key: int) -> bool:
        contact = self._agent.peers.live.get(key)
        if contact is not None:
            self._agent.membership.watch(contact)
        return contact is not None or key in self._in_grace

    def _keep_or_not(self, owned: Owned) -> None:
        if owned.sums:
            self._kept[owned.id] = owned
        else:
            self._kept.pop(owned.id, None)

    def _write_off(self, key: int) -> None:
        with self._lock:
            self._in_grace.discard(key)
            values = list(self.values.values())
            for owned in values:
                owned.sums = {e: n for e, n in owned.sums.items() if key not in (e[0], e[2])}
                self._keep_or_not(owned)
        for owned in values:
            if owned.id[0] == key and not owned.arrived:
                self._orphan(owned)

    def _orphan(self, owned: Owned) -> None:
        error = PeerLostError(f"rank {owned.id[1]}, which made this RRef, is lost, and {_FREED}")
        self.fill(owned, None, Failure(error))


_FREED = "the RRef has no value: its last known holder was lost before the owner heard of this copy"


def _apply(changes: list[Change]) -> None:
    current.agent().refcounts.apply(changes)
