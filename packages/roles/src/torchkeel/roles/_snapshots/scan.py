"""List the files of a directory that a snapshot ships."""

import hashlib
import itertools
import os
import stat
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchkeel.roles._errors import OverrideError, log, printable
from torchkeel.roles._snapshots.ignore import Rules
from torchkeel.roles._snapshots.repository import Repository, global_excludes, read_small, top_of
from torchkeel.roles._snapshots.store import IMPORT_HOOK, JOB_MARKER, STORE_MARKER

MAX_FILES = 1_000_000
MAX_DEPTH = 100

_DEFAULTS = Rules(
    b"""\
.git
.hg/
.svn/
__pycache__/
.venv/
.env
.env.*
!.env.example
!.env.sample
!.env.template
.envrc
.torchxslurmjobdirs
torchx-sbatch.sh
slurm-[0-9]*.out
slurm-[0-9]*.err
"""
)
_ENVIRONMENT = frozenset({"pyvenv.cfg", "conda-meta"})
_OURS = frozenset({STORE_MARKER, JOB_MARKER, "torchx-sbatch.sh"})
_MODULES = (".py", ".so", ".pyd")

# A listing's verdicts, a letter for each name: left out by our defaults, by a .torchxignore or by
# git, shipped, asked for by name in a .torchxignore, or a folder that git ignores but that holds
# tracked files.
_OUT, _EXCLUDED, _IGNORED, _IN, _ASKED, _TRACKED = "-xi+!t"
_LEFT_OUT = _OUT + _EXCLUDED + _IGNORED


@dataclass(frozen=True, slots=True)
class _Scope:
    """The rules in force in a folder, the deepest first. `key` changes whenever they do."""

    key: str
    git: tuple[Rules, ...] = ()
    torchx: tuple[Rules, ...] = ()
    repository: Repository | None = None
    tracked_only: bool = False


