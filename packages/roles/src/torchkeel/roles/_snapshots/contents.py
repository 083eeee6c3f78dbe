"""What a snapshot holds, and where it came from."""

import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from torchkeel.roles._snapshots.access import Access


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a snapshot came from."""

    # Its directory and, if that is a job folder, the directories which that was made from.
    sources: tuple[Path, ...]
    access: Access
    git_commit: str | None

    @property
    def source(self) -> Path:
        return self.sources[0]


@dataclass(frozen=True)
class Contents:
    origin: Origin
    files: Mapping[str, str]
    links: Mapping[str, str]

    def inside(self, path: str) -> str | None:
        """An absolute path as the snapshot would call it, if it leads into the live directory."""
        if not path.startswith("/") or len(path) > 4096:
            return None
        real = Path(os.path.realpath(path))
        found = (real.relative_to(top) for top in self.origin.sources if real.is_relative_to(top))
        return next(map(str, found), None)

    def holds(self, path: str) -> bool:
        """Whether this is a shipped file or folder, or lies behind a shipped link."""
        behind_link = f"{path}/".startswith(tuple(f"{link}/" for link in self.links))
        return path in self.files or behind_link or path in self._folders

    @functools.cached_property
    def _folders(self) -> set[str]:
        return {".", *folders_of(self.files, self.links)}


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A read-only copy of a directory. As a layer, it runs every role in that copy.

    Attributes:
        path: A folder in the store that holds the shipped files and nothing else.
        digest: A SHA-256 over their paths, contents and modes, and the targets of links.
    """

    path: Path
    digest: str
    _contents: Contents = field(repr=False, compare=False)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # TorchX copies a role for each replica


def digest_of(files: Mapping[str, str], links: Mapping[str, str]) -> str:
    lines = [f"{path}\0{name}" for path, name in files.items()]
    lines += [f"{path}\0->{target}" for path, target in links.items()]
    return hashlib.sha256(os.fsencode("\0".join(sorted(lines)))).hexdigest()


def folders_of(*paths: Iterable[str]) -> set[str]:
    folders = set()
    for folder in {path.rpartition("/")[0] for each in paths for path in each}:
        while folder and folder not in folders:
            folders.add(folder)
            folder = folder.rpartition("/")[0]
    return folders
