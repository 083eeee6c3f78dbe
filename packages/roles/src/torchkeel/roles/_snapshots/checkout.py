"""Give a job a working directory of its own, with a snapshot's files in it.

The job's output then stays out of the store, and `gc` cannot take its code. The files are read-only
hard links. Read-only means nothing to root, whose writes would reach every other job, so root gets
copies.
"""

import contextlib
import functools
import io
import os
import re
import shutil
import time
import uuid
from pathlib import Path

from torchkeel.roles._errors import OverrideError
from torchkeel.roles._snapshots.build import NO_LINK, Snapshot, in_parallel, make_skeleton
from torchkeel.roles._snapshots.index import Index, Inspection
from torchkeel.roles._snapshots.store import JOB_MARKER, jobs_path, opened


def job_folder(snapshot: Snapshot, name: str, job_dir: str | None = None) -> Path:
    """Slurm's `job_dir` if that is unused, else a new folder in it or beside the store."""
    parent = jobs_path(snapshot.path.parents[1])
    if job_dir is not None:
        parent = Path(job_dir).absolute()
        if not parent.is_dir() or not any(parent.iterdir()):
            return parent
    label = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:64]
    return parent / f"{label}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def check_out(snapshot: Snapshot, folder: Path) -> None:
    contents = snapshot._contents
    with opened(snapshot.path.parents[1]) as store:
        index = Index.load(store, contents.source)
        inspection = Inspection(index)
        if not inspection.tree(snapshot.path, contents.files, contents.links):
            raise OverrideError(
                f"{snapshot.path}: the snapshot was changed or removed since `apply`; apply again"
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Exclusive, so that of two jobs that want one folder, the second fails.
            (folder / JOB_MARKER).touch(exist_ok=False)
        except OSError as error:
            raise OverrideError(
                f"{folder}: cannot be the job's folder ({error.strerror}); "
                "set job_dir or TORCHKEEL_ROLES_JOBS to another place"
            ) from None
        try:
            (folder / JOB_MARKER).write_text(f"{snapshot.digest}\n")
            make_skeleton(str(folder), contents.files, contents.links)
            if os.geteuid() == 0:
                in_parallel(functools.partial(_copy, snapshot, folder), list(contents.files))
            else:
                for path in contents.files:
                    _link(snapshot, folder, path)
            store.mark_used(snapshot.digest)
            index.stored, index.sealed = inspection.intact, store.next_tick()
            index.save(store, contents.source)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise


def _link(snapshot: Snapshot, folder: Path, path: str) -> None:
    try:
        os.link(f"{snapshot.path}/{path}", f"{folder}/{path}")
    except OSError as error:
        if error.errno not in NO_LINK:
            raise
        _copy(snapshot, folder, path)


def _copy(snapshot: Snapshot, folder: Path, path: str) -> None:
    with io.FileIO(f"{snapshot.path}/{path}") as source, io.FileIO(f"{folder}/{path}", "x") as copy:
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
