"""What `torchkeel-debuginfo report` shows: a job's incidents, and where its time went."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from torchkeel.debuginfo import _events
from torchkeel.debuginfo._text import cut, printable

_WIDTH = 60
_MARKS = {
    "training": ("#", "green"),
    "starting": ("s", "blue"),
    "waiting": ("w", "yellow"),
    "hung": ("H", "red"),
    "restarting": ("r", "magenta"),
}
_OUTCOMES = {"restart": "restarted", "give_up": "gave up"}


def account(path: Path) -> dict[str, Any]:
    """Of the last job that was launched into the folder."""
    found, problems = _events.read(path)
    job = [event for event in found if event.get("job") == found[-1].get("job")]
    spans = [span for event in job for span in event["spans"]]
    seconds = dict.fromkeys(_events.KINDS, 0.0)
    for kind, start, end in spans:
        seconds[kind] = round(seconds[kind] + end - start, 3)
    last = job[-1]
    outcome = {"finish": "finished", "give_up": "failed"}.get(last["event"], "unfinished")
    return {
        "format": _events.FORMAT,
        "outcome": "terminated" if last.get("signal") else outcome,
        "attempts": len({event["attempt"] for event in job}),
        "incidents": _incidents(job),
        "stragglers": [
            {"attempt": event["attempt"], **suspect}
            for event in job
            if event["event"] == "straggler"
            for suspect in event["suspects"]
        ],
        "stragglers_measured": not any(event.get("unmeasured") for event in job),
        "seconds": seconds,
        "timeline": spans,
        "problems": problems,
    }


def _incidents(job: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    incidents = []
    nothing: dict[str, Any] = {"event": "", "spans": []}
    for event, following in itertools.pairwise([*job, nothing]):
        if event["event"] in ("stall", "failure"):
            resumed = any(kind in ("waiting", "starting") for kind, *_ in following["spans"])
            outcome = _OUTCOMES.get(following["event"])
            keys = ("time", "attempt", "event", "summary", "suspects")
            found = {key: event.get(key) for key in keys}
            went_on = resumed and event["event"] == "stall"
            incidents.append({**found, "outcome": "went on" if went_on else outcome})
    return incidents


def render(found: dict[str, Any]) -> RenderableType:
    attempts = f"{found['attempts']} attempt{'s' * (found['attempts'] != 1)}"
    note = ", as of its last event" if found["outcome"] == "unfinished" else ""
    parts: list[RenderableType] = [Text(f"{found['outcome']} after {attempts}{note}", "bold"), ""]
    began = min((start for _, start, _ in found["timeline"]), default=0)
    if found["incidents"]:
        table = _table("after", "attempt", "incident", "what", "outcome")
        for each in found["incidents"]:
            after = _duration(each["time"] - began) if began else ""
            what = "\n".join(map(_suspect, each["suspects"][:4])) or _plain(each["summary"])
            row = (after, str(each["attempt"]), each["event"], what, each["outcome"] or "")
            table.add_row(*map(Text, row))
        parts += [table, ""]
    lines = [f"straggler: {_suspect(straggler)}" for straggler in found["stragglers"]]
    if not found["stragglers_measured"]:
        lines.append("stragglers were not looked for: this backend's waits are not visible")
    lines += map(printable, found["problems"][:20])
    parts += [*map(Text, lines), *[""] * bool(lines)]
    table, total = _table("", "time", "share", ""), sum(found["seconds"].values())
    for kind, seconds in found["seconds"].items():
        share = f"{seconds / total:.0%}" if total else ""
        table.add_row(kind, _duration(seconds), share, Text(*_MARKS[kind]))
    return Group(*parts, table, "", _bar(found["timeline"]))


def _table(*titles: str) -> Table:
    return Table(*titles, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def _plain(value: object) -> str:
    return printable(cut(str(value), 300))


def _suspect(suspect: dict[str, Any]) -> str:
    at = f" at {suspect['file']}:{suspect.get('line')}" if suspect.get("file") else ""
    where = f"rank {suspect['rank']} on {suspect.get('host')}, {suspect.get('cause')}{at}"
    return f"{_plain(where)}: {_plain(suspect.get('reason'))}"


def _duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 120 else f"{seconds:.0f} s"


def _bar(spans: Sequence[tuple[str, float, float]]) -> Text:
    """Each column shows what filled most of its time, or a hang or restart however short."""
    bar = Text()
    began = min((start for _, start, _ in spans), default=0)
    width = (max((end for _, _, end in spans), default=0) - began) / _WIDTH
    for column in range(_WIDTH if width > 0 else 0):
        left, right = began + column * width, began + (column + 1) * width
        kind, *_ = max(spans, key=lambda span: min(span[2], right) - max(span[1], left))
        starting_here = (k for k, start, _ in spans if left <= start < right)
        bar.append(*_MARKS[next((k for k in starting_here if k in ("hung", "restarting")), kind)])
    return bar
