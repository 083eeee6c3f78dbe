"""Make a snapshot: hash what changed, link the rest, and publish by one rename."""

# A Path for each of 50,000 files costs more than the system calls do.
# ruff: noqa: PTH102, PTH103, PTH104, PTH106, PTH108, PTH110, PTH112, PTH120, PTH211

import contextlib
import errno
import hashlib
import os
import stat
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from torchkeel.roles._errors import OverrideError, log, printable
from torchkeel.roles._snapshots.index import (
    Index,
    Inspection,
    mode_of,
    name_by_content,
    object_name,
    signature,
)
from torchkeel.roles._snapshots.scan import Scan
from torchkeel.roles._snapshots.store import Store, check_running, opened, store_path, user_path

LARGE_FILE = 100_000_000
NO_LINK = (errno.EMLINK, errno.EXDEV, errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
_CHUNK = 1 << 20


@dataclass(frozen=True, slots=True)
class Contents:
    source: Path
    files: Mapping[str, str]
    links: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A read-only copy of a directory.

    Attributes:
        path: A folder in the store that holds the shipped files and nothing else.
        digest: A SHA-256 over their paths, contents and modes, and the targets of links.
    """

    path: Path
    digest: str
    _contents: Contents = field(repr=False, compare=False)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # TorchX copies a role for each replica


def snapshot(
    directory: str | os.PathLike[str], *, store: str | os.PathLike[str] | None = None
) -> Snapshot:
    """Copy the directory's code into the store, reading only what changed since the last time.

    Uncommitted edits are shipped. `.gitignore` and `.torchxignore` apply, and `.git`, virtual
    environments and `.env` files are left out. An earlier snapshot with the same contents is
    checked and reused, or made anew if something wrote to it.

    Args:
        directory: The folder to copy.
        store: By default `$TORCHKEEL_ROLES_STORE`, or else a folder in the user's data directory.
    """
    return take_snapshot(user_path("directory", directory), store_path(store), None)


def take_snapshot(directory: Path, root: Path, stop: threading.Event | None) -> Snapshot:
    source = Path(os.path.realpath(directory))
    if not os.path.isdir(source):
        found = "a file" if os.path.exists(source) else "nothing"
        raise OverrideError(f"{directory}: expected a directory to snapshot, found {found}")
    if source == root or source.parent == root:
        raise OverrideError(f"{directory}: is the store itself; choose another store")
    with opened(root, stop) as store:
        return _Build(source, store, stop).run()


class _Build:
    def __init__(self, source: Path, store: Store, stop: threading.Event | None) -> None:
        self._source, self._store, self._stop = source, store, stop
        self._index = Index.load(store, source)
        self._inspection = Inspection(self._index)
        self._scan = Scan(source, self._index.verdicts)
        self._names: dict[str, str] = {}
        self._stage = f"{store.root}/work/tree"
        self._objects = f"{store.root}/objects"
        self._publishing = threading.Lock()

    def run(self) -> Snapshot:
        started = min(time.time_ns(), self._store.now())
        self._scan.run()
        files = self._scan.files
        if not files:
            log.warning("%s: the snapshot holds no file", printable(str(self._source)))
        signatures = {path: signature(info) for path, info in files.items()}
        known = self._index.sources
        self._names = {path: known[key] for path, key in signatures.items() if key in known}
        unknown = [path for path in files if path not in self._names]
        for path in unknown:
            if files[path].st_size >= LARGE_FILE:
                log.warning(
                    "%s: shipping a large file (%d MB); to leave it out, list it in .torchxignore",
                    printable(str(self._source / path)),
                    files[path].st_size // 10**6,
                )
        if self._index.sealed:  # likely only touched, which needs no new tree
            for path in unknown:
                check_running(self._stop)
                with contextlib.suppress(FileNotFoundError):
                    self._names[path] = name_by_content(f"{self._source}/{path}")
        result = self._result()
        reused = len(self._names) == len(files) and self._is_whole(result)
        if not reused:
            self._fill_stage()
            result = self._result()
            self._publish(result)
        self._store.mark_used(result.digest)
        sources = known
        if unknown or not reused or len(known) != len(files):
            sources = {
                signatures[path]: name
                for path, name in self._names.items()
                if _has_settled(files[path], started)
            }
        changed = sources != known or self._scan.verdicts != self._index.verdicts
        if changed or not reused or self._inspection.had_to_read:
            sealed = self._store.next_tick()
            index = Index(self._scan.verdicts, sources, self._inspection.intact, sealed)
            index.save(self._store, self._source)
        return result

    def _result(self) -> Snapshot:
        lines = [f"{path}\0{name}" for path, name in self._names.items()]
        lines += [f"{path}\0->{target}" for path, target in self._scan.links.items()]
        digest = hashlib.sha256(os.fsencode("\0".join(sorted(lines)))).hexdigest()
        contents = Contents(self._source, self._names, self._scan.links)
        return Snapshot(self._store.root / "trees" / digest, digest, contents)

    def _is_whole(self, result: Snapshot) -> bool:
        return self._inspection.tree(result.path, self._names, self._scan.links)

    def _fill_stage(self) -> None:
        make_skeleton(self._stage, self._scan.files, self._scan.links)
        missing = [path for path in self._scan.files if not self._link(path, self._names.get(path))]
        in_parallel(self._copy, missing)

    def _link(self, path: str, name: str | None) -> bool:
        stored = f"{self._objects}/{name}"
        if name is None or not self._inspection.file(stored, name):
            return False
        try:
            os.link(stored, f"{self._stage}/{path}")
        except OSError as error:
            if error.errno not in NO_LINK:
                raise
            return False
        return True

    def _copy(self, path: str) -> None:
        staged = f"{self._stage}/{path}"
        for _ in range(3):
            try:
                copied = _copy_file(f"{self._source}/{path}", staged, self._stop)
            except FileNotFoundError:
                if os.path.lexists(f"{self._source}/{path}"):
                    raise
                self._names.pop(path, None)
                _prune(staged, self._stage)
                return
            if copied:
                break
        else:
            raise OverrideError(
                f"{self._source / path}: keeps changing while it is copied; "
                "wait for its writer, or list it in .torchxignore"
            )
        name, info = copied
        self._names[path] = name
        try:
            os.link(staged, f"{self._objects}/{name}")
        except FileExistsError:
            with self._publishing:
                self._share(path, name, info)
        except OSError as error:
            if error.errno not in NO_LINK:
                raise
        else:
            self._inspection.intact[name] = [info.st_ino, info.st_size]

    def _share(self, path: str, name: str, info: os.stat_result) -> None:
        """The content is stored already: use that, unless it is damaged or has too many links."""
        staged, spare = f"{self._stage}/{path}", f"{self._store.root}/work/spare"
        os.rename(staged, spare)
        if self._link(path, name):
            os.unlink(spare)
        else:
            os.link(spare, staged)
            os.rename(spare, f"{self._objects}/{name}")
            self._inspection.intact[name] = [info.st_ino, info.st_size]

    def _publish(self, result: Snapshot) -> None:
        check_running(self._stop)
        if os.path.lexists(result.path):
            if self._is_whole(result):
                return
            # Set aside, not deleted: a job may be running in it, or have left its output there.
            aside = result.path.with_name(f"damaged-{uuid.uuid4().hex}")
            result.path.rename(aside)
            self._store.mark_used(aside.name)
            log.warning("a stored snapshot was changed; made it anew, and moved it to %s", aside)
        os.rename(self._stage, result.path)


def in_parallel(function: Callable[[str], None], paths: list[str]) -> None:
    """Reading, hashing and writing all release the GIL. The first failure stops the rest."""
    workers = min(os.cpu_count() or 1, 8, len(paths) // 64 + 1)
    size, failed = -(-len(paths) // workers) or 1, threading.Event()

    def work(start: int) -> None:
        try:
            for path in paths[start : start + size]:
                if not failed.is_set():
                    function(path)
        except BaseException:
            failed.set()
            raise

    with ThreadPoolExecutor(workers, "torchkeel-roles") as pool:
        try:
            list(pool.map(work, range(0, len(paths), size)))
        finally:
            failed.set()


def _has_settled(info: os.stat_result, started: int) -> bool:
    """git's rule: a file as new as the scan could change again within the same timestamp."""
    whole_seconds = info.st_ctime_ns % 10**9 == 0
    return info.st_ctime_ns < started - (2 * 10**9 if whole_seconds else 2 * 10**7)


def make_skeleton(root: str, files: Iterable[str], links: Mapping[str, str]) -> None:
    """Make the folders and symbolic links of a tree."""
    folders = {path.rpartition("/")[0] for paths in (files, links) for path in paths}
    for folder in sorted(folders | {""}):
        try:
            os.mkdir(f"{root}/{folder}")
        except (FileNotFoundError, FileExistsError):
            os.makedirs(f"{root}/{folder}", exist_ok=True)
    for path, target in links.items():
        os.symlink(target, f"{root}/{path}")


def _prune(path: str, root: str) -> None:
    with contextlib.suppress(OSError):
        while (path := os.path.dirname(path)) != root:
            os.rmdir(path)


def _copy_file(
    source: str, target: str, stop: threading.Event | None
) -> tuple[str, os.stat_result] | None:
    """Copy and hash in one pass. None if the source changed meanwhile."""
    reader = os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        before, sha256 = os.fstat(reader), hashlib.sha256()
        mode = mode_of(object_name("", before.st_mode))
        writer = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            left = before.st_size
            check_running(stop)
            while left and (chunk := os.read(reader, min(left, _CHUNK))):
                check_running(stop)
                sha256.update(chunk)
                left -= len(chunk)
                while chunk:
                    chunk = chunk[os.write(writer, chunk) :]
            info = os.fstat(writer)
            if stat.S_IMODE(info.st_mode) != mode:  # the umask took some away
                os.fchmod(writer, mode)
        finally:
            os.close(writer)
        if signature(os.fstat(reader)) == signature(before):
            return object_name(sha256.hexdigest(), mode), info
    finally:
        os.close(reader)
    os.unlink(target)
    return None
