"""Read a job's logs, from files where they are in reach, and else through TorchX."""

import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchx import specs

from torchkeel.roles._errors import OverrideError, explained, log, printable
from torchkeel.roles._jobs.cluster import check_cluster
from torchkeel.roles._jobs.records import Job
from torchkeel.roles._jobs.status import interval, job_status, statuses

if TYPE_CHECKING:
    from torchx.runner.api import Runner

Write = Callable[[str, str], None]  # takes `role/replica` and a line without its end

_DRAIN = 30.0  # seconds for the last lines, once the job has ended
_LONGEST_LINE = 1 << 20


def places(app: specs.AppDef, request: Any, stem: str | None) -> dict[str, list[str]]:
    """Each replica's log files. Slurm's begin with `stem`."""
    found = {}
    for role in app.roles:
        for index in range(role.num_replicas):
            files = []
            if stem:
                files = [f"{stem}-{role.name}-{index}.{stream}" for stream in ("out", "err")]
            elif params := getattr(request, "role_params", None):
                replica = params[role.name][index]
                files = [str(Path(file).absolute()) for file in (replica.stdout, replica.stderr)]
            found[f"{role.name}/{index}"] = files
    return found


class _Tail:
    """Opens its file for each read, since a job may have more replicas than we have descriptors."""

    def __init__(self, name: str, path: str) -> None:
        self.name, self.path, self._offset = name, Path(path), 0

    def lines(self, *, last: bool) -> Iterator[str]:
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return
        with file:
            size = file.seek(0, 2)
            if size < self._offset:  # Slurm requeued the job
                self._offset = 0
            file.seek(self._offset)
            while self._offset < size and (line := file.readline(_LONGEST_LINE)):
                if not (line.endswith(b"\n") or last or len(line) == _LONGEST_LINE):
                    return
                self._offset += len(line)
                yield line.removesuffix(b"\n").decode(errors="replace")


def copy_logs(job: Job, runner: "Runner", write: Write) -> None:
    """All that the job has logged so far, replica by replica."""
    tails = _tails(job)
    if tails and not any(tail.path.exists() for tail in tails):
        state = job_status(job, runner).state
        if state in (specs.AppState.SUCCEEDED, specs.AppState.FAILED):
            also = f", or see {job.batch_log}" if job.batch_log else ""
            raise OverrideError(f"job {job.id} has no logs; look for {tails[0].path}{also}")
        log.warning("job %s is %s, and has no logs", job.id, state.name)
    _pump(tails, write, last=True)
    for name in job.logs if not tails else ():
        for line in _from_scheduler(job, runner, name, follow=False):
            write(name, line)


def follow_logs(
    job: Job, runner: "Runner", write: Write, report: Callable[[specs.AppState], None]
) -> specs.AppStatus:
    """Write the logs as they grow and report each new state, until the job ends."""
    handle, tails, lock = job.handle or job.scheduler, _tails(job), threading.Lock()
    failures: list[OSError] = []

    def stream(name: str) -> None:
        try:
            for line in _from_scheduler(job, runner, name, follow=True):
                with lock:
                    write(name, line)
        except OverrideError as error:
            log.warning("%s", error)
        except OSError as error:  # our reader has gone
            failures.append(error)

    names = () if tails else job.logs
    threads = [threading.Thread(target=stream, args=(name,), daemon=True) for name in names]
    state, streaming = specs.AppState.UNSUBMITTED, False
    for status in statuses(handle, lambda: job_status(job, runner)):
        if not status.is_terminal() and status.state != state:
            report(status.state)
        state = status.state
        if not streaming and (status.is_terminal() or state == specs.AppState.RUNNING):
            streaming = True
            for thread in threads:
                thread.start()
        ask_at = time.monotonic() + interval(handle)
        while not status.is_terminal() and time.monotonic() < ask_at:
            _pump(tails, write, last=False)
            time.sleep(min(interval(handle), 0.2))
        if failures:
            raise failures[0]
    _pump(tails, write, last=True)
    deadline = time.monotonic() + _DRAIN
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return status


def _tails(job: Job) -> list[_Tail]:
    if job.handle is None and not job.launcher:
        raise OverrideError(f"job {job.id} has not been taken by {job.scheduler} yet; try again")
    # On Slurm, TorchX would show stderr alone, and ask `sacct` ten times a second for each replica.
    return [_Tail(name, file) for name, files in job.logs.items() for file in files]


def _pump(tails: list[_Tail], write: Write, *, last: bool) -> None:
    for tail in tails:
        for line in tail.lines(last=last):
            write(tail.name, line)


def _from_scheduler(job: Job, runner: "Runner", name: str, *, follow: bool) -> Iterator[str]:
    check_cluster(job)
    role, _, replica = name.rpartition("/")
    with explained(f"the logs of {printable(name)} cannot be read"):
        for line in runner.log_lines(str(job.handle), role, int(replica), should_tail=follow):
            yield line.removesuffix("\n")
