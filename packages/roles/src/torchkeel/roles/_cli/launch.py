"""What `run` and `rerun` do with a resolved app."""

import contextlib
import dataclasses
import os
import pprint
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import typer
from torchx import specs

from torchkeel.roles._cli import output
from torchkeel.roles._errors import printable
from torchkeel.roles._jobs import local
from torchkeel.roles._jobs.logs import Write, follow_logs
from torchkeel.roles._jobs.records import Job
from torchkeel.roles._submission import Submission
from torchkeel.roles._values.secrets import hide

if TYPE_CHECKING:
    from torchx.runner.api import Runner


@contextlib.contextmanager
def runner() -> Iterator["Runner"]:
    from torchx.runner.api import get_runner

    os.environ.setdefault("TORCHX_CONTEXT_NAME", "cli_run")
    with output.unwinding_on_hangup(), get_runner() as opened:
        yield opened


def show_request(submission: Submission, app: specs.AppDef, *, as_json: bool) -> None:
    request = str(submission.dryrun(app))
    if submission.scheduler != "slurm":  # whose script holds no secret, and is too deeply quoted
        request = hide(request)  # TorchX has added to it, such as a tracker's URL
    fields = hide(dataclasses.asdict(app))
    if as_json:
        output.print_json({"scheduler": submission.scheduler, "app": fields, "request": request})
        return
    text = f"=== APPLICATION ===\n{pprint.pformat(fields)}\n\n=== SCHEDULER REQUEST ===\n{request}"
    print("\n".join(map(printable, text.split("\n"))))


def submit(submission: Submission, app: specs.AppDef, *, wait: bool, as_json: bool) -> None:
    job = submission.submit(app)
    wait = wait or job.scheduler.startswith("local")
    try:
        if not as_json:
            print(job.handle, flush=True)
        output.say(f"job {job.id}" + (f" runs in {submission.folder}" if submission.folder else ""))
        state = follow(job, submission.runner, _to_stderr).name if wait else None
    finally:
        local.stop(job)
    if as_json:
        report = {"id": job.id, "handle": job.handle, "state": state}
        output.print_json(report | {"working_directory": submission.folder})
    if wait and state != "SUCCEEDED":
        raise typer.Exit(1)


def follow(job: Job, runner: "Runner", write: Write) -> specs.AppState:
    name = job.handle or job.id
    status = follow_logs(job, runner, write, lambda state: output.say(f"{name}: {state}"))
    state = status.state
    # Slurm's own word tells a time limit from a crash.
    plain = state == specs.AppState.SUCCEEDED or status.msg in ("", specs.NONE, state.name)
    output.say(f"{name}: {state}" if plain else f"{name}: {state} ({status.msg})")
    return state


def _to_stderr(name: str, line: str) -> None:
    print(printable(name), line, file=sys.stderr, flush=True)
