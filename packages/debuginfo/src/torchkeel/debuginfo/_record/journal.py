"""Write each change of scope to the lane of its thread or task. This is the hot path."""

import asyncio
import contextlib
import mmap
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from time import time
from typing import NamedTuple
from zlib import crc32

from torchkeel.debuginfo import _layout
from torchkeel.debuginfo._core.frames import NOTHING, Frame
from torchkeel.debuginfo._core.values import encode, secret_names, shown
from torchkeel.debuginfo._text import cut

_ROOM = _layout.LANE_SIZE - _layout.LANE_HEAD.size - _layout.BLOCK.size
_SHORT = struct.Struct(_layout.BLOCK.format + "184s")
"""Most blocks are padded to this one size, so that they are made and written in one call each."""
_SHORT_SIZE, _SHORT_ROOM = _SHORT.size, _SHORT.size - _layout.BLOCK.size
_EMPTY = _layout.block(b"").ljust(_SHORT.size, b"\0")
_REMEMBERED_ERRORS = 32
_pack, _opening, _MARK = _SHORT.pack, _layout.OPENING.pack, _layout.SCOPE_MARK


@dataclass(slots=True)
class _Lane:
    clock: int
    """Where its time is, counted in words."""
    start: int
    """Where its block is,"""
    short: slice
    """and a short one."""
    alive: Callable[[], bool] = lambda: True
    frame: Frame | None = None


