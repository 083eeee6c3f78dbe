"""Time contenders in turns, and hold what was measured."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True, slots=True)
class Figure:
    """One row of a table.

    `samples` has one value per round for each contender, ours first. With a `peer`, which names
    another contender, `target` is the least ratio wanted, where above 1 means that we are better.
    Without one, it bounds our own median, in `unit`.
    """

    work: str
    unit: str
    samples: Mapping[str, Sequence[float]]
    peer: str | None = None
    target: float | None = None
    higher_is_better: bool = False

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise ValueError(f"{self.work!r}: {problem}")

    def _problem(self) -> str | None:
        """NaN compares as neither better nor worse, so it must never get as far as a verdict."""
        if not (isinstance(self.work, str) and isinstance(self.unit, str)):
            return "the work and its unit should be text"
        if not isinstance(self.higher_is_better, bool):
            return "higher_is_better should be true or false"
        if not isinstance(self.samples, Mapping) or not self.samples:
            return "there are no samples"
        for name, values in self.samples.items():
            if not (isinstance(values, Sequence) and values and all(map(_is_finite, values))):
                return f"the samples of {name!r} should be one or more finite numbers"
        if self.peer is not None:
            if self.peer not in list(self.samples)[1:]:
                return f"the peer {self.peer!r} should be one of the contenders after ours"
            theirs = self.samples[self.peer]
            if len(self.ours) != len(theirs) or min(*self.ours, *theirs) <= 0:
                return "a ratio needs a sample above zero from both sides in each round"
        return None

    @property
    def ours(self) -> Sequence[float]:
        return next(iter(self.samples.values()))

    @property
    def ratios(self) -> list[float]:
        """Round by round, so that a slow spell of the machine hits both sides."""
        if self.peer is None:
            return []
        pairs = zip(self.ours, self.samples[self.peer], strict=True)
        return [a / b if self.higher_is_better else b / a for a, b in pairs]

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        if self.peer is not None:
            return statistics.median(self.ratios) >= self.target
        median = statistics.median(self.ours)
        return median >= self.target if self.higher_is_better else median <= self.target


def in_turns(
    contenders: Mapping[str, Callable[[], float]], rounds: int = 5, collect: bool = True
) -> dict[str, list[float]]:
    """Collect each contender's own measurement once a round, rotating who goes first."""
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            if collect:
                gc.collect()
            samples[name].append(contenders[name]())
    return samples


def timed(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 5, scale: float = 1
) -> dict[str, list[float]]:
    """Seconds per call times `scale`, in turns. All calls must return equal results."""
    results: list[object] = []

    def measure(name: str) -> float:
        start = time.perf_counter()
        result = contenders[name]()
        elapsed = time.perf_counter() - start
        if not results:
            results.append(result)
        elif result != results[0]:
            raise AssertionError(f"{name} gave another result than the first contender")
        return elapsed * scale

    return in_turns({name: lambda name=name: measure(name) for name in contenders}, rounds)
