"""Recycled memory for large buffers: fresh pages cost more than the copy into them.

A *segment* is an anonymous file that the sender fills and passes to a peer on the same host, whose
tensors then use it in place. Its first byte says that it is lent; the receiver clears the byte when
the last view dies, so giving it back takes no message. Each side forgets what it has not used for
a while, and the kernel frees the memory once both have.
"""

from __future__ import annotations

import collections
import itertools
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

ALIGN = 64
MIN_SHARED = 1 << 17
"""Below this, a socket is faster."""
_MIN_RECYCLED = 1 << 17
_MAX_SEGMENTS, _MAX_PER_PEER, _MAX_LEASES = 96, 32, 96
"""Each mapping holds a descriptor, of which a process often gets only 1024."""
_MAX_SPARE = 1 << 30
_UNUSED = 3.0

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


def padded(size: int) -> int:
    return -(-size // ALIGN) * ALIGN


def _capacity(size: int) -> int:
    # Pages that are never touched cost nothing.
    return 1 << (size - 1).bit_length()


def _lease(memory: mmap.mmap, size: int, give_back: Callable[[], object]) -> memoryview:
    """A view that calls back once it, and every slice and tensor made from it, is gone."""
    array = np.frombuffer(memory, np.uint8, size)
    weakref.finalize(array, give_back).atexit = False
    return array.data


@dataclass(slots=True, eq=False)
class Segment:
    number: int
    peer: int
    memory: mmap.mmap
    descriptor: int
    used: float


class Memory:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._own: list[Segment] = []
        self._mapped: dict[tuple[int, int], tuple[mmap.mmap, float]] = {}
        self._leases: set[object] = set()
        self._returned: collections.deque[tuple[mmap.mmap, float]] = collections.deque()
        self._spare: list[tuple[mmap.mmap, float]] = []
        self._closed = False

    def is_empty(self) -> bool:
        return not (self._own or self._mapped or self._spare or self._returned)

    def share(
        self, peer: int, parts: Sequence[bytes | bytearray | memoryview]
    ) -> tuple[int, int] | None:
        """Copy parts into a segment. Returns its number, and a descriptor to close."""
        size = ALIGN + sum(padded(len(part)) for part in parts)
        try:
            with self._lock:
                if (segment := self._take(peer, size)) is None:
                    return None
                descriptor = os.dup(segment.descriptor)
                segment.memory[0], segment.used = 1, time.monotonic()
        except OSError:  # Out of descriptors or memory. The socket can still carry it.
            return None
        target, start = np.frombuffer(segment.memory, np.uint8), ALIGN
        for part in parts:  # numpy copies without the GIL.
            target[start : start + len(part)] = np.frombuffer(part, np.uint8)
            start += padded(len(part))
        return segment.number, descriptor

    def _take(self, peer: int, size: int) -> Segment | None:
        capacity = _capacity(size - ALIGN) + mmap.PAGESIZE
        theirs = [segment for segment in self._own if segment.peer == peer]
        for segment in theirs:
            if len(segment.memory) == capacity and not segment.memory[0]:
                return segment
        if len(theirs) >= _MAX_PER_PEER or len(self._own) >= _MAX_SEGMENTS or self._closed:
            return None
        descriptor = os.memfd_create("torchkeel-rpc")
        try:
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, capacity)
            memory = mmap.mmap(descriptor, capacity)
        except OSError:
            os.close(descriptor)
            raise
        self._own.append(Segment(next(self._numbers), peer, memory, descriptor, 0))
        self._wake()
        return self._own[-1]

    def borrow(self, peer: int, number: int, descriptor: int, size: int) -> memoryview:
        """The first `size` bytes that a peer put into a segment."""
        known = self._mapped.get((peer, number))
        memory = known[0] if known else mmap.mmap(descriptor, 0)
        if ALIGN + size > len(memory):
            raise ValueError(f"{size} bytes do not fit in a segment of {len(memory)}")
        if known or len(self._mapped) < _MAX_SEGMENTS:
            self._mapped[peer, number] = (memory, time.monotonic())
            if not known:
                self._wake()
        if len(self._leases) >= _MAX_LEASES:
            copy = self.allocate(size)
            copy[:] = memoryview(memory)[ALIGN : ALIGN + size]
            memory[0] = 0
            return copy
        lease, forks = object(), _forks

        def give_back() -> None:
            self._leases.discard(lease)
            if forks == _forks:  # Otherwise a forked child, such as a loader, may still read it.
                memory[0] = 0

        self._leases.add(lease)
        return _lease(memory, ALIGN + size, give_back)[ALIGN:]

    def allocate(self, size: int) -> memoryview:
        """Private memory with any content."""
        if size < _MIN_RECYCLED:
            return np.empty(size, np.uint8).data
        capacity, memory = _capacity(size), None
        with self._lock:
            self._collect()
            for index in reversed(range(len(self._spare))):
                if len(self._spare[index][0]) == capacity:
                    memory = self._spare.pop(index)[0]
                    break
        if memory is None:
            memory = mmap.mmap(-1, capacity, flags=mmap.MAP_PRIVATE)
        return _lease(memory, size, lambda: self._give_back(memory))

    def _give_back(self, memory: mmap.mmap) -> None:
        # The collector may call this anywhere, so it takes no lock.
        if not self._closed:
            was_empty = not (self._returned or self._spare)
            self._returned.append((memory, time.monotonic()))
            if was_empty:
                self._wake()

    def _collect(self) -> None:
        while self._returned:
            self._spare.append(self._returned.popleft())
        while len(self._spare) > 64 or sum(len(m) for m, _ in self._spare[:-1]) > _MAX_SPARE:
            del self._spare[0]

    def sweep(self, peer: int | None = None) -> None:
        """Forget what is old, or that peer's. A mapping lives on while a tensor uses it."""
        old = float("inf") if self._closed else time.monotonic() - _UNUSED
        with self._lock:
            self._collect()
            self._spare = [entry for entry in self._spare if entry[1] > old]
            for segment in [s for s in self._own if s.used < old or s.peer == peer]:
                self._own.remove(segment)
                os.close(segment.descriptor)
            for key, (_, used) in self._mapped.copy().items():
                if used < old or key[0] == peer:
                    self._mapped.pop(key, None)

    def close(self) -> None:
        self._closed = True
        self.sweep()
