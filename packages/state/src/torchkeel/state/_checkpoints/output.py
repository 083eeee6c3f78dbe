"""Write a folder that appears whole or not at all."""

import contextlib
import fcntl
import logging
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchkeel.state._errors import StateError, is_out_of_memory, out_of_memory, printable

logger = logging.getLogger("torchkeel.state")
_PARTIAL = re.compile(r"\..*\.partial-[0-9a-f]{8}")


def _require_unused(out: Path) -> None:
    if out.is_symlink() or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
        raise StateError("the output already exists", "choose a new or empty folder", str(out))


@contextlib.contextmanager
def new_folder(out: Path, like: Path | None = None) -> Iterator[Path]:
    """Fill a hidden folder beside `out`, then flush it to disk and rename it.

    Until then only its owner can enter it. In the end it is no more open than `like`.
    """
    out = Path(os.path.abspath(out))  # noqa: PTH100 - a link must not be followed
    prefix = f".{out.name[:100]}.partial-"
    staging = out.parent / f"{prefix}{uuid.uuid4().hex[:8]}"
    try:
        _remove_leftovers(out.parent, prefix)
        _require_unused(out)
        staging.mkdir(parents=True)
        default = staging.stat().st_mode
        staging.chmod(default & ~0o077)
        with _locked(staging):
            yield staging
            for path in (*staging.rglob("*"), staging):
                _flush(path)
            limits = [path for path in (like, out) if path and path.exists()]
            restrict(staging, limits, default)
            staging.rename(out)
        _flush(out.parent)
    except (OSError, RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise out_of_memory("write it, and nothing was written", out) from None
        # torch.save reports a full disk as a RuntimeError.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise StateError(
            f"nothing was written ({cause})", "check the space and permissions there", str(out)
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Whether the lock was got. The kernel frees it however its holder ends."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            got = True
        except OSError:  # It is held, or the file system has no locks.
            got = False
        yield got
    finally:
        os.close(descriptor)


def _remove_leftovers(parent: Path, prefix: str) -> None:
    """Remove what killed runs left of this output, and name what is left of others.

    Another output may be under way on another machine, whose lock need not show here.
    """
    for path in parent.glob(".*.partial-*"):
        if not _PARTIAL.fullmatch(path.name):
            continue
        with contextlib.suppress(OSError), _locked(path) as abandoned:
            if abandoned and path.name.startswith(prefix):
                shutil.rmtree(path)
        if path.exists():
            logger.warning(
                "%s is another run's unfinished output; remove it if that has ended",
                printable(str(path)),
            )


def restrict(path: Path, sources: Iterable[Path], mode: int | None = None) -> None:
    """Take away every permission that one of the sources does not give."""
    own = path.stat()
    mode = own.st_mode if mode is None else mode
    for source in map(Path.stat, sources):
        mode &= source.st_mode | ~0o777 | (0o700 if path.is_dir() else 0)
        if source.st_gid != own.st_gid:
            # Members of the new group were others before, and the old group's are others now.
            common = source.st_mode >> 3 & source.st_mode & 0o7
            mode &= ~0o077 | common << 3 | common
    path.chmod(stat.S_IMODE(mode))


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
        restrict(target, [source])
