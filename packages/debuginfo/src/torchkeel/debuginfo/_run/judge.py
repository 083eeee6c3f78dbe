"""Turn the job's views into a bulletin: what to say, and whether the attempt ends."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchkeel.debuginfo import _stacks
from torchkeel.debuginfo._run.messages import Bulletin, Decision, History, Node, Notice
from torchkeel.debuginfo._run.policy import CERTAIN, Policy
from torchkeel.debuginfo._run.stragglers import stragglers
from torchkeel.debuginfo._run.views import JobView
from torchkeel.debuginfo._status.findings import Suspect, name_ranks
from torchkeel.debuginfo._status.render import details
from torchkeel.debuginfo._status.report import Report

MOST_FALSE_STARTS = 3
_FAULTS_TO_LEAVE = 2
_SETTLING, _MORE_SETTLING, _MOST_SETTLING = 0.4, 1.5, 5.0
_LONGEST_LOOK = 3.0
_LONGEST_START = 1800.0
"""A job that has run longer with no step has no optimizer that we can see."""
_STRAGGLING_FOR = 10.0
_NO_RECORD_AFTER = 120.0
_MOST_NOTICES, _MOST_SUSPECTS, _MOST_FRAMES = 8, 64, 64


@dataclass(slots=True)
class _Pause:
    """A stretch of time in which ranks wait, or nothing moves."""

    seconds: float = 0.0
    frames: set[str] = field(default_factory=set)
    told: set[object] = field(default_factory=set)


class Judge:
    """For one attempt. `now` is the time since it began."""

    def __init__(
        self, nodes: Sequence[Node], policy: Policy, last: Bulletin, can_shrink: bool
    ) -> None:
        self._nodes, self._policy, self._can_shrink = nodes, policy, can_shrink
        self._history: History = last.history
        self._notices, self._stepped = list(last.notices), last.stepped
        self._said = {notice.key for notice in last.notices}
        self._first_steps: dict[str, int | None] = {}
        self._pause: _Pause | None = None
        self._longest: dict[object, float] = {}
        """Of each kind of pause that has been told."""
        self._quiet = self._held_up = self._last_look = 0.0
        self._failed_at: float | None = None
        self._slow_since: dict[int | None, float] = {}

    def consider(self, view: JobView, now: float, oldest_view: float) -> Bulletin:
        report = _naming_vanished_nodes(view)
        self._learn(report, now)
        codes = view.exit_codes.values()
        decision = None
        gone = {rank for node in view.vanished for rank in node.ranks}
        running = {rank for rank, code in view.exit_codes.items() if code is None}
        if any(codes) or (running and running <= gone and oldest_view >= CERTAIN):
            decision = self._after_a_failure(view, report, now, oldest_view)
        elif None not in codes:
            self._say("finish", [], "finish")
            decision = Decision("finish", present=len(self._nodes))
        elif view.any_record or view.vanished:
            decision = self._while_running(view, report, now)
        if not view.any_record and (decision or now > _NO_RECORD_AFTER) and not any(codes):
            self._say("unrecorded", [_NO_RECORD])
        pause = self._pause.seconds if self._pause else 0.0
        return Bulletin(
            self._history, self._notices[-_MOST_NOTICES:], self._stepped, pause, decision
        )

    def _say(self, key: str, lines: list[str], event: str | None = None, **facts: Any) -> None:
        if key not in self._said:
            self._said.add(key)
            self._notices.append(Notice(key, lines, event, facts))

    def _learn(self, report: Report, now: float) -> None:
        # Only time that we have watched counts. The job may have been suspended, or a clock set.
        most, self._last_look = 2 * min(now - self._last_look, _LONGEST_LOOK), now
        self._held_up = min(max(report.quiet, report.waited), self._held_up + most)
        if self._stepped and report.quiet < self._quiet:
            self._history.longest_pause = max(self._history.longest_pause, self._quiet)
        self._quiet = min(report.quiet, self._quiet + most)
        # With no optimizer, a `step` scope that has moved on will do.
        self._stepped = self._stepped or any(
            p.steps or (p.step is not None and self._first_steps.setdefault(p.id, p.step) != p.step)
            for p in report.processes
            if not p.helper
        )

    def _after_a_failure(
        self, view: JobView, report: Report, now: float, oldest_view: float
    ) -> Decision | None:
        """Give the other ranks a moment to say how it reached them."""
        self._failed_at = now if self._failed_at is None else self._failed_at
        waited = now - self._failed_at
        is_plain = any(s.cause in ("exception", "crashed") for s in report.suspects)
        is_heard = oldest_view < waited - _SETTLING or bool(view.vanished)
        # A rank that still stands in a collective takes some seconds to list it.
        enough = _MOST_SETTLING if view.any_record and not report.suspects else _MORE_SETTLING
        is_settled = waited >= enough or None not in view.exit_codes.values()
        if not (is_plain and waited >= _SETTLING) and not (is_heard and is_settled):
            return None
        failed = {rank: code for rank, code in view.exit_codes.items() if code}
        if failed and report.verdict != "failed" and not report.suspects:
            summary = f"{name_ranks(failed)} ended with exit code {next(iter(failed.values()))}"
            report = dataclasses.replace(report, summary=summary)
        report = dataclasses.replace(report, verdict="failed")
        self._say("failure", _verdict(report), "failure", **_facts(report))
        return self._end(view, report, hung=False)

    def _while_running(self, view: JobView, report: Report, now: float) -> Decision | None:
        # The last view of a silent agent may show a wait that has long ended.
        seconds = self._quiet if view.vanished else self._held_up
        paused = report.verdict in ("stalled", "failed", "busy")
        if not paused or seconds < self._policy.stalled_after:
            self._end_the_pause()
            self._look_for_stragglers(report, now)
            return None
        if self._pause is not None and seconds < self._pause.seconds - 2:
            self._end_the_pause()
        pause = self._pause = self._pause or _Pause()
        pause.seconds = seconds
        if report.verdict == "busy":
            self._tell(pause, report, now, "", urgent=False)
            return None
        if len(pause.frames) < _MOST_FRAMES:
            pause.frames.update(_frames(report))
        limit, why_not = self._policy.limit(view, self._history, self._stepped, pause.frames)
        is_due = limit is not None and self._quiet >= limit
        outlook = f"nothing is stopped, since {why_not}"
        if limit is not None:
            outlook = f"the workers are stopped once nothing has moved for {limit:.0f} s"
            if not pause.frames.isdisjoint(self._history.patience):
                outlook += "; a line where they were stopped before gets longer"
        self._tell(pause, report, now, outlook, urgent=is_due)
        if not is_due:
            return None
        for frame in pause.frames:
            self._history.patience[frame] = 4 * self._history.patience.get(frame, 1)
        return self._end(view, report, hung=True)

    def _tell(self, pause: _Pause, report: Report, now: float, outlook: str, urgent: bool) -> None:
        """Once in a pause. One that recurs is told again only if it lasts far longer."""
        news = report.verdict, *((s.rank, s.cause) for s in report.suspects)
        longest = max(self._longest.get((news, frame), 0) for frame in pause.frames or [None])
        if news in pause.told or (pause.seconds < 2 * longest and not urgent):
            return
        pause.told.add(news)
        if report.verdict == "busy":
            self._say(f"busy at {now}", [f"busy: {report.summary}"])
        else:
            self._say(f"stall at {now}", [*_verdict(report), outlook], "stall", **_facts(report))

    def _end_the_pause(self) -> None:
        if (pause := self._pause) is not None:
            places = itertools.product(pause.told, pause.frames or [None])
            self._longest |= dict.fromkeys(places, pause.seconds)
        self._pause = None

    def _look_for_stragglers(self, report: Report, now: float) -> None:
        if self._stepped and any(process.queues for process in report.processes):
            self._say("unmeasured", [UNMEASURED] * (self._history.attempt == 0))
        found = stragglers(report.processes)
        self._slow_since = {
            s.suspect.rank: self._slow_since.get(s.suspect.rank, now) for s in found
        }
        lasting = [s for s in found if now - self._slow_since[s.suspect.rank] >= _STRAGGLING_FOR]
        fresh = [s for s in lasting if f"slow {s.suspect.rank}" not in self._said][:_MOST_SUSPECTS]
        if fresh:
            lines = [
                f"straggler: rank {s.rank} on {s.process.host} {s.reason}; it spends that at "
                f"{s.file}:{s.line}"
                for s in (straggler.suspect for straggler in fresh[:4])
            ]
            suspects = [straggler.to_json() for straggler in fresh]
            self._say(f"slow {fresh[0].suspect.rank}", lines, "straggler", suspects=suspects)
            self._said |= {f"slow {s.suspect.rank}" for s in lasting}

    def _end(self, view: JobView, report: Report, hung: bool) -> Decision:
        history, most = self._history, self._policy.max_restarts
        too_early = view.any_record and not self._stepped and self._last_look < _LONGEST_START
        history.false_starts = history.false_starts + 1 if too_early else 0
        present = len(self._nodes) - len(view.vanished)
        opening = f"nothing has moved for {report.quiet:.0f} s: " if hung else ""
        if history.restarts >= most or history.false_starts >= MOST_FALSE_STARTS:
            reason = "no restart is left"
            if history.restarts < most:
                reason = f"{MOST_FALSE_STARTS} attempts in a row failed before their first step"
            self._say("end", [f"{opening}giving up, since {reason}"], "give_up", reason=reason)
            return Decision("give_up", hung, None, present, _last_words(report))
        history.restarts += 1
        lines = [f"{opening}restarting the workers ({history.restarts} of {most})"]
        evicted = self._node_to_leave(view, report)
        if evicted is not None:
            lines.append(
                f"the node of {name_ranks(evicted.ranks)} on {evicted.host} has held the culprit "
                "twice, and the job goes on without it"
            )
        left_out = evicted and {"host": evicted.host, "ranks": list(evicted.ranks)}
        self._say("end", lines, "restart", reason=report.summary, left_out=left_out)
        return Decision("restart", hung, evicted.agent if evicted else None, present)

    def _node_to_leave(self, view: JobView, report: Report) -> Node | None:
        ranks = {suspect.rank for suspect in report.suspects}
        # An error that other nodes raise too is the script's.
        errors = {s.process.error for s in report.suspects if s.cause == "exception"} - {None}
        ranks |= {process.rank for process in report.processes if process.error in errors}
        blamed = [node for node in self._nodes if not ranks.isdisjoint(node.ranks)]
        if len(blamed) != 1 or view.vanished:
            return None
        faults = self._history.faults
        faults[blamed[0].agent] = faults.get(blamed[0].agent, 0) + 1
        return (
            blamed[0] if self._can_shrink and faults[blamed[0].agent] >= _FAULTS_TO_LEAVE else None
        )


_NO_RECORD = (
    "warning: no worker keeps a record, so hangs go unnoticed; a worker must import torch, in a "
    "Python that has torchkeel-debuginfo and runs without -I, -E or -S"
)
UNMEASURED = "stragglers are not looked for: this backend's waits are in the device's queue"


def vanished_reason(node: Node) -> str:
    return f"its node has vanished: the agent of {name_ranks(node.ranks)} on {node.host} is silent"


def _naming_vanished_nodes(view: JobView) -> Report:
    reasons = {rank: vanished_reason(node) for node in view.vanished for rank in node.ranks}
    suspects = [
        Suspect(s.process, "killed", reasons[s.rank])
        if s.rank in reasons and not s.process.is_over
        else s
        for s in view.report.suspects
    ]
    return dataclasses.replace(view.report, suspects=suspects)


def _frames(report: Report) -> Iterable[str]:
    if report.suspects:
        return filter(None, (suspect.frame for suspect in report.suspects))
    return filter(None, (_stacks.user_frame(p.stack) for p in report.processes if not p.helper))


def _facts(report: Report) -> dict[str, Any]:
    suspects = [suspect.to_json() for suspect in report.suspects[:_MOST_SUSPECTS]]
    return {"verdict": report.verdict, "summary": report.summary, "suspects": suspects}


def _verdict(report: Report) -> list[str]:
    lines = [f"{report.verdict}: {report.summary}"]
    for title, *facts in details(report):
        lines += [title, *(f"  {fact}" for fact in facts)]
    return lines


def _last_words(report: Report) -> list[str]:
    """The verdict once more, ending with the error, below whatever the other ranks printed."""
    lines = _verdict(report)
    for suspect in report.suspects[:1]:
        process = suspect.process
        error = process.handling.error if process.handling else process.error
        if suspect.cause == "exception" and error:
            return lines + error.strip().splitlines()
        return [*lines, f"{name_ranks([suspect.rank])} ({suspect.cause}) {suspect.reason}"]
    return lines
