"""Recycled memory for large buffers: fresh pages cost more than the copy into them.

A buffer is free again once the last view of it has died. A weak reference tells us that, so no
Python code runs on the thread that frees a tensor.
"""

from __future__ import annotations

import errno
import itertools
import mmap
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

ALIGN = 64
UNUSED = 3.0
"""Seconds after which memory that nobody has used is forgotten."""
_MIN_RECYCLED = 1 << 17
_MAX_BUFFERS, _MAX_SPARE = 256, 1 << 30
_WITHOUT_GIL = 1 << 18


def offsets(sizes: Iterable[int]) -> list[int]:
    """Where each part starts if all are aligned, and last where they end."""
    return [0, *itertools.accumulate([size + -size % ALIGN for size in sizes])]


def capacity(size: int) -> int:
    """Similar sizes share a buffer. Even untouched pages count under a limit, so few are added."""
    step = min(max(1 << max(size.bit_length() - 3, 0), mmap.PAGESIZE), 4 << 20)
    return size + -size % step


def copy_into(target: Any, starts: Iterable[int], parts: Iterable[Any]) -> None:
    for start, part in zip(starts, parts, strict=False):
        if (size := len(part)) < _WITHOUT_GIL:
            target[start : start + size] = part
        else:
            np.frombuffer(target, np.uint8, size, start)[:] = np.frombuffer(part, np.uint8)


@dataclass(slots=True, eq=False)
class _Buffer:
    memory: mmap.mmap
    user: weakref.ref[Any]
    used: float


class BufferPool:
    """Private memory. `wake` is called when there is something to sweep."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._lock = threading.Lock()
        self._buffers: list[_Buffer] = []

    def is_empty(self) -> bool:
        return not self._buffers

    def allocate(self, size: int) -> memoryview:
        """With any content."""
        if size < _MIN_RECYCLED:
            return np.empty(size, np.uint8).data
        wanted = capacity(size)
        with self._lock:
            for buffer in self._buffers:
                if len(buffer.memory) == wanted and buffer.user() is None:
                    array = np.frombuffer(buffer.memory, np.uint8, size)
                    buffer.user, buffer.used = weakref.ref(array), time.monotonic()
                    return array.data
            spare = sum(len(b.memory) for b in self._buffers if b.user() is None)
        if spare > _MAX_SPARE:
            self.sweep(float("inf"))
        memory = self._map(wanted)
        array = np.frombuffer(memory, np.uint8, size)
        with self._lock:
            self._buffers.append(_Buffer(memory, weakref.ref(array), time.monotonic()))
            del self._buffers[:-_MAX_BUFFERS]
        self._wake()
        return array.data

    def join(self, parts: Sequence[Any]) -> memoryview:
        starts = [0, *itertools.accumulate(map(len, parts))]
        joined = self.allocate(starts[-1])
        copy_into(joined, starts, parts)
        return joined

    def _map(self, size: int) -> mmap.mmap:
        for _ in range(2):
            try:
                return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            except OSError as error:
                if error.errno != errno.ENOMEM:
                    raise
                self.sweep(float("inf"))
        raise MemoryError(f"cannot allocate {size} bytes")

    def sweep(self, before: float) -> None:
        """Forget what was last handed out before that time. A view keeps its memory alive."""
        with self._lock:
            self._buffers = [buffer for buffer in self._buffers if buffer.used >= before]
