"""Write a folder that appears whole or not at all."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from torchkeel.state._errors import StateError

_PARTIAL = re.compile(r"\..*\.partial-[0-9a-f]{8}")


def _require_unused(out: Path) -> None:
    if out.is_symlink() or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
        raise StateError("the output already exists", "choose a new or empty folder", str(out))


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Fill a hidden folder beside `out`, then flush it to disk and rename it."""
    out = Path(os.path.abspath(out))  # noqa: PTH100 - a link must not be followed
    staging = out.parent / f".{out.name[:100]}.partial-{uuid.uuid4().hex[:8]}"
    try:
        _require_unused(out)
        staging.mkdir(parents=True)
        yield staging
        for path in (*staging.rglob("*"), staging):
            _flush(path)
        staging.rename(out)
        _flush(out.parent)
    except (OSError, RuntimeError) as error:
        # torch.save reports a full disk as a RuntimeError.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise StateError(
            f"nothing was written ({cause})", "check the space and permissions there", str(out)
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
            os.fsync(descriptor)  # Some file systems cannot flush a folder.
    finally:
        os.close(descriptor)


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Regular files, also through links, but not another run's unfinished output."""
    if (real := folder.resolve()) in above:
        return
    for path in sorted(folder.iterdir()):
        if path.is_file():
            yield path
        elif path.is_dir() and not _PARTIAL.fullmatch(path.name):
            yield from files_below(path, (*above, real))


def carry_over(source: Path, target: Path, link: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if link:
        target.hardlink_to(source.resolve())
    else:
        shutil.copy2(source, target)
