"""Show and store figures."""

import dataclasses
import json
import os
import platform
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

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


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _row(figure: Figure) -> tuple[str, ...]:
    ours, *others = (f"{number(median(s))} {figure.unit}" for s in figure.samples.values())
    beside = "; ".join(f"{n} {v}" for n, v in zip(list(figure.samples)[1:], others, strict=True))
    ratio = target = ""
    if ratios := figure.ratios:
        ratio = f"{number(median(ratios))}x ({number(min(ratios))} to {number(max(ratios))})"
    if figure.target is not None:
        wanted = number(figure.target)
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
        axes.plot([min(figure.ratios), max(figure.ratios)], [row, row], color="tab:blue")
        axes.plot(median(figure.ratios), row, "o", color="tab:blue")
    labels = [textwrap.fill(f"{f.work} (against {f.peer})", 60) for f in compared]
    axes.set_yticks(range(len(compared)), labels, fontsize=8)
    axes.set(xscale="log", xlabel="times better than the peer: median and range")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="grey", linewidth=0.8)
    canvas.savefig(path, dpi=100)
    return True


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def write(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # "ours" names the first contender, since tools that save JSON again may sort its keys.
    figures = {
        name: [{**dataclasses.asdict(f), "ours": next(iter(f.samples))} for f in found]
        for name, found in results.items()
    }
    text = json.dumps({"machine": machine(), "figures": figures}, indent=1)
    _replace(folder / "results.json", text)


def _once_each(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"{twice[0]!r} appears twice")
    return dict(pairs)


def _figure(*, samples: dict[str, Any], ours: str | None = None, **fields: Any) -> Figure:
    return Figure(samples={ours: samples[ours], **samples} if ours else samples, **fields)


def read(path: Path) -> tuple[str, Results]:
    """The machine and the figures. Raises a ValueError that names the file and its fault."""
    try:
        top = json.loads(path.read_bytes(), object_pairs_hook=_once_each)
        results = {name: [_figure(**f) for f in found] for name, found in top["figures"].items()}
        for found in results.values():
            _once_each([(figure.work, figure) for figure in found])
        if not any(results.values()):
            raise ValueError("it holds no figures")
        return str(top["machine"]), results
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        fault = f"it lacks the key {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a results.json of this command: {fault}") from None


def update_docs(name: str, figures: Sequence[Figure], method: str, docs: Path) -> None:
    """Rewrite what lies between the package's two markers in benchmarks.md, without targets."""
    rows = [row[:-1] for row in (COLUMNS, ("---",) * len(COLUMNS), *map(_row, figures))]
    body = f"{method.strip()}\n\nMeasured on {machine()}.\n\n"
    body += "".join(f"| {' | '.join(row)} |\n" for row in rows)
    if plot(figures, docs / "images" / f"bench-{name}.png"):
        body += f"\n![The ratios of {name}](images/bench-{name}.png)\n"
    page = docs / "benchmarks.md"
    start, end = f"<!-- figures: {name} -->\n", "<!-- end -->"
    text = page.read_text(encoding="utf-8")
    text, found = re.subn(f"(?s){start}.*?{end}", lambda _: start + body + end, text)
    if not found:
        raise SystemExit(f"{page} lacks the lines {start.strip()} and {end}")
    _replace(page, text)
