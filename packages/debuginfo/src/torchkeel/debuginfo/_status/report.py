"""The report on a folder: the verdict on one attempt, and what became of the others."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchkeel.debuginfo import _events, _layout, _stacks
from torchkeel.debuginfo._errors import BadInputError
from torchkeel.debuginfo._status import model
from torchkeel.debuginfo._status.attempts import Attempt, attempts_of
from torchkeel.debuginfo._status.findings import Suspect, name_ranks, who
from torchkeel.debuginfo._status.model import Problem, Process
from torchkeel.debuginfo._status.sources import (
    VIEW_FORMAT,
    Found,
    Track,
    collect,
    look_at_the_silent,
)
from torchkeel.debuginfo._status.verdict import Job
from torchkeel.debuginfo._text import printable

STALLED_AFTER = 10.0
_FINE = ("healthy", "busy", "finished")
_MOST_OTHERS = 20


@dataclass(frozen=True, slots=True)
class Report:
    """What `torchkeel-debuginfo status` shows. `to_json()` gives what `--json` prints."""

    verdict: str
    """`healthy`, `busy`, `finished`, `partial`, `stalled`, `failed` or `terminated`."""
    summary: str
    suspects: Sequence[Suspect]
    missing_ranks: Sequence[int]
    attempt: int
    """Its number in the folder, from 0."""
    processes: Sequence[Process] = field(repr=False)
    quiet: float = field(default=0.0, repr=False)
    waited: float = field(default=0.0, repr=False)
    deadlock: bool = field(default=False, repr=False)
    problems: Sequence[Problem] = ()
    other_attempts: Sequence["Report"] = field(default=(), repr=False)
    earlier_records: int = field(default=0, repr=False)

    @property
    def is_finding(self) -> bool:
        """Whether the command exits with 1."""
        return self.verdict not in _FINE

    def brief_json(self) -> dict[str, Any]:
        return {
            "attempt": self.attempt,
            "verdict": self.verdict,
            "summary": self.summary,
            "suspects": [suspect.to_json() for suspect in self.suspects],
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "format": VIEW_FORMAT,
            **self.brief_json(),
            "deadlock": self.deadlock,
            "missing_ranks": self.missing_ranks,
            "problems": [dataclasses.asdict(problem) for problem in self.problems],
            "earlier_records": self.earlier_records,
            "other_attempts": [other.brief_json() for other in self.other_attempts],
            "processes": [model.to_json(process) for process in self.processes],
        }

    def __str__(self) -> str:
        lines = [
            f"{who([s.process])} ({s.cause}, {s.file}:{s.line}): {s.reason}" for s in self.suspects
        ]
        return "\n".join(map(printable, [f"{self.verdict}: {self.summary}", *lines]))


def read(
    paths: Sequence[Path], stalled_after: float, attempt: int | None = None, track: Track = iter
) -> Report:
    if not 0 <= stalled_after < math.inf:
        raise BadInputError(f"stalled_after: expected seconds, 0 or more, found {stalled_after}")
    found = collect(paths, track)
    if not found.processes:
        problems = "".join(f"; {p.path}: {p.problem}" for p in found.problems[:5])
        remedy = (
            "; start the job with torchkeel-run --records, or with TORCHKEEL_DEBUGINFO_DIR set to "
            "this folder and `import torchkeel.debuginfo` in it"
        )
        raise BadInputError(
            f"{', '.join(map(str, paths))}: expected records, found none that can be read"
            + (problems or remedy)
        )
    look_at_the_silent(found, stalled_after)
    events = []
    for path in filter(Path.is_dir, paths):
        with contextlib.suppress(BadInputError):  # Only `torchkeel-run` leaves any.
            events += _events.read(path)[0]
    return report_on(found, stalled_after, attempt, events)


def report_on(
    found: Found,
    stalled_after: float,
    number: int | None = None,
    events: Sequence[dict[str, Any]] = (),
) -> Report:
    """On the last attempt, unless another job in the folder still runs and is in trouble."""
    for process in found.processes.values():
        if not process.is_over:
            silent = min(process.silence, process.idle) >= max(stalled_after, _layout.MISSED_BEATS)
            process.state = "silent" if silent else "running"
    attempts = attempts_of(found.processes.values())
    hidden = any(problem.hides_a_process for problem in found.problems)
    running = [a for a in attempts if not a.superseded and not a.is_over_by(math.inf)]
    asked = [attempt for attempt in attempts if attempt.number == number]
    if number is not None and not asked:
        numbers = _layout.spell_ranks({attempt.number for attempt in attempts})
        raise BadInputError(f"attempt: expected one of {numbers}, found {number}")
    wanted = {*attempts[-_MOST_OTHERS:], *running, *asked}
    reports = {a: _judge(a, stalled_after, hidden) for a in attempts if a in wanted}
    for attempt in reports.keys() - running:
        reports[attempt] = _as_the_launcher_saw_it(reports[attempt], attempt, events)
    in_trouble = [a for a in running if reports[a].verdict in ("stalled", "failed")]
    chosen = (asked or in_trouble or running or attempts)[-1]
    report = reports.pop(chosen)
    summary = report.summary
    before = [
        reports[a]
        for a in attempts[: attempts.index(chosen)]
        if a in reports and _is_a_restart(a, chosen)
    ]
    if before and before[-1].is_finding and not report.is_finding:
        summary += f", after a restart: in attempt {before[-1].attempt}, {why(before[-1])}"
    return dataclasses.replace(
        report,
        summary=summary,
        problems=found.problems,
        other_attempts=list(reports.values()),
        earlier_records=len(found.processes) - len(report.processes),
    )


def _as_the_launcher_saw_it(
    report: Report, attempt: Attempt, events: Sequence[dict[str, Any]]
) -> Report:
    """It saw all nodes, and saw them before it stopped the workers."""
    first = attempt.first
    own = [e for e in events if e["attempt"] == first.attempt and e["time"] >= first.started]
    end = next(
        (at for at, e in enumerate(own) if e["event"] in ("restart", "give_up", "finish")), 0
    )
    if (
        not end
        or own[end]["event"] == "finish"
        or own[end - 1]["event"] not in ("stall", "failure")
    ):
        return report
    event, by_id = own[end - 1], {process.id: process for process in report.processes}
    suspects = [
        Suspect(
            by_id[each["id"]],
            str(each.get("cause")),
            str(each.get("reason")),
            _stacks.frame_text(str(each["file"]), each.get("line"), "")
            if each.get("file")
            else None,
        )
        for each in event["suspects"]
        if str(each.get("id")) in by_id
    ]
    verdict = "stalled" if event["event"] == "stall" else "failed"
    return dataclasses.replace(
        report, verdict=verdict, summary=str(event.get("summary")), suspects=suspects
    )


def _is_a_restart(earlier: Attempt, later: Attempt) -> bool:
    same_run = earlier.first.run_id == later.first.run_id
    return same_run and earlier.is_over_by(later.first.started)


def why(report: Report) -> str:
    return report.summary + "".join(f" ({suspect.reason})" for suspect in report.suspects[:1])


def _judge(attempt: Attempt, stalled_after: float, hidden: bool) -> Report:
    members, processes = attempt.members, attempt.processes
    world_size = max(process.world_size or 0 for process in members)
    missing = sorted(set(range(world_size)) - {process.rank for process in members})
    found = Job(members, processes, stalled_after, complete=not missing).judge()
    verdict, summary = found.verdict, found.summary
    if missing or (hidden and not world_size):
        lacking = f"there is no record of {name_ranks(missing)}" if missing else "files are unread"
        if verdict in _FINE:
            verdict, summary = "partial", "nothing is wrong with the processes that are shown"
        summary += f"; {lacking}"
    return Report(
        verdict,
        summary,
        found.suspects,
        missing,
        attempt.number,
        processes,
        found.quiet,
        found.waited,
        found.deadlock,
    )
