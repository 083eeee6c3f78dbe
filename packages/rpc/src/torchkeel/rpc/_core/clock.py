"""A worker's one timer thread. It also takes over what the main thread must not do itself."""

from __future__ import annotations

import heapq
import itertools
import logging
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

log = logging.getLogger("torchkeel.rpc")

FOREVER = 1e9
"""Seconds that stand for no limit, where a lock cannot take infinity."""

Job = tuple[Any, ...]
"""A function and its arguments."""


class _Finalizer(weakref.ref[Any]):
    __slots__ = ("job",)
    job: Job


class Clock:
    """Its jobs must not block."""

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[Job | _Finalizer | None] = queue.SimpleQueue()
        self.post: Callable[[Job], None] = self._queue.put
        """Run a job at once. This is a single call to C, which no signal handler can cut short."""
        self._timers: list[tuple[float, int, Job]] = []
        self._order = itertools.count()
        self._finalizers: dict[int, _Finalizer] = {}
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def after(self, delay: float, *job: Any) -> None:
        self.post(
            (heapq.heappush, self._timers, (time.monotonic() + delay, next(self._order), job))
        )

    def when_collected(self, value: object, *job: Any) -> None:
        """As `weakref.finalize`, but no Python code runs on the thread that frees the value."""
        finalizer = _Finalizer(value, self._queue.put)
        finalizer.job = job
        self._finalizers[id(finalizer)] = finalizer

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(5)
        self._finalizers.clear()

    def _run(self) -> None:
        while self._run_next():
            while self._timers and self._timers[0][0] <= time.monotonic():
                _guarded(*heapq.heappop(self._timers)[2])
        self._timers.clear()

    def _run_next(self) -> bool:
        wait = self._timers[0][0] - time.monotonic() if self._timers else FOREVER
        try:
            item = self._queue.get(timeout=min(max(wait, 0), FOREVER))
        except queue.Empty:
            return True
        if isinstance(item, _Finalizer):
            self._finalizers.pop(id(item), None)
            item = item.job
        if item is not None:
            _guarded(*item)
        return item is not None


def _guarded(function: Callable[..., object], *args: object) -> None:
    try:
        function(*args)
    except Exception:
        log.exception("a timed job failed")
