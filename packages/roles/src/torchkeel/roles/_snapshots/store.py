"""The store on disk.

    .torchkeel-store   the format's version
    objects/HASH-MODE  each content once, read-only
    trees/DIGEST/      a snapshot: hard links to objects
    used/DIGEST        empty; its mtime is the snapshot's last use
    index/KEY          what is known about one source directory; only a cache
    work/              unfinished work, which the next holder of the lock removes

Every change happens under one lock, and a tree appears by one rename, when it is whole. The
folders admit their owner alone, since a file of any mode may come from a private project.
"""

import contextlib
import errno
import os
import shutil
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock
import platformdirs

from torchkeel.roles._errors import OverrideError, log, printable

STORE_MARKER = ".torchkeel-store"
JOB_MARKER = ".torchkeel-job"
IMPORT_HOOK = ".torchkeel-imports"
FORMAT = "1"
LOCK_TIMEOUT = 600.0
_LOCK = ".torchkeel-lock"


def user_path(name: str, path: object) -> Path:
    """An argument or a variable that must be a path, with its `~` expanded."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or "\0" in text:
        raise OverrideError(f"{name}: expected a path, found {path!r:.100}")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise OverrideError(f"{text}: found no such home folder; give the full path") from None


def store_path(store: str | os.PathLike[str] | None) -> Path:
    if store is None:
        default = platformdirs.user_data_path("torchkeel") / "snapshots"
        store = os.environ.get("TORCHKEEL_ROLES_STORE") or default
    return Path(os.path.realpath(user_path("store", store)))


def jobs_path(store: Path) -> Path:
    name = "TORCHKEEL_ROLES_JOBS"
    return user_path(name, os.environ.get(name) or f"{store}-jobs").absolute()


def check_running(stop: threading.Event | None) -> None:
    if stop is not None and stop.is_set():
        raise OverrideError("the snapshot was cancelled")


@dataclass(frozen=True, slots=True)
class Store:
    root: Path

    def now(self) -> int:
        """The time by the store's file system, whose clock stamps its files."""
        clock = self.root / "work" / "clock"
        clock.touch()
        return clock.stat().st_ctime_ns

    def next_tick(self) -> int:
        """A time after every change so far, unless the file system's clock is very coarse."""
        start, deadline = self.now(), time.monotonic() + 0.02
        while (now := self.now()) == start and time.monotonic() < deadline:
            time.sleep(0.001)
        return now

    def mark_used(self, name: str) -> None:
        (self.root / "used" / name).touch()


@contextlib.contextmanager
def opened(root: Path, stop: threading.Event | None = None) -> Iterator[Store]:
    """Lock the store, making it if need be. An OSError within becomes an OverrideError."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        _check_format(root)
        with _locked(root, stop):
            if not _check_format(root):
                (root / STORE_MARKER).write_text(f"{FORMAT}\n")
            for name in ("objects", "trees", "used", "index", "work"):
                (root / name).mkdir(0o700, exist_ok=True)
                if (root / name).stat().st_mode & 0o077:
                    (root / name).chmod(0o700)
            _empty(root / "work")
            try:
                yield Store(root)
            finally:
                _empty(root / "work")
    except OSError as error:
        remedy = "fix it, or list the file in .torchxignore"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "free some with `torchkeel-roles gc`, or choose another store"
        elif (
            not error.filename
            or str(root).startswith(str(error.filename))
            or str(root) in str(error.filename)
        ):
            remedy = "choose another store"
        reason = (error.strerror or str(error)).lower()
        raise OverrideError(f"{error.filename or root}: {reason}; {remedy}") from error


def _empty(folder: Path) -> None:
    """The folder itself stays: on a full disk, `gc` could not make it again."""
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()


def _check_format(root: Path) -> bool:
    """Whether the store is set up. Any other folder with content is refused: `gc` deletes."""
    names = {path.name for path in root.iterdir()} - {_LOCK, "lost+found"}
    if STORE_MARKER not in names:
        if names and not (root / STORE_MARKER).exists():
            raise OverrideError(
                f"{root}: expected a snapshot store or an empty folder, found other files; "
                "choose another store"
            )
        return False
    found = (root / STORE_MARKER).read_text(errors="replace").strip("\0\n\r ")
    if found not in (FORMAT, ""):  # empty after a kill or a power loss during set-up
        raise OverrideError(
            f"{root}: expected store format {FORMAT}, found {found[:20]!r}; "
            "upgrade torchkeel-roles, or choose another store"
        )
    return bool(found)


@contextlib.contextmanager
def _locked(root: Path, stop: threading.Event | None) -> Iterator[None]:
    lock, start, told = filelock.FileLock(root / _LOCK), time.monotonic(), False
    while True:
        check_running(stop)
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=0.2, poll_interval=0.01)
            break
        waited = time.monotonic() - start
        if waited > LOCK_TIMEOUT:
            raise OverrideError(
                f"{root}: another snapshot or gc has held the lock for {LOCK_TIMEOUT:g} s; "
                "end it, or choose another store"
            )
        if waited > 10 and not told:
            log.warning("%s: waiting for another snapshot or gc", printable(str(root)))
            told = True
    try:
        yield
    finally:
        lock.release()
