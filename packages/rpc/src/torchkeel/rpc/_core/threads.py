"""Threads, and the pools that share them.

A pool is a queue of tasks with a limit on how many run at once. A single pool would deadlock once
all its threads wait for nested calls, and one that grew whenever they wait would start a thread for
each queued call. So a call carries its *depth* of nesting, and each depth has a pool of its own.
The deepest calls wait for no others, so they always finish, and a backlog adds no thread.

Functions can also wait for each other in ways that we cannot see, as at a `threading.Barrier`. For
those, a pool in which nothing has finished for a second raises its limit by a quarter. The limit
stays raised while those functions run, and for good if raising it let them all finish at once.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchkeel.rpc._core.clock import FOREVER, Clock, log
from torchkeel.rpc._interrupts import on_main_thread

DEPTHS = 256
"""Depths are counted modulo this, since a chain of calls that nobody awaits can be endless."""
STALL = 1.0
GIVE_UP = 10.0
"""Seconds without progress after which tasks fail if the system gives them no thread."""
_IDLE = 5.0
_RETRY = 0.02

Task = tuple[Callable[..., object], tuple[Any, ...]]


class _Running(threading.local):
    depth = 0
    """The depth of the calls that this thread makes."""
    pool: Pool | None = None


running = _Running()


@contextlib.contextmanager
def making_room() -> Iterator[None]:
    """For a wait on a task that may be queued in this thread's own pool."""
    if (pool := running.pool) is None:
        yield
        return
    pool.waiting.add(threading.get_ident())
    try:
        pool.wake()
        yield
    finally:
        pool.waiting.discard(threading.get_ident())


def no_thread(worker: object, work: str, cause: Exception) -> str:
    return (
        f"{worker} cannot start a thread for {work} ({cause!r}), and those that it has are busy; "
        "raise its limits on threads and memory, or make fewer calls at once"
    )


