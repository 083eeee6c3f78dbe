"""What a git repository says about the files in one of its folders."""

import contextlib
import functools
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from torchkeel.roles._errors import OverrideError, log, printable

_MAX_RULE_BYTES = 1 << 20
_MAY_SET_EXCLUDES = re.compile(rb"excludesfile|\[include|worktreeconfig", re.IGNORECASE)
_SETS_EXCLUDES = re.compile(rb'(?im)^(?:\[core\])?[ \t]*excludesfile[ \t]*=[ \t]*"?([^"#;\n]+)')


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
        if name not in ("index", "HEAD") and (common := read_small(home / "commondir")):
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
            listed = _git(self.folder, "ls-files", "-z")
        except (OSError, subprocess.SubprocessError):
            problem = "could not ask git what it tracks, so .gitignore applies to every file"
            log.warning("%s: %s", printable(str(self.folder)), problem)
            return None
        tracked: set[str] = set()
        for path in listed.split("\0"):
            while path and self.prefix + path not in tracked:
                tracked.add(self.prefix + path)
                path = path.rpartition("/")[0]
        return tracked


def global_excludes(top: Path) -> bytes:
    """The user's own ignore rules, which often name keys."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "git")
    file, own = settings / "ignore", Repository(top, top).file("config")
    # Starting git costs a twentieth of a whole snapshot, so only where it may have an answer.
    configs = (Path("/etc/gitconfig"), settings / "config", home / ".gitconfig", own)
    text = b"\n".join(path.read_bytes() for path in configs if os.access(path, os.R_OK))
    if _MAY_SET_EXCLUDES.search(text) or any(name.startswith("GIT_CONFIG") for name in os.environ):
        try:
            file = top / _git(top, "config", "--path", "--get", "core.excludesFile").rstrip("\n")
        except (OSError, subprocess.SubprocessError) as error:
            is_unset = getattr(error, "returncode", None) == 1
            # Without git, or under a limit on processes, the keys must still stay at home.
            for name in () if is_unset else _SETS_EXCLUDES.findall(text):
                file = top / os.path.expanduser(os.fsdecode(name).strip())  # noqa: PTH111
    return read_small(file) if os.access(file, os.R_OK) else b""


def commit_of(folder: Path) -> str | None:
    top = top_of(folder)
    if top is None:
        return None
    with contextlib.suppress(OSError, ValueError):
        repository = Repository(top, folder)
        head = repository.file("HEAD").read_text().strip()
        if head.startswith("ref: "):
            head = repository.file(head.removeprefix("ref: ")).read_text().strip()
        if re.fullmatch(r"[0-9a-f]{40,64}", head):
            return head
    with contextlib.suppress(OSError, subprocess.SubprocessError):  # its references are packed
        return _git(folder, "rev-parse", "--verify", "HEAD").strip()
    return None


def top_of(folder: Path) -> Path | None:
    return next((p for p in (folder, *folder.parents) if (p / ".git").exists()), None)


def _git(folder: Path, *args: str) -> str:
    done = subprocess.run(
        ["git", "-c", "core.fsmonitor=false", *args],
        cwd=folder,
        env={k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE")},
        capture_output=True,
        check=True,
        timeout=60,
    )
    return os.fsdecode(done.stdout)


def read_small(path: Path) -> bytes:
    """An ignore file or one of git's pointers, and nothing where there is none."""
    if not path.is_file():
        return b""
    if path.stat().st_size > _MAX_RULE_BYTES:
        raise OverrideError(f"{path}: larger than the limit of 1 MiB; use broader patterns")
    content = path.read_bytes()
    if b"\0" in content:  # as in UTF-16, of which git would match no line
        raise OverrideError(f"{path}: expected UTF-8 text; save the file as UTF-8")
    return content
