"""Give a job a working directory of its own, with a snapshot's files in it.

The job's output then stays out of the store, and `gc` cannot take its code. The files are read-only
hard links. Read-only means nothing to root, whose writes would reach every other job, so root gets
copies.
"""

import contextlib
import errno
import functools
import io
import itertools
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from torchkeel.roles._errors import OverrideError
from torchkeel.roles._snapshots.contents import Snapshot
from torchkeel.roles._snapshots.copying import NO_LINK, in_parallel, make_skeleton
from torchkeel.roles._snapshots.index import Index, Inspection
from torchkeel.roles._snapshots.store import IMPORT_HOOK, JOB_MARKER, jobs_path, opened

_HOOK = Path(__file__).with_name("sitecustomize.py")


def job_folder(snapshot: Snapshot, name: str, job_dir: str | None = None) -> Path:
    """Slurm's `job_dir` if that is unused, else a new folder in it or beside the store."""
    parent = jobs_path(snapshot.path.parents[1])
    if job_dir is not None:
        parent = Path(job_dir).absolute()
        if not parent.is_dir() or not any(parent.iterdir()):
            return parent
    label = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:64]
    return parent / f"{label}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def check_out(snapshot: Snapshot, folder: Path, *, flush: bool = False) -> None:
    """Use `flush` for a queued job, which can outlive a crash of this machine."""
    contents = snapshot._contents
    with opened(snapshot.path.parents[1]) as store:
        index = Index.load(store, contents.origin.source)
        inspection = Inspection(index)
        if not inspection.tree(snapshot.path, contents.files, contents.links):
            raise OverrideError(
                f"{snapshot.path}: the snapshot was changed or removed since `apply`; apply again"
            )
        with _blaming(folder):
            folder.mkdir(parents=True, exist_ok=True)
            # Exclusive, so that of two jobs that want one folder, the second fails.
            (folder / JOB_MARKER).touch(exist_ok=False)
        try:
            with _blaming(folder):
                _fill(snapshot, folder)
                if flush:
                    _flush(folder)
            store.mark_used(snapshot.digest)
            index.stored, index.sealed = inspection.intact, store.next_tick()
            index.save(store, contents.origin.source)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise


@contextlib.contextmanager
def _blaming(folder: Path) -> Iterator[None]:
    """The job folder may be on another disk than the store, which `opened` would blame."""
    try:
        yield
    except OSError as error:
        raise OverrideError(
            f"{folder}: cannot be the job's folder ({(error.strerror or str(error)).lower()}); "
            "delete old job folders, or set job_dir or TORCHKEEL_ROLES_JOBS to another place"
        ) from None


def _fill(snapshot: Snapshot, folder: Path) -> None:
    contents, origin = snapshot._contents, snapshot._contents.origin
    info = folder.stat()
    groups = {info.st_gid, snapshot.path.stat().st_gid, (folder / JOB_MARKER).stat().st_gid}
    if closed := info.st_mode & 0o077 & ~origin.access.top_mode(groups):
        folder.chmod(stat.S_IMODE(info.st_mode) & ~closed)
    (folder / JOB_MARKER).write_text(f"{snapshot.digest}\n")
    (folder / IMPORT_HOOK).mkdir()
    sources = map(os.fsencode, origin.sources)
    (folder / IMPORT_HOOK / "sources").write_bytes(b"\0".join(sources))
    shutil.copyfile(_HOOK, folder / IMPORT_HOOK / _HOOK.name)
    make_skeleton(str(folder), contents.files, contents.links, origin.access.folder_modes)
    if os.geteuid() == 0:
        in_parallel(functools.partial(_copy, snapshot, folder), list(contents.files))
    else:
        for path in contents.files:
            _link(snapshot, folder, path)


def _flush(folder: Path) -> None:
    paths = [str(folder.parent)]
    for parent, _, names in os.walk(folder):
        files = (f"{parent}/{name}" for name in names)
        paths += [parent, *itertools.filterfalse(os.path.islink, files)]
    in_parallel(_fsync, paths)


def _fsync(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # We may not be allowed to list the parent, and some file systems cannot sync a folder.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


def _link(snapshot: Snapshot, folder: Path, path: str) -> None:
    try:
        os.link(f"{snapshot.path}/{path}", f"{folder}/{path}")
    except OSError as error:
        if error.errno not in NO_LINK:
            raise
        _copy(snapshot, folder, path)


def _copy(snapshot: Snapshot, folder: Path, path: str) -> None:
    with (
        io.FileIO(f"{snapshot.path}/{path}") as source,
        # Private from the start: whoever opened it before the chmod could read on.
        io.FileIO(
            os.open(f"{folder}/{path}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400), "w"
        ) as copy,
    ):
        info = os.fstat(source.fileno())
        os.fchmod(copy.fileno(), info.st_mode)
        left = info.st_size
        # Within the kernel, and without moving any data where the file system shares blocks.
        with contextlib.suppress(OSError, AttributeError):
            while left and (done := os.copy_file_range(source.fileno(), copy.fileno(), left)):
                left -= done
        if left:
            with io.BufferedWriter(copy) as buffered:
                shutil.copyfileobj(source, buffered)
