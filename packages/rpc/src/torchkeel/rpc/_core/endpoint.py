"""What all parts of a worker share: who it is, its peers and threads, and a way to send.

It knows none of those parts. They subscribe to lost peers, and register handlers for their notes.
"""

from __future__ import annotations

import contextvars
import math
import time
from collections.abc import Callable
from typing import Any

from torchkeel.rpc._backend import Backend, Message, Peer
from torchkeel.rpc._core import pickling, wire
from torchkeel.rpc._core.attachments import Attachments
from torchkeel.rpc._core.clock import Clock, log
from torchkeel.rpc._core.peers import LEFT, Contact, Peers
from torchkeel.rpc._core.threads import Pool, Threads
from torchkeel.rpc._core.wire import HEADER
from torchkeel.rpc._errors import RpcError, RpcTimeoutError
from torchkeel.rpc._interrupts import from_signal_handler, on_main_thread
from torchkeel.rpc._options import RpcBackendOptions, seconds

_NOTE_DELAY = 0.01

SendFailed = Callable[[Contact, Any, MemoryError], None]


class Endpoint:
    backend: Backend

    def __init__(
        self, me: Peer, options: RpcBackendOptions, deliver: Callable[[Message], None]
    ) -> None:
        """`deliver` takes the messages that this worker sends to itself."""
        self._deliver = deliver
        self.me = Contact(me)
        self.options = options
        self.rpc_timeout = options.rpc_timeout
        self.peers = Peers()
        self.closed = False
        self.expects_losses = True
        """While the group starts or ends, a lost peer deserves no warning."""
        self.before_loss: list[Callable[[Contact], None]] = []
        """Told just before a peer counts as lost. They must not block."""
        self.on_loss: list[Callable[[Contact], None]] = []
        self.note_handlers: dict[str, Callable[..., None]] = {}
        self.context = contextvars.Context()
        """Each task runs in a copy of it."""
        self.clock = Clock(f"torchkeel-rpc-{me.name}-clock")
        try:
            self.threads = Threads(f"torchkeel-rpc-{me.name}-pool")
        except BaseException:
            self.clock.close()
            raise
        self.control_pool = self.pool(4, starved=_run_on_the_clock)
        """For replies and notes, which must not queue behind a backlog of calls."""
        self._send_pool = self.pool(1, starved=_run_on_the_clock)

    def pool(self, size: int, depth: int = 0, starved: Any = None) -> Pool:
        return Pool(self.threads, self.clock, self.context, size, depth, starved)

    def seconds(self, timeout: float | None) -> float:
        """torch's convention: -1 is the default, and 0 is no limit."""
        if timeout == -1 or timeout is None:
            return self.rpc_timeout or math.inf
        return seconds("timeout", timeout) or math.inf

    def timeout_error(self, callee: Contact, what: str, timeout: float) -> RpcTimeoutError:
        shortage, when = callee.shortage
        if not shortage or time.monotonic() - when > 3:
            shortage = "pass a longer `timeout` if it needs more"
        return RpcTimeoutError(
            f"{callee}: RPC ran for more than its timeout of {timeout:g} s ({what}); {shortage}"
        )

    def gone(self, callee: Contact) -> RpcError:
        if self.closed:
            return RpcError(f"{self.me} shut down before {callee} answered")
        return callee.error()

    def send(self, to: Contact, message: Message, failed: SendFailed | None = None) -> None:
        """A lack of memory is raised, or given to `failed` if it shows only later."""
        if to is self.me:
            copy = [message[0], *map(bytearray, message[1:])]
            self.clock.post((self._deliver, copy))
        elif self.backend.interrupt_safe or not on_main_thread():
            if not self.closed:
                self._send_now(to, message)
        elif not self.closed:
            copy = [message[0], *map(bytes, message[1:])]
            self._send_pool.submit(self._send_copy, to, copy, failed)

    def _send_copy(self, to: Contact, message: Message, failed: SendFailed | None) -> None:
        try:
            self._send_now(to, message)
        except MemoryError as error:
            if failed is None:
                raise
            failed(to, message[0], error)

    def _send_now(self, to: Contact, message: Message) -> None:
        if not to.lost:
            to.watched = True
            try:
                self.backend.send(to.peer, message)
            except Exception as error:
                if isinstance(error, MemoryError) or from_signal_handler(error):
                    raise
                self.lose(to.key, f"sending to it failed: {error!r}")

    def send_soon(self, to: Contact, message: Message) -> None:
        """For a thread that must not wait, even if a third party's backend does."""
        if self.backend.interrupt_safe:
            self.send(to, message)
        else:
            self._send_pool.submit(self.send, to, message)

    def signal(self, to: Contact, kind: int, number: int = 0, body: bytes = b"") -> None:
        self.send_soon(to, [HEADER.pack(kind, 0, self.me.key, number, 0) + body])

    def notify(self, to: Contact, handler: str, *args: Any) -> None:
        """Run one of a worker's `note_handlers`. Nothing comes back."""
        if not to.lost:
            self.send(to, self._note(handler, args))

    def notify_soon(self, to: Contact, handler: str, *args: int) -> None:
        """As `notify`, but it rides with the next call to that worker, if one is made in time.

        Then it runs just before that call, on the same thread, and wakes nobody.
        """
        to.notes.append(self._note(handler, args))
        if (now := time.monotonic()) > to.notes_due:
            self.clock.after(_NOTE_DELAY, self._send_notes, to)
            to.notes_due = now + _NOTE_DELAY

    def _send_notes(self, to: Contact) -> None:
        for note in to.take_notes():
            self.send_soon(to, note)

    def _note(self, handler: str, args: tuple[Any, ...]) -> Message:
        attachments = Attachments(None, None)
        body = pickling.dumps_items((handler, *args), attachments)
        return wire.pack(wire.NOTE, 0, self.me.key, 0, None, body, attachments)

    def run_note(self, message: Message) -> None:
        body = memoryview(message[0])[HEADER.size :]
        handler, *args = pickling.loads_items(body, message[1:], None)
        try:
            self.note_handlers[handler](*args)
        except RpcError:
            if not self.closed:
                raise

    def watch(self, contact: Contact) -> None:
        """Get in touch with a worker whose death matters to us, so that it is noticed at once."""
        if not contact.watched and contact is not self.me:
            self.clock.post((self.signal, contact, wire.PING))
            contact.watched = True

    def lose(self, key: int, reason: str) -> None:
        known = self.peers.live.get(key)
        if self.closed or known is None or known is self.me:
            return
        if on_main_thread():
            self.clock.post((self.lose, key, reason))
            while not (known.lost or self.closed):
                time.sleep(0.001)
            return
        reason = LEFT if known.is_leaving else reason
        for subscriber in self.before_loss:
            subscriber(known)
        if self.peers.lose(key, reason) is None:
            return
        if reason != LEFT and not self.expects_losses:
            self.control_pool.submit(log.warning, "%s: %s", self.me, known.error())
        self.control_pool.submit(self.backend.remove_peer, known.peer)
        for subscriber in self.on_loss:
            self.control_pool.submit(subscriber, known)

    def close_backend(self) -> None:
        deadline = time.monotonic() + 2
        while self._send_pool.is_busy() and time.monotonic() < deadline:
            time.sleep(0.001)
        if hasattr(self, "backend"):
            self.backend.close()


def _run_on_the_clock(pool: Pool, error: Exception, seconds: float) -> None:
    """Without these tasks, the threads that we do have might wait for ever."""
    for _ in range(len(pool.tasks)):
        pool.run_one()
