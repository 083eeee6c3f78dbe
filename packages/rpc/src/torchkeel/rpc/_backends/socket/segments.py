"""Shared memory between workers on one host.

A *segment* is an anonymous file that the sender fills and passes to a peer, whose tensors then use
it in place. Its first byte says that it is free: the receiver sets it when the last view dies, so
giving it back takes no message. Its second byte says that the receiver has yet to read it. Each
side forgets what it has not used for a while, and the kernel frees the memory once both have.

A forked child would share these tensors with its parent. So before a fork, each segment that is in
use is mapped again at the same address, but copy-on-write. That copies nothing, makes the tensors
as private as any others, and keeps the sender from ever seeing the segment as free.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import os
import struct
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchkeel.rpc._backends.socket.memory import ALIGN, BufferPool, capacity, copy_into, offsets
from torchkeel.rpc._interrupts import from_signal_handler

MIN_SHARED = 1 << 17
"""Below this, a socket is faster."""
_MAX_SEGMENTS, _MAX_PER_PEER, _MAX_MAPPINGS = 96, 32, 96
"""Each holds two descriptors, of which a process often gets only 1024."""
_MAX_UNREAD = 64 << 20
_FREE, _UNREAD = 0, 1
_MAP_FIXED = 0x10
_SET_FLAG = struct.Struct("?").pack_into

_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)


def _nobody() -> None:
    pass


class Segment:
    """One end of it."""

    __slots__ = ("descriptor", "is_private", "memory", "number", "peer", "used", "user")

    def __init__(self, peer: int, number: int, memory: mmap.mmap, descriptor: int) -> None:
        self.peer = peer
        self.number = number
        self.memory = memory
        self.descriptor = descriptor
        self.used = time.monotonic()
        self.user: Callable[[], Any] = _nobody
        """A weak reference: to a `FilledSegment`, or to the array below the receiver's views."""
        self.is_private = False

    def make_private(self) -> None:
        if (array := self.user()) is not None and not self.is_private:
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
            address = array.ctypes.data
            if _mmap(address, len(self.memory), access, flags, self.descriptor, 0) != address:
                raise OSError(ctypes.get_errno(), "cannot give received tensors private memory")
            self.is_private = True


class FilledSegment:
    """A filled segment on its way out. Its descriptor stays open while this lives."""

    __slots__ = ("__weakref__", "segment")

    def __init__(self, segment: Segment) -> None:
        self.segment = segment

    def cancel(self) -> None:
        self.segment.memory[:2] = b"\1\0"


class Segments:
    """`wake` is called when there is something to sweep."""

    def __init__(self, buffers: BufferPool, wake: Callable[[], None]) -> None:
        self._buffers = buffers
        self._wake = wake
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._own: list[Segment] = []
        self._mapped: dict[tuple[int, int], Segment] = {}
        self._closed = False

    def is_empty(self) -> bool:
        return not (self._own or self._mapped)

    def share(self, peer: int, parts: Sequence[Any]) -> FilledSegment | None:
        """Copy parts into a segment, if one is to be had."""
        starts = offsets(map(len, parts))
        try:
            with self._lock:
                if (segment := self._take(peer, capacity(starts[-1]) + mmap.PAGESIZE)) is None:
                    return None
                filled = FilledSegment(segment)
                segment.user, segment.used = weakref.ref(filled), time.monotonic()
                segment.memory[:2] = b"\0\1"
        except OSError as error:  # Out of descriptors or memory. The socket can still carry it.
            if from_signal_handler(error):
                raise
            return None
        copy_into(memoryview(segment.memory)[ALIGN:], starts, parts)
        return filled

    def _take(self, peer: int, size: int) -> Segment | None:
        count = unread = 0
        for segment in self._own:
            if segment.peer == peer:
                memory = segment.memory
                if len(memory) == size and memory[_FREE]:
                    return segment
                count += 1
                unread += len(memory) * memory[_UNREAD]
        full = count >= _MAX_PER_PEER or len(self._own) >= _MAX_SEGMENTS or unread >= _MAX_UNREAD
        if full or self._closed:
            return None
        descriptor = os.memfd_create("torchkeel-rpc")
        try:
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, size)
            segment = Segment(peer, next(self._numbers), mmap.mmap(descriptor, size), descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        self._own.append(segment)
        self._wake()
        return segment

    def borrow(self, peer: int, number: int, descriptor: int, size: int) -> memoryview:
        """The first `size` bytes that a peer put into a segment."""
        with self._lock:
            if (segment := self._mapped.get((peer, number))) is None:
                segment = self._map(peer, number, descriptor)
            if segment is not None:
                memory = segment.memory
                array = np.frombuffer(memory, np.uint8, ALIGN + size)
                segment.user = weakref.ref(array, functools.partial(_SET_FLAG, memory, _FREE))
                segment.used, memory[_UNREAD] = time.monotonic(), 0
                return array.data[ALIGN:]
        try:
            copy = rest = self._buffers.allocate(size)
            while rest:
                if not (count := os.preadv(descriptor, [rest], ALIGN + size - len(rest))):
                    raise ValueError(f"{size} bytes do not fit in their segment")
                rest = rest[count:]
            return copy
        finally:
            os.pwrite(descriptor, b"\1\0", 0)

    def _map(self, peer: int, number: int, descriptor: int) -> Segment | None:
        if len(self._mapped) >= _MAX_MAPPINGS or self._closed:
            return None
        try:
            segment = Segment(peer, number, mmap.mmap(descriptor, 0), -1)
            segment.descriptor = os.dup(descriptor)
        except OSError as error:
            if from_signal_handler(error):
                raise
            return None
        self._mapped[peer, number] = segment
        self._wake()
        return segment

    def make_private(self) -> None:
        for segment in self._mapped.copy().values():
            segment.make_private()

    def sweep(self, before: float, peer: int | None = None) -> None:
        """Forget what is old, or that peer's, unless it is in use."""

        def is_spent(segment: Segment) -> bool:
            if segment.is_private:
                return True
            return (segment.used < before or segment.peer == peer) and segment.user() is None

        with self._lock:
            for segment in list(filter(is_spent, self._own)):
                self._own.remove(segment)
                os.close(segment.descriptor)
            for segment in list(filter(is_spent, self._mapped.values())):
                del self._mapped[segment.peer, segment.number]
                os.close(segment.descriptor)

    def close(self) -> None:
        """Tensors may outlive the worker, and a later fork must still not share them."""
        self._closed = True
        self.make_private()
        self.sweep(float("inf"))
