"""Ask for a submitted job's state, and cancel it."""

import concurrent.futures
import contextlib
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from torchx import specs

from torchkeel.roles._errors import OverrideError, explained
from torchkeel.roles._jobs import local
from torchkeel.roles._jobs.cluster import check_cluster
from torchkeel.roles._jobs.records import Job
from torchkeel.roles._lazy import in_thread

if TYPE_CHECKING:
    from torchx.runner.api import Runner

T = TypeVar("T")

UNKNOWN_TIMEOUT = 300.0
ANSWER_TIMEOUT = 90.0
_SLURM_STATES = {
    specs.AppState.PENDING: "PENDING CONFIGURING REQUEUED REQUEUE_HOLD RESIZING SUSPENDED",
    specs.AppState.RUNNING: "RUNNING COMPLETING",
    specs.AppState.SUCCEEDED: "COMPLETED",
    specs.AppState.CANCELLED: "CANCELLED",
    specs.AppState.FAILED: "FAILED TIMEOUT NODE_FAIL BOOT_FAIL OUT_OF_MEMORY DEADLINE PREEMPTED",
}


def scheduler_status(runner: "Runner", handle: str) -> specs.AppStatus:
    with explained(f"{handle}: the job may be running, but its state cannot be read"):
        try:
            status = _from_squeue(handle) or _bounded(lambda: runner.status(handle))
        except AssertionError as error:  # TorchX 0.7.0 does not know sacct's `CANCELLED by 1000`
            if "CANCELLED" not in str(error):
                raise
            status = specs.AppStatus(specs.AppState.CANCELLED)
    if status is None:
        raise OverrideError(f"{handle}: no such job; ask the runner that submitted it")
    return status


def _bounded(ask: Callable[[], T]) -> T:
    """TorchX sets no limit on a call to a cluster."""
    answer = in_thread(ask)
    if not concurrent.futures.wait([answer], ANSWER_TIMEOUT).done:
        raise TimeoutError(f"the scheduler sent no answer in {ANSWER_TIMEOUT:g} s")
    return answer.result()


def job_status(job: Job, runner: "Runner") -> specs.AppStatus:
    """A recorded job's status. Its last is kept, since schedulers forget."""
    if job.launcher:
        with explained(f"job {job.id}: its state cannot be read"):
            return local.status(job, job.launcher) or specs.AppStatus(specs.AppState.UNKNOWN)
    if state := job.last_state():
        return specs.AppStatus(state)
    if job.handle is None:
        return specs.AppStatus(specs.AppState.UNKNOWN, msg="its submission has not finished")
    check_cluster(job)
    try:
        status = scheduler_status(runner, job.handle)
    except OverrideError:
        if logged := _from_batch_log(job.batch_log):
            return logged
        raise
    if status.is_terminal():
        job.finish(status.state)
    return status


def cancel(job: Job, runner: "Runner") -> specs.AppState:
    """Cancel the job unless it has ended, and return its last state."""
    with contextlib.suppress(OverrideError):
        if (status := job_status(job, runner)).is_terminal():
            if job.launcher and not job.last_state():  # its guard may have died too
                local.cancel(job, job.launcher)
            return status.state
    check_cluster(job)
    with explained(f"job {job.id} could not be cancelled"):
        if job.launcher:
            local.cancel(job, job.launcher)
        elif (handle := job.handle) is None:
            raise OverrideError(f"job {job.id} has no handle; look for it with {job.scheduler}")
        elif job.scheduler == "slurm":  # TorchX would first ask `sacct`
            subprocess.run(["scancel", specs.parse_app_handle(handle)[2]], check=True, timeout=60)
        else:
            _bounded(lambda: runner.cancel(handle))
    return job.finish(specs.AppState.CANCELLED)


def statuses(handle: str, read: Callable[[], specs.AppStatus]) -> Iterator[specs.AppStatus]:
    """The job's status, read anew for each item, up to and including its last."""
    known_at = time.monotonic()
    while True:
        status = read()
        if status.state != specs.AppState.UNKNOWN:
            known_at = time.monotonic()
        elif time.monotonic() - known_at > UNKNOWN_TIMEOUT:
            raise OverrideError(f"{handle}: its state has been unknown for {UNKNOWN_TIMEOUT:g} s")
        yield status
        if status.is_terminal():
            return


def interval(handle: str) -> float:
    return 0.05 if handle.startswith("local") else 2.0


def _from_batch_log(path: str | None) -> specs.AppStatus | None:
    """Without accounting, Slurm forgets a job minutes after its end."""
    with contextlib.suppress(OSError):
        text = Path(path or "").read_text(errors="replace")
        # An earlier attempt's end is not the job's.
        text = text.rpartition("DUE TO JOB REQUEUE")[2]
        if ended := re.search(r"\*\*\* JOB .* CANCELLED AT \S+ (DUE TO)?", text):
            return specs.AppStatus(specs.AppState.FAILED if ended[1] else specs.AppState.CANCELLED)
        if codes := re.findall(r"^job exited with code ([0-9]+)$", text, re.MULTILINE):
            failed = codes[-1] != "0"
            return specs.AppStatus(specs.AppState.FAILED if failed else specs.AppState.SUCCEEDED)
    return None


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
