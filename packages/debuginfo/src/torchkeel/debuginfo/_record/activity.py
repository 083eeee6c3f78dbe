"""Tell a rank that works from one that is stuck, while its counts and scopes stand still.

CPU time cannot: a loop that spins uses as much as a compilation, and a save to a slow disk almost
none. So only these count: forward calls, batches, samples, imports, bytes moved to or from files
other than logs, and CPU time spent in the compiler. They must be the main thread's, or else come
while it waits for another thread or a child, since a job's metrics go on when the job hangs.

Calls are seen without a hook, which would make dynamo recompile or warn. Since 3.11, CPython counts
down inside a function's bytecode each time that it runs an instruction that it could not
specialize. Each of the functions that we watch has one, so its bytecode changes with every call.
"""

import os
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torchkeel.debuginfo import _calls, _layout, _procfs
from torchkeel.debuginfo._record.waits import Place

_WINDOW, _SHORT_PAUSE = 4.0, 1.0
_LEAST_WRITTEN, _LEAST_IN_THE_BACKGROUND, _LEAST_READ = 16 << 10, 2 << 20, 4 << 20
_LARGEST_LOG_WRITE = 8300
"""A buffered text file is written 8 KiB at a time."""


@dataclass(slots=True)
class _Look:
    time: float
    main: _procfs.Io
    everyone: _procfs.Io
    """All threads and, unless the main thread is computing, all descendants."""
    with_children: bool
    files: dict[str, _procfs.OpenFile] | None = None


class Activity:
    def __init__(self) -> None:
        self.kind: str | None = None
        """What the process did last, as in "is compiling"."""
        self.time = 0.0
        self.computing = False
        self._marks: dict[object, object] = {}
        self._baseline: _Look | None = None
        self._used: tuple[float, float, float | None] | None = None
        self._last_beat = False, time.monotonic()
        self._paused_since: float | None = None
        _calls.warm_up_watched_calls()

    def sample(self, stack: Sequence[Place], awaits_a_batch: bool, delegates: bool) -> None:
        """The cheap signs. A main thread that `delegates` waits for a thread or a child."""
        ran = self._has_changed("cpu", _main_cpu_seconds())
        marks: list[tuple[str, object, object]] = [("loading data", "batch", awaits_a_batch)]
        marks.append(("importing", "modules", len(sys.modules)))
        if (sample := _calls.sample_being_fetched(place.frame for place in stack)) is not None:
            marks.append(("loading data", "sample", sample))
        for kind, code in _calls.watched_calls():
            marks.append((kind, code, getattr(code, "_co_code_adaptive", None)))
        for kind, key, mark in marks:
            if self._has_changed(key, mark) and (ran or delegates):
                self._note(kind)

    def sample_pauses(self, waits: bool, moved: float) -> None:
        """After a wait for another rank, or a call that held the GIL, the rank gets time to go on.

        Only once since it last `moved`, or a loop that retries for ever would look busy.
        """
        (waited, then), now = self._last_beat, time.monotonic()
        self._last_beat = waits, now
        ended = (waited and not waits) or now - then >= _layout.MISSED_BEATS
        if ended and moved != self._paused_since and time.time() - moved >= _SHORT_PAUSE:
            self._note("carrying on after a pause")
            self._paused_since = moved

    def _has_changed(self, key: object, mark: object) -> bool:
        before, self._marks[key] = self._marks.get(key, mark), mark
        return before != mark

    def _note(self, kind: str) -> None:
        self.kind, self.time = kind, time.time()

    def rest(self) -> None:
        self._baseline, self._used, self.computing = None, None, False

    def sample_usage(
        self, stack: Sequence[Place], others: Iterable[Sequence[Place]], delegates: bool
    ) -> None:
        """The expensive signs, once a second."""
        now, pid, own_cpu = time.monotonic(), os.getpid(), _main_cpu_seconds()
        then, own_before, all_before = self._used or (now - 1, own_cpu, None)
        if now - then < 0.9:
            return
        self.computing = own_cpu - own_before > 0.1 * (now - then)
        children = [] if self.computing else list(_procfs.descendants(pid))
        all_cpu = None if self.computing else sum(map(_procfs.cpu_seconds, [pid, *children]))
        self._used = now, own_cpu, all_cpu
        helped = all_cpu and all_before and all_cpu - all_before > 0.1 * (now - then)
        if (self.computing or helped) and any(map(_is_compiling, [stack, *others])):
            self._note("compiling")

        totals = zip(*map(_procfs.io, [pid, *children]), strict=True)
        main = _procfs.io(pid, threading.main_thread().native_id)
        look = _Look(now, main, _procfs.Io(*map(sum, totals)), not self.computing)
        kind = self._baseline and _file_work(self._baseline, look, delegates)
        if kind:
            self._note(kind)
        if kind or self._baseline is None or now - self._baseline.time > _WINDOW:
            self._baseline = look


def _main_cpu_seconds() -> float:
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.process_time()
    return time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))


def _is_compiling(stack: Sequence[Place]) -> bool:
    return any(_calls.is_in_a_compiler(place.module, place.function) for place in stack)


def _file_work(before: _Look, after: _Look, delegates: bool) -> str | None:
    own, everyone = _minus(after.main, before.main), _minus(after.everyone, before.everyone)
    if before.with_children != after.with_children:
        everyone = own
    counted = everyone if delegates or everyone.written >= _LEAST_IN_THE_BACKGROUND else own
    if counted.written >= _LEAST_WRITTEN and _is_no_log(counted, before, after):
        return "writing files"
    return "reading files" if everyone.loaded >= _LEAST_READ else None


def _minus(after: _procfs.Io, before: _procfs.Io) -> _procfs.Io:
    return _procfs.Io(*(now - then for now, then in zip(after, before, strict=True)))


def _is_no_log(io: _procfs.Io, before: _Look, after: _Look) -> bool:
    mean = io.written / max(1, io.write_calls)
    if mean > _LARGEST_LOG_WRITE:
        return True
    after.files = _procfs.files_being_written(os.getpid())
    if before.files is None:
        before.files = after.files
        return False
    grown = {True: 0, False: 0}
    for path, file in after.files.items():
        grown[file.is_log] += max(0, file.position - before.files.get(path, file).position)
    # A file that was opened and closed between two looks shows only in the totals.
    closed = min(io.written, io.stored) if mean >= 2048 and not grown[True] else 0
    return max(grown[False], closed) >= _LEAST_WRITTEN
