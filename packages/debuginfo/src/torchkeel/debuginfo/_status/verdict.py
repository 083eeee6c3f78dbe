"""Judge a job from its processes. Where the evidence decides nothing, nobody is named."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchkeel.debuginfo import _layout
from torchkeel.debuginfo._status import model
from torchkeel.debuginfo._status.attempts import current_attempt
from torchkeel.debuginfo._status.mismatch import doubt_in_a_pair, odd_ones_out
from torchkeel.debuginfo._status.model import Problem, Process
from torchkeel.debuginfo._status.sources import VIEW_FORMAT, Found
from torchkeel.debuginfo._status.waiting import Waits, name_ranks

_MISSED_BEATS = 4 * _layout.BEAT_INTERVAL
"""A shorter gap between two heartbeats, or two processes' ends, proves nothing."""


@dataclass(frozen=True, slots=True)
class Suspect:
    process: Process
    reason: str


@dataclass(frozen=True, slots=True)
class Report:
    verdict: str
    """`healthy`, `finished`, `partial`, `stalled`, `failed` or `terminated`."""
    summary: str
    suspects: Sequence[Suspect]
    missing_ranks: Sequence[int]
    processes: Sequence[Process]
    problems: Sequence[Problem]
    earlier: int
    """How many records are of earlier attempts."""

    @property
    def is_finding(self) -> bool:
        return self.verdict not in ("healthy", "finished")

    def to_json(self) -> dict[str, Any]:
        return {
            "format": VIEW_FORMAT,
            "verdict": self.verdict,
            "summary": self.summary,
            "suspects": [
                {"rank": s.process.rank, "reason": s.reason, "id": s.process.id}
                for s in self.suspects
            ],
            "missing_ranks": self.missing_ranks,
            "problems": [dataclasses.asdict(problem) for problem in self.problems],
            "earlier_records": self.earlier,
            "processes": [model.to_json(process) for process in self.processes],
        }


def judge(found: Found, stalled_after: float) -> Report:
    patience = max(stalled_after, _MISSED_BEATS)
    for process in found.processes.values():
        if not process.is_over:
            process.state = "silent" if process.silence >= patience else "running"
    processes = current_attempt(found.processes.values())
    members = [p for p in processes if not p.helper]
    members = [p for p in members if p.rank is not None] or members or processes
    world_size = max((p.world_size or 0 for p in members), default=0)
    missing = sorted(set(range(world_size)) - {p.rank for p in members})
    hidden = not world_size and any(problem.hides_a_process for problem in found.problems)

    job = _Job(members, processes, stalled_after, complete=not missing)
    verdict, summary, suspects = job.judge()
    if missing or hidden:
        lacking = f"there is no record of {name_ranks(missing)}" if missing else "files are unread"
        if verdict in ("healthy", "finished"):
            verdict, summary = "partial", "nothing is wrong with the processes that are shown"
        summary += f"; {lacking}"
    earlier = len(found.processes) - len(processes)
    return Report(verdict, summary, suspects, missing, processes, found.problems, earlier)


Judgement = tuple[str, str, list[Suspect]]


