"""An authenticated connection: messages in and out, with a backlog of what is not yet written."""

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
import struct
import threading
import time

from torchkeel.rpc._backend import Message
from torchkeel.rpc._backends.socket import frames
from torchkeel.rpc._backends.socket.frames import Buffer
from torchkeel.rpc._backends.socket.memory import MIN_SHARED, Memory

_CHUNK = 1 << 16
_DIRECT = 1 << 14
_BATCH = 256
_DONTWAIT = int(socket.MSG_DONTWAIT)
_SEND = _DONTWAIT | int(getattr(socket, "MSG_NOSIGNAL", 0))
_CLOEXEC = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_ANCILLARY = socket.CMSG_SPACE(4 * 8)
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
SLICE = 0.25
"""The longest that one blocking read lasts, where reads have a deadline."""


class Stream:
    """One thread reads at a time; any may write.

    A plain socket is blocking, so that waiting for a reply is one system call, and each other
    operation asks not to wait. A TLS socket never blocks, and is used under the lock.
    """

    def __init__(self, sock: socket.socket, peer: int, memory: Memory) -> None:
        self.sock = sock
        self.peer = peer
        self.closed = False
        self.events = self.streak = 0
        self.flushing = False
        """Whether the loop is due to write the backlog."""
        self.is_spent = False
        """Whether it is to be closed after the next message."""
        self.used = time.monotonic()
        self.lock = threading.Lock()
        self.backlog: collections.deque[tuple[Buffer, int | None]] = collections.deque()
        """Pieces, each with the descriptor that travels on its first byte."""
        self._memory = memory
        self._tls = isinstance(sock, ssl.SSLSocket)
        self._unix = sock.family == socket.AF_UNIX
        self._shares = self._unix and hasattr(os, "memfd_create")
        self._descriptors: collections.deque[int] = collections.deque()
        self._parser = frames.Parser(memory.allocate, self._borrow)
        self._slice = math.inf
        sock.setblocking(not self._tls)

    def slice_reads(self) -> None:
        self._slice = SLICE
        timeout = struct.pack("ll", 0, int(SLICE * 1e6))
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)

    def write(self, message: Message, *, keep: bool, at_once: bool = True) -> bool:
        """Write what the socket takes, and queue the rest. Returns whether any is queued.

        With `keep`, the caller leaves the buffers alone until the backlog is empty or `own`ed.
        Unless `at_once`, small messages wait until there are enough for one system call.
        """
        segment, descriptor = 0, None
        if self._shares and len(message) > 1 and sum(map(len, message[1:])) >= MIN_SHARED:
            segment, descriptor = self._memory.share(self.peer, message[1:]) or (0, None)
        pieces = frames.encode(message, segment)
        with self.lock:
            backlog = self.backlog
            if self.closed:
                if descriptor is not None:
                    os.close(descriptor)
                raise BrokenPipeError("the connection is closed")
            small = len(pieces) == 1 and descriptor is None
            if small and not at_once and len(backlog) % _BATCH != _BATCH - 1:
                backlog.append((pieces[0], None))
                return True
            at_once = True
            if small and not backlog and not self._tls:
                try:
                    sent = self.sock.send(pieces[0], _SEND)
                except BlockingIOError:
                    sent = 0
                if sent == len(pieces[0]):
                    return False
                pieces, at_once = [bytes(pieces[0][sent:])], False
            backlog.append((pieces[0], descriptor))
            for piece in pieces[1:]:
                backlog.append((piece, None))
            try:
                if at_once:
                    self._flush()
            finally:
                if not keep:
                    self._own(len(pieces))
            return bool(backlog)

    def own(self) -> None:
        with self.lock:
            self._own(len(self.backlog))

    def _own(self, last: int) -> None:
        for index in range(-min(last, len(self.backlog)), 0):
            piece, descriptor = self.backlog[index]
            if type(piece) is not bytes:
                copy = self._memory.allocate(len(piece))
                copy[:] = piece
                self.backlog[index] = (copy, descriptor)

    def flush(self) -> bool:
        """Returns whether any is still queued."""
        with self.lock:
            self._flush()
            return bool(self.backlog)

    def _flush(self) -> None:
        backlog = self.backlog
        while backlog:
            first, descriptor = backlog[0]
            try:
                if self._tls:
                    sent = self.sock.send(memoryview(first)[: 1 << 20])
                else:
                    rest = itertools.islice(backlog, 1, 512)
                    plain = itertools.takewhile(lambda entry: entry[1] is None, rest)
                    rights = [] if descriptor is None else _rights(descriptor)
                    sent = self.sock.sendmsg([first, *(p for p, _ in plain)], rights, _SEND)
            except OSError as error:
                # The second: this user has too many descriptors under way, for the moment.
                if isinstance(error, _WOULD_BLOCK) or error.errno == errno.ETOOMANYREFS:
                    return
                raise
            if descriptor is not None:
                os.close(descriptor)
            while backlog and sent >= len(backlog[0][0]):
                sent -= len(backlog.popleft()[0])
            if sent:
                backlog[0] = (memoryview(backlog[0][0])[sent:], None)

    def read(self, block: bool) -> list[Message] | None:
        """The messages that one read completes, or None if there was nothing to read."""
        parser, flags = self._parser, 0 if block else _DONTWAIT
        try:
            if self._tls:
                return self._read_tls(block)
            if (hole := parser.hole) is not None and len(hole) >= _DIRECT:
                # A descriptor rides on a frame's first byte, so none can be missed here.
                if count := self.sock.recv_into(hole, min(len(hole), 1 << 30), flags):
                    return parser.filled(count)
                data = b""
            elif self._unix:
                data, ancillary, _, _ = self.sock.recvmsg(_CHUNK, _ANCILLARY, flags | _CLOEXEC)
                for _, _, rights in ancillary:
                    self._descriptors.extend(array.array("i", rights))
            else:
                data = self.sock.recv(_CHUNK, flags)
        except BlockingIOError:
            return None
        if not data:
            raise EOFError
        return parser.feed(data)

    def _read_tls(self, block: bool) -> list[Message] | None:
        try:
            with self.lock:
                # A whole record fits, so no decrypted bytes stay behind, unseen by `poll`.
                data = self.sock.recv(_CHUNK)
        except _WOULD_BLOCK:
            if block:
                self.wait(select.POLLIN, self._slice)
            return None
        if not data:
            raise EOFError
        return self._parser.feed(data)

    def wait(self, event: int, timeout: float) -> None:
        poll = select.poll()
        poll.register(self.sock, event)
        poll.poll(None if timeout == math.inf else max(min(timeout, 3600), 0) * 1000)

    def _borrow(self, segment: int, size: int) -> memoryview:
        if not self._descriptors:
            raise frames.FrameError("a segment came without its descriptor; check `ulimit -n`")
        descriptor = self._descriptors.popleft()
        try:
            return self._memory.borrow(self.peer, segment, descriptor, size)
        finally:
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
            self._descriptors.extend(d for _, d in self.backlog if d is not None)
            self.backlog.clear()
            while self._descriptors:
                os.close(self._descriptors.pop())
            self._parser.abandon()


def _rights(descriptor: int) -> list[tuple[int, int, array.array[int]]]:
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))]
