"""Judge one attempt from its processes. Where the evidence decides nothing, nobody is named."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torchkeel.debuginfo import _layout, _stacks
from torchkeel.debuginfo._status import blame, circles, deaths, mismatch, silence
from torchkeel.debuginfo._status.findings import (
    Finding,
    Suspect,
    subject,
    who,
)
from torchkeel.debuginfo._status.helpers import Helpers
from torchkeel.debuginfo._status.model import Process
from torchkeel.debuginfo._status.waiting import Reasons, Waits


@dataclass(frozen=True, slots=True)
class Judgement:
    verdict: str
    """`healthy`, `busy`, `finished`, `partial`, `stalled`, `failed` or `terminated`."""
    summary: str
    suspects: Sequence[Suspect] = ()
    quiet: float = 0.0
    """Seconds since any rank made progress."""
    waited: float = 0.0
    """Seconds that the longest wait for another rank has lasted."""
    deadlock: bool = False
    """Every live rank waits, in operations that cannot complete or for a rank that has exited."""


def _has_just_finished(process: Process) -> bool:
    return (
        process.state == "finished"
        and not process.remote
        and process.silence < _layout.MISSED_BEATS
    )


class Job:
    def __init__(
        self, members: list[Process], everyone: list[Process], stalled_after: float, complete: bool
    ) -> None:
        self._stalled_after = stalled_after
        self._complete = complete
        self._helpers = Helpers(everyone)
        self._members = list(map(self._helpers.credit, members))
        self._live = [p for p in self._members if not p.is_over]
        # A count is seen to stand still only by a later heartbeat.
        self._moving = {
            p.rank
            for p in self._live
            if p.state == "running"
            and (p.quiet < stalled_after or p.heartbeat - p.changed <= _layout.BEAT_INTERVAL / 2)
        }
        self._timed_out = any(
            p.cause == "timeout"
            or (p.cause == "peer_lost" and p.last_wait and p.queues)
            or (deaths.may_be_the_watchdogs(p) and deaths.waited_long(p))
            for p in self._members
        )

    def _in(self, *states: str) -> list[Process]:
        return [process for process in self._members if process.state in states]

    @functools.cached_property
    def _waits(self) -> Waits:
        ranks = {p.rank: deaths.as_it_waited(p) for p in self._members if p.rank is not None}
        moving = () if self._in("failed", "killed") else {r for r in self._moving if r is not None}
        return Waits(ranks, self._complete, moving)

    def _waits_for_a_rank(self, process: Process) -> bool:
        return process.rank in self._waits.waiting

    def _is_active(self, process: Process) -> bool:
        return process.idle < self._stalled_after

    @functools.cached_property
    def _quiet(self) -> float:
        if not self._live:
            end = max(p.last_seen for p in self._members)
            waited = [p for p in self._members if p.wait or p.state != "finished"] or self._members
            return min(
                end - (p.changed if p.wait else max(p.changed, p.active or 0)) for p in waited
            )
        # Ages, not moments: views come from other clocks, and were taken at other times.
        just_ended = [p.observed - p.last_seen for p in self._in("finished") if not p.remote]
        blocked = [p.quiet for p in self._live if self._is_blocked(p)]
        return min(
            [*just_ended, *blocked, *(p.idle for p in self._live if not self._is_blocked(p))]
        )

    def _is_blocked(self, process: Process) -> bool:
        """If so, whatever activity it shows is another thread's."""
        in_vain = process.wait is not None or bool(self._holding_up)
        return in_vain and self._waits_for_a_rank(process)

    @functools.cached_property
    def _holding_up(self) -> Reasons:
        return self._waits.awaited([r for r, p in self._waits.ranks.items() if p.state != "silent"])

    def judge(self) -> Judgement:
        if len(self._in("finished")) == len(self._members):
            return Judgement("finished", "every process ended cleanly")
        judgement = (
            self._after_a_death() if self._in("failed", "killed") else self._with_none_dead()
        )
        waited = max((p.quiet for p in self._live if self._waits_for_a_rank(p)), default=0.0)
        return dataclasses.replace(judgement, quiet=self._quiet, waited=waited)

    def _after_a_death(self) -> Judgement:
        errors = deaths.first_error(self._members)
        if not errors and (finding := mismatch.behind_an_abort(self._members)):
            return self._conclude("failed", finding, "a collective of {} did not match the others'")
        held_up = functools.cache(lambda: bool(self._awaited(stuck_only=True)))
        if suspects := deaths.first_deaths(self._members, held_up) or errors:
            return self._conclude("failed", Finding(suspects), "{} failed first")
        finding = self._silence()
        stalled = self._timed_out or self._quiet >= self._stalled_after
        if finding is None and stalled:
            finding = self._blame(self._awaited()) or self._circle()
        if finding is None or not finding.suspects:  # Ranks lost a connection, so somebody left.
            found = (
                self._blame(self._waits.awaited(self._waits.leaving)) or self._terminated_alone()
            )
            finding = found or finding
        if finding is None and (suspects := deaths.first_abort(self._members)):
            return self._conclude("failed", Finding(suspects), "{} failed first")
        if finding is None or not (finding.suspects or finding.doubt):
            return Judgement(
                "failed", "processes died, and the records do not show which was the cause"
            )
        return self._conclude("failed", finding, "the job was held up by {}")

    def _with_none_dead(self) -> Judgement:
        still = f"nothing has moved for {self._quiet:.0f} s"
        if finding := self._silence():
            return self._conclude("stalled", finding, "the job is held up by {}", still)
        if self._in("silent") and not self._in("running"):
            if any(process.alive for process in self._live):
                return Judgement("stalled", f"{still}, and every process holds the GIL")
            why = "no record is being written: these are copies, or the hosts are gone"
            return Judgement("stalled", why)
        stalled = self._quiet >= self._stalled_after
        if not self._live and not (stalled and self._waits.waiting):
            return Judgement(
                "terminated", "the job was stopped from outside, and no rank held it up"
            )
        awaited = self._holding_up
        if self._live and (busy := self._busy(awaited)):
            return busy
        if self._live and any(map(_has_just_finished, map(self._waits.ranks.__getitem__, awaited))):
            return self._healthy()  # The waits that we see may be from before its last call.
        finding = self._blame(awaited)
        if (
            finding
            and self._live
            and all(s.process.state == "terminated" for s in finding.suspects)
        ):
            finding = self._terminated_alone() or finding
        if finding is None and (self._moving or not stalled):
            return self._healthy()
        if finding is None and not self._waits.waiting:
            return Judgement("stalled", f"{still}, and no rank waits for another")
        finding = finding or self._terminated_alone() or self._circle() or Finding()
        judgement = self._conclude("stalled", finding, "the job is held up by {}", still)
        return dataclasses.replace(judgement, deadlock=self._is_a_deadlock(awaited))

    def _conclude(
        self, verdict: str, finding: Finding, naming: str, opening: str = ""
    ) -> Judgement:
        suspects = [
            blame.with_its_worker(suspect, self._helpers.of(suspect.process))
            for suspect in sorted(finding.suspects, key=lambda suspect: suspect.rank or 0)
        ]
        if suspects:
            return Judgement(verdict, naming.format(who(s.process for s in suspects)), suspects)
        doubt = finding.doubt or "the waits single out no rank"
        return Judgement(verdict, f"{opening}: {doubt}" if opening else doubt)

    def _healthy(self) -> Judgement:
        working = [p for p in self._live if p.rank not in self._moving and self._is_active(p)]
        if working and not self._moving:
            return Judgement("healthy", f"no rank waits, and {self._describe(working)}")
        return Judgement("healthy", f"the last progress was {self._quiet:.1f} s ago")

    def _busy(self, awaited: Reasons) -> Judgement | None:
        """Ranks have waited long, but for one that is getting on."""
        waiters = [p for p in self._live if self._waits_for_a_rank(p)]
        active = [p for p in self._live if self._is_active(p) and not self._is_blocked(p)]
        if awaited:  # Any rank may be polling for a file that another writes.
            writing = [p for p in active if p.activity == "writing files" and p.quiet > p.idle]
            active = [p for p in active if p.rank in awaited] or writing
        elif self._moving:
            active = [p for p in active if not self._waits_for_a_rank(p)]
        waiters = [p for p in waiters if p.id not in {process.id for process in active}]
        if not active:
            return None
        longest = max((p.quiet for p in waiters), default=0.0)
        if not waiters or longest - min(p.idle for p in active) < min(2, self._stalled_after / 2):
            return self._healthy()  # They only came to a halt one after another.
        waiting = subject((p.rank for p in waiters), "has", "have")
        return Judgement(
            "busy",
            f"{waiting} waited {longest:.0f} s for {who(active)}; {self._describe(active)}",
        )

    def _describe(self, working: list[Process]) -> str:
        first = working[0]
        activity = first.activity if first.idle < first.quiet else "making progress"
        place = _stacks.short_place(_stacks.user_frame(first.stack))
        return f"{who([first])} is {activity}" + (f" at {place}" if place else "")

    def _silence(self) -> Finding | None:
        silent = silence.silent_ranks(self._members, self._stalled_after)
        if not silent:
            return None
        # They may be waiting for it, in kernel launches. If not, it will soon be waiting for them.
        heard = (p for p in self._in("running") if not self._is_blocked(p))
        if all(map(silence.may_be_launching, (p for p, _ in silent))) and any(
            map(self._is_active, heard)
        ):
            return None
        return silence.blame(silent, self._members, self._waits)

    def _awaited(self, stuck_only: bool = False) -> Reasons:
        """After a death the waits may be old, so leave out the ranks that have gone on since."""
        ranks = self._waits.ranks
        if stuck_only:
            among = [r for r, p in ranks.items() if p.idle >= _layout.MISSED_BEATS]
        else:
            among = [r for r, p in ranks.items() if p.quiet >= 1 or p.cause != "peer_lost"]
        return self._waits.awaited(
            [
                r
                for r in among
                if ranks[r].state != "killed" or not deaths.may_be_the_watchdogs(ranks[r])
            ]
        )

    def _circle(self) -> Finding | None:
        if not self._waits.waiting:
            return None
        if not self._complete:
            return Finding(doubt="the ranks that are shown may be waiting for the others")
        return circles.culprit(self._waits)

    def _blame(self, awaited: Reasons) -> Finding | None:
        return blame.the_awaited(self._waits, awaited)

    def _terminated_alone(self) -> Finding | None:
        terminated = self._in("terminated")
        missed = any(
            p.wait or p.unfinished_collective for p in self._in("running", "failed", "killed")
        )
        if len(terminated) == 1 and self._complete and missed and not self._timed_out:
            return Finding([blame.terminated(terminated[0])])
        return None

    def _is_a_deadlock(self, awaited: Reasons) -> bool:
        """This alone can end a job under default settings, so it takes proof, and no guess."""
        waits = self._waits
        if not self._complete or not self._live or not all(map(self._waits_for_a_rank, self._live)):
            return False
        in_calls = all(process.wait is not None for process in self._live)
        if not in_calls and not all(p.wait or p.queues or p.doing == "poll" for p in self._live):
            return False
        # A queued operation that can never complete stops its device, whatever the CPU does.
        if awaited:
            return all(waits.ranks[rank].state == "finished" for rank in awaited)
        if mismatch.in_a_hang(waits) or mismatch.of_groups(waits.ranks):
            return True
        return in_calls and waits.none_can_complete()
