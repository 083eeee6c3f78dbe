"""The report for people. Every cell is `Text`, so no value is ever read as markup."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from torchkeel.debuginfo import _stacks
from torchkeel.debuginfo._layout import spell_ranks
from torchkeel.debuginfo._status.findings import Suspect
from torchkeel.debuginfo._status.model import Process, Scopes
from torchkeel.debuginfo._status.report import Report, why
from torchkeel.debuginfo._text import cut, pairs, printable

_MOST_ROWS = 40
_MOST_SUSPECTS = 8
_MOST_PROBLEMS = 20
_STACK_DEPTH = 12
_MOST_ATTEMPTS = 5
_COLORS = dict.fromkeys(("healthy", "busy", "finished"), "green")
_COLORS |= dict.fromkeys(("partial", "terminated"), "yellow")


def _text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


def render(report: Report) -> RenderableType:
    style = f"bold {_COLORS.get(report.verdict, 'red')}"
    parts: list[RenderableType] = [
        Text.assemble((report.verdict, style), ": ", _text(report.summary)),
        "",
        _table(report),
    ]
    for title, *lines in details(report):
        parts += ["", _text(title, "bold red" if report.suspects else "bold"), *_indented(lines)]
    notes = list(_notes(report))
    return Group(*parts, *([""] if notes else []), *notes)


def details(report: Report) -> Iterator[list[str]]:
    """A title and its lines for each suspect, or for a few kinds of rank if there is none."""
    for suspect in report.suspects[:_MOST_SUSPECTS]:
        yield _about(suspect, report.processes)
    if not report.suspects and report.verdict in ("stalled", "failed"):
        members = [process for process in report.processes if not process.helper]
        for alike in _rows(members, set())[:3]:
            yield [f"{_ranks(alike, 'rank ', 'ranks ')}:", *_facts(alike[0])]


def _notes(report: Report) -> Iterator[Text]:
    if len(report.suspects) > _MOST_SUSPECTS:
        yield Text(f"{len(report.suspects) - _MOST_SUSPECTS} more suspects are listed by --json")
    for other in report.other_attempts[-_MOST_ATTEMPTS:]:
        yield _text(f"--attempt {other.attempt}: {other.verdict}: {cut(why(other), 400)}", "dim")
    for problem in report.problems[:_MOST_PROBLEMS]:
        yield _text(f"{problem.path}: {problem.problem}", "yellow")
    if len(report.problems) > _MOST_PROBLEMS:
        yield Text(f"{len(report.problems) - _MOST_PROBLEMS} more files are listed by --json")


def _state(process: Process) -> str:
    state = process.state
    certain = process.pending or (process.wait and process.wait.kind != "possible")
    if certain and state == "running":
        state = "waiting"
    return f"{state} (helper)" if process.helper else state


def _counts(process: Process) -> str:
    counts = [str(group.count) for group in process.groups if group.count is not None]
    return ", ".join(counts[:6]) + (", ..." if len(counts) > 6 or process.groups_cut else "")


def _place(process: Process) -> str:
    """The innermost line of the user's own code, and what it waits in."""
    if process.state == "finished":
        return ""
    place = (_stacks.user_frame(process.stack) or "").rpartition("/")[2]
    if (wait := process.wait or next(iter(process.pending), None)) is not None:
        side = "to" if wait.operation == "send" else "from"
        place += f" > {wait.operation}" + ("" if wait.peer is None else f" {side} {wait.peer}")
    return place


def _rows(processes: Sequence[Process], suspects: set[str]) -> list[list[Process]]:
    """Equal processes share a row. Suspects come first, and helpers last."""
    for detail in (2, 1, 0):
        rows: dict[object, list[Process]] = {}
        for process in processes:
            key = (
                _state(process),
                process.id in suspects,
                detail and _place(process),
                detail > 1 and (*process.scopes.values.items(), _counts(process)),
            )
            rows.setdefault(key, []).append(process)
        if len(rows) <= _MOST_ROWS:
            break
    return sorted(rows.values(), key=lambda row: (row[0].id not in suspects, row[0].helper))


