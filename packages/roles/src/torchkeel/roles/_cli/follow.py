"""Stream a job's logs until it ends."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchx import specs

from torchkeel.roles._cli.output import say
from torchkeel.roles._errors import printable
from torchkeel.roles._status import interval, statuses
from torchkeel.roles._submission import Submission

_DRAIN = 30.0  # seconds for the last lines, once the job has ended


def follow(submission: Submission, handle: str, app: specs.AppDef) -> specs.AppState:
    ended = threading.Event()
    threads = [
        threading.Thread(target=_copy, args=(f"{printable(role.name)}/{k}", lines), daemon=True)
        for role in app.roles
        for k in range(role.num_replicas)
        for lines in _logs(submission, handle, role.name, k, ended)
    ]
    state, copying = specs.AppState.UNSUBMITTED, False
    for status in statuses(submission.runner, handle):
        if not status.is_terminal() and status.state != state:
            say(f"{handle}: {status.state}")
        state = status.state
        if not copying and (status.is_terminal() or state == specs.AppState.RUNNING):
            copying = True
            for thread in threads:
                thread.start()
        if not status.is_terminal():
            time.sleep(interval(handle))
    ended.set()
    deadline = time.monotonic() + _DRAIN
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    # Slurm's own word tells a time limit from a crash.
    plain = state == specs.AppState.SUCCEEDED or status.msg in ("", specs.NONE, state.name)
    say(f"{handle}: {state}" if plain else f"{handle}: {state} ({status.msg})")
    return state


def _logs(
    submission: Submission, handle: str, role: str, replica: int, ended: threading.Event
) -> list[Iterator[str]]:
    if submission.scheduler == "slurm":
        # TorchX would show stderr alone, and ask `sacct` ten times a second for each replica.
        folder = Path(submission.cfg.get("job_dir") or Path.cwd())
        stem = f"slurm-{specs.parse_app_handle(handle)[2]}-{role}-{replica}"
        return [_tail(folder / f"{stem}.{stream}", ended) for stream in ("out", "err")]

    if params := getattr(submission.request, "role_params", None):
        # TorchX's reader can stop while another thread is still flushing the last lines.
        return [_tail(Path(params[role][replica].combined), ended)]

    def lines() -> Iterator[str]:
        yield from submission.runner.log_lines(handle, role, replica, should_tail=True)

    return [lines()]


def _tail(path: Path, ended: threading.Event) -> Iterator[str]:
    while not path.exists() and not ended.wait(0.2):
        pass
    with path.open(errors="replace", newline="\n") as file:
        rest, last = "", False
        while not last:
            last = ended.wait(0.2)
            *lines, rest = (rest + file.read()).split("\n")
            yield from lines
        if rest:
            yield rest


def _copy(name: str, lines: Iterable[str]) -> None:
    try:
        for line in lines:
            sys.stderr.write(f"{name} " + line.removesuffix("\n") + "\n")
            sys.stderr.flush()
    except Exception as error:
        say(f"warning: no more logs of {name}: {error}")
