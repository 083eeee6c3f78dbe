"""Compare two sets of results. What cannot be compared counts against the newer one."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from benchmarks.measure import Figure
from benchmarks.report import Results, number


class Change(NamedTuple):
    worse: bool
    text: str


def changes(old: Results, new: Results, tolerance: float) -> Iterator[Change]:
    """Each figure that is gone, new, or better or worse by more than `tolerance`."""
    for name in {**old, **new}:
        was, now = ({f.work: f for f in results.get(name, ())} for results in (old, new))
        for work in {**was, **now}:
            if change := _change(was.get(work), now.get(work), tolerance):
                yield Change(change.worse, f"{name}: {work}: {change.text}")


def _kind(figure: Figure) -> str:
    better = "higher" if figure.higher_is_better else "lower"
    against = f" against {figure.peer}" if figure.peer else ""
    return f"{next(iter(figure.samples))}{against} in {figure.unit} ({better} is better)"


def _change(before: Figure | None, after: Figure | None, tolerance: float) -> Change | None:
    if after is None:
        return Change(True, "no longer measured")
    if before is None:
        return Change(False, "newly measured")
    if _kind(before) != _kind(after):
        return Change(True, f"cannot compare {_kind(before)} with {_kind(after)}")
    # Ratios where there is a peer, since those carry over between machines.
    was, now = (median(figure.ratios or figure.ours) for figure in (before, after))
    loss = was - now if before.peer or before.higher_is_better else now - was
    if abs(loss) <= tolerance * abs(was):
        return None
    unit = "x" if before.peer else f" {before.unit}"
    return Change(loss > 0, f"{number(was)}{unit} became {number(now)}{unit}")
