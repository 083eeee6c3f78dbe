"""Stream a job's logs until it ends."""

import sys
import threading
import time

from torchx import specs
from torchx.runner import Runner
from torchx.schedulers.api import Stream

from torchkeel.roles._cli.output import say
from torchkeel.roles._errors import OverrideError, printable
from torchkeel.roles._run import explained

_DRAIN = 30.0  # seconds for the last lines, once the job has ended


def follow(runner: Runner, handle: str, app: specs.AppDef) -> specs.AppStatus:
    interval = 0.1 if handle.startswith("local") else 2.0
    # Slurm keeps the two streams apart, and shows only stderr unless asked.
    streams = [Stream.STDOUT, Stream.STDERR] if handle.startswith("slurm:") else [None]
    threads = [
        threading.Thread(target=_tail, args=(runner, handle, role.name, k, stream), daemon=True)
        for role in app.roles
        for k in range(role.num_replicas)
        for stream in streams
    ]
    state, tailing = None, False
    while True:
        with explained(f"{handle} was submitted, but its state cannot be read"):
            status = runner.status(handle)
        if status is None:
            raise OverrideError(f"{handle} was submitted, but the scheduler no longer knows it")
        if not tailing and (status.is_terminal() or status.state == specs.AppState.RUNNING):
            tailing = True
            for thread in threads:
                thread.start()
        if status.is_terminal():
            break
        if status.state != state:
            say(f"{handle}: {(state := status.state)}")
        time.sleep(interval)
    deadline = time.monotonic() + _DRAIN
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    say(f"{handle}: {status.state}")
    return status


def _tail(runner: Runner, handle: str, role: str, replica: int, stream: Stream | None) -> None:
    prefix = f"{printable(role)}/{replica} "
    try:
        for line in runner.log_lines(handle, role, replica, should_tail=True, streams=stream):
            sys.stderr.write(prefix + line.removesuffix("\n") + "\n")
            sys.stderr.flush()
    except Exception as error:
        say(f"warning: no more logs of {prefix.strip()}: {error}")
