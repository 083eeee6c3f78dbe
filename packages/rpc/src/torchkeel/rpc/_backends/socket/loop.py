"""The one thread that watches a worker's sockets."""

from __future__ import annotations

import collections
import contextlib
import heapq
import itertools
import logging
import selectors
import socket
import threading
import time
from collections.abc import Callable

log = logging.getLogger("torchkeel.rpc")


class Loop:
    """Only `soon` and `stop` are for other threads."""

    def __init__(self, name: str) -> None:
        self._selector = selectors.DefaultSelector()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self._jobs: collections.deque[Callable[[], object]] = collections.deque()
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._woken = self._stopped = False
        self.watch(self._wakeup_reader, selectors.EVENT_READ, lambda _: self._run_jobs())
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def soon(self, job: Callable[[], object]) -> None:
        self._jobs.append(job)
        if not self._woken:
            self._woken = True
            with contextlib.suppress(OSError):
                self._wakeup_writer.send(b"!")

    def after(self, delay: float, job: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + delay, next(self._order), job))

    def watch(self, sock: socket.socket, events: int, handler: Callable[[int], object]) -> None:
        try:
            self._selector.modify(sock, events, handler)
        except KeyError:
            self._selector.register(sock, events, handler)

    def ignore(self, sock: socket.socket) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._selector.unregister(sock)

    def stop(self) -> None:
        self.soon(lambda: setattr(self, "_stopped", True))
        self._thread.join(5)
        self.release()

    def release(self) -> None:
        self._selector.close()
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    def _run_jobs(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wakeup_reader.recv(4096)
        self._woken = False
        for _ in range(len(self._jobs)):
            _guarded(self._jobs.popleft())

    def _run(self) -> None:
        timers, select = self._timers, self._selector.select
        while not self._stopped:
            for key, events in select(timers[0][0] - time.monotonic() if timers else None):
                try:
                    key.data(events)
                except Exception:
                    log.exception("the socket backend failed to handle an event")
            while timers and timers[0][0] <= time.monotonic():
                _guarded(heapq.heappop(timers)[2])


def _guarded(job: Callable[[], object]) -> None:
    try:
        job()
    except Exception:
        log.exception("the socket backend failed to run a job")
