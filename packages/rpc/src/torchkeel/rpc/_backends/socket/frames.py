"""Messages as bytes on a stream. Nothing here touches a socket.

u32 parts after the first | u32 segment, or 0 | u64 length of the first part
u64 length of each further part
the first part | the further parts, each padded to 64 bytes, unless they lie in the segment
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Generator, Iterator, Sequence

from torchkeel.rpc._backend import MAX_BYTES, MAX_PARTS, Message
from torchkeel.rpc._backends.socket.memory import ALIGN, offsets
from torchkeel.rpc._interrupts import from_signal_handler

PREFIX = struct.Struct("<IIQ")
_JOINED = 1 << 15
_BLOCK = 1 << 20
"""Small parts are received together, in blocks of about this size."""
_START = 1 << 16
_PADDING = bytes(ALIGN)
_DISCARDED = memoryview(bytearray(1 << 16))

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
        for part in message[1:]:
            if len(part):
                pieces.append(part)
            if gap := -len(part) % ALIGN:
                pieces.append(_PADDING[:gap])
    return pieces


class Parser:
    """Give it bytes with `feed`, or write them straight into `hole` and call `filled`.

    A message that there is no room for is read to its end, and `truncated` says what takes its
    place. So the stream stays usable.
    """

    def __init__(
        self,
        allocate: Callable[[int], memoryview],
        borrow: Callable[[int, int], memoryview],
        truncated: Callable[[bytes, Exception], Message],
    ) -> None:
        self._allocate = allocate
        self._borrow = borrow
        self._truncated = truncated
        self._frame: Generator[memoryview, None, None] | None = None
        self._message: Message = ()
        self.hole: memoryview | None = None
        """Where the next bytes belong, inside a frame."""

    def feed(self, data: bytes) -> list[Message]:
        messages: list[Message] = []
        start, end = 0, len(data)
        while start < end:
            if self.hole is None:
                if end - start >= 16:
                    more, segment, size = PREFIX.unpack_from(data, start)
                    body = start + 16 + 8 * more
                    if body + size <= end and bool(more) == bool(segment):
                        first = data[body : body + size]
                        if more:
                            sizes = struct.unpack_from(f"<{more}Q", data, start + 16)
                            messages.append(self._from_segment(first, segment, sizes))
                        else:
                            messages.append([first])
                        start = body + size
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
        while self.hole is not None and not self.hole:
            self.hole = next(self._frame, None)
        if self.hole is not None:
            return []
        message, self._message, self._frame = self._message, (), None
        return [message]

    def abandon(self) -> None:
        """Let go of a frame's buffers, which may be large."""
        self.hole = self._frame = None

    def _parse(self) -> Generator[memoryview, None, None]:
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
        starts = offsets(sizes)
        rest = 0 if segment else starts[-1]
        try:
            first = self._allocate(size)
        except MemoryError as error:
            if from_signal_handler(error):
                raise
            cause, start = MemoryError(str(error)), memoryview(bytearray(min(size, _START)))
            yield start
            yield from _discard(size - len(start) + rest)
            if segment:
                self._from_segment(start, segment, sizes)
            self._message = self._truncated(bytes(start), cause)
            return
        yield first
        if segment:
            self._message = self._from_segment(first, segment, sizes)
            return
        message = [first]
        for begin, end in _blocks(starts):
            base = starts[begin]
            try:
                block = self._allocate(starts[end] - base)
            except MemoryError as error:
                if from_signal_handler(error):
                    raise
                self._message, message = self._truncated(bytes(first[:_START]), error), []
                break
            yield block
            rest -= len(block)
            message += (block[starts[i] - base :][: sizes[i]] for i in range(begin, end))
        else:
            self._message = message
        yield from _discard(rest)

    def _from_segment(self, first: Buffer, segment: int, sizes: Sequence[int]) -> Message:
        starts = offsets(sizes)
        try:
            shared = self._borrow(segment, starts[-1])
        except (MemoryError, OSError) as error:
            if from_signal_handler(error):
                raise
            return self._truncated(bytes(first[:_START]), error)
        return [first, *[shared[at : at + size] for at, size in zip(starts, sizes, strict=False)]]


def _blocks(starts: list[int]) -> Iterator[tuple[int, int]]:
    """Runs of parts. A large part is alone, so that keeping a small one does not keep it."""
    begin = 0
    for index, (start, end) in enumerate(itertools.pairwise(starts)):
        if index > begin and (end - start >= _BLOCK or start - starts[begin] >= _BLOCK):
            yield begin, index
            begin = index
    if len(starts) > 1:
        yield begin, len(starts) - 1


def _discard(size: int) -> Iterator[memoryview]:
    for done in range(0, size, len(_DISCARDED)):
        yield _DISCARDED[: size - done]
