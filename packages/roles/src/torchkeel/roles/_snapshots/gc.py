"""Bound the store's size."""

import os
import shutil
import time
from collections import Counter
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from torchkeel.roles._errors import OverrideError
from torchkeel.roles._snapshots.store import Store, opened, store_path

MAX_BYTES = 10 * 10**9
KEEP = 7 * 86400.0


@dataclass(frozen=True, slots=True)
class Collected:
    """What `gc` did.

    Attributes:
        removed: The digests of the snapshots that it removed.
        kept: The digests of the others.
        freed_bytes: The size of the contents that left the store.
        size_bytes: The size of those that remain, each counted once.
    """

    removed: tuple[str, ...]
    kept: tuple[str, ...]
    freed_bytes: int
    size_bytes: int


def gc(
    *,
    store: str | os.PathLike[str] | None = None,
    max_bytes: int = MAX_BYTES,
    keep: float = KEEP,
    dryrun: bool = False,
) -> Collected:
    """Remove the least recently used snapshots until the store holds at most `max_bytes`.

    Snapshots used in the last `keep` seconds stay, even if the store then remains larger. A job
    submitted with `package` has its own folder, which `gc` never touches.

    Examples:
        >>> from pathlib import Path
        >>> Path("code").mkdir()
        >>> _ = Path("code/train.py").write_text("print('v1')")
        >>> first = roles.snapshot("code", store="store")
        >>> roles.gc(store="store").removed  # It was used within the last seven days.
        ()
        >>> roles.gc(store="store", max_bytes=0, keep=0).removed == (first.digest,)
        True
    """
    for name, unit, limit in (("max_bytes", "bytes", max_bytes), ("keep", "seconds", keep)):
        if not isinstance(limit, Real) or not float(limit) >= 0:
            raise OverrideError(f"{name}: expected {unit}, 0 or more, found {limit!r:.100}")
    root = store_path(store)
    if _is_unused(root):
        return Collected((), (), 0, 0)
    with opened(root) as locked:
        trees = {tree.name: _sizes(tree) for tree in (root / "trees").iterdir()}
        users = Counter(inode for sizes in trees.values() for inode in sizes)
        sizes = {inode: size for each in trees.values() for inode, size in each.items()}
        size = sum(sizes.values())
        before = sum((_sizes(root / "objects") | sizes).values())
        removed = []
        for used, name in sorted((_last_use(locked, name), name) for name in trees):
            if (size <= max_bytes and max_bytes) or time.time() - used < keep:
                break
            removed.append(name)
            users.subtract(iter(trees[name]))
            size -= sum(each for inode, each in trees[name].items() if not users[inode])
        if not dryrun:
            _remove(locked, removed, users)
        kept = tuple(sorted(set(trees) - set(removed)))
        return Collected(tuple(removed), kept, before - size, size)


def _is_unused(root: Path) -> bool:
    try:
        return not any(root.iterdir())
    except OSError as error:  # `opened` explains any other
        return isinstance(error, FileNotFoundError)


def _remove(store: Store, names: list[str], users: Counter[int]) -> None:
    for name in names:
        # Out of sight first, so that a kill leaves no half of a tree under its digest.
        doomed = (store.root / "trees" / name).rename(store.root / "work" / name)
        (store.root / "used" / name).unlink(missing_ok=True)
        shutil.rmtree(doomed, ignore_errors=True)
    for path in (store.root / "objects").iterdir():
        if not users[path.lstat().st_ino]:
            path.unlink()
    uses = [path.stat().st_mtime for path in (store.root / "used").iterdir()]
    for path in (store.root / "index").iterdir():
        if not uses or path.stat().st_mtime < min(uses) - KEEP:
            path.unlink()


def _sizes(tree: Path) -> dict[int, int]:
    infos = (os.lstat(f"{folder}/{name}") for folder, _, names in os.walk(tree) for name in names)
    return {info.st_ino: info.st_size for info in infos}


def _last_use(store: Store, name: str) -> float:
    stamp = store.root / "used" / name
    return (stamp if stamp.exists() else store.root / "trees" / name).lstat().st_mtime
