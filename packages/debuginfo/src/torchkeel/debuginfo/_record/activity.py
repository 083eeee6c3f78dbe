"""Tell a process that works from one that is stuck, while its counts and scopes stand still.

CPU time cannot: a loop that spins uses as much as a compilation, and a save to a slow disk almost
none. So only these count: forward calls, batches, samples, imports, bytes moved to or from files
other than logs, and CPU time spent in the compiler.

Calls are seen without a hook, which would make dynamo recompile or warn. Since 3.11, CPython counts
down inside a function's bytecode each time that it runs an instruction that it could not
specialize. Each of the functions that we watch has one, so its bytecode changes with every call.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkeel.debuginfo import _calls, _layout
from torchkeel.debuginfo._record.waits import Place

_COMPILERS = (
    *("torch._dynamo.convert_frame", "torch._inductor", "torch._functorch._aot_autograd.graph_c"),
    *("torch.export._trace", "torch.utils.cpp_extension", "triton.compiler"),
)
_LOG_SUFFIXES = (".log", ".out", ".err", ".txt")
_WINDOW = 4.0
_LEAST_WRITTEN, _BULK_WRITE, _LEAST_READ = 16 << 10, 16 << 10, 4 << 20
_Files = dict[str, tuple[bool, int]]
_TICKS = os.sysconf("SC_CLK_TCK")


@dataclass(slots=True)
class _Usage:
    """Totals of a process and its descendants."""

    time: float
    cpu: float = 0.0
    written: int = 0
    write_calls: int = 0
    stored: int = 0
    """Bytes that went to a disk's cache. Pipes, terminals and tmpfs add none."""
    loaded: int = 0


class Activity:
    def __init__(self) -> None:
        self.kind: str | None = None
        """What the process did last, as in "is compiling"."""
        self.time = 0.0
        self.computing = False
        self._marks: dict[object, object] = {}
        self._baseline: tuple[_Usage, _Files] | None = None
        self._last: _Usage | None = None
        _calls.warm_up_watched_calls()

    def sample(self, stack: Sequence[Place], awaits_a_batch: bool) -> None:
        """The cheap signs."""
        self._compare("loading data", "batch", awaits_a_batch)
        self._compare("importing", "modules", len(sys.modules))
        if (sample := _calls.sample_being_fetched(place.frame for place in stack)) is not None:
            self._compare("loading data", "sample", sample)
        for kind, code in _calls.watched_calls():
            self._compare(kind, code, getattr(code, "_co_code_adaptive", None))

    def _compare(self, kind: str, key: object, mark: object) -> None:
        if self._marks.setdefault(key, mark) != mark:
            self._marks[key] = mark
            self._note(kind)

    def _note(self, kind: str) -> None:
        self.kind, self.time = kind, time.time()

    def rest(self) -> None:
        self._baseline, self._last, self.computing = None, None, False

    def sample_usage(self, stacks: Iterable[Sequence[Place]], own_bytes: int) -> None:
        """The dear signs. `own_bytes` were written by the record itself."""
        if self._last is not None and time.time() - self._last.time < 0.9:
            return
        usage, files = _usage(), _open_files()
        usage.written -= own_bytes
        if self._last is not None:
            self.computing = usage.cpu - self._last.cpu > 0.1 * (usage.time - self._last.time)
            places = (place for stack in stacks for place in stack)
            if self.computing and any(place.module.startswith(_COMPILERS) for place in places):
                self._note("compiling")
        self._last = usage
        kind = self._baseline and _file_work(*self._baseline, usage, files)
        if kind:
            self._note(kind)
        if kind or self._baseline is None or usage.time - self._baseline[0].time > _WINDOW:
            self._baseline = usage, files


def _file_work(
    before: _Usage,
    old_files: _Files,
    after: _Usage,
    files: _Files,
) -> str | None:
    grown = {True: 0, False: 0}
    for path, (is_log, size) in files.items():
        grown[is_log] += max(0, size - old_files.get(path, (is_log, size))[1])
    written = after.written - before.written
    # A file that was opened and closed between two looks shows only in the totals.
    stored = min(written, after.stored - before.stored) - grown[True]
    in_bulk = written > _BULK_WRITE * max(1, after.write_calls - before.write_calls)
    if in_bulk or max(grown[False], stored) >= _LEAST_WRITTEN:
        return "writing files"
    return "reading files" if after.loaded - before.loaded >= _LEAST_READ else None


def _usage() -> _Usage:
    usage = _Usage(time.time())
    for process in _descendants(Path("/proc", str(os.getpid()))):
        with contextlib.suppress(OSError):
            fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
            usage.cpu += sum(map(int, fields[11:15])) / _TICKS
            words = (process / "io").read_bytes().split()
            io = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            usage.written += io[b"wchar:"]
            usage.write_calls += io[b"syscw:"]
            usage.stored += io[b"write_bytes:"]
            usage.loaded += io[b"read_bytes:"]
    return usage


def _descendants(process: Path) -> Iterator[Path]:
    yield process
    with contextlib.suppress(OSError):
        for thread in list((process / "task").iterdir()):
            for child in (thread / "children").read_text().split():
                yield from _descendants(Path("/proc", child))


def _open_files() -> _Files:
    """For each file that is open for writing: whether it is a log, and how far it is written.

    Nothing here asks a file server, which may be what hangs.
    """
    files: _Files = {}
    with contextlib.suppress(OSError):
        for link in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                target, descriptor = str(link.readlink()), int(link.name)
                if not target.startswith("/") or target.endswith(_layout.SUFFIX):
                    continue
                info = Path("/proc/self/fdinfo", link.name).read_text().split()
                position, flags = int(info[1]), int(info[3], 8)
                if flags & os.O_ACCMODE != os.O_RDONLY and target not in files:
                    appended = descriptor <= 2 or bool(flags & os.O_APPEND)
                    files[target] = appended or target.endswith(_LOG_SUFFIXES), position
    return files
