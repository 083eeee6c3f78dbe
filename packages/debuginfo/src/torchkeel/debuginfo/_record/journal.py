"""Write each change of scope to the lane of its thread or task. This is the hot path."""

import asyncio
import mmap
import threading
from collections.abc import Callable
from dataclasses import dataclass
from time import time_ns
from typing import NamedTuple

from torchkeel.debuginfo import _layout
from torchkeel.debuginfo._core.frames import Frame
from torchkeel.debuginfo._core.values import encode, secret_names, shown
from torchkeel.debuginfo._layout import block
from torchkeel.debuginfo._text import cut

_ROOM = _layout.LANE_SIZE - _layout.BLOCK.size - 160  # The rest is for the runner's name.
_SINCE = b"\0" + _layout.SINCE_TAG.encode() + b"%d\0%b"
_REMEMBERED_ERRORS = 32


@dataclass(slots=True)
class _Lane:
    offset: int
    name: bytes
    alive: Callable[[], bool] = lambda: True
    frame: Frame | None = None
    changed: int = 0


class Unwinding(NamedTuple):
    """An exception left its first scope."""

    frame: Frame
    time: int
    last_progress: int


def _name(text: str) -> bytes:
    name = text.replace("\0", "?").encode("utf-8", "replace")[:128]
    return b"\0" + _layout.RUNNER_TAG.encode() + name + b"\0"


class Journal:
    """The first lane is the main thread's. The last is shared by all who find no free one."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._main = _Lane(_layout.LANES[0], b"")
        self._shared = _Lane(_layout.LANES[-1], _name("latest of the other threads and tasks"))
        self._lanes = {threading.main_thread().ident: self._main}
        self._free = list(reversed(_layout.LANES[1:-1]))
        self.errors: dict[str, Unwinding] = {}
        """The most recent, by their notes."""
        self._show(self._main, None, time_ns())

    def entered(self, frame: Frame) -> None:
        self._show(self._lanes.get(frame.runner) or self._open(frame.runner), frame, frame.since)

    def left(self, frame: Frame) -> None:
        lane = self._lanes.get(frame.runner) or self._shared
        outer = frame.outer
        if lane is self._main or (outer is not None and outer.runner == frame.runner):
            self._show(lane, outer, time_ns())
        else:
            self._show(lane, None, time_ns())
            self._release(frame.runner)

    def unwound(self, frame: Frame, note: str) -> None:
        errors = {n: where for n, where in self.errors.items() if n != note}
        errors[note] = Unwinding(frame, time_ns(), self._main.changed)
        self.errors = dict(list(errors.items())[-_REMEMBERED_ERRORS:])

    def secrets_grew(self) -> None:
        """Wipe what was written before the name became secret, even behind a lane's end."""
        lanes = {lane.offset: lane for lane in (self._shared, *list(self._lanes.values()))}
        for offset in _layout.LANES:
            if not self._memory.closed and any(self._memory[offset : offset + _layout.BLOCK.size]):
                lane = lanes.get(offset) or _Lane(offset, b"")
                payload = lane.name + line(lane.frame) if lane.frame else b""
                data = block(payload, time_ns()).ljust(_layout.LANE_SIZE, b"\0")
                self._memory[offset : offset + len(data)] = data

    def show_on_main(self, frame: Frame | None) -> None:
        self._show(self._main, frame, time_ns())

    def freeze_main(self, unwinding: Unwinding | None) -> None:
        """Keep showing where the process failed, whatever its exit handlers do."""
        self._lanes = {r: lane for r, lane in list(self._lanes.items()) if lane is not self._main}
        if unwinding is not None:
            self._show(self._main, unwinding.frame, unwinding.last_progress)

    def sweep(self) -> None:
        """Free the lanes of threads and tasks that ended without leaving their scopes."""
        for runner, lane in list(self._lanes.items()):
            if not lane.alive():
                self._show(lane, None, lane.changed)
                self._release(runner)

    def _open(self, runner: int) -> _Lane:
        try:
            offset = self._free.pop()
        except IndexError:
            return self._shared
        task = asyncio.current_task() if runner != threading.get_ident() else None
        if task is not None:
            lane = _Lane(offset, _name(task.get_name()), lambda: not task.done())
        else:
            thread = threading.current_thread()
            lane = _Lane(offset, _name(thread.name), lambda: thread in threading.enumerate())
        self._lanes[runner] = lane
        return lane

    def _release(self, runner: int | None) -> None:
        if (lane := self._lanes.pop(runner, None)) is not None:
            self._free.append(lane.offset)

    def _show(self, lane: _Lane, frame: Frame | None, now: int) -> None:
        lane.frame = frame
        lane.changed = now
        data = block(b"" if frame is None else lane.name + line(frame), now)
        try:  # noqa: SIM105 - `suppress` would cost as much as all the rest
            self._memory[lane.offset : lane.offset + len(data)] = data
        except ValueError:  # Another thread has just closed the record.
            pass


def line(frame: Frame) -> bytes:
    """A frame and its ancestors as they are recorded. Only its own values are encoded here."""
    secrets = len(secret_names)
    if frame.secrets == secrets:
        return frame.line
    if frame.plain and (not secrets or secret_names.isdisjoint(frame.own)):
        own = frame.link[0]
    else:
        own = encode(shown(frame.own))
    text = _SINCE % (frame.since, own)
    if frame.parent is not None:
        text = line(frame.parent) + text
    if len(text) > _ROOM:
        text = _condensed(frame)
    frame.line, frame.secrets = text, secrets
    return text


def _condensed(frame: Frame) -> bytes:
    """Drop shadowed values, shorten the others, and say how many still find no room."""
    since: dict[str, int] = {}
    ancestor: Frame | None = frame
    while ancestor is not None:
        since = dict.fromkeys(ancestor.own, ancestor.since) | since
        ancestor = ancestor.parent
    text, lost = b"", 0
    for name, value in frame.values.items():
        short = {
            cut(n, 60): cut(v, 60) if isinstance(v, str) else v
            for n, v in shown({name: value}).items()
        }
        entry = _SINCE % (since[name], encode(short))
        if len(text) + len(entry) <= _ROOM - 80:
            text += entry
        else:
            lost += 1
    return text + encode({"...": f"{lost} more values were cut"}) if lost else text