class Threads:
    """A worker's threads. Idle ones end, but one stays, in case the system gives us no more."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._all: set[threading.Thread] = set()
        self._idle: list[queue.SimpleQueue[Callable[[], None] | None]] = []
        self._closed = False
        self.run(lambda: None)

    def run(self, job: Callable[[], None]) -> None:
        """Raises RuntimeError or MemoryError if no thread is idle and none can be started."""
        with self._lock:
            if self._idle:
                self._idle.pop().put(job)
                return
            thread = threading.Thread(target=self._work, args=(job,), name=self._name, daemon=True)
            thread.start()
            self._all.add(thread)

    def count_idle(self) -> int:
        return len(self._idle)

    def close(self, deadline: float) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().put(None)
            others = self._all - {threading.current_thread()}
        for thread in others:
            thread.join(max(deadline - time.monotonic(), 0))

    def _work(self, job: Callable[[], None] | None) -> None:
        jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        while job is not None:
            job()
            job = self._next_job(jobs)

    def _next_job(self, jobs: queue.SimpleQueue[Any]) -> Any:
        with self._lock:
            if self._closed:
                self._all.discard(threading.current_thread())
                return None
            self._idle.append(jobs)
        patience = _IDLE
        while True:
            with contextlib.suppress(queue.Empty):
                return jobs.get(timeout=patience)
            with self._lock:
                if jobs in self._idle and len(self._idle) > 1:
                    self._idle.remove(jobs)
                    self._all.discard(threading.current_thread())
                    return None
            patience = FOREVER


class _Stall:
    """Tells when a full pool should grow. It grows ever more patient, as tasks may just be slow."""

    def __init__(self, finished: int) -> None:
        self._finished = finished
        self._progress_at = time.monotonic()
        self._grown_at = 0.0
        self._patience = STALL

    def seconds(self) -> float:
        return time.monotonic() - self._progress_at

    def is_due(self, finished: int) -> bool:
        now = time.monotonic()
        if finished != self._finished:
            growth_helped = now - self._grown_at < STALL / 10
            self._patience = STALL if growth_helped else max(self._patience, 2 * self.seconds())
            self._finished, self._progress_at = finished, now
        return now - max(self._progress_at, self._grown_at) > self._patience

    def grew(self) -> None:
        self._grown_at = time.monotonic()
        self._patience *= 1.2


class Pool:
    """Runs each task in a fresh copy of one context, with gradients enabled.

    Only one thread is being woken at a time, and it wakes the next if tasks are left, so a burst
    of short tasks needs few threads.

    Args:
        depth: That of the calls which its tasks make.
        starved: Called again and again, with the pool, the cause and the seconds since a task
            finished, while the system refuses the pool a thread.
    """

    def __init__(
        self,
        threads: Threads,
        clock: Clock,
        context: contextvars.Context,
        size: int,
        depth: int = 0,
        starved: Callable[[Pool, Exception, float], None] | None = None,
    ) -> None:
        self.tasks: collections.deque[Task] = collections.deque()
        self.waiting: set[int] = set()
        self.depth = depth % DEPTHS
        self._threads = threads
        self._clock = clock
        self._context = context
        self._size = self._limit = size
        self._starved = starved
        self._lock = threading.Lock()
        self._active = self._finished = 0
        self._waking = self._watching = False
        self._shortage: Exception | None = None

    def submit(self, task: Callable[..., object], *args: Any) -> None:
        self.tasks.append((task, args))
        if not self._waking:
            if on_main_thread():
                self._clock.post((self.wake,))
            else:
                self.wake()

    def wake(self) -> None:
        with self._lock:
            if self._waking or not self.tasks:
                return
            self._shortage = None
            if self._active < self._limit + len(self.waiting):
                try:
                    self._threads.run(self._work)
                except (RuntimeError, MemoryError) as error:
                    self._shortage = error.with_traceback(None)
                else:
                    self._active += 1
                    self._waking = True
                    return
            if not self._watching:
                self._watching = True
                self._clock.after(_RETRY, self._watch, _Stall(self._finished))

    def is_busy(self) -> bool:
        return bool(self.tasks or self._active)

    def take_tasks(self) -> Iterator[Task]:
        with contextlib.suppress(IndexError):
            while True:
                yield self.tasks.popleft()

    def run_one(self) -> bool:
        try:
            task, args = self.tasks.popleft()
        except IndexError:
            return False
        is_full = self._watching and self._active >= self._limit + len(self.waiting)
        if self.tasks and not (self._waking or is_full):
            self.wake()
        if not torch.is_grad_enabled():  # Pools share their threads, and the mode is the thread's.
            torch.set_grad_enabled(True)
        try:
            self._context.copy().run(task, *args)
        except BaseException:
            log.exception("a task failed")
        self._finished += 1
        return True

    def _watch(self, stall: _Stall) -> None:
        is_stalled = stall.is_due(self._finished)
        with self._lock:
            if not self.tasks:
                self._watching = False
                return
            if is_stalled and self._shortage is None:
                self._limit += self._limit // 4 + 4
                stall.grew()
                if (wanted := self._active + len(self.tasks)) <= self._limit:
                    self._clock.after(STALL / 4, self._keep_limit, wanted, self._finished + wanted)
        self._clock.after(_RETRY, self._watch, stall)
        self.wake()
        if (shortage := self._shortage) is not None and self._starved is not None:
            self._starved(self, shortage, stall.seconds())

    def _keep_limit(self, limit: int, finished: int) -> None:
        """Tasks that meet once, as in each step of a loop, will meet again."""
        with self._lock:
            if self._finished >= finished:
                self._size = max(self._size, limit)
                self._limit = max(self._limit, limit)

    def _work(self) -> None:
        running.pool, running.depth = self, self.depth
        with self._lock:
            self._waking = False
        while True:
            while self.run_one():
                pass
            with self._lock:
                if not self.tasks:
                    self._active -= 1
                    self._limit = min(self._limit, self._size + self._active)
                    return
