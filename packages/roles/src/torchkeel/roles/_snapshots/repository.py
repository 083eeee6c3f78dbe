"""What a git repository says about the files in one of its folders."""

import functools
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from torchkeel.roles._errors import OverrideError, log, printable

_MAX_RULE_BYTES = 1 << 20


@dataclass(frozen=True)
class Repository:
    """The repository at `top`, seen from `folder`, which a snapshot calls `prefix`."""

    top: Path
    folder: Path
    prefix: str = ""

    def file(self, name: str) -> Path:
        """One of git's own files, such as `index`."""
        home = self.top / ".git"
        if home.is_file():  # a linked work tree or a submodule
            home = self.top / os.fsdecode(read_small(home)).removeprefix("gitdir:").strip()
        if name != "index" and (common := read_small(home / "commondir")):
            home /= os.fsdecode(common).strip()
        return home / name

    @property
    def state(self) -> tuple[int, ...]:
        """Changes whenever `tracked` may have."""
        index = self.file("index")
        return (info.st_ino, info.st_ctime_ns) if index.exists() and (info := index.stat()) else ()

    @functools.cached_property
    def tracked(self) -> set[str] | None:
        """What git tracks, and the folders above it. None if git cannot say."""
        if not self.state:
            return set()
        try:
            listed = subprocess.run(
                ["git", "-c", "core.fsmonitor=false", "ls-files", "-z"],
                cwd=self.folder,
                env={k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE")},
                capture_output=True,
                check=True,
                timeout=60,
            ).stdout
        except (OSError, subprocess.SubprocessError):
            problem = "could not ask git what it tracks, so .gitignore applies to every file"
            log.warning("%s: %s", printable(str(self.folder)), problem)
            return None
        tracked: set[str] = set()
        for path in os.fsdecode(listed).split("\0"):
            while path and self.prefix + path not in tracked:
                tracked.add(self.prefix + path)
                path = path.rpartition("/")[0]
        return tracked


def read_small(path: Path) -> bytes:
    """An ignore file or one of git's pointers, and nothing where there is none."""
    if not path.is_file():
        return b""
    if path.stat().st_size > _MAX_RULE_BYTES:
        raise OverrideError(f"{path}: larger than the limit of 1 MiB; use broader patterns")
    return path.read_bytes()
