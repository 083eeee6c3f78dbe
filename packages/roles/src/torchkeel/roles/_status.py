"""Watch a submitted job."""

import contextlib
import subprocess
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchx import specs

from torchkeel.roles._errors import OverrideError, explained

if TYPE_CHECKING:
    from torchx.runner.api import Runner

UNKNOWN_TIMEOUT = 300.0
_SLURM_STATES = {
    specs.AppState.PENDING: "PENDING CONFIGURING REQUEUED REQUEUE_HOLD RESIZING SUSPENDED",
    specs.AppState.RUNNING: "RUNNING COMPLETING",
    specs.AppState.SUCCEEDED: "COMPLETED",
    specs.AppState.CANCELLED: "CANCELLED",
    specs.AppState.FAILED: "FAILED TIMEOUT NODE_FAIL BOOT_FAIL OUT_OF_MEMORY DEADLINE PREEMPTED",
}


def statuses(runner: "Runner", handle: str) -> Iterator[specs.AppStatus]:
    """The job's status, read anew for each item, up to and including its last."""
    known_at = time.monotonic()
    while True:
        with explained(f"{handle}: the job may be running, but its state cannot be read"):
            status = _from_squeue(handle) or runner.status(handle)
        if status is None:
            raise OverrideError(f"{handle}: no such job; ask the runner that submitted it")
        if status.state != specs.AppState.UNKNOWN:
            known_at = time.monotonic()
        elif time.monotonic() - known_at > UNKNOWN_TIMEOUT:
            raise OverrideError(f"{handle}: its state has been unknown for {UNKNOWN_TIMEOUT:g} s")
        yield status
        if status.is_terminal():
            return


def interval(handle: str) -> float:
    return 0.05 if handle.startswith("local") else 2.0


def _from_squeue(handle: str) -> specs.AppStatus | None:
    """TorchX 0.7.0 asks `sacct`, which needs accounting, and fails on a cancelled job."""
    scheduler, _, job = specs.parse_app_handle(handle)
    if scheduler != "slurm":
        return None
    command = ["squeue", "--noheader", "--states=all", "--format=%i %T", f"--jobs={job}"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
        for name, _, word in (line.partition(" ") for line in listed.splitlines()):
            for state, words in _SLURM_STATES.items():
                # The first component runs the batch script, so its state is the job's.
                if name in (job, f"{job}+0") and word in words.split():
                    return specs.AppStatus(state, msg=word)
    return None
