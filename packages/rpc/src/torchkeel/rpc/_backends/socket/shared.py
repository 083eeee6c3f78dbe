"""A peer's shared connection, which the first message makes and the loop reads.

Its end means that the peer is lost, so no frame may ever be torn on it. A sender queues a finished
copy. Other threads then write it at once, and the main thread leaves that to the loop.
"""

from __future__ import annotations

import collections
import contextlib
import selectors
import socket
import time

from torchkeel.rpc._backend import Inbox, Message, Peer
from torchkeel.rpc._backends.socket import frames
from torchkeel.rpc._backends.socket.connector import Connector
from torchkeel.rpc._backends.socket.handshake import ACCEPTED, SHARED
from torchkeel.rpc._backends.socket.loop import Loop
from torchkeel.rpc._backends.socket.segments import FilledSegment
from torchkeel.rpc._backends.socket.stream import Stream
from torchkeel.rpc._backends.socket.streams import BROKEN, Streams, reason
from torchkeel.rpc._interrupts import from_signal_handler, on_main_thread

_BURST, _BURST_GAP = 8, 0.0002
_BATCH = 1 << 15
_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE

_Queued = tuple[frames.Buffer, FilledSegment | None, object]
"""A whole frame, its segment, and the message's first part, whose id is its key."""


class SharedConnection:
    def __init__(
        self, key: int, inbox: Inbox, loop: Loop, streams: Streams, connector: Connector
    ) -> None:
        self._key = key
        self._inbox = inbox
        self._loop = loop
        self._streams = streams
        self._connector = connector
        self._queue: collections.OrderedDict[int, _Queued] = collections.OrderedDict()
        self._interrupted: dict[int, object] = {}
        """The first parts of messages whose copying an interrupt cut short."""
        self._stream: Stream | None = None
        self._is_dialling = self._awaits_room = False
        self._streak, self._last_sent = 0, 0.0
        self.peer: Peer | None = None
        self.readers: list[Stream] = []
        """If both sides dialled at once there are two, and both are read."""

    def send(self, message: Message) -> None:
        stream = self._stream
        try:
            pieces, filled = stream.frame(message) if stream else (frames.encode(message), None)
            data = pieces[0] if len(pieces) == 1 else self._streams.buffers.join(pieces)
        except BaseException as error:
            if from_signal_handler(error):
                self._interrupted[id(message[0])] = message[0]
            raise
        self._queue[id(message[0])] = (data, filled, message[0])
        # In a burst, writing each message alone would cost a system call and a wake-up.
        now = time.monotonic()
        self._streak = self._streak + 1 if now - self._last_sent < _BURST_GAP else 0
        self._last_sent = now
        in_burst = self._streak >= _BURST and len(self._queue) % 256
        if stream is None or in_burst or on_main_thread() or self._write(stream):
            self._loop.soon(self._flush)

    def withdraw(self, first_part: object) -> bool:
        if self._interrupted.pop(id(first_part), None) is not None:
            return True
        if (queued := self._queue.pop(id(first_part), None)) is None:
            return False
        if queued[1] is not None:
            queued[1].cancel()
        return True

    def backlog(self) -> int:
        begun = self._stream.backlog.copy() if self._stream else ()
        return sum(len(entry[0]) for entry in (*self._queue.values(), *begun))

    def has_unsent(self) -> bool:
        return bool(self._queue or (self._stream and self._stream.backlog))

    def _write(self, stream: Stream) -> bool:
        """Returns whether any is left. A frame stays in the queue until its turn has come."""
        try:
            with stream.lock:
                if stream.backlog and stream.flush():
                    return True
                while self._queue:
                    if self._write_next(stream):
                        return True
        except BROKEN as error:
            why = reason(error)
            self._loop.soon(lambda: self._broken(stream, why))
        return False

    def _write_next(self, stream: Stream) -> bool:
        small: list[frames.Buffer] = []
        size = 0
        while size < _BATCH:
            try:
                data, filled, _ = self._queue.popitem(last=False)[1]
            except KeyError:
                break
            if filled is not None or len(data) >= _BATCH:
                if small:
                    stream.backlog.append((b"".join(small), None))
                return stream.write([data], filled)
            small.append(data)
            size += len(data)
        return bool(small) and stream.write([b"".join(small)], None)

    # From here on, all runs on the loop's thread.

    def attach(self, stream: Stream) -> None:
        self.readers.append(stream)
        self._watch(stream, _READ)
        if self._stream is None:
            self._stream = stream
            self._flush()

    def close(self) -> None:
        self._queue.clear()
        while self.readers:
            self._loop.ignore(self.readers[-1].sock)
            self._streams.close(self.readers.pop())

    def _flush(self) -> None:
        if (stream := self._stream) is None:
            self._dial()
        elif stream.closed:
            self._queue.clear()
        elif (is_left := self._write(stream)) != self._awaits_room:
            self._awaits_room = is_left
            self._watch(stream, _READ | _WRITE if is_left else _READ)

    def _dial(self) -> None:
        def done(sock: socket.socket, answer: int) -> None:
            if answer == ACCEPTED:
                self.attach(self._streams.add(sock, self._key))
            else:
                sock.close()
                failed("it has given this worker up, or is shutting down")

        def failed(why: str) -> None:
            if self._stream is None:
                self._queue.clear()
                self._inbox.lost(self._key, why)

        def wanted() -> bool:
            return self._stream is None and self._key not in self._streams.given_up

        if self.peer is not None and not self._is_dialling:
            self._is_dialling = True
            self._connector.dial(self.peer, SHARED, done, failed, wanted)

    def _watch(self, stream: Stream, events: int) -> None:
        self._loop.watch(stream.sock, events, lambda events: self._on_event(stream, events))

    def _on_event(self, stream: Stream, events: int) -> None:
        if stream.closed:
            return
        try:
            if events & _READ and (messages := stream.read()) is not None:
                self._streak -= self._streak > 0  # Taking turns is no burst.
                for message in messages:
                    self._inbox.deliver(message)
                if not messages:
                    self._inbox.heard(self._key)
        except Exception as error:
            self._broken(stream, reason(error))
        else:
            if events & _WRITE:
                self._flush()

    def _broken(self, stream: Stream, why: str) -> None:
        if stream.closed:
            return
        for reader in self.readers:
            with contextlib.suppress(Exception):  # What it sent before its end still counts.
                while (messages := reader.read()) is not None:
                    for message in messages:
                        self._inbox.deliver(message)
        self.close()
        self._inbox.lost(self._key, why)
