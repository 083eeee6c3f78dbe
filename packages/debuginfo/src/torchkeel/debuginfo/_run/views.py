"""What one agent knows of its workers, and the job as the views of all agents show it."""

import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchkeel.debuginfo import _layout
from torchkeel.debuginfo._run.messages import Node
from torchkeel.debuginfo._status import model
from torchkeel.debuginfo._status.helpers import Helpers
from torchkeel.debuginfo._status.model import Process
from torchkeel.debuginfo._status.report import Report, report_on
from torchkeel.debuginfo._status.sources import Found, collect, look_at_the_silent

_CRASHES: dict[int, str] = {
    signal.SIGSEGV: "Segmentation fault",
    signal.SIGABRT: "Aborted",
    signal.SIGBUS: "Bus error",
    signal.SIGFPE: "Floating-point exception",
    signal.SIGILL: "Illegal instruction",
}


@dataclass(frozen=True, slots=True)
class Worker:
    rank: int
    pid: int
    exit_code: int | None


def node_view(
    folders: Sequence[Path], launch: str, workers: Sequence[Worker], stalled_after: float
) -> dict[str, Any]:
    """As compact as a verdict allows: no helper that nobody waits for, and no empty field."""
    found = collect(folders, prefix=f"{launch}.")
    look_at_the_silent(found, stalled_after)
    processes = found.processes
    helpers = Helpers(processes.values())
    needed = {p.id for p in processes.values() if p.doing in ("loader", "child")}
    parents = {process.parent for process in processes.values() if not process.helper}
    kept = [
        helpers.credit(process)
        for process in processes.values()
        if not process.helper
        or process.id in parents
        or (process.parent in needed and process.state != "finished")
    ]
    return {
        "workers": [(worker.rank, worker.pid, worker.exit_code) for worker in workers],
        "processes": [compact(model.to_json(process)) for process in kept],
    }


def compact(raw: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in raw.items() if value is not None}


@dataclass(frozen=True, slots=True)
class JobView:
    report: Report
    exit_codes: dict[int, int | None]
    vanished: list[Node]
    any_record: bool


def job_view(
    nodes: Sequence[Node],
    views: Sequence[tuple[Any, float]],
    stalled_after: float,
    vanished_after: float,
) -> JobView:
    """`views` holds each node's view, or None, and its age."""
    found, vanished = Found(), []
    exit_codes: dict[int, int | None] = {}
    unrecorded: list[tuple[Node, Worker, float]] = []
    for node, (view, age) in zip(nodes, views, strict=True):
        view = view or {"workers": [(rank, 0, None) for rank in node.ranks], "processes": []}
        workers = [Worker(*worker) for worker in view["workers"]]
        processes = [model.from_json(raw) for raw in view["processes"]]
        gone = age >= vanished_after and any(worker.exit_code is None for worker in workers)
        vanished += [node] * gone
        for process in processes:
            if process.is_over:  # A node whose workers have all ended may publish no more.
                process.observed += age
            found.add(_unheard_of(process, max(age, stalled_after)) if gone else process)
        for worker in workers:
            exit_codes[worker.rank] = worker.exit_code
            if (own := _record_of(worker, processes)) is not None:
                _add_exit_code(own, worker.exit_code)
            else:
                unrecorded.append((node, worker, max(age, stalled_after) if gone else 0))
    recorded = [process for process in found.processes.values() if not process.helper]
    # Once ranks have met, one with no record is at work, for all that we know.
    connecting = not any(process.groups for process in recorded)
    for node, worker, silence in unrecorded:
        if connecting or silence or worker.exit_code is not None:
            process = _stand_in(node, worker, len(exit_codes), recorded)
            _add_exit_code(process, worker.exit_code)
            found.add(_unheard_of(process, silence) if silence else process)
    return JobView(report_on(found, stalled_after), exit_codes, vanished, bool(recorded))


def _record_of(worker: Worker, processes: Sequence[Process]) -> Process | None:
    """Its own, or that of the last Python which it started, if it is a shell script."""
    same = [p for p in processes if p.pid == worker.pid]
    same = same or [p for p in processes if p.rank == worker.rank and p.parent is None]
    return max(same, key=lambda process: process.started, default=None)


def _unheard_of(process: Process, seconds: float) -> Process:
    process.observed += max(seconds, _layout.MISSED_BEATS)
    process.alive, process.remote, process.stopped = None, True, False
    return process


def _stand_in(node: Node, worker: Worker, world_size: int, recorded: Sequence[Process]) -> Process:
    """For a worker that has not come as far as importing torch."""
    peer = recorded[0] if recorded else None
    now = time.time()
    started = now - (peer.observed - peer.started if peer else 0)
    return model.from_json(
        {
            "id": f"unrecorded-{worker.rank}",
            "helper": False,
            "rank": worker.rank,
            "world_size": world_size,
            "host": node.host,
            "pid": worker.pid,
            "alive": True,
            "run_id": peer and peer.run_id,
            "attempt": peer and peer.attempt,
            "state": "running",
            "stopped": False,
            "remote": False,
            "groups_cut": False,
            "started": started,
            "changed": started,
            "heartbeat": started if worker.exit_code == 0 else now,  # Or it has always just ended.
            "observed": now,
            "scopes": {},
            "scope_ages": {},
            "threads": [],
            "stack": [],
            "groups": [],
        }
    )


def _add_exit_code(process: Process, code: int | None) -> None:
    """The agent knows how a worker ended, where the worker itself could not say."""
    if code is None or (code and process.state in ("failed", "terminated")):
        return
    process.alive, process.sees_crashes = False, True
    if code == 0:
        process.state, process.cause = "finished", None
    elif process.crash:  # A shell around it may have turned the signal into a code.
        process.state = "killed"
    elif code < 0 or (process.state == "killed" and code > 128):
        process.state = "killed"
        process.crash = _CRASHES.get(-code if code < 0 else code - 128)
        process.crashed_outside_python = process.crash == "Aborted"
    else:
        process.state, process.cause, process.error = "failed", "own", f"exit code {code}"
        process.ended = process.ended or process.last_seen
