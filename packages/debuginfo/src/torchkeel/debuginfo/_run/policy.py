"""Decide how long a stalled job may stand before its workers are stopped.

A false kill costs far more than a wait. So only a certain deadlock ends a job that has no restart
left, and doubt means waiting longer.
"""

from collections.abc import Collection
from dataclasses import dataclass

from torchkeel.debuginfo._run.messages import History
from torchkeel.debuginfo._run.views import JobView
from torchkeel.debuginfo._status.report import STALLED_AFTER, Report

CERTAIN = 20.0
IDLE = 60.0
DOUBTFUL = 100.0
"""For a rank that computes, which may be healthy work that shows no progress, or for none."""
BEFORE_THE_FIRST_STEP = 300.0
FROZEN = 600.0
"""For ranks that run no Python at all while nobody waits, as in a deadlock on the way out."""
_TIMES_THE_LONGEST_PAUSE = 3


@dataclass(frozen=True, slots=True)
class Policy:
    on_stall: str = "restart"
    stall_timeout: float | None = None
    max_restarts: int = 0

    @property
    def stalled_after(self) -> float:
        return max(2.0, min(STALLED_AFTER, self.stall_timeout or STALLED_AFTER))

    def limit(
        self, view: JobView, history: History, stepped: bool, frames: Collection[str]
    ) -> tuple[float | None, str]:
        """The seconds with no progress after which to stop the workers, or None and why not."""
        report = view.report
        if self.on_stall == "report":
            return None, "--on-stall is report"
        if any(p.doing == "debugger" and not p.is_over for p in report.processes):
            return None, "a rank is in a debugger"
        if report.missing_ranks:
            return None, "some ranks have no record"
        if not report.waited and not _is_frozen(report):
            return None, "no rank waits for another"
        # A worker that is a shell script may go on to start another Python.
        finished = (p.rank for p in report.processes if p.state == "finished" and not p.helper)
        certain = report.deadlock and all(view.exit_codes.get(r or 0, 0) == 0 for r in finished)
        may_suspect = history.restarts < self.max_restarts or self.on_stall == "exit"
        limits = [CERTAIN] if certain or (view.vanished and may_suspect) else []
        if may_suspect:
            factor = max((history.patience.get(frame, 1) for frame in frames), default=1)
            least = 0 if report.waited else FROZEN
            limits.append(factor * max(least, self._timeout(view, history, stepped)))
        if not limits:
            return None, "no restart is left; see --max-restarts and --on-stall exit"
        return min(limits), ""

    def _timeout(self, view: JobView, history: History, stepped: bool) -> float:
        learned = _TIMES_THE_LONGEST_PAUSE * history.longest_pause
        if not stepped:
            return max(BEFORE_THE_FIRST_STEP, self.stall_timeout or learned)
        if self.stall_timeout is not None:
            return self.stall_timeout
        suspects = view.report.suspects
        idle = suspects and not any(s.process.computing or s.cause == "gil" for s in suspects)
        return max(IDLE if idle else DOUBTFUL, learned)


def _is_frozen(report: Report) -> bool:
    live = [p for p in report.processes if not p.helper and not p.is_over]
    return bool(live) and all(p.state == "silent" and p.alive and not p.stopped for p in live)