class _Job:
    def __init__(
        self, members: list[Process], everyone: list[Process], stalled_after: float, complete: bool
    ) -> None:
        self._members = members
        self._stalled_after = stalled_after
        self._complete = complete
        self._live = [p for p in members if not p.is_over]
        if self._live:
            # Ages, not moments: views come from other clocks, and were taken at other times.
            self._quiet = min(
                p.observed - p.changed for p in everyone if not (p.remote and p.is_over)
            )
        else:
            end = max(p.last_seen for p in members)
            waited = [p for p in members if p.wait or p.state != "finished"] or members
            self._quiet = min(end - p.changed for p in waited)
        # A count is seen to stand still only by a later heartbeat.
        self._stalled = self._quiet >= stalled_after and all(
            p.state == "silent" or p.heartbeat - p.changed > _layout.BEAT_INTERVAL / 2
            for p in self._live
        )

    def _in(self, *states: str) -> list[Process]:
        return [process for process in self._members if process.state in states]

    def judge(self) -> Judgement:
        if len(self._in("finished")) == len(self._members):
            return "finished", "every process ended cleanly", []
        if (odd := odd_ones_out(self._members)) is not None and not self._first_error():
            suspects = [Suspect(process, reason) for process, reason in odd]
            who = _who(suspects) if suspects else "a rank that the records do not single out"
            return "failed", f"a collective of {who} did not match the others'", suspects
        killed = self._killed()
        if len(killed) == 1 and (doubt := doubt_in_a_pair(killed[0].process, self._members)):
            why = "on its own or because two ranks disagreed on a collective"
            suspect = Suspect(killed[0].process, f"{killed[0].reason}; {doubt}")
            return "failed", f"{_who(killed)} died first, {why}", [suspect]
        if suspects := killed or self._first_error():
            return "failed", f"{_who(suspects)} failed first", suspects
        broken = self._in("failed", "killed")
        verdict = "failed" if broken else "stalled" if self._live else "terminated"
        suspects = self._silent() or self._waited_for()
        if suspects:
            verdict = "failed" if broken else "stalled"
            return verdict, f"the job is held up by {_who(suspects)}", suspects
        if broken:
            return verdict, "processes died, and the records do not show which was the cause", []
        if self._in("silent") and not self._in("running"):
            return (
                verdict,
                "no record is being written: these are copies, or the hosts are gone",
                [],
            )
        if self._stalled and (self._live or any(p.wait for p in self._members)):
            waiting = any(p.wait and p.wait.kind != "possible" for p in self._members)
            why = "the waits single out no rank" if waiting else "no rank waits for another"
            return "stalled", f"no scope or count changed for {self._quiet:.0f} s, and {why}", []
        if self._in("terminated"):
            return "terminated", "the job was stopped from outside, and no rank held it up", []
        return "healthy", f"the last change of a scope or count was {self._quiet:.1f} s ago", []

    def _killed(self) -> list[Suspect]:
        """Dead without a farewell, and not merely as a result of something earlier."""
        killed = self._in("killed")
        if not killed:
            return []
        errors = [p.ended for p in self._in("failed") if p.ended is not None]
        first = min([*errors, *(p.last_seen for p in killed)])
        raised = any(p.cause == "own" for p in self._members)
        if raised and len(killed) == len(self._members) - 1 > 1:
            return []  # That is a launcher's answer to the exception.
        early = [p for p in killed if p.last_seen < first + _MISSED_BEATS]
        if len(early) == len(self._members) > 1:
            return []
        # NCCL's watchdog aborts the ranks that have waited too long, which are the innocent.
        survivor_waits = any(p.wait for p in self._in("running", "failed"))
        held_up = functools.cache(lambda: bool(self._waits().suspects()))
        return [
            Suspect(p, "died without a farewell: SIGKILL, the OOM killer, a crash or os._exit")
            for p in early
            if not (
                p.wait
                and p.quiet >= self._stalled_after
                and (not survivor_waits or any(g.backend != "gloo" for g in p.groups))
                and held_up()
            )
        ]

    def _first_error(self) -> list[Suspect]:
        """A timeout or a lost connection is another rank's doing, however early it came."""
        failed = [p for p in self._in("failed") if p.cause == "own"]
        if not failed:
            return []
        first = min(failed, key=lambda process: process.ended or 0)
        also = sum(p.error == first.error for p in failed) - 1
        reason = f"raised the first uncaught exception, {first.error}"
        return [Suspect(first, reason + (f" (so did {also} more)" if also else ""))]

    def _silent(self) -> list[Suspect]:
        silent = [(p, p.silence) for p in self._in("silent")]
        if len(silent) == len(self._members) and not any(p.alive for p, _ in silent):
            return []
        if len(silent) == len(self._members) > 1:
            return []
        # One that was then stopped by the launcher fell silent long before the others ended.
        timed_out = [p.ended for p in self._in("failed") if p.cause == "timeout" and p.ended]
        first_timeout = min(timed_out, default=-math.inf)
        end = max((p.ended or p.last_seen for p in self._in("terminated", "killed")), default=0)
        for p in self._in("terminated", "running"):
            gap = first_timeout - p.last_seen
            unheard = p.state == "terminated" and p.ended is None and not self._live
            if unheard and end - p.last_seen >= self._stalled_after:
                gap = max(gap, end - p.last_seen)
            if gap >= _MISSED_BEATS:
                silent.append((p, gap))
        return [Suspect(p, _why_silent(p, gap)) for p, gap in silent]

    def _waits(self) -> Waits:
        ranks = {p.rank: _as_last_known(p) for p in self._members if p.rank is not None}
        return Waits(ranks, self._complete)

    def _waited_for(self) -> list[Suspect]:
        causes = {p.cause for p in self._in("failed")}
        if self._stalled or "timeout" in causes:
            reasons = self._waits().suspects()
        elif causes:  # Ranks lost a connection in a job that was moving, so somebody left.
            reasons = self._waits().suspects(_has_left)
        else:
            return []
        by_rank = {process.rank: process for process in self._members}
        suspects = [Suspect(by_rank[rank], reasons[rank]) for rank in sorted(reasons)]
        terminated = self._in("terminated")
        missed = any(p.wait for p in self._in("running", "failed")) and "timeout" not in causes
        if not suspects and len(terminated) == 1 and self._complete and missed:
            return [Suspect(terminated[0], "was sent SIGTERM or SIGINT, and no other rank was")]
        return suspects


def _as_last_known(process: Process) -> Process:
    """A heartbeat from before the last change of scope does not say where the process is."""
    if process.wait and process.ended is None and process.heartbeat < process.changed:
        return dataclasses.replace(process, wait=None)
    return process


def _has_left(process: Process) -> bool:
    closed = bool(process.groups) and not any(group.open for group in process.groups)
    return process.state == "finished" or (closed and process.cause is None)


def _why_silent(process: Process, seconds: float) -> str:
    if process.stopped:
        cause = "it is stopped, by SIGSTOP or a debugger"
    elif process.alive or process.is_over:
        cause = "a call holds the GIL, or the process is frozen"
    else:
        cause = "it holds the GIL, was killed, or its host is down"
    return f"its heartbeat was silent for {seconds:.0f} s: {cause}"


def _who(suspects: Sequence[Suspect]) -> str:
    ranks = [s.process.rank for s in suspects if s.process.rank is not None]
    return name_ranks(ranks) if ranks else f"process {suspects[0].process.pid}"
