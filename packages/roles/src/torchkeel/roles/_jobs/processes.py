"""End the processes of a local job, from any process of its user.

torchrun gives each rank a session of its own, so no process group holds a whole job. A variable in
the environment marks its processes instead. This file is also run as a script, after the launcher
has died; it imports nothing of ours, so that it starts quickly.
"""

import contextlib
import os
import sys
import time

import psutil  # type: ignore[import-untyped,unused-ignore]

MARK = "TORCHKEEL_ROLES_JOB"
GRACE = 10.0  # as TorchX gives between SIGTERM and SIGKILL


def of_job(job_id: str) -> set[psutil.Process]:
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process not in found and process.environ().get(MARK) == job_id:
                found |= {process, *process.children(recursive=True)}
    return found - {psutil.Process()}


def end(job_id: str) -> None:
    left = of_job(job_id)
    pids, groups = {process.pid for process in left}, {}
    leading = set()
    for process in left:
        with contextlib.suppress(psutil.Error, OSError):
            groups[process] = os.getpgid(process.pid)
            if process.ppid() not in pids:
                leading.add(groups[process])
    # Not the ranks: torchrun passes the signal on, and a second one could cut a checkpoint short.
    for process in groups:
        with contextlib.suppress(psutil.Error):
            if groups[process] in leading:
                process.terminate()
    if not _gone(left, GRACE) or of_job(job_id):
        left |= of_job(job_id)
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        _gone(left, GRACE)


def is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _gone(processes: set[psutil.Process], timeout: float) -> bool:
    # psutil's own wait would reap a launcher's children, and TorchX would take them to have passed.
    deadline = time.monotonic() + timeout
    while any(map(is_alive, processes)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


if __name__ == "__main__":
    end(sys.argv[1])
