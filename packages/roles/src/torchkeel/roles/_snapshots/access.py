"""Who may read a project, so that its copy in a job folder admits nobody more.

Files keep their modes, but a file is also private if a folder above it is, up to the root of the
file system. The store needs none of this: its folders admit the owner alone.
"""

import os
import stat
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Access:
    # By relative path. That of "" also stands for the folders above the project.
    folder_modes: Mapping[str, int]
    # The groups that may read something that others may not.
    groups: tuple[int, ...]

    def top_mode(self, groups_of_copies: set[int]) -> int:
        """The job folder's mode. If the copies belong to another group, only the owner enters."""
        if self.groups and len({*self.groups, *groups_of_copies}) > 1:
            return stat.S_IRWXU
        return self.folder_modes[""]


def access_of(
    source: Path, folders: Mapping[str, os.stat_result], files: Iterable[os.stat_result]
) -> Access:
    modes = {path: info.st_mode & 0o777 | stat.S_IRWXU for path, info in folders.items()}
    groups = {
        info.st_gid
        for infos in (folders.values(), files)
        for info in infos
        if info.st_mode >> 3 & ~info.st_mode & 0o5
    }
    for info in (parent.stat() for parent in source.parents):
        if not info.st_mode & stat.S_IXOTH:
            modes[""] &= ~stat.S_IRWXO
            if info.st_mode & stat.S_IXGRP:
                groups.add(info.st_gid)
            else:
                modes[""] &= ~stat.S_IRWXG
    closed = (parent for parent in source.parents if not parent.stat().st_mode & stat.S_IXOTH)
    if any(map(_has_acl, [*map(str, closed), *(f"{source}/{path}" for path in folders)])):
        modes[""] = stat.S_IRWXU  # With a list, the mode no longer tells who may read.
    return Access(modes, tuple(sorted(groups)))


def _has_acl(folder: str) -> bool:
    try:
        return "system.posix_acl_access" in os.listxattr(folder)
    except (OSError, AttributeError):  # not on this file system, or not on Linux
        return False
