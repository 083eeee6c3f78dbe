"""The one thread that watches a worker's sockets."""

from __future__ import annotations

import contextlib
import logging
import selectors
import socket
import threading
from collections.abc import Callable

from torchkeel.rpc._interrupts import from_signal_handler

log = logging.getLogger("torchkeel.rpc")

Job = Callable[[], object]


class Loop:
    """`watch` and `ignore` are for its own thread only."""

    def __init__(self, name: str, call_later: Callable[[float, Job], None]) -> None:
        self._call_later = call_later
        self._selector = selectors.DefaultSelector()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self._jobs: dict[Job, None] = {}
        self._woken = self._stopped = False
        self.watch(self._wakeup_reader, selectors.EVENT_READ, lambda _: self._run_jobs())
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def soon(self, job: Job) -> None:
        """Jobs run in order. One that is already due is not added again."""
        self._jobs[job] = None
        if not self._woken:
            try:
                self._woken = True
                self._wakeup_writer.send(b"!")
            except BaseException as error:
                self._woken = False
                if not isinstance(error, OSError) or from_signal_handler(error):
                    raise

    def after(self, delay: float, job: Job) -> None:
        self._call_later(delay, lambda: self.soon(job))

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
        for job in list(self._jobs):
            del self._jobs[job]
            try:
                job()
            except Exception:
                log.exception("the socket backend failed to run a job")

    def _run(self) -> None:
        while not self._stopped:
            for key, events in self._selector.select():
                try:
                    key.data(events)
                except Exception:
                    log.exception("the socket backend failed to handle an event")
