"""Messages as bytes on a stream. Nothing here touches a socket.

u32 parts after the first | u32 segment, or 0 | u64 length of the first part
u64 length of each further part
the first part | the further parts, unless they lie in the segment
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Generator

from torchkeel.rpc._backend import MAX_BYTES, MAX_PARTS, Message
from torchkeel.rpc._backends.socket.memory import padded

PREFIX = struct.Struct("<IIQ")
_JOINED = 1 << 15

Buffer = bytes | bytearray | memoryview


class FrameError(ValueError):
    """The stream is not made of frames."""


def encode(message: Message, segment: int = 0) -> list[Buffer]:
    first, more = message[0], len(message) - 1
    start = PREFIX.pack(more, segment, len(first))
    if more:
        start += struct.pack(f"<{more}Q", *map(len, message[1:]))
    pieces: list[Buffer] = [start + first] if len(first) < _JOINED else [start, first]
    if more and not segment:
        pieces += [part for part in message[1:] if len(part)]
    return pieces


class Parser:
    """Give it bytes with `feed`, or write them straight into `hole` and call `filled`."""

    def __init__(
        self, allocate: Callable[[int], memoryview], borrow: Callable[[int, int], memoryview]
    ) -> None:
        self._allocate = allocate
        self._borrow = borrow
        self._frame: Generator[memoryview, None, Message] | None = None
        self.hole: memoryview | None = None
        """Where the next bytes belong, inside a frame."""

    def feed(self, data: bytes) -> list[Message]:
        messages: list[Message] = []
        start, end = 0, len(data)
        while start < end:
            if self.hole is None:
                if end - start >= 16:
                    more, segment, size = PREFIX.unpack_from(data, start)
                    if not (more or segment) and start + 16 + size <= end:
                        start += 16 + size
                        messages.append([data[start - size : start]])
                        continue
                self._frame = self._parse()
                self.hole = next(self._frame)
            count = min(len(self.hole), end - start)
            self.hole[:count] = memoryview(data)[start : start + count]
            start += count
            messages += self.filled(count)
        return messages

    def filled(self, count: int) -> list[Message]:
        assert self.hole is not None
        assert self._frame is not None
        self.hole = self.hole[count:]
        try:
            while not self.hole:
                self.hole = next(self._frame)
        except StopIteration as finished:
            self.hole = self._frame = None
            return [finished.value]
        return []

    def abandon(self) -> None:
        """Let go of a frame's buffers, which may be large."""
        self.hole = self._frame = None

    def _parse(self) -> Generator[memoryview, None, Message]:
        prefix = memoryview(bytearray(PREFIX.size))
        yield prefix
        more, segment, size = PREFIX.unpack(prefix)
        if more >= MAX_PARTS or size > MAX_BYTES or (segment and not more):
            raise FrameError(f"a frame announced {more + 1} parts and {size} bytes")
        table = memoryview(bytearray(8 * more))
        yield table
        sizes = struct.unpack(f"<{more}Q", table)
        if size + sum(sizes) > MAX_BYTES:
            raise FrameError(f"a frame announced {size + sum(sizes)} bytes")
        message = []
        for length in (size,) if segment else (size, *sizes):
            message.append(self._allocate(length))
            yield message[-1]
        if segment:
            shared, start = self._borrow(segment, sum(map(padded, sizes))), 0
            for length in sizes:
                message.append(shared[start : start + length])
                start += padded(length)
        return message
