"""What the command prints. Text from files and names is always shown as text."""

import contextlib
import itertools
import json
import re
import signal
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

from torchkeel.state._errors import StateError, out_of_memory, printable
from torchkeel.state._values import spans

# The arguments that are options here. Messages also put functions and keys in backticks.
_OPTION = re.compile(
    r"`(key|trust|num_workers|dataset_size|(old_)?(world|batch)_size|(sampler_)?drop_last"
    r"|allow_repeats|drop_worker_states|sampler|epoch)`"
)
_CALL = re.compile(r"`(reshard\(states|verify\(old, new), (.*?)\)`")


def _as_command(call: re.Match[str]) -> str:
    words = ["reshard PATH --out DIR" if call[1].startswith("reshard") else "verify OLD NEW"]
    for name, value in re.findall(r'(\w+)="?(\w+)', call[2]):
        option = "--" + name.replace("_", "-")
        words.append(option if value == "True" else f"{option} {value}")
    return "torchkeel-state " + " ".join(words)


def plain(text: object) -> str:
    """With arguments spelt as options, and control characters spelt out."""
    options = _OPTION.sub(
        lambda m: "--" + m[1].replace("_", "-"), _CALL.sub(_as_command, str(text))
    )
    options = options.replace("--sampler-drop-last as true or false", "--[no-]sampler-drop-last")
    return printable(options)


def say(text: object, style: str = "", stderr: bool = False) -> None:
    Console(stderr=stderr, soft_wrap=True).print(Text(plain(text), style))


def complain(error: Exception) -> None:
    say(f"error: {error}", "red", stderr=True)


def emit(result: dict[str, Any]) -> None:
    print(json.dumps(result))


@contextlib.contextmanager
def running() -> Iterator[Callable[[str, int, int], None]]:
    """Show progress and warnings, turn a refusal into exit code 2, and clean up on SIGTERM."""
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("starting", total=None)

    def advance(label: str, done: int, total: int) -> None:
        bar.update(task, description=label, completed=done, total=total)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", UserWarning)
        warnings.filterwarnings("ignore", ".*set_vital.*")
        try:
            with bar if console.is_terminal else contextlib.nullcontext():
                yield advance
        except StateError as error:
            complain(error)
            raise typer.Exit(2) from None
        except MemoryError:
            complain(out_of_memory("go on"))
            raise typer.Exit(2) from None
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        say(f"warning: {message}", "yellow", stderr=True)


def show_inspected(report: dict[str, Any]) -> None:
    for loader in report["loaders"]:
        _show_loader(loader)


def show_resharded(report: dict[str, Any]) -> None:
    for loader in report["loaders"]:
        old, new = loader["old_world_size"], loader["world_size"]
        ranks = f"{old} ranks to {new}, " if old else ""
        say(f"{loader['key']}: {ranks}written to {report['out']}", "bold")
        _show_notes("assumed", loader["assumptions"])


def show_verified(report: dict[str, Any]) -> None:
    steps = set(report["steps"])
    counts = {name: n for name, n in report.items() if name not in ("ok", "assumed")}
    counts["steps"] = spans(steps)
    table = _table(*counts)
    table.add_row(*map(str, counts.values()))
    _show_table(table)
    if len(steps) > 1:
        say("the ranks have different numbers of steps left, which hangs DDP", "red")
    if report["assumed"]:
        say(f"not verified: {report['assumed']}", "red")
    else:
        say(*(("exact", "green") if report["ok"] else ("not exact", "red")))


def show_repaired(report: dict[str, Any]) -> None:
    ranks = defaultdict(list)
    for each in report["repairs"]:
        ranks[each["key"], each["fault"]].append(each["rank"])
    _show_notes("mended", [f"{key}, rank {spans(r)}: {fault}" for (key, fault), r in ranks.items()])
    say(f"{'written' if ranks else 'nothing to mend; copied'} to {report['out']}", "bold")


def _show_loader(loader: dict[str, Any]) -> None:
    facts = [
        loader["dataset"],
        loader["sampler"],
        loader["world_size"] and f"{loader['world_size']} ranks",
        loader["epoch"] is not None and f"epoch {loader['epoch']}",
        loader["samples_consumed"] is not None and f"{loader['samples_consumed']} samples consumed",
    ]
    say(f"{loader['key']}: {', '.join(fact for fact in facts if fact)}", "bold")
    table = _table("ranks", "batches", "samples", "workers")
    for cells, ranks in itertools.groupby(loader["ranks"], _cells):
        names = spans(rank["rank"] for rank in ranks)
        table.add_row(names, *(Text("\n".join(map(plain, cell))) for cell in cells))
    _show_table(table)
    _show_notes("assumed", loader["assumptions"])
    _show_notes("problem", loader["problems"], "red")


def _cells(rank: dict[str, Any]) -> list[list[str]]:
    batches = str(rank["batches_yielded"])
    if rank["finished"]:
        batches += " (finished)"
    elif rank["steps_since_snapshot"]:
        batches += f" ({rank['steps_since_snapshot']} since the snapshot)"
    workers = []
    for worker in rank["workers"]:
        parts = [
            worker["batches"] is not None and f"{worker['batches']} batches",
            worker["ended"] and "ended",
            worker["state"],
        ]
        name = worker["id"] if rank["num_workers"] else "none"
        workers.append(f"{name}: {', '.join(part for part in parts if part)}")
    return [[batches], ["?" if rank["samples"] is None else str(rank["samples"])], workers]


def _table(*titles: str) -> Table:
    return Table(*(Column(title, overflow="fold") for title in titles))


def _show_table(table: Table) -> None:
    console = Console()
    (console if console.is_terminal else Console(width=10_000)).print(table)


def _show_notes(label: str, notes: list[str], style: str = "") -> None:
    for note in notes:
        say(f"{label}: {note}", style)
