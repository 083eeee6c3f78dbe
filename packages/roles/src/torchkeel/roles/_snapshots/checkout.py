"""Give a job a working directory of its own, with a snapshot's files in it.

The job's output then stays out of the store, and `gc` cannot take its code. The files are read-only
hard links. Read-only means nothing to root, whose writes would reach every other job, so root gets
copies.
"""

import os
import re
import shutil
import time
import uuid
from pathlib import Path

from torchkeel.roles._errors import OverrideError
from torchkeel.roles._snapshots.build import NO_LINK, Snapshot, make_skeleton
from torchkeel.roles._snapshots.index import Index, Inspection, mode_of
from torchkeel.roles._snapshots.store import JOB_MARKER, opened


def job_folder(snapshot: Snapshot, name: str, job_dir: str | None = None) -> Path:
    """Slurm's `job_dir` if that is unused, else a new folder in it or beside the store."""
    store = snapshot.path.parents[1]
    parent = Path(os.environ.get("TORCHKEEL_ROLES_JOBS") or f"{store}-jobs").absolute()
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
        folder.mkdir(parents=True, exist_ok=True)
        # Exclusive, so that of two jobs that want one folder, the second fails.
        with (folder / JOB_MARKER).open("x") as marker:
            try:
                marker.write(f"{snapshot.digest}\n")
                marker.flush()
                make_skeleton(str(folder), contents.files, contents.links)
                share = os.geteuid() != 0
                for path, name in contents.files.items():
                    _place(f"{snapshot.path}/{path}", f"{folder}/{path}", mode_of(name), share)
                store.mark_used(snapshot.digest)
                index.stored, index.sealed = inspection.intact, store.next_tick()
                index.save(store, contents.source)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise


def _place(source: str, target: str, mode: int, share: bool) -> None:
    if share:
        try:
            return os.link(source, target)
        except OSError as error:
            if error.errno not in NO_LINK:
                raise
    shutil.copyfile(source, target)
    return os.chmod(target, mode)  # noqa: PTH101
