"""What Linux tells of a process, in /proc. Elsewhere, and of a process that has gone, nothing.

Each call releases the GIL, which a thread beside a busy one takes 5 ms to get back. So read little.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_LOG_SUFFIXES = (".log", ".out", ".err", ".txt", ".debuginfo")
_TICKS = os.sysconf("SC_CLK_TCK")


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError):
        descriptor = os.open(f"/proc/{path}", os.O_RDONLY)
        try:
            return os.read(descriptor, 4096)
        finally:
            os.close(descriptor)
    return b""


def state(pid: int) -> str:
    """`R`, `S`, `T` and so on, or `?`."""
    return _read(f"{pid:d}/stat").rpartition(b") ")[2][:1].decode() or "?"


def cpu_seconds(pid: int) -> float:
    """With that of the children which it has waited for."""
    return sum(map(int, _read(f"{pid}/stat").rpartition(b") ")[2].split()[11:15])) / _TICKS


class Io(NamedTuple):
    written: int = 0
    write_calls: int = 0
    stored: int = 0
    """Bytes that went to a disk's cache. Pipes, terminals and tmpfs add none."""
    loaded: int = 0
    """Bytes that came from a disk, and not from its cache."""


def io(pid: int, thread: int | None = None) -> Io:
    words = _read(f"{pid}/io" if thread is None else f"{pid}/task/{thread}/io").split()
    found = dict(zip(words[::2], map(int, words[1::2]), strict=False))
    return Io(
        *(found.get(name, 0) for name in (b"wchar:", b"syscw:", b"write_bytes:", b"read_bytes:"))
    )


def descendants(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for thread in list(Path(f"/proc/{pid}/task").iterdir()):
            for child in map(int, _read(f"{pid}/task/{thread.name}/children").split()):
                yield child
                yield from descendants(child)


def sleeps(pid: int, thread: int) -> int:
    """How often the thread has gone to sleep."""
    rest = _read(f"{pid}/task/{thread}/status").partition(b"\nvoluntary_ctxt_switches:")[2].split()
    return int(rest[0]) if rest else 0


class OpenFile(NamedTuple):
    link: Path
    is_log: bool
    position: int


def files_being_written(pid: int) -> dict[str, OpenFile]:
    """By path. Nothing here asks a file server, which may be what hangs."""
    files: dict[str, OpenFile] = {}
    with contextlib.suppress(OSError):
        for link in sorted(Path(f"/proc/{pid}/fd").iterdir(), key=lambda link: int(link.name)):
            with contextlib.suppress(IndexError, OSError):
                path = str(link.readlink())
                if not path.startswith("/") or path.startswith("/dev/") != path.startswith(
                    "/dev/shm/"
                ):
                    continue
                info = _read(f"{pid}/fdinfo/{link.name}").split()
                position, flags = int(info[1]), int(info[3], 8)
                if flags & os.O_ACCMODE != os.O_RDONLY:
                    is_log = (
                        int(link.name) <= 2 or flags & os.O_APPEND or path.endswith(_LOG_SUFFIXES)
                    )
                    files.setdefault(path, OpenFile(link, bool(is_log), position))
    return files
