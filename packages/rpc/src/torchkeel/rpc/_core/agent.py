"""One worker: it makes calls, sorts what arrives, and draws the consequences of a lost peer."""

from __future__ import annotations

import contextvars
import itertools
import math
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from torchkeel.rpc._backend import Backend, Message, Peer
from torchkeel.rpc._core import current, pickling, propagation, rref, wire
from torchkeel.rpc._core.future import Future
from torchkeel.rpc._core.membership import Membership
from torchkeel.rpc._core.peers import Contact, Peers
from torchkeel.rpc._core.pending import Pending, Waiting
from torchkeel.rpc._core.refcounts import RefCounts
from torchkeel.rpc._core.serving import IncomingCall
from torchkeel.rpc._core.shutdown import Shutdown
from torchkeel.rpc._core.threads import Clock, Pool, log
from torchkeel.rpc._core.wire import CALL, ERROR, HEADER, NOTE, RESULT
from torchkeel.rpc._errors import RpcError, RpcTimeoutError
from torchkeel.rpc._options import RpcBackendOptions, seconds

_LINGER = 5.0
_NOTE_DELAY = 0.01


class Training(Protocol):
    """Distributed autograd, as the core sees it."""

    def leaving(self, to: Contact) -> Any:
        """The linker for a call from this context, or None. See `Linker.describe`."""

    def enter(self, caller: Contact, description: Any) -> tuple[Any, bool]:
        """Join the caller's autograd context. Returns a linker, and the grad mode."""

    def backward_from(self, root: rref.RRef[Any], context_id: int, retain_graph: bool) -> None: ...

    def lost(self, contact: Contact) -> None: ...

    def close(self) -> None: ...


