"""Copy a tree of many small files quickly."""

# A Path for each of 50,000 files costs more than the system calls do.
# ruff: noqa: PTH102, PTH103, PTH106, PTH108, PTH120, PTH211

import contextlib
import errno
import hashlib
import os
import stat
import threading
from collections.abc import Callable, Iterable, Mapping

from torchkeel.roles._snapshots.contents import folders_of
from torchkeel.roles._snapshots.index import mode_of, object_name, signature
from torchkeel.roles._snapshots.store import check_running

NO_LINK = (errno.EMLINK, errno.EXDEV, errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
_CHUNK = 1 << 20


def in_parallel(function: Callable[[str], None], paths: list[str]) -> None:
    """Reading, hashing and writing all release the GIL. The first failure stops the rest."""
    workers = min(os.cpu_count() or 1, 8, len(paths) // 64 + 1)
    size = -(-len(paths) // workers) or 1
    shares = [paths[start : start + size] for start in range(0, len(paths), size)]
    failures: list[BaseException] = []
    threads = []

    def work(share: list[str]) -> None:
        try:
            for path in share:
                if not failures:
                    function(path)
        except BaseException as error:
            failures.append(error)

    try:
        # Under `ulimit -u` or `-v` a thread may not start. This one then does its share too.
        with contextlib.suppress(RuntimeError):
            while len(shares) > 1:
                thread = threading.Thread(target=work, args=(shares[-1],), name="torchkeel-roles")
                thread.start()
                threads.append(thread)
                shares.pop()
        for share in shares:
            work(share)
        for thread in threads:
            thread.join()
    except BaseException as error:  # Ctrl-C
        failures.append(error)
        for thread in threads:
            thread.join()
    if failures:
        raise failures[0]


def make_skeleton(
    root: str, files: Iterable[str], links: Mapping[str, str], modes: Mapping[str, int]
) -> None:
    """Make the folders and symbolic links of a tree."""
    os.makedirs(root, exist_ok=True)
    for folder in sorted(folders_of(files, links)):
        os.mkdir(f"{root}/{folder}", modes.get(folder, 0o777))
    for path, target in links.items():
        os.symlink(target, f"{root}/{path}")


def prune(path: str, root: str) -> None:
    with contextlib.suppress(OSError):
        while (path := os.path.dirname(path)) != root:
            os.rmdir(path)


def copy_and_hash(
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
