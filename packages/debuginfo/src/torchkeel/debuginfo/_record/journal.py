"""Write each change of scope to the lane of its thread or task."""

import asyncio
import contextlib
import functools
import mmap
import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import time
from typing import NamedTuple

from torchkeel.debuginfo import _layout
from torchkeel.debuginfo._core import scope_stack
from torchkeel.debuginfo._core.frame import NOBODY, Frame
from torchkeel.debuginfo._core.scope_stack import beneath
from torchkeel.debuginfo._record.journal_lines import ROOM, render
from torchkeel.debuginfo._torch import never_compiled

_HEAD = struct.Struct(_layout.LANE_HEAD.format + _layout.BLOCK.format.lstrip("<"))
_SHORT_ROOM = 184
_SHORT = struct.Struct(f"{_HEAD.format}{_SHORT_ROOM}s")
"""Most lanes are padded to this one size, so that they are made and written in one call each.

Not with `pack_into`: it first writes zeros, which a reader would take for an empty lane.
"""
_REMEMBERED_ERRORS = 32
_pack = _SHORT.pack


@dataclass(slots=True)
class _Lane:
    index: int
    short: slice
    """Where it is, with a short block."""
    name: bytes = b""
    alive: Callable[[], bool] = lambda: True
    covered: deque[tuple[Frame, Frame]] = field(default_factory=lambda: deque(maxlen=16))
    """A task's frames under `Context.run`, each with the one that it replaced here.

    A thread's frame finds that through the TLS value that it hides.
    """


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
        self._all = [_Lane(i, slice(at, at + _SHORT.size)) for i, at in enumerate(_layout.LANES)]
        self._shown: list[Frame | None] = [None] * len(self._all)
        self._main, *free, self._shared = self._all
        self._free = free[::-1]
        self._main_runner = threading.main_thread().ident
        self._lanes: dict[int, _Lane] = {}
        """Those of the other runners."""
        self.errors: dict[str, Unwinding] = {}
        """The most recent, by their notes."""
        self._forked_in: Frame | None = None
        """In a child, the frame of the task that forked it, which the main thread carries on."""
        self._secrets_version = object()
        """Replaced when more must be hidden. With no call between comparing it and a write, no
        other thread can run there."""
        self._shared.name = b"the latest of the other threads and tasks"
        self._show(self._main, None, time())

    def entered(self, frame: Frame) -> None:
        if frame.runner == self._main_runner:
            lane = self._main
        else:
            lane = self._lanes.get(frame.runner) or self._open(frame.runner)
            last = self._shown[lane.index]
            in_a_task = frame.runner != frame.thread and lane is not self._shared
            if in_a_task and last and last.valid is None and beneath(frame) is None:
                lane.covered.append((frame, last))
        self._show(lane, frame, frame.since)

    def left(self, frame: Frame) -> None:
        if frame is self._forked_in and self._main_runner is not None:
            self._forked_in = frame.outer
            self._show(self._main, frame.outer, time())
        elif frame.runner == self._main_runner:
            rest = frame.outer
            if rest is not None and rest.runner == frame.runner:  # The usual case, with no call.
                self._show(self._main, rest, time())
            else:
                self._show(self._main, self._beneath(self._main, frame), time())
        elif frame.runner != NOBODY:
            lane = self._lanes.get(frame.runner, self._shared)
            rest = self._beneath(lane, frame)
            self._show(lane, rest, time())
            if rest is None:
                self._release(frame.runner)

    def _beneath(self, lane: _Lane, frame: Frame) -> Frame | None:
        if lane.covered and lane.covered[-1][0] is frame:
            _, last = lane.covered.pop()
            if last.runner == frame.runner:  # Or it has been left meanwhile.
                return last
        if self._forked_in is not None and frame.outer is self._forked_in and lane is self._main:
            return frame.outer
        return beneath(frame)

    def _show(self, lane: _Lane, frame: Frame | None, now: float) -> None:
        while True:
            secrets_version = self._secrets_version
            if frame is None:
                line, checksum = b"", 0
            else:
                if (cached := frame.line) is None or cached[0] is not secrets_version:
                    cached = render(frame, secrets_version)
                line, checksum = cached[1], cached[2]
            if (size := len(line)) <= _SHORT_ROOM:
                place, data = lane.short, _pack(now, lane.name, checksum, size, line)
            else:
                data = _HEAD.pack(now, lane.name, checksum, size) + line
                place = slice(lane.short.start, lane.short.start + len(data))
            if secrets_version is self._secrets_version:
                break
        try:  # noqa: SIM105 - `suppress` is slow
            self._memory[place] = data
        except ValueError:
            pass
        self._shown[lane.index] = frame

    def _changed(self, lane: _Lane) -> float:
        try:
            changed: float = _HEAD.unpack_from(self._memory[lane.short])[0]
        except ValueError:
            return 0.0
        return changed

    def shown_frames(self) -> list[Frame | None]:
        return list(self._shown)

    def last_progress(self) -> float:
        """When the main thread's scopes last changed."""
        return self._changed(self._main)

    def unwound(self, frame: Frame, note: str) -> None:
        errors = {n: where for n, where in self.errors.items() if n != note}
        errors[note] = Unwinding(frame, time(), self.last_progress())
        self.errors = dict(list(errors.items())[-_REMEMBERED_ERRORS:])

    def secrets_grew(self) -> None:
        """Wipe what was written before it was known to be secret, even behind a lane's end."""
        self._secrets_version = object()
        for lane in self._all:
            with contextlib.suppress(ValueError):
                self._rewrite(lane)

    def _rewrite(self, lane: _Lane) -> None:
        start = lane.short.start
        place = slice(start + _layout.LANE_HEAD.size, start + _layout.LANE_SIZE)
        while True:
            frame, secrets_version = self._shown[lane.index], self._secrets_version
            line = b"" if frame is None else render(frame, secrets_version)[1]
            data = _layout.block(line).ljust(ROOM + _layout.BLOCK.size, b"\0")
            # Or its runner has moved on meanwhile.
            if self._shown[lane.index] is frame and secrets_version is self._secrets_version:
                self._memory[place] = data
                return

    def begin_in(self, frame: Frame | None, forked: bool) -> None:
        """Show the scopes that were open before the record, on the lanes that will end them."""
        if forked and frame is not None and frame.runner != self._main_runner:
            self._forked_in = frame
        if frame is not None and frame.runner == scope_stack.runner() != self._main_runner:
            self.entered(frame)
        if threading.current_thread() is threading.main_thread():
            if asyncio._get_running_loop() is not None:
                while frame is not None and frame.runner != self._main_runner:
                    frame = frame.outer
            self._show(self._main, frame, time())

    def freeze_main(self, unwinding: Unwinding | None) -> None:
        """Keep showing where the process failed, whatever its exit handlers do."""
        self._main_runner = None
        if unwinding is not None:
            self._show(self._main, unwinding.frame, unwinding.last_progress)

    def sweep(self) -> None:
        """Free the lanes of threads and tasks that ended without leaving their scopes."""
        for runner, lane in list(self._lanes.items()):
            if not lane.alive():
                self._end(runner, lane)
        for lane, frame in zip(self._all, self._shown, strict=True):
            # Such a line holds inherited values, whose scopes may have ended since.
            if frame is not None and frame.line is not None and frame.line[0] is None:
                with contextlib.suppress(ValueError):
                    self._rewrite(lane)

    @never_compiled
    def _end(self, runner: int, lane: _Lane, _collected: object = None) -> None:
        if self._lanes.get(runner) is lane:
            self._show(lane, None, self._changed(lane))
            self._release(runner)

    def _open(self, runner: int) -> _Lane:
        try:
            lane = self._free.pop()
        except IndexError:
            return self._shared
        if (shared := self._shown[self._shared.index]) is not None and shared.runner == runner:
            self._show(self._shared, None, time())  # It will leave that scope on its own lane.
        task = asyncio.current_task() if asyncio._get_running_loop() else None
        if task is not None:
            name = task.get_name()
            # At once when an abandoned task is collected, before another task can get its id.
            weak = weakref.ref(task, functools.partial(self._end, runner, lane))
            lane.alive = lambda: (task := weak()) is not None and not task.done()
        else:
            thread = threading.current_thread()
            name = thread.name
            lane.alive = lambda: thread in threading.enumerate()
        lane.name = name.encode("utf-8", "replace")
        # A finalizer or a signal's handler may have opened one meanwhile.
        if (own := self._lanes.setdefault(runner, lane)) is not lane:
            self._give_back(lane)
        return own

    def _release(self, runner: int) -> None:
        if (lane := self._lanes.pop(runner, None)) is not None:
            self._give_back(lane)

    def _give_back(self, lane: _Lane) -> None:
        lane.alive = lambda: True  # Or it would keep the thread, or watch the task.
        lane.covered.clear()
        self._free.append(lane)
