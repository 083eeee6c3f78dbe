"""Find the ranks that make the others wait step after step: they are the ones that wait least."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchkeel.debuginfo._status.findings import Suspect
from torchkeel.debuginfo._status.model import Pace, Process

_LEAST_SAMPLES, _LEAST_STEPS, _LEAST_SHARE = 100, 5, 0.15
_DEVIATIONS = 4


@dataclass(frozen=True, slots=True)
class Straggler:
    suspect: Suspect
    share: float
    """Of each step, that the others spend waiting for it."""
    seconds: float
    """The same, in seconds a step."""

    def to_json(self) -> dict[str, Any]:
        cost = {"share": round(self.share, 2), "seconds_per_step": round(self.seconds, 4)}
        return {**self.suspect.to_json(), **cost}


def stragglers(processes: Sequence[Process]) -> list[Straggler]:
    ranks = [process for process in processes if not process.helper and process.rank is not None]
    paced = [(p, p.pace) for p in ranks if p.pace is not None and _is_enough(p.pace)]
    if len(paced) < max(2, len(ranks)):
        return []
    paced.sort(key=lambda pair: pair[1].waiting)
    paces = [pace for _, pace in paced]
    # They are a minority, or one of two, and a gap that chance cannot explain sets them apart.
    count = max(
        range(1, len(paces) // 2 + 1), key=lambda n: paces[n].waiting - paces[n - 1].waiting
    )
    if not _differ(paces[count - 1], paces[count]):
        return []
    return [_describe(process, pace, paces[count:]) for process, pace in paced[:count]]


def _is_enough(pace: Pace) -> bool:
    return pace.samples >= _LEAST_SAMPLES and pace.steps >= _LEAST_STEPS


def _differ(slow: Pace, other: Pace) -> bool:
    noise = math.sqrt(sum(p.waiting * max(0, 1 - p.waiting) / p.samples for p in (slow, other)))
    one_slow_step = 1.5 / min(slow.steps, other.steps)
    return other.waiting - slow.waiting >= max(_LEAST_SHARE, _DEVIATIONS * noise, one_slow_step)


def _describe(process: Process, pace: Pace, others: list[Pace]) -> Straggler:
    share = statistics.median(other.waiting for other in others) - pace.waiting

    def excess(line: str) -> float:
        return pace.lines[line] - statistics.median(other.lines.get(line, 0) for other in others)

    reason = (
        f"makes the others wait {share * pace.seconds * 1000:,.0f} ms in each step of "
        f"{pace.seconds * 1000:,.0f} ms, which is {share:.0%} of their time"
    )
    line = max(pace.lines, key=excess, default=None)
    return Straggler(Suspect(process, "own-code", reason, line), share, share * pace.seconds)
