"""`events.jsonl`, version 1: one object a line, for each thing that happened to a job.

Every event also has the `spans` of time since the one before, as `[kind, start, end]`.
"""

import contextlib
import fcntl
import json
import time
from pathlib import Path
from typing import Any

from torchkeel.debuginfo._errors import BadInputError

NAME = "events.jsonl"
FORMAT = 1
KINDS = ("training", "starting", "waiting", "hung", "restarting")
_LARGEST = 1 << 28


def append(folder: Path, identifier: str, event: dict[str, Any]) -> None:
    """Agents that share a folder have the same events, which the first of them writes."""
    line = json.dumps({"format": FORMAT, "time": time.time(), **event, "id": identifier})
    with (folder / NAME).open("a+b") as file:
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(max(0, file.seek(0, 2) - (1 << 20)))
        tail = file.read()
        if json.dumps(identifier).encode() not in tail:
            torn = tail and not tail.endswith(b"\n")
            file.write(b"\n" * bool(torn) + line.encode() + b"\n")


def read(path: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """The events, and what is wrong with each line that holds none."""
    file = path / NAME if path.is_dir() else path
    try:
        if not file.is_file() or file.stat().st_size > _LARGEST:
            raise BadInputError(
                f"{file}: expected a file of under {_LARGEST >> 20} MB, found none; give the "
                "folder that torchkeel-run printed, or was given with --records"
            )
        data = file.read_bytes()
        text = data.decode(json.detect_encoding(data), errors="replace")
    except OSError as error:
        raise BadInputError(f"{file}: {error.strerror}") from None
    events, problems = [], []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            events += [_checked(json.loads(line), file)] if line.strip() else []
        except (KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
            if isinstance(error, BadInputError):
                raise
            problems.append(f"{file}:{number}: not an event ({error})")
    if not events:
        raise BadInputError(problems[0] if problems else f"{file}: expected events, found none")
    return events, problems


def _checked(event: Any, file: Path) -> dict[str, Any]:
    if event["format"] > FORMAT:
        raise BadInputError(
            f"{file}: expected format {FORMAT}, found {event['format']}; "
            "upgrade torchkeel-debuginfo"
        )
    spans = [(kind, _time(start), _time(end)) for kind, start, end in event.get("spans", ())]
    if any(kind not in KINDS for kind, _, _ in spans):
        raise ValueError(f"a span should be one of {', '.join(KINDS)}")
    return {
        **event,
        "time": _time(event["time"]),
        "attempt": int(event["attempt"]),
        "event": str(event["event"]),
        "spans": spans,
        "suspects": [{**suspect, "rank": suspect["rank"]} for suspect in event.get("suspects", ())],
    }


def _time(value: Any) -> float:
    if not 0 <= value < 1e11:
        raise ValueError(f"a time should be seconds since 1970, found {value}")
    return float(value)
