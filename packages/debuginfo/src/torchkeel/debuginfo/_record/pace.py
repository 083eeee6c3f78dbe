"""Measure how much of each step a rank waits for the others, and where it spends the rest.

The rank that waits least is the one that the others wait for. Each step weighs the same, however
long it took, so that one slow checkpoint does not decide.
"""

import itertools
import random
import statistics
from collections import Counter, deque
from typing import Any, NamedTuple

_MOST_SAMPLES, _MOST_PER_STEP, _MOST_LINES = 200, 25, 4


class _Sample(NamedTuple):
    step: int
    began: float
    line: str | None
    """The user's line, or None in a wait."""


class Pace:
    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=_MOST_SAMPLES)
        self._random = random.Random()  # Not the module's: that is the job's, and seeded.
        self._this_step: list[_Sample] = []
        self._seen = 0
        self._summary: dict[str, Any] | None = None
        self._unsummarized = 0

    def interval(self) -> float:
        """Random, so that samples do not fall into step with the job."""
        return self._random.uniform(0.1, 0.3)

    def add(self, step: int, began: float, line: str | None) -> None:
        if self._this_step and self._this_step[0].step != step:
            self._samples.extend(self._this_step)
            self._unsummarized += len(self._this_step)
            self._this_step, self._seen = [], 0
        self._seen += 1
        if len(self._this_step) < _MOST_PER_STEP:
            self._this_step.append(_Sample(step, began, line))
        elif (at := self._random.randrange(self._seen)) < _MOST_PER_STEP:
            self._this_step[at] = _Sample(step, began, line)

    def summary(self) -> dict[str, Any] | None:
        if self._unsummarized >= 20:
            self._unsummarized, self._summary = 0, self._summarize()
        return self._summary

    def _summarize(self) -> dict[str, Any] | None:
        sizes = Counter(sample.step for sample in self._samples)
        starts = list({sample.step: sample.began for sample in self._samples}.items())
        if len(starts) < 2:
            return None
        shares: dict[str | None, float] = {}
        for step, _, line in self._samples:
            shares[line] = shares.get(line, 0) + 1 / (sizes[step] * len(sizes))
        waiting = shares.pop(None, 0.0)
        lines = sorted(shares.items(), key=lambda item: -item[1])[:_MOST_LINES]
        pairs = itertools.pairwise(starts)
        return {
            "samples": len(self._samples),
            "steps": len(sizes),
            "seconds": statistics.median((t1 - t0) / (s1 - s0) for (s0, t0), (s1, t1) in pairs),
            "waiting": round(waiting, 3),
            "lines": {line: round(share, 3) for line, share in lines},
        }
