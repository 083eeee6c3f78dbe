"""End the processes of a local job, from any process of its user.

torchrun gives each rank a session of its own, so no process group holds a whole job. A variable in
the environment marks its processes instead. This file is also run as a script, after the launcher
has died; it imports nothing of ours, so that it starts quickly.
"""

import contextlib
import os
import signal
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
    """SIGTERM, and SIGKILL for what outlasts the grace. Gives up on what outlasts that too."""
    start, left, told = time.monotonic(), set[psutil.Process](), set[psutil.Process]()
    # psutil's own wait would reap a launcher's children, and TorchX would take them to have passed.
    while left := set(filter(is_alive, left | of_job(job_id))):
        waited = time.monotonic() - start
        if waited > 2 * GRACE:
            return
        for process in left if waited > GRACE else _leading(left) - told:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL if waited > GRACE else signal.SIGTERM)
            told.add(process)
        time.sleep(0.1)


def _leading(processes: set[psutil.Process]) -> set[psutil.Process]:
    """The process groups at the top. torchrun tells its ranks, and twice could cut a save short."""
    pids, groups, top = {process.pid for process in processes}, {}, set()
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            groups[process] = os.getpgid(process.pid)
            if process.ppid() not in pids:
                top.add(groups[process])
    return {process for process, group in groups.items() if group in top}


def is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


if __name__ == "__main__":
    end(sys.argv[1])
