"""What the last snapshot of a directory learned, so that the next need not read unchanged files.

Both sides go by ctime, which no program can set back. A source file is unchanged while its stat is;
a stored file is intact while its inode has not changed since `sealed`. Nothing is flushed to the
disk, and a power loss can empty a file without touching its inode, so a boot ends that trust.
"""

import contextlib
import hashlib
import io
import json
import os
import stat
import time
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from torchkeel.roles._snapshots.store import Store

_VERSION = b"3"


def object_name(sha256: str, mode: int) -> str:
    return f"{sha256}-{mode & 0o555 | 0o400:o}"


def mode_of(name: str) -> int:
    return int(name[-3:], 8)


def signature(info: os.stat_result) -> str:
    return f"{info.st_ino} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns} {info.st_mode}"


def name_by_content(path: str) -> str:
    with io.FileIO(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
        sha256 = hashlib.sha256()
        while chunk := file.read(1 << 18):
            sha256.update(chunk)
        return object_name(sha256.hexdigest(), os.fstat(file.fileno()).st_mode)


def boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:  # a needless change only costs a check of the stored files
        return str((time.time() - time.monotonic()) // 60)


@dataclass
class Index:
    verdicts: dict[str, str] = field(default_factory=dict)
    # From a source file's signature to its object's name.
    sources: dict[str, str] = field(default_factory=dict)
    # From an object's name to the inode and size that held it at `sealed`.
    stored: dict[str, list[int]] = field(default_factory=dict)
    sealed: int = 0
    boot: str = field(default_factory=boot_id)

    @classmethod
    def load(cls, store: Store, source: Path) -> Self:
        """The saved index, or an empty one in place of one that is missing, damaged or newer."""
        try:
            head, _, body = _path(store, source).read_bytes().partition(b"\n")
        except FileNotFoundError:
            return cls()
        index = cls(**json.loads(body)) if head == _header(body) else cls()
        return index if index.boot == boot_id() else cls(index.verdicts, index.sources)

    def save(self, store: Store, source: Path) -> None:
        body = json.dumps(vars(self), separators=(",", ":")).encode()
        draft = store.root / "work" / "index"
        draft.write_bytes(_header(body) + b"\n" + body)
        draft.replace(_path(store, source))

    def vouches(self, name: str, info: os.stat_result) -> bool:
        return info.st_ctime_ns < self.sealed and self.stored.get(name) == [
            info.st_ino,
            info.st_size,
        ]


class Inspection:
    """Checks stored files against their names, reading those that the index cannot vouch for."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self.intact: dict[str, list[int]] = {}
        self.had_to_read = False

    def file(self, path: str, name: str) -> bool:
        try:
            info = os.lstat(path)
        except FileNotFoundError:
            return False
        return self._matches(path, name, info)

    def _matches(self, path: str, name: str, info: os.stat_result) -> bool:
        if not self._index.vouches(name, info):
            if info.st_mode != stat.S_IFREG | mode_of(name):
                return False
            # Our own links move the ctime of a content that the tree holds twice.
            if self.intact.get(name) != [info.st_ino, info.st_size]:
                self.had_to_read = True
                if name_by_content(path) != name:
                    return False
        self.intact[name] = [info.st_ino, info.st_size]
        return True

    def tree(self, root: Path, files: Mapping[str, str], links: Mapping[str, str]) -> bool:
        """Whether the folder holds exactly these files and links."""
        if not root.is_dir():
            return False
        folders, seen, top = [""], 0, str(root)
        while folders:
            prefix = folders.pop()
            with _listed(f"{root}/{prefix}") as entries:
                if prefix and not entries:
                    return False
                for entry in entries:
                    path = prefix + entry.name
                    if name := files.get(path):
                        info = entry.stat(follow_symlinks=False)
                        if not self._matches(f"{top}/{path}", name, info):
                            return False
                    elif entry.is_dir(follow_symlinks=False):
                        folders.append(f"{path}/")
                        continue
                    elif not entry.is_symlink() or str((root / path).readlink()) != links.get(path):
                        return False
                    seen += 1
        return seen == len(files) + len(links)


@contextlib.contextmanager
def _listed(folder: str) -> Iterator[list[os.DirEntry[str]]]:
    """Entries whose `stat` starts from the open folder, and does not walk the whole path again."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with os.scandir(descriptor) as listing:
            yield list(listing)
    finally:
        os.close(descriptor)


def _header(body: bytes) -> bytes:
    return b"%s %d" % (_VERSION, zlib.crc32(body))


def _path(store: Store, source: Path) -> Path:
    return store.root / "index" / hashlib.sha256(os.fsencode(source)).hexdigest()[:32]