@dataclass
class Scan:
    """`files` and `links` by relative path. `verdicts` spare the next scan from matching rules."""

    root: Path
    known: dict[str, str]
    linked: tuple[str, ...] = ()
    folders: dict[str, os.stat_result] = field(default_factory=dict)
    files: dict[str, os.stat_result] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    verdicts: dict[str, str] = field(default_factory=dict)
    _guessed: bool = False
    _lost_modules: list[str] = field(default_factory=list)

    def run(self) -> None:
        scope = self._outer_scope()
        top = scope.repository.top if scope.repository else self.root
        above = "".join(f"{part}/" for part in self.root.relative_to(top).parts)
        rules = Rules(global_excludes(top), prepend=os.fsencode(above))
        scope = replace(scope, key=_digest(repr((scope.key, rules))), git=(*scope.git, rules))
        self._folder("", scope, asked=True, in_package=False)
        for path in self.linked:
            self._link_folder(path)
        if lost := sorted(self._lost_modules):
            more = f" and {len(lost) - 20} more" if len(lost) > 20 else ""
            self._warn(
                "",
                f"ignored, though inside a shipped package: {', '.join(lost[:20])}{more}; "
                f"if the job imports one, add a line such as '!/{lost[0]}' to .torchxignore",
            )
        if self._guessed:  # ask git again next time
            self.verdicts.clear()
        for path, target in self.links.items():
            inside = os.path.normpath(Path(path).parent / target)
            if not (
                Path(target).is_absolute()
                or inside in self.files
                or inside in self.folders
                or inside == "."
                or f"{inside}/".startswith(tuple(f"{link}/" for link in self.links))
            ):
                self._warn(path, f"links to {target}, which the snapshot does not hold")

    def _outer_scope(self) -> _Scope:
        """The rules that reach the directory from higher up in its repository."""
        top = top_of(self.root)
        if top is None:
            return _Scope("")
        repository = Repository(top, self.root)
        above = [parent for parent in self.root.parents if parent.is_relative_to(top)]
        sources = [(p / ".gitignore", p) for p in above] + [(repository.file("info/exclude"), top)]
        git = tuple(
            Rules(read_small(file), prepend=os.fsencode("".join(f"{p}/" for p in parts)))
            for file, home in sources
            for parts in [self.root.relative_to(home).parts]
        )
        for rules in git:
            # The user chose this directory, so rules that ignore it whole are not about it.
            own = replace(rules, prepend=rules.prepend.removesuffix(b"/"))
            if rules.prepend and (rule := own.match("", True)) and not rule.negated:
                git = ()
        return _Scope(_digest(repr((git, repository.state))), git, repository=repository)

    def _folder(self, prefix: str, scope: _Scope, *, asked: bool, in_package: bool) -> None:
        if prefix.count("/") > MAX_DEPTH:
            raise OverrideError(f"{self.root}: folders nest deeper than {MAX_DEPTH}; ignore them")
        with os.scandir(f"{self.root}/{prefix}") as listing:
            entries = {entry.name: entry for entry in listing}
        if prefix and not _OURS.isdisjoint(entries):
            return
        if not asked and not _ENVIRONMENT.isdisjoint(entries):
            return
        self.folders[prefix[:-1]] = os.stat(f"{self.root}/{prefix}")  # noqa: PTH116
        scope = self._deepened(scope, prefix, entries)
        in_package = in_package or "__init__.py" in entries
        for path in self.linked:
            if path.startswith(prefix):
                entries.pop(path.removeprefix(prefix), None)
        folders = [name for name, entry in entries.items() if entry.is_dir(follow_symlinks=False)]
        key = _digest(
            "\0".join((scope.key, str(scope.tracked_only), prefix, *entries, "", *folders))
        )
        is_folder = set(folders).__contains__
        verdicts = self.verdicts[key] = self.known.get(key) or "".join(
            self._judge(prefix + name, is_folder(name), scope) for name in entries
        )
        for (name, entry), verdict in zip(entries.items(), verdicts, strict=True):
            try:
                if verdict in _LEFT_OUT:
                    self._left_out(prefix + name, entry, verdict, in_package)
                elif is_folder(name):
                    only = verdict == _TRACKED
                    inner = (
                        scope if only == scope.tracked_only else replace(scope, tracked_only=only)
                    )
                    self._folder(
                        f"{prefix}{name}/", inner, asked=verdict == _ASKED, in_package=in_package
                    )
                elif stat.S_ISREG((info := entry.stat(follow_symlinks=False)).st_mode):
                    self.files[prefix + name] = info
                elif stat.S_ISLNK(info.st_mode):
                    self._link(prefix + name, asked=verdict == _ASKED)
            except FileNotFoundError:  # deleted since the listing, as editors' files are
                continue
        if len(self.files) > MAX_FILES:
            raise OverrideError(
                f"{self.root}: more than {MAX_FILES:,} files; list data in .torchxignore"
            )

    def _left_out(self, path: str, entry: os.DirEntry[str], verdict: str, in_package: bool) -> None:
        if verdict == _IGNORED and entry.is_symlink() and entry.is_dir():
            # git is told to ignore `data -> /scratch/data`, yet the job needs it.
            target = Path(os.path.realpath(entry.path))
            if not target.is_relative_to(self.root):
                self._link(path, asked=False)
        elif verdict != _OUT and in_package and _is_code(entry.path):
            self._lost_modules.append(path)

    def _deepened(self, scope: _Scope, prefix: str, entries: dict[str, os.DirEntry[str]]) -> _Scope:
        if prefix and ".git" in entries:  # a submodule or a clone, which tracks its own files
            inner = Repository(self.root / prefix, self.root / prefix, prefix)
            rules = Rules(read_small(inner.file("info/exclude")), strip=len(prefix))
            key = _digest(repr((scope.key, rules, inner.state)))
            scope = replace(scope, key=key, git=(rules, *scope.git), repository=inner)
        for name in (".gitignore", ".torchxignore"):
            if name in entries:
                rules = Rules(read_small(Path(entries[name].path)), strip=len(prefix))
                key = _digest(repr((scope.key, name, rules)))
                if name == ".gitignore":
                    scope = replace(scope, key=key, git=(rules, *scope.git))
                else:
                    scope = replace(scope, key=key, torchx=(rules, *scope.torchx))
        return scope

    def _judge(self, path: str, is_folder: bool, scope: _Scope) -> str:
        own = next(filter(None, (rules.match(path, is_folder) for rules in scope.torchx)), None)
        if path in (JOB_MARKER, IMPORT_HOOK):
            return _OUT
        if own and not own.negated:
            return _OUT if _DEFAULTS.match(path, is_folder) else _EXCLUDED
        if own and own.names:
            return _ASKED
        if (default := _DEFAULTS.match(path, is_folder)) and not default.negated:
            return _OUT
        git = next(filter(None, (rules.match(path, is_folder) for rules in scope.git)), None)
        if own or not (scope.tracked_only or (git and not git.negated)):
            return _IN
        tracked = scope.repository.tracked if scope.repository else set()
        if tracked is None:
            self._guessed = True
        if path not in (tracked or ()):
            return _IGNORED
        return _TRACKED if is_folder else _IN

    def _link(self, path: str, *, asked: bool) -> None:
        link = self.root / path
        target = Path(os.path.realpath(link))
        if target.is_symlink():
            self._warn(path, "is a loop of links, and is left out")
        elif target.is_relative_to(self.root):
            self.links[path] = os.path.relpath(target, link.parent)
        else:
            self.links[path] = str(target)
            if not asked and _leads_to_code(target):
                raise OverrideError(
                    f"{link}: links to code outside the package, at {target}, so later edits would "
                    f"reach the job; package a folder that holds both, accept that with "
                    f"--link {path}, or leave it out with a line '/{path}' in .torchxignore"
                )

    def _link_folder(self, path: str) -> None:
        if not (self.root / path).exists():
            raise OverrideError(f"link: expected a file or folder, found no {self.root / path}")
        if not path.startswith(tuple(f"{link}/" for link in self.links)):
            self.links[path] = os.path.realpath(self.root / path)

    def _warn(self, path: str, message: str) -> None:
        log.warning("%s", printable(f"{self.root / path}: {message}"))


def _leads_to_code(target: Path) -> bool:
    """A script, a project, or a folder of modules or packages."""
    try:
        with os.scandir(target) as listing:
            inner = [f"{entry.path}/__init__.py" for entry in itertools.islice(listing, 200)]
    except OSError:
        return target.name.endswith((*_MODULES, ".sh"))
    return _is_code(str(target)) or any(map(os.path.exists, [f"{target}/pyproject.toml", *inner]))


def _is_code(path: str) -> bool:
    """A module, or a folder with one near its top: it may as well hold a million samples."""
    if path.endswith(_MODULES):
        return True
    try:
        with os.scandir(path) as listing:
            return any(entry.name.endswith(_MODULES) for entry in itertools.islice(listing, 200))
    except OSError:
        return False


def _digest(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=16).hexdigest()