def _lane_at(offset: int) -> _Lane:
    start = offset + _layout.LANE_HEAD.size
    return _Lane(offset // 8, start, slice(start, start + _SHORT.size))


class Unwinding(NamedTuple):
    """An exception left its first scope."""

    frame: Frame
    time: float
    last_progress: float


class Journal:
    """The first lane is the main thread's. The last is shared by all who find no free one.

    Writes ignore a `ValueError`, which means that another thread has just closed the record.
    """

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._words = memoryview(memory).cast("d")
        self._all = [_lane_at(offset) for offset in _layout.LANES]
        self._main, *free, self._shared = self._all
        self._free = free[::-1]
        self._lanes = {threading.main_thread().ident: self._main}
        self.errors: dict[str, Unwinding] = {}
        """The most recent, by their notes."""
        self._name(self._shared, "the latest of the other threads and tasks")
        self._show(self._main, None, time())

    def entered(self, frame: Frame) -> None:
        # This is `_show` and `_render` for the usual case, in which their calls would cost a third.
        try:
            lane = self._lanes[frame.runner]
        except KeyError:
            lane = self._open(frame.runner)
        parent, entry, secrets = frame.parent, frame.entry, len(secret_names)
        if (
            entry._plain
            and (parent is None or parent.secrets == secrets)
            and (not secrets or secret_names.isdisjoint(entry._values))
        ):
            line = _opening(_MARK, frame.since) + entry._encoded
            if parent is not None:
                line = parent.line + line
            if (size := len(line)) <= _SHORT_ROOM:
                frame.line = line
                frame.block = data = _pack(crc32(line), size, line)
                frame.secrets = secrets
                lane.frame = frame
                try:
                    self._memory[lane.short] = data
                    self._words[lane.clock] = frame.since
                except ValueError:
                    pass
                return
        self._show(lane, frame, frame.since)

    def left(self, frame: Frame) -> None:
        lane = self._lanes.get(frame.runner, self._shared)
        outer = frame.outer
        if lane is not self._main and (outer is None or outer.runner != frame.runner):
            self._show(lane, None, time())
            self._release(frame.runner)
        elif outer is None or (
            outer.secrets == len(secret_names) and len(outer.block) == _SHORT_SIZE
        ):
            lane.frame = outer  # `_show` again.
            try:
                self._memory[lane.short] = _EMPTY if outer is None else outer.block
                self._words[lane.clock] = time()
            except ValueError:
                pass
        else:
            self._show(lane, outer, time())

    def _show(self, lane: _Lane, frame: Frame | None, now: float) -> None:
        if frame is not None and frame.secrets != len(secret_names):
            _render(frame)
        data = _EMPTY if frame is None else frame.block
        lane.frame = frame
        try:
            self._memory[lane.start : lane.start + len(data)] = data
            self._words[lane.clock] = now
        except ValueError:
            pass

    def _changed(self, lane: _Lane) -> float:
        with contextlib.suppress(ValueError):
            return self._words[lane.clock]
        return 0

    def unwound(self, frame: Frame, note: str) -> None:
        errors = {n: where for n, where in self.errors.items() if n != note}
        errors[note] = Unwinding(frame, time(), self._changed(self._main))
        self.errors = dict(list(errors.items())[-_REMEMBERED_ERRORS:])

    def secrets_grew(self) -> None:
        """Wipe what was written before the name became secret, even behind a lane's end."""
        for lane in self._all:
            frame = lane.frame or NOTHING
            _render(frame)
            data = frame.block.ljust(_ROOM + _layout.BLOCK.size, b"\0")
            with contextlib.suppress(ValueError):
                self._memory[lane.start : lane.start + len(data)] = data

    def show_on_main(self, frame: Frame | None) -> None:
        self._show(self._main, frame, time())

    def freeze_main(self, unwinding: Unwinding | None) -> None:
        """Keep showing where the process failed, whatever its exit handlers do."""
        self._lanes = {r: lane for r, lane in list(self._lanes.items()) if lane is not self._main}
        if unwinding is not None:
            self._show(self._main, unwinding.frame, unwinding.last_progress)

    def sweep(self) -> None:
        """Free the lanes of threads and tasks that ended without leaving their scopes."""
        for runner, lane in list(self._lanes.items()):
            if not lane.alive() and self._lanes.get(runner) is lane:
                self._show(lane, None, self._changed(lane))
                self._release(runner)

    def close(self) -> None:
        self._words.release()

    def _open(self, runner: int) -> _Lane:
        try:
            lane = self._free.pop()
        except IndexError:
            return self._shared
        task = asyncio.current_task() if runner != threading.get_ident() else None
        if task is not None:
            self._name(lane, task.get_name())
            lane.alive = lambda: not task.done()
        else:
            thread = threading.current_thread()
            self._name(lane, thread.name)
            lane.alive = lambda: thread in threading.enumerate()
        self._lanes[runner] = lane
        return lane

    def _name(self, lane: _Lane, name: str) -> None:
        head = _layout.LANE_HEAD.pack(0, name.encode("utf-8", "replace"))[8:]
        try:  # noqa: SIM105 - `suppress` is slow, and this runs for each request
            self._memory[lane.start - len(head) : lane.start] = head
        except ValueError:
            pass

    def _release(self, runner: int | None) -> None:
        if (lane := self._lanes.pop(runner, None)) is not None:
            lane.alive = lambda: True  # Or it would keep the task.
            self._free.append(lane)


def _render(frame: Frame) -> None:
    """Fill the frame's cache. Only its own values are encoded here."""
    secrets, parent = len(secret_names), frame.parent
    if parent is not None and parent.secrets != secrets:
        _render(parent)
    plain = frame.entry._plain and secret_names.isdisjoint(frame.own)
    own = frame.link[0] if plain else encode(shown(frame.own))
    line = (parent.line if parent else b"") + _opening(_MARK, frame.since) + own
    frame.line = line if len(line) <= _ROOM else _condensed(frame)
    frame.block = _layout.block(frame.line).ljust(_SHORT_SIZE, b"\0")
    frame.secrets = secrets


def _condensed(frame: Frame) -> bytes:
    """Drop shadowed values, shorten the others, and say how many still find no room."""
    since: dict[str, float] = {}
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
        entry = _opening(_MARK, since[name]) + encode(short)
        if len(text) + len(entry) <= _ROOM - 80:
            text += entry
        else:
            lost += 1
    return text + encode({"...": f"{lost} more values were cut"}) if lost else text
