"""All of a worker's open streams, and the memory that they use."""

from __future__ import annotations

import math
import socket
import time

from torchkeel.rpc._backend import Inbox
from torchkeel.rpc._backends.socket.loop import Loop
from torchkeel.rpc._backends.socket.memory import UNUSED, BufferPool
from torchkeel.rpc._backends.socket.segments import Segments
from torchkeel.rpc._backends.socket.stream import Stream

BROKEN = (OSError, EOFError, ValueError)
CLOSED = "its connection closed, so it has died or stopped"


def reason(error: BaseException) -> str:
    closed = isinstance(error, EOFError | ConnectionError)
    return CLOSED if closed else f"its connection failed: {error!r}"


class Streams:
    def __init__(self, inbox: Inbox, loop: Loop) -> None:
        self._inbox = inbox
        self._loop = loop
        self._is_sweeping = False
        self.open: set[Stream] = set()
        self.given_up: set[int] = set()
        self.is_closing = False
        self.buffers = BufferPool(lambda: loop.soon(self._sweep_later))
        self.segments = Segments(self.buffers, lambda: loop.soon(self._sweep_later))

    def add(self, sock: socket.socket, peer: int) -> Stream:
        stream = Stream(sock, peer, self.buffers, self.segments, self._inbox.truncated)
        self.open.add(stream)
        return stream

    def wants(self, peer: int) -> bool:
        return peer not in self.given_up and not self.is_closing

    def close(self, stream: Stream) -> None:
        stream.close()
        self.open.discard(stream)

    def release_memory(self) -> None:
        self.buffers.sweep(math.inf)
        self.segments.close()

    def _sweep_later(self) -> None:
        if not self._is_sweeping:
            self._is_sweeping = True
            self._loop.after(1, self._sweep)

    def _sweep(self) -> None:
        self._is_sweeping = False
        self.buffers.sweep(time.monotonic() - UNUSED)
        self.segments.sweep(time.monotonic() - UNUSED)
        if not (self.buffers.is_empty() and self.segments.is_empty()):
            self._sweep_later()
