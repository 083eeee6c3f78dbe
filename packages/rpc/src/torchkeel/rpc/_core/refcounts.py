"""When an RRef's value may be freed, whatever the order of messages and whoever dies.

Each RRef object away from the owner is a *hold*. For each value the owner sums these entries:

    (worker, hold, 0)     +1 when the worker reports the hold, -1 when it drops the hold
    (worker, hold, to)    +1 when `to` reports that it got a copy of that hold,
                          -n when the hold is dropped, having been sent to `to` n times

The value lives while any sum is not zero. Sums commute, so order does not matter. And a hold that
is still unreported has a parent, which is either live or has left a negative sum. No call waits
for any of this, and sending an RRef to its owner costs no message. A report that is lost to an
interrupt can keep a value alive, but never frees one.

Entries that name a lost worker are dropped, after a grace in which its last copies get reported.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torchkeel.rpc._backend import Peer
from torchkeel.rpc._core.endpoint import Endpoint
from torchkeel.rpc._core.failure import Failure
from torchkeel.rpc._core.future import Future
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._errors import PeerLostError, RpcError

ValueId = tuple[int, int, int]
"""The incarnation and rank of the worker that made the first RRef, and its serial number."""
Entry = tuple[int, int, int]
Change = tuple[ValueId, Entry, int]
Loan = tuple[ValueId, int, str, int, int]
"""An RRef in a message: its value, the owner's incarnation, name and rank, the sender's hold."""

GRACE = 2.0
_BATCH_DELAY = 0.002
_FREED = "the RRef has no value: its last known holder was lost before the owner heard of this copy"


class Owned:
    """A value on its owner. It may be asked for before the call that makes it has arrived."""

    def __init__(self, value_id: ValueId) -> None:
        self.id = value_id
        self.sums: dict[Entry, int] = {}
        self.arrived = self.ready = False
        self.has_thread = False
        """Whether the function that makes it is running, and so waits for no place in a pool."""
        self.value: Any = None
        self.failure: Failure | None = None
        self.waiters: list[Future[None]] = []

    def get(self) -> Any:
        if self.failure is not None:
            raise self.failure.error(exact=True)
        return self.value


class Handle:
    """What an RRef is counted by. On the owner it has the value, and elsewhere it is a hold."""

    __slots__ = ("__weakref__", "hold", "id", "lent", "me", "owned", "owner")

    def __init__(self, me: Contact, owner: Contact, value_id: ValueId) -> None:
        self.me = me
        self.owner = owner
        self.id = value_id
        self.owned: Owned | None = None
        self.hold = -1
        self.lent: dict[int, int] = {}


class RefCounts:
    def __init__(self, endpoint: Endpoint, wrap: Callable[[Handle], Any]) -> None:
        """`wrap` makes an RRef, which has the handle as `_handle`."""
        self._endpoint = endpoint
        self._wrap = wrap
        self._serials = itertools.count()
        self._lock = threading.Lock()
        self._values: dict[ValueId, weakref.ref[Owned]] = {}
        self._kept: dict[ValueId, Owned] = {}
        self._in_grace: set[int] = set()
        self._reports: dict[Contact, list[Change]] = {}
        endpoint.before_loss.append(self._start_grace)
        endpoint.note_handlers["refcounts"] = self.apply

    def new(self, owner: Contact) -> Handle:
        """For a value that is yet to be made. Away from the owner, call `count_drop` too."""
        me = self._endpoint.me
        handle = Handle(me, owner, (me.key, me.peer.rank, next(self._serials)))
        if owner is me:
            handle.owned = self.owned(handle.id, arrived=True)
        else:
            handle.hold = next(self._serials)
        return handle

    def count_drop(self, handle: Handle) -> None:
        self._endpoint.clock.when_collected(
            handle, self._dropped, handle.owner, handle.id, handle.hold, handle.lent
        )

    def lend(self, references: list[Any], to: Contact) -> list[Loan]:
        """Count these RRefs as sent. The message, or its stub, must then be delivered."""
        me, handles = self._endpoint.me, [reference._handle for reference in references]
        for handle in handles:
            if handle.me is not me:
                references[handles.index(handle)]._check_open("fork an UserRRef")
                raise RpcError(f"{me}: this RRef is {handle.me}'s; pass it in a call")
        for handle in handles:
            with self._lock:
                if handle.owned is not None:
                    self._add(handle.owned, (me.key, -1, to.key), -1)
                else:
                    handle.lent[to.key] = handle.lent.get(to.key, 0) + 1
        return [(h.id, h.owner.key, h.owner.peer.name, h.owner.peer.rank, h.hold) for h in handles]

    def borrow(self, loans: list[Loan], sender: Contact) -> list[Any]:
        """The RRefs of a message. This must run for every message, even one that nobody awaits."""
        endpoint, me, references = self._endpoint, self._endpoint.me, []
        for value_id, key, name, rank, parent in loans:
            if (owner := endpoint.peers.live.get(key)) is None:
                owner = Contact(Peer(name=name, rank=rank, incarnation=key, address=""))
                owner.lost = "it is no longer in the group"
            handle = Handle(me, owner, value_id)
            receipt: Change = (value_id, (sender.key, parent, me.key), 1)
            if owner is me:
                handle.owned = self.owned(value_id)
                with self._lock:
                    self._add(handle.owned, receipt[1], 1)
            else:
                handle.hold = next(self._serials)
                held = (value_id, (me.key, handle.hold, 0), 1)
                endpoint.clock.post((self._report, owner, [held, receipt]))
                self.count_drop(handle)
            references.append(self._wrap(handle))
        return references

    def values(self) -> list[Owned]:
        return [owned for ref in self._values.copy().values() if (owned := ref()) is not None]

    def owned(self, value_id: ValueId, *, arrived: bool = False) -> Owned:
        with self._lock:
            ref = self._values.get(value_id)
            if ref is None or (owned := ref()) is None:
                owned = Owned(value_id)
                self._endpoint.clock.when_collected(owned, self._forget, value_id)
                self._values[value_id] = weakref.ref(owned)
            owned.arrived |= arrived
        if not owned.arrived:
            me = self._endpoint.me
            if value_id[0] == me.key:
                self.fill(owned, None, Failure(RpcError(f"{me}: {_FREED}")))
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
            self._endpoint.control_pool.submit(waiter.settle, None)

    def when_ready(self, owned: Owned) -> Future[None]:
        future: Future[None] = Future()
        with self._lock:
            if not owned.ready:
                owned.waiters.append(future)
                return future
        future.settle(None)
        return future

    def apply(self, changes: Iterable[Change]) -> None:
        """Changes of one report count together. No value is freed under the lock."""
        found = [(self.owned(value_id), entry, step) for value_id, entry, step in changes]
        with self._lock:
            for owned, entry, step in found:
                self._add(owned, entry, step)

    def _add(self, owned: Owned, entry: Entry, step: int) -> None:
        if self._counts(entry[0]) and (not entry[2] or self._counts(entry[2])):
            self._kept[owned.id] = owned  # First, in case of an interrupt.
            if total := owned.sums.get(entry, 0) + step:
                owned.sums[entry] = total
            else:
                owned.sums.pop(entry, None)
            if not owned.sums:
                del self._kept[owned.id]

    def close(self) -> None:
        with self._lock:
            kept, self._kept = self._kept, {}
        for owned in self.values():
            if not owned.ready:
                error = RpcError(f"{self._endpoint.me} shut down before this RRef had its value")
                self.fill(owned, None, Failure(error))
        kept.clear()

    def _forget(self, value_id: ValueId) -> None:
        with self._lock:
            if (ref := self._values.get(value_id)) is not None and ref() is None:
                del self._values[value_id]

    def _dropped(self, owner: Contact, value_id: ValueId, hold: int, lent: dict[int, int]) -> None:
        me = self._endpoint.me.key
        loans = [(value_id, (me, hold, to), -count) for to, count in lent.items()]
        self._report(owner, [*loans, (value_id, (me, hold, 0), -1)])

    def _report(self, owner: Contact, changes: list[Change]) -> None:
        """On the clock's thread, as is `_flush`."""
        if not self._reports:
            self._endpoint.clock.after(_BATCH_DELAY, self._flush)
        self._reports.setdefault(owner, []).extend(changes)

    def _flush(self) -> None:
        endpoint = self._endpoint
        while self._reports:
            owner, changes = self._reports.popitem()
            endpoint.control_pool.submit(endpoint.notify, owner, "refcounts", changes)

    def _counts(self, key: int) -> bool:
        contact = self._endpoint.peers.live.get(key)
        if contact is not None and not contact.watched:
            self._endpoint.watch(contact)
        return contact is not None or key in self._in_grace

    def _start_grace(self, contact: Contact) -> None:
        endpoint = self._endpoint
        self._in_grace.add(contact.key)
        endpoint.clock.after(GRACE, endpoint.control_pool.submit, self._write_off, contact.key)

    def _write_off(self, key: int) -> None:
        with self._lock:
            self._in_grace.discard(key)
            values = self.values()
            for owned in values:
                owned.sums = {e: n for e, n in owned.sums.items() if key not in (e[0], e[2])}
                if not owned.sums:
                    self._kept.pop(owned.id, None)
        for owned in values:
            if owned.id[0] == key and not owned.arrived:
                self._orphan(owned)

    def _orphan(self, owned: Owned) -> None:
        error = PeerLostError(f"rank {owned.id[1]}, which made this RRef, is lost, and {_FREED}")
        self.fill(owned, None, Failure(error))
