"""Dedicated connections, each of which carries one synchronous call at a time.

The caller reads its own reply, and the callee runs the function on the thread that reads the
connection, so no thread hands work to another. They are an optimisation: dialled in the background
for peers that are called often, capped, and closed when idle. Without one, a call takes the shared
connection. So a caller that is interrupted, or out of time, can simply give its connection up.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import queue
import selectors
import socket
import threading
import time

from torchkeel.rpc._backend import Inbox, Message, Peer
from torchkeel.rpc._backends.socket.busy_poll import BusyPoll
from torchkeel.rpc._backends.socket.connector import HANDSHAKE_SECONDS, Connector
from torchkeel.rpc._backends.socket.handshake import ACCEPTED, DEDICATED
from torchkeel.rpc._backends.socket.loop import Loop
from torchkeel.rpc._backends.socket.stream import Stream
from torchkeel.rpc._backends.socket.streams import BROKEN, Streams, reason
from torchkeel.rpc._interrupts import from_signal_handler

MAX_SERVED, MAX_PER_PEER = 64, 16
_CALLS_BEFORE_DIAL = 4
_IDLE = 5.0


class DedicatedClients:
    """The caller's connections to one peer."""

    def __init__(
        self,
        peer: Peer,
        inbox: Inbox,
        loop: Loop,
        streams: Streams,
        connector: Connector,
        busy_poll: BusyPoll | None,
    ) -> None:
        self._peer = peer
        self._inbox = inbox
        self._loop = loop
        self._streams = streams
        self._connector = connector
        self._busy_poll = busy_poll
        self._idle: collections.deque[Stream] = collections.deque()
        self._take = (collections.deque.pop, (self._idle,))
        self._all: set[Stream] = set()
        self._given_up: list[Stream] = []
        self._abandoned: set[Stream] = set()
        self._unfinished: dict[int, object] = {}
        """The first parts of messages whose end is known not to have been sent."""
        self._misses = 0
        self._next_dial = 0.0

    def request(self, message: Message, timeout: float) -> Message | None:
        """Returns None, having sent nothing, if no connection is idle."""
        taken: list[Stream] = []
        try:
            if self._idle:
                taken.extend(map(*self._take))  # One call to C, so no interrupt loses it.
                reply = self._exchange(taken[0], message, timeout)
        except BaseException as error:
            self._given_up.extend(taken)  # The sweep finds it, should a second interrupt come.
            self._loop.soon(self._abandon)
            if from_signal_handler(error) or (type(error) is TimeoutError and not error.errno):
                raise
            if isinstance(error, BROKEN):
                raise ConnectionError(reason(error)) from None
            if taken:  # Otherwise, another thread was first to the last idle connection.
                raise
        if not taken:
            self._miss()
            return None
        self._idle.append(taken[0])
        if not self._is_wanted():
            self._loop.soon(self.close)
        return reply

    def _exchange(self, stream: Stream, message: Message, timeout: float) -> Message:
        stream.in_doubt = True
        stream.used = now = time.monotonic()
        deadline, left = now + timeout, timeout
        try:
            pieces, filled = stream.frame(message)
        except BaseException:
            self._unfinished[id(message[0])] = message[0]
            raise
        if stream.write(pieces, filled):
            self._drain(stream, message[0], deadline)
            left = max(deadline - time.monotonic(), 0)
        stream.in_doubt = False
        polls = self._busy_poll is not None and len(self._all) == 1 and left > 0.01
        is_ready = polls and self._busy_poll.wait(stream.poller)  # type: ignore[union-attr]
        while True:
            if is_ready or stream.await_input(left):
                stream.in_doubt = True
                if replies := stream.read():
                    return replies[0]
                stream.in_doubt = is_ready = False
                self._inbox.heard(stream.peer)
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError

    def _drain(self, stream: Stream, first_part: object, deadline: float) -> None:
        while True:
            self._unfinished[id(first_part)] = first_part
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            stream.await_room(left)
            del self._unfinished[id(first_part)]
            if not stream.flush():
                return

    def withdraw(self, first_part: object) -> bool:
        return self._unfinished.pop(id(first_part), None) is not None

    def _miss(self) -> None:
        self._misses += 1
        if self._misses >= _CALLS_BEFORE_DIAL and time.monotonic() > self._next_dial:
            self._loop.soon(self._dial)

    # From here on, all runs on the loop's thread.

    def _dial(self) -> None:
        def done(sock: socket.socket, answer: int) -> None:
            if answer != ACCEPTED or not self._is_wanted():
                sock.close()
                failed("")
                return
            if not self._all:
                self._loop.after(1, self._sweep)
            self._all.add(stream := self._streams.add(sock, self._peer.incarnation))
            self._idle.append(stream)
            self._next_dial = 0

        def failed(why: str) -> None:
            self._next_dial = time.monotonic() + 1

        if len(self._all) >= MAX_PER_PEER:
            failed("")
        elif self._next_dial != math.inf:
            self._next_dial = math.inf
            self._connector.dial(self._peer, DEDICATED, done, failed, self._is_wanted)

    def _abandon(self) -> None:
        """The late reply may carry RRefs, so it is read if the stream is still in step."""
        while self._given_up:
            self._all.discard(stream := self._given_up.pop())
            if stream.in_doubt or len(self._abandoned) >= MAX_PER_PEER or not self._is_wanted():
                self._streams.close(stream)
            else:
                self._abandoned.add(stream)
                handler = functools.partial(self._read_late_reply, stream)
                self._loop.watch(stream.sock, selectors.EVENT_READ, handler)

    def _is_wanted(self) -> bool:
        return self._streams.wants(self._peer.incarnation)

    def _read_late_reply(self, stream: Stream, events: int) -> None:
        with contextlib.suppress(*BROKEN):
            if not (replies := stream.read()):
                self._inbox.heard(stream.peer)
                return
            self._inbox.deliver(replies[0])
        self._drop(stream)

    def _drop(self, stream: Stream) -> None:
        self._loop.ignore(stream.sock)
        self._abandoned.discard(stream)
        self._all.discard(stream)
        self._streams.close(stream)

    def _sweep(self) -> None:
        self._abandon()
        self._close_idle(time.monotonic() - _IDLE)
        if self._all:
            self._loop.after(1, self._sweep)

    def _close_idle(self, before: float) -> None:
        with contextlib.suppress(IndexError):
            while (stream := self._idle.popleft()).used < before:
                self._drop(stream)
                self._misses = 0
            self._idle.appendleft(stream)

    def close(self) -> None:
        self._abandon()
        self._close_idle(math.inf)
        for stream in self._abandoned.copy():
            self._drop(stream)


