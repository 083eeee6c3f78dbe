"""The commands about recorded jobs."""

import contextlib
import getpass
import os
import sys
import uuid
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import yaml
from torchx import specs
from typer import Argument, Option

from torchkeel.roles._cli import launch, output
from torchkeel.roles._cli.options import Cfg, Dryrun, Files, Json, Sets, Wait, layers_of
from torchkeel.roles._errors import OverrideError, log, printable
from torchkeel.roles._jobs import records
from torchkeel.roles._jobs.logs import copy_logs
from torchkeel.roles._jobs.records import Job
from torchkeel.roles._jobs.status import cancel, job_status
from torchkeel.roles._rerun import restore
from torchkeel.roles._submission import Submission

if TYPE_CHECKING:
    from torchx.runner.api import Runner

Name = Annotated[str, Argument(metavar="JOB", help="A job's id, or a unique prefix of it.")]


def ls_command(as_json: Json = False) -> None:
    """List the jobs that were submitted, newest first."""
    with output.reporting(), launch.runner() as runner:
        unreachable: set[str] = set()
        jobs = [(job, _state(job, runner, unreachable)) for job in records.all_jobs()]
    if as_json:
        keys = ("digest", "name", "scheduler", "handle", "created")
        found = [
            {"id": j.id, "state": state} | {k: getattr(j, k) for k in keys} for j, state in jobs
        ]
        output.print_json({"jobs": found})
    elif jobs:
        rows = [
            (j.id, state, j.name, _local_time(j.created), j.digest and j.digest[:12], j.handle)
            for j, state in jobs
        ]
        output.print_table(("id", "state", "name", "created", "digest", "handle"), rows)
    else:
        print("no jobs")


def _state(job: Job, runner: "Runner", unreachable: set[str]) -> str:
    """One scheduler that does not answer costs one wait, and hides no other job."""
    if job.scheduler not in unreachable:
        try:
            return job_status(job, runner).state.name
        except OverrideError as error:
            log.warning("job %s: %s", printable(job.id), error)
            if isinstance(error.__cause__, TimeoutError):
                unreachable.add(job.scheduler)
    return (job.last_state() or specs.AppState.UNKNOWN).name


def _local_time(text: str) -> str:
    with contextlib.suppress(ValueError):
        text = f"{datetime.fromisoformat(text).astimezone():%Y-%m-%d %H:%M:%S}"
    return text


def show_command(name: Name, as_json: Json = False) -> None:
    """Show what a job was given: its app, options, overrides, code and logs."""
    with output.reporting(), launch.runner() as runner:
        job = records.find(name)
        data = {"id": job.id, "state": _state(job, runner, set())} | job.as_json()
    if as_json:
        output.print_json(data)
        return
    shown = {key: value for key, value in data.items() if value not in (None, {}, [])}
    shown |= {"app": shown.pop("app", {})}  # the longest part goes last
    text = yaml.safe_dump(
        shown, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100
    )
    print("\n".join(map(printable, text.rstrip().split("\n"))))


def logs_command(
    name: Name,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the job ends.")] = False,
    as_json: Json = False,
) -> None:
    """Print a job's logs. With several replicas, each line begins with ROLE/REPLICA."""
    with output.reporting(), launch.runner() as runner:
        job = records.find(name)
        lines: dict[str, list[str]] = {replica: [] for replica in job.logs}

        def write(replica: str, line: str) -> None:
            if as_json:
                lines[replica].append(line)
            else:
                print(f"{printable(replica)} {line}" if len(lines) > 1 else line)

        (launch.follow if follow else copy_logs)(job, runner, write)
    if as_json:
        output.print_json({"id": job.id, "logs": lines})


def cancel_command(name: Name, as_json: Json = False) -> None:
    """Cancel a job. One that has ended keeps its state."""
    with output.reporting(), launch.runner() as runner:
        job = records.find(name)
        state = cancel(job, runner).name
    if as_json:
        output.print_json({"id": job.id, "state": state})
    else:
        print(printable(job.id), state)


def rerun_command(
    name: Name,
    sets: Sets = None,
    files: Files = None,
    cfg: Cfg = None,
    dryrun: Dryrun = False,
    wait: Wait = False,
    as_json: Json = False,
) -> None:
    """Run a job's code and values again, with overrides on top. Asks for secrets again."""
    from torchkeel.roles._cli.inputs import read_options

    with output.reporting(), launch.runner() as runner:
        job = records.find(name)
        again = restore(job, layers_of(sets, files, "rerun --set"), _ask)
        submission = Submission(runner, job.scheduler, {}, job.workspace, rerun_of=job)
        given = read_options(submission, cfg)
        for key in {"job_dir", "log_dir"} & given.keys():
            given[key] = str(Path(given[key]).absolute())
        if job.workspace and again.cfg.get("job_dir"):  # TorchX copies into a new folder only
            again.cfg["job_dir"] += f"-{uuid.uuid4().hex[:6]}"
        submission.cfg = again.cfg | given
        submission.check()
        home = Path(job.submitted_from)
        with contextlib.chdir(home) if home.is_dir() else contextlib.nullcontext():
            if dryrun:
                launch.show_request(submission, again.app, as_json=as_json)
            else:
                launch.submit(submission, again.app, wait=wait, as_json=as_json)


def _ask(place: str, variable: str) -> str | None:
    if value := os.environ.get(variable):
        output.say(f"{place}: taken from ${variable}")
        return value
    if sys.stdin is None or not sys.stdin.isatty():
        return None
    with contextlib.suppress(EOFError):
        return getpass.getpass(printable(f"{place}: ")) or None
    return None
