"""Look from outside at a process whose heartbeat has stopped, since it cannot look at itself."""

import contextlib
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from torchkeel.debuginfo import _procfs

_LOOK = 0.1


def last_write(pid: int) -> float:
    """When a file that it writes, other than a log, last changed. Some saves hold the GIL."""
    times = [0.0]
    for file in _procfs.files_being_written(pid).values():
        with contextlib.suppress(OSError):
            times.append(file.link.stat().st_mtime if file.position and not file.is_log else 0)
    return max(times)


class StackRequest(NamedTuple):
    """A signal to the heartbeat thread, whose handler writes the stacks of all threads."""

    pid: int
    thread: int
    number: int


def send(requests: Sequence[StackRequest]) -> None:
    """Only where that is safe.

    The handler reads stacks with no lock, which may crash a process that runs Python meanwhile. So
    it must be shown to run none: its heartbeat thread wakes every 5 ms to ask for the GIL, and yet
    there has been no beat. A thread that is starved, or waits for anything else, does not wake.
    """
    before = [_procfs.sleeps(pid, thread) for pid, thread, _ in requests]
    time.sleep(_LOOK if requests else 0)
    for (pid, thread, number), sleeps in zip(requests, before, strict=True):
        # That thread ends before the handler goes, so no process is ever hit without one.
        if _procfs.sleeps(pid, thread) - sleeps >= 5:
            with contextlib.suppress(OSError, OverflowError):
                os.kill(thread, number)
