"""An authenticated connection: frames in and out, without ever blocking."""

from __future__ import annotations

import array
import collections
import contextlib
import errno
import itertools
import math
import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any

from torchkeel.rpc._backend import Message
from torchkeel.rpc._backends.socket import frames
from torchkeel.rpc._backends.socket.frames import Buffer
from torchkeel.rpc._backends.socket.memory import BufferPool
from torchkeel.rpc._backends.socket.segments import MIN_SHARED, FilledSegment, Segments
from torchkeel.rpc._interrupts import from_signal_handler

_CHUNK = 1 << 16
_RECORD = 1 << 14
"""The most that one TLS record holds."""
_SEND = int(getattr(socket, "MSG_NOSIGNAL", 0))
_RECEIVE = ((_CHUNK,), (socket.CMSG_SPACE(4 * 8),), (int(getattr(socket, "MSG_CMSG_CLOEXEC", 0)),))
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

Frame = tuple[list[Buffer], FilledSegment | None]
"""Its pieces, and the segment whose descriptor travels on the first byte."""


class Stream:
    """One thread reads at a time. Where several write, they hold `lock`."""

    def __init__(
        self,
        sock: socket.socket,
        peer: int,
        buffers: BufferPool,
        segments: Segments,
        truncated: Callable[[bytes, Exception], Message],
    ) -> None:
        self.sock = sock
        self.peer = peer
        self.closed = False
        self.used = time.monotonic()
        self.lock = threading.RLock()
        self.backlog: collections.deque[tuple[Buffer, FilledSegment | None]] = collections.deque()
        """What the socket has not yet taken."""
        self.in_doubt = False
        """Set by a user of a dedicated connection while an interrupt could lose its place."""
        self.poller = select.poll()
        self.poller.register(sock, select.POLLIN)
        self._segments = segments
        self._tls = isinstance(sock, ssl.SSLSocket)
        self._unix = sock.family == socket.AF_UNIX
        self._shares = self._unix and hasattr(os, "memfd_create")
        self._received: list[Any] = []
        self._descriptors: dict[int, None] = {}
        self._parser = frames.Parser(buffers.allocate, self._borrow, truncated)

    def frame(self, message: Message) -> Frame:
        """Its pieces are the message's own buffers, unless those went into a segment."""
        if len(message) == 1:
            return frames.encode(message), None
        filled = None
        if self._shares and sum(map(len, message[1:])) >= MIN_SHARED:
            filled = self._segments.share(self.peer, message[1:])
        return frames.encode(message, filled.segment.number if filled else 0), filled

    def write(self, pieces: list[Buffer], filled: FilledSegment | None) -> bool:
        """Write what the socket takes, and keep the rest. Returns whether any is left."""
        if len(pieces) == 1 and not (self.backlog or self._tls):
            if (sent := self._send(pieces, filled)) == len(pieces[0]):
                return False
            self.backlog.append((memoryview(pieces[0])[sent:], None if sent else filled))
            return True
        self.backlog.extend(zip(pieces, itertools.chain([filled], itertools.repeat(None))))  # noqa: B905
        return self.flush()

    def flush(self) -> bool:
        """Returns whether any is left."""
        backlog = self.backlog
        while backlog:
            first, filled = backlog[0]
            rest = () if self._tls else itertools.islice(backlog, 1, 512)
            plain = itertools.takewhile(lambda entry: entry[1] is None, rest)
            if not (sent := self._send([first, *(piece for piece, _ in plain)], filled)):
                return True
            while backlog and sent >= len(backlog[0][0]):
                sent -= len(backlog.popleft()[0])
            if sent:
                backlog[0] = (memoryview(backlog[0][0])[sent:], None)
        return False

    def _send(self, pieces: list[Buffer], filled: FilledSegment | None) -> int:
        sent = 0
        try:
            if self._tls:  # It takes one record at a time.
                view, send = memoryview(pieces[0]), self.sock.send
                while sent < len(view):
                    sent += send(view[sent : sent + _RECORD])
                return sent
            if filled is None and len(pieces) == 1:
                return self.sock.send(pieces[0], _SEND)
            return self.sock.sendmsg(pieces, _rights(filled) if filled else (), _SEND)
        except OSError as error:
            # The second: this user has too many descriptors under way, for the moment.
            is_full = isinstance(error, _WOULD_BLOCK) or error.errno == errno.ETOOMANYREFS
            if not is_full or _is_interrupt(error):
                raise
            return sent

    def read(self) -> list[Message] | None:
        """The messages that one read completes, or None if there was nothing to read."""
        parser = self._parser
        try:
            if self._tls:
                with self.lock:
                    return self._read_tls()
            if (hole := parser.hole) is not None and len(hole) >= _RECORD:
                # A descriptor rides on a frame's first byte, so none can be missed here.
                if count := self.sock.recv_into(hole, min(len(hole), 1 << 30)):
                    return parser.filled(count)
                data = b""
            elif self._unix:
                # One call to C both receives and records, so an interrupt leaks no descriptor.
                self._received.extend(map(self.sock.recvmsg, *_RECEIVE))
                data, ancillary, _, _ = self._received[0]
                if ancillary:
                    self._take_descriptors()
                self._received.clear()
            else:
                data = self.sock.recv(_CHUNK)
        except _WOULD_BLOCK as error:
            if _is_interrupt(error):
                raise
            return None
        if not data:
            raise EOFError
        return parser.feed(data)

    def _read_tls(self) -> list[Message]:
        """A whole record always fits, so no decrypted bytes stay behind, unseen by `poll`."""
        hole, count = self._parser.hole, 0
        if hole is None or len(hole) < _RECORD:
            if data := self.sock.recv(_RECORD):
                return self._parser.feed(data)
            raise EOFError
        receive, last = self.sock.recv_into, min(len(hole), 1 << 20) - _RECORD
        try:
            while count <= last and (more := receive(hole[count : count + _RECORD])):
                count += more
        except _WOULD_BLOCK as error:
            if not count or _is_interrupt(error):
                raise
        if not count:
            raise EOFError
        return self._parser.filled(count)

    def await_input(self, timeout: float) -> bool:
        return bool(self.poller.poll(None if timeout == math.inf else min(timeout, 3600) * 1000))

    def await_room(self, timeout: float) -> None:
        poller = select.poll()
        poller.register(self.sock, select.POLLOUT)
        poller.poll(min(timeout, 0.25) * 1000)

    def _take_descriptors(self) -> None:
        for _, ancillary, _, _ in self._received:
            for _, _, rights in ancillary:
                self._descriptors.update(dict.fromkeys(array.array("i", rights)))

    def _borrow(self, segment: int, size: int) -> memoryview:
        if not self._descriptors:  # The kernel drops one that this process has no room for.
            raise OSError(errno.EMFILE, "a segment came without its descriptor; raise `ulimit -n`")
        descriptor = next(iter(self._descriptors))
        try:
            return self._segments.borrow(self.peer, segment, descriptor, size)
        finally:
            del self._descriptors[descriptor]
            os.close(descriptor)

    def interrupt(self, how: int = socket.SHUT_RDWR) -> None:
        """Wake whoever waits on it. What has already arrived can still be read."""
        with self.lock, contextlib.suppress(OSError):
            socket.socket.shutdown(self.sock, how)

    def close(self) -> None:
        """Only the reader may, since another socket could get the descriptor's number."""
        with self.lock:
            self.closed = True
            self.sock.close()
            self.backlog.clear()
            self._take_descriptors()
            self._received.clear()
            while self._descriptors:
                os.close(self._descriptors.popitem()[0])
            self._parser.abandon()


def _is_interrupt(error: OSError) -> bool:
    return not isinstance(error, ssl.SSLError) and from_signal_handler(error)


def _rights(filled: FilledSegment) -> list[tuple[int, int, array.array[int]]]:
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [filled.segment.descriptor]))]
