"""One agent's output: lines in the job's log, and events in its folder."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torchkeel.debuginfo import _events
from torchkeel.debuginfo._run.messages import History, Notice
from torchkeel.debuginfo._run.timeline import Timeline
from torchkeel.debuginfo._text import printable


def say(lines: Iterable[str]) -> None:
    """In one write, so that the workers' output does not cut into it."""
    text = "".join(f"[torchkeel-run] {printable(line)}\n" for line in lines)
    with contextlib.suppress(OSError, ValueError):  # The terminal may have been closed.
        sys.stderr.write(text)
        sys.stderr.flush()


def briefly(work: Callable[[], object], seconds: float) -> threading.Thread:
    """Wait only so long for work that a hung disk or store may hold."""
    thread = threading.Thread(target=work, name="torchkeel-run", daemon=True)
    thread.start()
    thread.join(seconds)
    return thread


class Log:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.timeline = Timeline()
        self._told: set[str] = set()
        self._standing: dict[str, Any] = {}
        self._warned = False

    def tell(self, history: History, notice: Notice) -> None:
        identifier = f"{history.job} {history.attempt} {notice.key}"
        if identifier in self._told:
            return
        self._told.add(identifier)
        say(notice.lines)
        if notice.key == "unmeasured":
            self._standing["unmeasured"] = True
        if notice.event is not None:
            event = {"attempt": history.attempt, "event": notice.event, **notice.facts}
            event |= {**self._standing, "job": history.job, "spans": self.timeline.take()}
            briefly(lambda: self._append(identifier, event), 2)

    def _append(self, identifier: str, event: dict[str, Any]) -> None:
        try:
            _events.append(self.folder, identifier, event)
        except OSError as error:
            self.warn(f"cannot write events to {self.folder} ({error})")

    def warn(self, problem: str) -> None:
        """A fault in our watching costs one warning."""
        if not self._warned:
            self._warned = True
            say([f"warning: {problem}; the job goes on"])