class DedicatedServers:
    """The callee's threads, one for each connection."""

    def __init__(self, name: str, inbox: Inbox, streams: Streams, poll: BusyPoll | None) -> None:
        self._name = name
        self._inbox = inbox
        self._streams = streams
        self._busy_poll = poll
        self._threads: set[threading.Thread] = set()
        self._accepted: queue.SimpleQueue[Stream | None] = queue.SimpleQueue()

    def reserve(self) -> bool:
        """Start a thread before the caller is promised one, since that may fail."""
        if len(self._threads) >= MAX_SERVED:
            return False
        thread = threading.Thread(target=self._run, name=self._name, daemon=True)
        try:
            thread.start()
        except (RuntimeError, MemoryError):
            return False
        self._threads.add(thread)
        return True

    def serve(self, stream: Stream) -> None:
        self._accepted.put(stream)

    def close(self) -> None:
        deadline, threads = time.monotonic() + 1, self._threads - {threading.current_thread()}
        for _ in threads:
            self._accepted.put(None)
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _run(self) -> None:
        try:
            with contextlib.suppress(queue.Empty):
                if stream := self._accepted.get(timeout=30 * HANDSHAKE_SECONDS):
                    self._serve(stream)
        finally:
            self._threads.discard(threading.current_thread())

    def _serve(self, stream: Stream) -> None:
        def reply(message: Message) -> None:
            frame = stream.frame(message)
            try:
                with stream.lock:
                    is_left = stream.write(*frame)
                while is_left:
                    stream.await_room(math.inf)
                    with stream.lock:
                        is_left = stream.flush()
            except BROKEN:
                stream.interrupt()  # Nothing may follow a torn frame.

        is_ready = False
        try:
            while True:
                try:
                    if not is_ready:
                        stream.await_input(math.inf)
                    messages, is_ready = stream.read(), False
                except BROKEN:
                    return
                if messages:
                    self._inbox.serve(messages.pop(), reply)
                    if self._busy_poll and len(self._threads) == 1:
                        is_ready = self._busy_poll.wait(stream.poller)
                elif messages is not None:
                    self._inbox.heard(stream.peer)
        finally:
            self._streams.close(stream)
