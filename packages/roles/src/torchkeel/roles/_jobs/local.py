"""Watch a local job from the process that launched it, and let other processes know its state.

Only the launcher's runner knows a local job. A thread writes down how the job ended. A sleeping
shell holds a pipe from the launcher, and ends the job if the launcher dies, however it dies.
"""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

import psutil  # type: ignore[import-untyped,unused-ignore]
from torchx import specs

from torchkeel.roles._errors import OverrideError, log
from torchkeel.roles._jobs import processes
from torchkeel.roles._jobs.records import Job

if TYPE_CHECKING:
    from torchx.runner.api import Runner

_watches: dict[str, "Watch"] = {}


def this_launcher() -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": os.getpid(), "started": _started(psutil.Process())}


def _started(process: psutil.Process) -> float:
    """Seconds from the boot, which a change of the clock does not move."""
    return float(process.create_time() - psutil.boot_time())


class Watch:
    """Made before the job starts, so that no rank is ever without its guard."""

    def __init__(self, job: Job, runner: "Runner") -> None:
        self._job, self._runner, self._pid = job, runner, os.getpid()
        self._handle: str | None = None
        self._lock = threading.Lock()
        self._last: specs.AppStatus | None = None
        script = [sys.executable, "-P", processes.__file__, job.id]
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", 'read _ || exec "$@"', "sh", *script],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        if not _watches:
            atexit.register(stop_all, warn=True)
        _watches[job.id] = self

    def start(self, handle: str) -> None:
        self._handle = handle
        with contextlib.suppress(RuntimeError):  # without a thread, `wait` and the exit record it
            threading.Thread(target=self._poll, name="torchkeel-roles", daemon=True).start()

    def _poll(self) -> None:
        while self._last is None and self._job.folder.exists():
            time.sleep(0.25)
            with contextlib.suppress(Exception):  # such as an error file that is half written
                self.status()

    def status(self) -> specs.AppStatus | None:
        with self._lock:
            if self._last is not None or self._handle is None:
                return self._last
            if self._job.last_state():  # cancelled, perhaps before its processes had started
                processes.end(self._job.id)
            status = self._runner.status(self._handle)
            if status is not None and status.is_terminal():
                self._finish(status)
            return status

    def stop(self, *, warn: bool = False) -> None:
        """End the job now, unless it has ended."""
        if os.getpid() != self._pid:  # a fork does not own the job
            return
        with contextlib.suppress(Exception):  # its log folder may be gone by now
            self.status()
        with self._lock:
            if self._last is None:
                if warn:
                    log.warning(
                        "%s ends with this process; call wait() to let it finish", self._handle
                    )
                self._job.finish(specs.AppState.CANCELLED)
                processes.end(self._job.id)
                self._finish(specs.AppStatus(specs.AppState.CANCELLED))

    def _finish(self, status: specs.AppStatus) -> None:
        status.state = self._job.finish(status.state)
        self._last = status
        if status.state != specs.AppState.SUCCEEDED:  # a torchrun that was killed leaves its ranks
            processes.end(self._job.id)
        self._guard.communicate(b"\n")


def stop_all(*, warn: bool = False) -> None:
    for watch in list(_watches.values()):
        watch.stop(warn=warn)


def stop(job: Job) -> None:
    if watch := _watches.get(job.id):
        watch.stop()


def status(job: Job, launcher: dict[str, Any]) -> specs.AppStatus | None:
    if watch := _watches.get(job.id):
        return watch.status()
    if state := job.last_state():
        return specs.AppStatus(state)
    if launcher["host"] != socket.gethostname():
        return specs.AppStatus(specs.AppState.UNKNOWN, msg=f"ask on {launcher['host']}")
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(launcher["pid"])
        if processes.is_alive(process) and abs(_started(process) - launcher["started"]) < 2:
            return specs.AppStatus(specs.AppState.RUNNING)
    state = job.last_state() or specs.AppState.CANCELLED  # it may have ended just now
    return specs.AppStatus(state, msg="its launcher has ended")


def cancel(job: Job, launcher: dict[str, Any]) -> None:
    if launcher["host"] != socket.gethostname():
        raise OverrideError(f"job {job.id} runs on {launcher['host']}; cancel it there")
    job.finish(specs.AppState.CANCELLED)
    processes.end(job.id)