class Agent:
    """It is also the `Inbox` of its backend."""

    backend: Backend
    training: Training

    def __init__(self, me: Peer, options: RpcBackendOptions, dynamic: bool) -> None:
        self.me = Contact(me)
        self.options = options
        self.dynamic = dynamic
        self.rpc_timeout = options.rpc_timeout
        self.ready = self.closed = False
        self.on_close: list[Callable[[], None]] = []
        self.propagators = propagation.installed()
        self.peers = Peers()
        self.serving: set[IncomingCall] = set()
        self.last_call = 0
        self._numbers = itertools.count(1)
        self._started = threading.Event()
        self._closing = threading.Lock()
        self._context = contextvars.Context()
        self._context.run(current.bound.set, self)
        self._context.run(current.served.set, True)
        label = f"torchkeel-rpc-{me.name}"
        self.clock = Clock(f"{label}-clock")
        self.calls = Pool(f"{label}-call", options.num_worker_threads, self.clock, self._context)
        # Replies and heartbeats must not queue behind a backlog of calls.
        self.control_pool = Pool(f"{label}-chore", 4, self.clock, self._context)
        self.pending = Pending(self)
        self.refcounts = RefCounts(self)
        self.membership = Membership(self)
        self.shutdown = Shutdown(self)

    def open(self) -> None:
        """Begin to serve calls."""
        self.ready = True
        self._started.set()

    def await_start(self) -> None:
        self._started.wait()

    def seconds(self, timeout: float | None) -> float:
        """torch's convention: -1 is the default, and 0 is no limit."""
        if timeout == -1 or timeout is None:
            return self.rpc_timeout or math.inf
        return seconds("timeout", timeout) or math.inf

    def timeout_error(self, callee: Contact, what: object, timeout: float) -> RpcTimeoutError:
        return RpcTimeoutError(
            f"{callee}: RPC ran for more than its timeout of {timeout:g} s "
            f"({describe(what)}); pass a longer `timeout` if it needs more"
        )

    def call(
        self,
        callee: Contact,
        func: Any,
        args: Any,
        kwargs: Any,
        timeout: float,
        *,
        plain: bool = False,
    ) -> Any:
        """A `plain` call stays outside the autograd context."""
        timeout = (self.rpc_timeout or math.inf) if timeout == -1 else self.seconds(timeout)
        number = self.last_call = next(self._numbers)
        linker = None if plain else self.training.leaving(callee)
        if callee.lost or self.closed:
            raise self.gone(callee)
        message = wire.pack_call(self, callee, number, func, args, kwargs, linker, None)
        self.pending.open.add(number)
        try:
            if callee is self.me:
                reply = self.exchange(callee.peer, message, timeout)
            else:
                callee.watched = True
                reply = self.backend.request(callee.peer, message, timeout)
        except TimeoutError:
            raise self.timeout_error(callee, called(func, args), timeout) from None
        except OSError as error:
            self.membership.lose(callee.key, str(error))
            raise self.gone(callee) from None
        finally:
            self.pending.open.discard(number)
        callee.silence = 0
        value, failure = wire.unpack_reply(self, callee, reply, linker)
        if failure is not None:
            raise failure.error()
        return value

    def start(
        self,
        callee: Contact,
        func: Any,
        args: Any,
        kwargs: Any,
        timeout: float,
        keep_as: Any = None,
        *,
        plain: bool = False,
    ) -> Future[Any]:
        timeout = (self.rpc_timeout or math.inf) if timeout == -1 else self.seconds(timeout)
        number = self.last_call = next(self._numbers)
        linker = None if plain else self.training.leaving(callee)
        message = wire.pack_call(self, callee, number, func, args, kwargs, linker, keep_as)
        future: Future[Any] = Future()
        self.pending.add(number, Waiting(callee, future, linker, called(func, args), timeout))
        self.send(callee, message)
        return future

    def notify(self, to: Contact, func: Callable[..., None], *args: Any) -> None:
        """Run one of our own short functions on a worker. Nothing comes back."""
        if not to.lost:
            self.send(to, wire.pack_note(self, func, args))

    def notify_soon(self, to: Contact, func: Callable[..., None], *args: int) -> None:
        """As `notify`, but it rides with the next call to that worker, if one is made in time.

        Then it runs just before that call, on the same thread, and wakes nobody.
        """
        to.notes.append(wire.pack_note(self, func, args))
        if not to.notes_are_due:
            to.notes_are_due = True
            self.clock.after(_NOTE_DELAY, lambda: self._notes_due(to))

    def _notes_due(self, to: Contact) -> None:
        to.notes_are_due = False
        for note in to.take_notes():
            self.control_pool.submit(self.send, to, note)

    def signal(self, to: Contact, kind: int, number: int = 0, body: bytes = b"") -> None:
        self.send(to, [HEADER.pack(kind, self.me.key, number, 0) + body])

    def send(self, to: Contact, message: Message) -> None:
        if to is self.me:
            self.deliver([message[0], *map(bytearray, message[1:])])
        elif not to.lost and not self.closed:
            to.watched = True
            try:
                self.backend.send(to.peer, message)
            except Exception as error:
                self.membership.lose(to.key, f"sending to it failed: {error!r}")

    def gone(self, callee: Contact) -> RpcError:
        if self.closed:
            return RpcError(f"{self.me} shut down before {callee} answered")
        return callee.error()

    def deliver(self, message: Message) -> None:
        kind, key, number, extra = HEADER.unpack_from(message[0])
        sender = self.peers.live.get(key)
        if self.closed:
            return
        if kind == wire.HELLO:
            self.membership.hello(number, bytes(message[0][HEADER.size :]))
        if sender is None:
            return
        sender.silence = 0
        if kind == CALL:
            sender.watched = sender is not self.me
            self.calls.submit(IncomingCall(self, sender, number, None).run, message, extra)
        elif kind in (RESULT, ERROR):
            self.pending.answered(sender, number, message)
        elif kind == NOTE:
            self.control_pool.submit(self.run_note, message)
        else:
            self.membership.signalled(sender, kind, number)

    def serve(self, message: Message, reply: Callable[[Message], None]) -> None:
        _, key, number, extra = HEADER.unpack_from(message[0])
        sender = self.peers.live.get(key)
        if sender is not None and not self.closed:
            sender.silence, sender.watched = 0, True
            self._context.copy().run(IncomingCall(self, sender, number, reply).run, message, extra)

    def exchange(self, peer: Peer, message: Message, timeout: float) -> Message:
        callee = self.peers.live.get(peer.incarnation)
        if callee is None:
            raise ConnectionError("it is gone")
        number = HEADER.unpack_from(message[0])[2]
        return self.pending.block(number, callee, message, timeout)

    def heard(self, incarnation: int) -> None:
        if contact := self.peers.live.get(incarnation):
            contact.silence = 0

    def lost(self, incarnation: int, reason: str) -> None:
        self.membership.lose(incarnation, reason)

    def run_note(self, message: Message) -> None:
        func, args, _ = pickling.loads(memoryview(message[0])[HEADER.size :], message[1:], None)
        try:
            func(*args)
        except RpcError:
            if not self.closed:
                raise

    def close(self, linger: float = _LINGER) -> None:
        """Release everything. Functions that still run get `linger` seconds to finish."""
        with self._closing:
            if self.closed:
                return
            self.closed = True
        self._started.set()
        if self in current.running:
            current.running.remove(self)
        if current.default is self:
            current.default = None
        with self.peers.changed:
            self.peers.changed.notify_all()
        try:
            if hasattr(self, "backend"):
                self.backend.close()
        finally:
            self.pending.fail(None)
            self.refcounts.close()
            self.training.close()
            deadline = time.monotonic() + linger
            busy = self.calls.close(deadline) + self.control_pool.close(deadline + 1)
            if busy and linger:
                log.warning("%s shut down while %d of its threads still ran", self.me, busy)
            self.clock.close()
            while self.on_close:
                self.on_close.pop()()


def called(func: Any, args: Any) -> object:
    """What to name in an error. It must not keep the arguments alive."""
    if func is rref._invoke:
        return f"the RRef's method {args[1]}"
    return "fetching the RRef's value" if func is rref._fetch else func


def describe(what: object) -> str:
    return what if isinstance(what, str) else getattr(what, "__qualname__", type(what).__name__)
