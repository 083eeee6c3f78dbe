"""One worker: it puts the parts together, and hands each message to the part that it is for."""

from __future__ import annotations

import errno
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from torchkeel.rpc._backend import Message, Peer
from torchkeel.rpc._core import flow, wire
from torchkeel.rpc._core.barrier import Barriers
from torchkeel.rpc._core.callee import Callee
from torchkeel.rpc._core.caller import Caller
from torchkeel.rpc._core.clock import log
from torchkeel.rpc._core.endpoint import Endpoint
from torchkeel.rpc._core.membership import Membership
from torchkeel.rpc._core.refcounts import Handle, RefCounts
from torchkeel.rpc._core.shutdown import Shutdown
from torchkeel.rpc._core.wire import CALL, ERROR, HEADER, NOTE, RESULT, STUB
from torchkeel.rpc._errors import RpcMemoryError, RpcTimeoutError
from torchkeel.rpc._options import RpcBackendOptions

_LINGER = 5.0


class Agent:
    """It is also the `Inbox` of its backend."""

    training: Any
    """Distributed autograd's state. The core does not look at it."""
    backward_from: Callable[[Any, int, bool], None]
    """Distributed autograd's hook for `RRef.backward`."""

    def __init__(
        self,
        me: Peer,
        options: RpcBackendOptions,
        dynamic: bool,
        new_rref: Callable[[Agent, Handle], Any],
    ) -> None:
        self.dynamic = dynamic
        self.endpoint = endpoint = Endpoint(me, options, self.deliver)
        self.refcounts = RefCounts(endpoint, lambda handle: new_rref(self, handle))
        self.caller = Caller(endpoint, self.refcounts)
        self.callee = Callee(endpoint, self.refcounts)
        self.membership = Membership(endpoint)
        self.barriers = Barriers(endpoint)
        self._shutdown = Shutdown(endpoint, self.caller, self.callee)
        self.on_lost_note: list[Callable[[Exception], None]] = []
        self.on_stop: list[Callable[[], None]] = []
        """Run as `close` begins."""
        self.on_close: list[Callable[[], None]] = []
        """Run, latest first, once the threads have ended."""
        self._live = endpoint.peers.live
        self._closing = threading.Lock()

    def open(self) -> None:
        """Begin to serve calls."""
        self.endpoint.expects_losses = False
        self.callee.open()

    def deliver(self, message: Message) -> None:
        endpoint, first = self.endpoint, message[0]
        kind, depth, key, number, _ = HEADER.unpack_from(first)
        sender = self._live.get(key)
        if endpoint.closed:
            return
        if kind == wire.HELLO:
            self.membership.hello(number, bytes(first[HEADER.size :]))
        if sender is None:
            return
        sender.silence = 0
        if kind & ~STUB == CALL:
            sender.watched = sender is not endpoint.me
            self.callee.enqueue(sender, depth, number, message)
        elif kind & ~STUB in (RESULT, ERROR):
            self.caller.answered(sender, number, message)
        elif kind == NOTE:
            endpoint.control_pool.submit(endpoint.run_note, message)
        elif kind == NOTE | STUB:
            for subscriber in self.on_lost_note:
                subscriber(RpcMemoryError(bytes(first[HEADER.size :]).decode()))
        elif kind == wire.STARTED:
            flow.note_started(sender, bytes(first[HEADER.size :]))
        elif kind == wire.SHORTAGE:
            sender.shortage = (bytes(first[HEADER.size :]).decode(), time.monotonic())
        else:
            self.membership.signalled(sender, kind, number)

    def serve(self, message: Message, reply: Callable[[Message], None]) -> None:
        _, depth, key, number, _ = HEADER.unpack_from(message[0])
        sender = self._live.get(key)
        if sender is not None and not self.endpoint.closed:
            sender.silence, sender.watched = 0, True
            self.callee.serve(sender, depth, number, message, reply)

    def exchange(self, peer: Peer, message: Message, timeout: float) -> Message:
        if (callee := self._live.get(peer.incarnation)) is None:
            raise ConnectionError("it is gone")
        return self.caller.exchange(callee, message, timeout)

    def truncated(self, start: bytes, error: Exception) -> Message:
        lacks = "file descriptors" if getattr(error, "errno", 0) == errno.EMFILE else "memory"
        me = self.endpoint.me
        return wire.stub(start, f"{me} is out of {lacks}, and cannot take the message: {error}")

    def call_later(self, delay: float, job: Callable[[], object]) -> None:
        self.endpoint.clock.after(delay, job)

    def heard(self, incarnation: int) -> None:
        if contact := self._live.get(incarnation):
            contact.silence = 0

    def lost(self, incarnation: int, reason: str) -> None:
        self.endpoint.lose(incarnation, reason)

    def shut_down(self, timeout: float = math.inf) -> None:
        """Close gracefully. Raises if that takes too long, or if a function is left running."""
        try:
            self._shutdown.run(timeout, self.dynamic)
        except BaseException:
            self.close(linger=0)
            raise
        if unfinished := self.close(linger=_LINGER, warn=False):
            raise RpcTimeoutError(
                f"{unfinished}, and the end of this process would cut that short; wait for the "
                "call before shutdown(), or give shutdown() a timeout that is long enough"
            )

    def close(self, linger: float = _LINGER, *, warn: bool = True) -> str | None:
        """Release everything. Says what still runs after `linger` seconds, if anything does."""
        endpoint = self.endpoint
        with self._closing:
            if endpoint.closed:
                return None
            endpoint.closed = True
        self.callee.open()
        with endpoint.peers.changed:
            endpoint.peers.changed.notify_all()
        try:
            for stop in self.on_stop:
                stop()
            endpoint.close_backend()
        finally:
            self.caller.fail(None)
            self.refcounts.close()
            unfinished = self._await_tasks(linger)
            if unfinished and warn:
                log.warning("%s", unfinished)
            endpoint.clock.close()
            endpoint.threads.close(time.monotonic() + (0 if unfinished else 1))
            while self.on_close:
                self.on_close.pop()()
        return unfinished

    def _await_tasks(self, linger: float) -> str | None:
        deadline = time.monotonic() + linger
        while (names := self._unfinished()) and time.monotonic() < deadline:
            time.sleep(0.002)
        if not names:
            return None
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        return f"{self.endpoint.me} shut down while it still ran {'; '.join(names[:3])}{more}"

    def _unfinished(self) -> list[str]:
        callbacks = ["a future's callback"] * len(self.caller.finishing)
        return [*map(str, self.callee.running()), *callbacks]
