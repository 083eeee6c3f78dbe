"""A clock that runs short jobs at set times, and a pool that grows when its threads block."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import heapq
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

log = logging.getLogger("torchkeel.rpc")

_IDLE = 5.0
_STALL = 0.005
_MAX_THREADS = 4096
FOREVER = 1e9
"""Seconds that stand for no limit, where a lock cannot take infinity."""


_pool: contextvars.ContextVar[Pool | None] = contextvars.ContextVar("pool", default=None)


def wait_for_peer(lock: threading.Lock, timeout: float) -> bool:
    """Acquire it. If this is a pool's thread, the pool knows that it is not computing."""
    timeout = min(max(timeout, 0), FOREVER)
    if (pool := _pool.get()) is None:
        return lock.acquire(timeout=timeout)
    pool.blocked.add(lock)
    try:
        return lock.acquire(timeout=timeout)
    finally:
        pool.blocked.discard(lock)


class Clock:
    """One thread. Its jobs must not block."""

    def __init__(self, name: str) -> None:
        self._new: queue.SimpleQueue[tuple[float, Callable[[], None]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def after(self, delay: float, job: Callable[[], None]) -> None:
        """Safe in `__del__`, since SimpleQueue is reentrant."""
        self._new.put((time.monotonic() + delay, job))

    def close(self) -> None:
        self._new.put(None)
        self._thread.join(_IDLE)

    def _run(self) -> None:
        jobs: list[tuple[float, int, Callable[[], None]]] = []
        order = itertools.count()
        while True:
            wait = jobs[0][0] - time.monotonic() if jobs else FOREVER
            with contextlib.suppress(queue.Empty):
                new = self._new.get(timeout=min(max(wait, 0), FOREVER))
                if new is None:
                    return
                heapq.heappush(jobs, (new[0], next(order), new[1]))
            while jobs and jobs[0][0] <= time.monotonic():
                try:
                    heapq.heappop(jobs)[2]()
                except Exception:
                    log.exception("a timed job failed")


class Pool:
    """Runs each task in a fresh copy of one context. Idle threads end.

    Only one thread is being woken at a time, and it wakes the next if tasks are left, so a burst
    of short tasks needs few threads. Past `size`, threads are added only while no task starts:
    those that run may be waiting for one that is queued.
    """

    def __init__(self, name: str, size: int, clock: Clock, context: contextvars.Context) -> None:
        self._name = name
        self._size = self._limit = size
        self._clock = clock
        self._context = context.copy()
        self._context.run(_pool.set, self)
        self.blocked: set[threading.Lock] = set()
        self._tasks: collections.deque[tuple[Callable[..., object], tuple[Any, ...]]]
        self._tasks = collections.deque()
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._sleepers: list[threading.Lock] = []
        self._waking = self._watching = self._closed = False
        self._started = 0

    def submit(self, task: Callable[..., object], *args: Any) -> None:
        self._tasks.append((task, args))
        if not self._waking:
            self._wake()

    def close(self, deadline: float) -> int:
        """Finish the queued tasks. Returns how many threads were still busy at the deadline."""
        with self._lock:
            self._closed = True
            while self._sleepers:
                self._sleepers.pop().release()
            threads = self._threads - {threading.current_thread()}
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return sum(thread.is_alive() for thread in threads)

    def _wake(self) -> None:
        with self._lock:
            if self._waking or not self._tasks:
                return
            if self._sleepers:
                self._waking = True
                self._sleepers.pop().release()
            elif (len(self._threads) >= self._limit or not self._spawn()) and not self._watching:
                self._watching = True
                self._watch(0)

    def _spawn(self) -> bool:
        thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # The system's limit; the watch tries again.
            return False
        self._threads.add(thread)
        self._waking = True
        return True

    def _watch(self, stalls: int) -> None:
        started, cpu, since = self._started, time.process_time(), time.monotonic()

        def check() -> None:
            stalled = started == self._started
            # More threads do not help a busy processor, unless the stall goes on.
            idle = time.process_time() - cpu < (time.monotonic() - since) / 2
            grow = stalled and (idle or stalls >= 40 or len(self.blocked) >= len(self._threads))
            with self._lock:
                if not self._tasks:
                    self._watching = False
                    return
                if grow:
                    self._limit = min(len(self._threads) * 5 // 4 + 1, _MAX_THREADS)
                self._watch(stalls + 1 if stalled and not grow else 0)
            self._wake()

        self._clock.after(_STALL, check)

    def _work(self) -> None:
        tasks, wakeup = self._tasks, threading.Lock()
        wakeup.acquire()
        while True:
            with self._lock:
                self._waking = False
            while self._run_one():
                pass
            with self._lock:
                if tasks:
                    continue
                if self._closed or (self._sleepers and len(self._threads) > self._size):
                    self._retire()
                    return
                self._sleepers.append(wakeup)
            if not wakeup.acquire(timeout=_IDLE):
                with self._lock:
                    if wakeup in self._sleepers:
                        self._sleepers.remove(wakeup)
                        self._retire()
                        return
                wakeup.acquire()

    def _retire(self) -> None:
        self._threads.discard(threading.current_thread())
        self._limit = max(self._size, len(self._threads))

    def _run_one(self) -> bool:
        try:
            task, args = self._tasks.popleft()
        except IndexError:
            return False
        self._started += 1
        if self._tasks and not self._waking:
            self._wake()
        try:
            self._context.copy().run(task, *args)
        except BaseException:
            log.exception("a task failed in %s", self._name)
        return True
