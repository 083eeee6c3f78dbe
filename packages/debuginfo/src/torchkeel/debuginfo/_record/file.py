"""Create the record's file, and hold it.

On a local disk the record is a mapping of the file, so each write can be read at once, even after
SIGKILL. That would harm the job on a network file system, where a write to a mapping waits for the
server and is a SIGBUS once the file has been deleted, and on a full copy-on-write disk. There the
record is plain memory, and a thread of its own copies it to the file.
"""

import contextlib
import contextvars
import fcntl
import itertools
import mmap
import os
import re
import socket
import threading
from collections.abc import Callable
from pathlib import Path

from torchkeel.debuginfo import _layout, _startup

_SAFE_TO_MAP = frozenset({"ext2", "ext3", "ext4", "xfs", "tmpfs", "overlay", "f2fs", "rootfs"})
_FRESH_SLOTS = 16
_EMPTY = _layout.HEADER.pack(_layout.MAGIC, _layout.VERSION).ljust(_layout.SIZE, b"\0")


def can_map(directory: Path) -> bool:
    try:
        lines = Path("/proc/self/mounts").read_text(errors="replace").splitlines()
    except OSError:
        return True
    kinds = {fields[1]: fields[2] for line in lines if len(fields := line.split()) > 2}

    def is_local(place: Path) -> bool:
        mounts = (str(above) for above in (place, *place.parents))
        return next((kinds[mount] for mount in mounts if mount in kinds), "") in _SAFE_TO_MAP

    return is_local(directory) and is_local(directory.resolve())  # Resolving would ask a server.


def start_thread(target: Callable[[], object], name: str) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"debuginfo {name}", daemon=True)
    # Under `install`, the thread would otherwise inherit the present scopes.
    contextvars.Context().run(thread.start)
    return thread


class LockedFile:
    """A record's file, locked for as long as this process lives. Any call may wait for a disk."""

    def __init__(self, directory: Path, identifier: str) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        host = re.sub(r"[^\w.-]", "_", socket.gethostname())[:64]
        self._own_path = self._path_of(f"{host}-{os.getpid()}-{identifier}")
        # Readers pass over a name with a dot in front, and so never meet a half-made record.
        self.path = self._own_path.with_name(f".{self._own_path.name}")
        self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            self.locked = _lock(self.descriptor)
            # Allocate it all now: writing to a sparse mapping on a full disk is a SIGBUS.
            rest = _EMPTY
            while rest:
                rest = rest[os.write(self.descriptor, rest) :]
            self.inode = os.fstat(self.descriptor).st_ino
            self.stack_descriptor = os.open(self.path, os.O_WRONLY)
        except OSError:
            os.close(self.descriptor)
            self.path.unlink(missing_ok=True)
            raise
        os.lseek(self.descriptor, _layout.SIGNAL, os.SEEK_SET)
        os.lseek(self.stack_descriptor, _layout.REQUESTED_STACK, os.SEEK_SET)

    def _path_of(self, name: str) -> Path:
        prefix = re.sub(r"[^\w-]", "_", _startup.launch())[:40]
        return self._directory / f"{prefix}{'.' * bool(prefix)}{name}{_layout.SUFFIX}"

    def rename(self, name: str | None = None) -> None:
        """By default to a name of its own."""
        path = self._own_path if name is None else self._path_of(name)
        if path != self.path:
            self.path = self.path.replace(path)

    def take_slot(self, family: str) -> None:
        """Use one of the names that the children of a process share, and so bound their number."""
        fresh = ((slot, False) for slot in range(_FRESH_SLOTS))
        used = ((slot, True) for slot in itertools.count())
        with contextlib.suppress(OSError):  # Some file systems have no links.
            for slot, may_replace in itertools.chain(fresh, used) if self.locked else ():
                path = self._path_of(f"child{slot}-of-{family}")
                try:
                    os.link(self.path, path)
                except FileExistsError:
                    if may_replace and self._replace_if_dead(path):
                        return None
                else:
                    draft, self.path = self.path, path
                    return draft.unlink()
        return self.rename()

    def _replace_if_dead(self, path: Path) -> bool:
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as old:
            # A sibling may have replaced it between the opening and the lock.
            if _lock(old.fileno()) and os.path.samestat(os.fstat(old.fileno()), path.stat()):
                self.path = self.path.replace(path)
                return True
        return False

    def was_signalled(self) -> bool:
        return os.lseek(self.descriptor, 0, os.SEEK_CUR) > _layout.SIGNAL

    def forget_requested_stack(self) -> None:
        if size := os.lseek(self.stack_descriptor, 0, os.SEEK_CUR) - _layout.REQUESTED_STACK:
            os.lseek(self.stack_descriptor, _layout.REQUESTED_STACK, os.SEEK_SET)
            os.pwrite(self.stack_descriptor, bytes(size), _layout.REQUESTED_STACK)

    def close(self) -> None:
        for descriptor in (self.descriptor, self.stack_descriptor):
            with contextlib.suppress(OSError):
                os.close(descriptor)


def _lock(descriptor: int) -> bool:
    # Not lockf, which is lost when any code of this process closes the file, as a reader would.
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


class Copier:
    """Copies a record from memory to its file, a changed page at a time."""

    def __init__(self) -> None:
        self._sent = _EMPTY

    def copy(self, memory: mmap.mmap, file: LockedFile) -> None:
        now = memory[: _layout.SIGNAL]
        for start in range(0, len(now), mmap.PAGESIZE):
            page = now[start : start + mmap.PAGESIZE]
            if page != self._sent[start : start + len(page)]:
                os.pwrite(file.descriptor, page, start)
        self._sent = now
        os.fsync(file.descriptor)  # Other hosts see only what has reached the server.


def empty_memory() -> mmap.mmap:
    memory = mmap.mmap(-1, _layout.SIZE, flags=mmap.MAP_PRIVATE)
    memory[:] = _EMPTY
    return memory