def _ranks(row: Sequence[Process], one: str = "", several: str = "") -> str:
    ranks = {process.rank for process in row if process.rank is not None}
    if not ranks:
        return f"pid {row[0].pid}" + (f" and {len(row) - 1} more" if len(row) > 1 else "")
    return (several if len(ranks) > 1 else one) + cut(spell_ranks(ranks), 60)


def _table(report: Report) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in ("ranks", "state", "scopes", "age", "collectives", "at"):
        table.add_column(title, overflow="fold")
    suspects = {suspect.process.id for suspect in report.suspects}
    for row in _rows(report.processes, suspects):
        first = row[0]

        def common(values: set[str], shown: str) -> Text:
            return _text(shown if len(values) == 1 else f"{shown} (varies)")

        scopes = _text(pairs(first.scopes.values))
        if any(p.scopes.values != first.scopes.values for p in row):
            scopes.append(" (varies)")
        for thread in first.threads[:3]:
            line = _text(f"{thread.name}: {pairs(thread.values)}")
            scopes = Text("\n").join([scopes, line]) if scopes else line
        table.add_row(
            _text(_ranks(row)),
            _text(_state(first)),
            scopes,
            _text(_seconds(min(process.quiet for process in row))),
            common({_counts(p) for p in row}, _counts(first)),
            common({_place(p) for p in row}, _place(first)),
            style="red" if first.id in suspects else "dim" if first.helper else None,
        )
    return table


def _seconds(seconds: float) -> str:
    if seconds >= 600:
        return f"{seconds / 60:.0f} min"
    return f"{max(seconds, 0):.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def _about(suspect: Suspect, processes: Sequence[Process]) -> list[str]:
    process = suspect.process
    name = "process" if process.rank is None else f"rank {process.rank}"
    at = f" at {suspect.file}:{suspect.line}" if suspect.file else ""
    lines = [f"suspect: {name} {_where(process)}", f"cause: {suspect.cause}{at}"]
    lines += [f"reason: {suspect.reason}", *_facts(process)]
    helpers = [p for p in processes if p.helper and p.parent == process.id and not p.is_over]
    blamed = [helper for helper in helpers if suspect.site in helper.stack][:1]
    for helper in blamed:
        lines += _stack(f"stack of its worker {_where(helper)}", helper.stack)
    for helper in (blamed or helpers)[:4]:
        lines.append(f"helper {_where(helper)}: {_aged(helper.scopes)} at {_place(helper)}")
    return lines


def _where(process: Process) -> str:
    return f"(pid {process.pid} on {process.host})"


def _indented(lines: Sequence[str]) -> list[RenderableType]:
    return [Padding(_text(line), (0, 0, 0, 2), expand=False) for line in lines]


def _aged(scopes: Scopes) -> str:
    return ", ".join(
        f"{pairs({name: value})} for {_seconds(scopes.ages[name])}"
        for name, value in scopes.values.items()
    )


def _facts(process: Process) -> list[str]:
    lines = [f"scopes: {_aged(process.scopes)}"] if process.scopes.values else []
    lines += [f"scopes of {thread.name}: {_aged(thread)}" for thread in process.threads]
    if process.error and process.cause != "own":
        lines.append(f"ended with: {cut(process.error, 200)}")
    stale = process.state in ("silent", "killed", "finished") and not process.exact_stack
    lines += _stack("stack as of its last heartbeat" if stale else "stack", process.stack)
    for name, stack in process.other_stacks.items():
        lines += _stack(f"stack of {name}", stack)
    return lines


def _stack(title: str, stack: Sequence[str]) -> list[str]:
    frames = [line.rpartition("-packages/")[2] for line in _stacks.shortened(stack, _STACK_DEPTH)]
    return [f"{title}, innermost last:", *(f"  {frame}" for frame in frames)] if frames else []
