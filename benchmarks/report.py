"""Show, store and compare figures."""

import dataclasses
import json
import os
import platform
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table

from benchmarks.measure import Figure

Results = Mapping[str, Sequence[Figure]]
COLUMNS = ("Work", "torchkeel", "Beside it", "Ratio (range)", "Target")


def machine() -> str:
    import torch

    card = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ", no GPU"
    return (
        f"{os.cpu_count()} {platform.machine()} cores{card}, {platform.system()}, "
        f"Python {platform.python_version()}, torch {torch.__version__}"
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _row(figure: Figure) -> tuple[str, ...]:
    ours, *others = (f"{_number(median(s))} {figure.unit}" for s in figure.samples.values())
    beside = "; ".join(f"{n} {v}" for n, v in zip(list(figure.samples)[1:], others, strict=True))
    ratio = target = ""
    if ratios := figure.ratios:
        ratio = f"{_number(median(ratios))}x ({_number(min(ratios))} to {_number(max(ratios))})"
    if figure.target is not None:
        wanted = _number(figure.target)
        bound = "at least" if figure.higher_is_better else "at most"
        target = f"{wanted}x {figure.peer}" if figure.peer else f"{bound} {wanted} {figure.unit}"
        target += ": met" if figure.met else ": MISSED"
    return figure.work, ours, beside, ratio, target


def show(name: str, figures: Sequence[Figure]) -> None:
    table = Table(*COLUMNS, title=name)
    for figure in figures:
        table.add_row(*_row(figure), style="red" if figure.met is False else None)
    console = Console(markup=False)
    console.width = console.width if console.is_terminal else 160
    console.print(table)


def plot(figures: Sequence[Figure], path: Path) -> bool:
    """Draw the ratios, if there are any."""
    from matplotlib.figure import Figure as Canvas

    compared = [figure for figure in reversed(figures) if figure.peer]
    if not compared:
        return False
    canvas = Canvas(figsize=(9, 1 + 0.45 * len(compared)), layout="constrained")
    axes = canvas.subplots()
    for row, figure in enumerate(compared):
        color = "tab:red" if figure.met is False else "tab:blue"
        axes.plot([min(figure.ratios), max(figure.ratios)], [row, row], color=color)
        axes.plot(median(figure.ratios), row, "o", color=color)
        if figure.target:
            axes.plot(figure.target, row, "k|", markersize=14)
    labels = [textwrap.fill(f"{f.work} (against {f.peer})", 60) for f in compared]
    axes.set_yticks(range(len(compared)), labels, fontsize=8)
    axes.set(xscale="log", xlabel="times better than the peer: median, range, and | target")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="grey", linewidth=0.8)
    canvas.savefig(path, dpi=100)
    return True


def write(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    figures = {name: [dataclasses.asdict(f) for f in found] for name, found in results.items()}
    text = json.dumps({"machine": machine(), "figures": figures}, indent=1)
    (folder / "results.json").write_text(text)
    for name, found in results.items():
        plot(found, folder / f"{name}.png")


def read(path: Path) -> Results:
    figures = json.loads(path.read_text(encoding="utf-8-sig"))["figures"]
    return {name: [Figure(**fields) for fields in found] for name, found in figures.items()}


def update_docs(name: str, figures: Sequence[Figure], method: str, docs: Path) -> None:
    """Rewrite what lies between the package's two markers in benchmarks.md."""
    rows = [COLUMNS, ("---",) * len(COLUMNS), *map(_row, figures)]
    body = f"{method.strip()}\n\nMeasured on {machine()}.\n\n"
    body += "".join(f"| {' | '.join(row)} |\n" for row in rows)
    if plot(figures, docs / "images" / f"bench-{name}.png"):
        body += f"\n![The ratios of {name}](images/bench-{name}.png)\n"
    page = docs / "benchmarks.md"
    start, end = f"<!-- figures: {name} -->\n", "<!-- end -->"
    text, found = re.subn(f"(?s){start}.*?{end}", lambda _: start + body + end, page.read_text())
    if not found:
        raise SystemExit(f"{page} lacks the lines {start.strip()} and {end}")
    page.write_text(text)


def regressions(old: Results, new: Results, tolerance: float) -> Iterator[str]:
    """Compare ratios where there is a peer, since those carry over between machines."""
    for name in new:
        now = {figure.work: figure for figure in new[name]}
        for before in old.get(name, ()):
            after = now.get(before.work)
            if after is None:
                yield f"{name}: {before.work}: no longer measured"
                continue
            by_ratio = before.peer is not None and before.peer == after.peer
            was, is_ = (median(f.ratios if by_ratio else f.ours) for f in (before, after))
            loss = was - is_ if by_ratio or before.higher_is_better else is_ - was
            if loss > tolerance * abs(was):
                unit = "x" if by_ratio else f" {before.unit}"
                yield f"{name}: {before.work}: {_number(was)}{unit} became {_number(is_)}{unit}"
