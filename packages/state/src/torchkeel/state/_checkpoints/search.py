"""From paths to the loaders that they hold, each with its states by rank."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchkeel.state._checkpoints import naming, skim, trees
from torchkeel.state._checkpoints.dcp import METADATA, Distributed, read_distributed
from torchkeel.state._checkpoints.files import (
    File,
    checked_path,
    is_cut_short,
    may_hold_state,
    read_file,
    reading,
    unreadable,
)
from torchkeel.state._checkpoints.naming import Pattern
from torchkeel.state._checkpoints.trees import KeyPath
from torchkeel.state._errors import StateError, out_of_memory
from torchkeel.state._schema.loader import grain_error
from torchkeel.state._values import brief, collector_paused

StrPath = str | os.PathLike[str]
Progress = Callable[[str, int, int], object]
Document = File | Distributed
Groups = dict[Pattern, list[tuple[str, str]]]
MAX_FOLDER_DEPTH = 3
POSITION_PREFIX = "torchkeel_position_"
"""The files of `attach`, which it alone deals to other ranks."""
_CHECKPOINT_SUFFIXES = {".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle"}


@dataclass(frozen=True, slots=True)
class Member:
    """One saved state. `digits` is its rank as the name spells it, or empty."""

    document: Document
    digits: str
    state: Any
    pickled: bool
    place: str
    path: KeyPath


@dataclass(frozen=True, slots=True)
class Loader:
    """One loader's states. The rank is in the files' names, in a last key, or nowhere."""

    files: Pattern
    path: KeyPath
    last_key: Pattern | type[int] | None
    members: list[Member] = field(default_factory=list, compare=False)

    @property
    def key(self) -> str:
        inner = trees.dotted(self.path)
        name = str(self.files).removesuffix(METADATA).rstrip("/")
        return f"{name}:{inner}" if name and inner else name or inner

    @property
    def width(self) -> int:
        return naming.width(member.digits for member in self.members)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    root: Path
    is_folder: bool
    """A whole folder was given, so all else in it belongs to the checkpoint too."""
    loaders: list[Loader]
    counts: dict[Pattern, int]
    """How many ranks each pattern has at least, going by its files, with or without a state."""


@dataclass(frozen=True, slots=True)
class _Reading:
    trust: bool
    whole: bool
    progress: Progress | None
    stateless: list[Document] = field(default_factory=list)


def search(
    paths: Sequence[StrPath], trust: bool, progress: Progress | None = None, *, whole: bool = False
) -> Checkpoint:
    """Only the loaders' states are built, unless the files are wanted `whole`, for writing."""
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise StateError(f"expected paths of files or of a folder, found {brief(paths)}")
    try:
        # Not `resolve`: links keep their names.
        given = [Path(os.path.abspath(checked_path("path", path))) for path in paths]  # noqa: PTH100
        with collector_paused():  # It would walk all the files' objects again and again.
            return _search(given, _Reading(trust, whole, progress))
    except OSError as error:  # Even `is_dir` raises, below a folder that is closed to us.
        raise unreadable(error, error.filename or paths[0]) from None
    except MemoryError:
        raise out_of_memory("read it", paths[0]) from None


def _search(given: list[Path], how: _Reading) -> Checkpoint:
    if len(given) == 1 and given[0].name == METADATA:
        given = [given[0].parent]
    if len(given) == 1 and given[0].is_dir():
        for groups in _levels(root := given[0]):
            if loaders := _read(root, groups, how, required=False):
                return Checkpoint(root, True, loaders, {p: len(g) for p, g in groups.items()})
        raise _nothing_in(root, how.stateless)
    root = Path(os.path.commonpath([path.parent for path in given]))
    groups = _listed(given, root)
    loaders = _read(root, groups, how, required=True)
    return Checkpoint(root, False, loaders, {p: _count(root, p, g) for p, g in groups.items()})


def _read(root: Path, groups: Groups, how: _Reading, required: bool) -> list[Loader]:
    loaders: dict[Loader, Loader] = {}
    names = [(pattern, *entry) for pattern, entries in groups.items() for entry in entries]
    for done, (pattern, name, digits) in enumerate(names):
        path = root / name
        document: Document
        if path.name == METADATA:
            document = read_distributed(path, how.trust)
        else:
            document = read_file(path, how.trust, how.whole)
        with reading(path):
            found = list(_members(document, pattern, digits, how.trust))
        if not found:
            if required:
                raise _nothing_in(path, [document])
            how.stateless.append(document)
        for loader, member in found:
            loaders.setdefault(loader, loader).members.append(member)
        if how.progress:
            how.progress("reading", done + 1, len(names))
    return list(loaders.values())


def _nothing_in(path: Path, read: Sequence[Document] = ()) -> StateError:
    for document in read:
        distributed = isinstance(document, Distributed) and document.holds_grain_state
        if distributed or trees.holds_grain_state(document.tree):
            return grain_error(str(path))
    return StateError(
        "no loader state was found",
        "pass the checkpoint that holds a StatefulDataLoader's state_dict(). The checkpoints of "
        "Trainer, Lightning and Accelerate are resumed with attach(trainer) alone",
        str(path),
    )


def _listed(given: list[Path], root: Path) -> Groups:
    """Named files, and those with a state in named folders."""
    names = []
    for path in given:
        with reading(path):
            if path.is_dir():
                inside = sorted(filter(may_hold_state, filter(Path.is_file, path.iterdir())))
                if not inside:
                    raise _nothing_in(path)
            else:
                inside = [path]
                path.stat()
        names += [file.relative_to(root).as_posix() for file in inside]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise StateError("the file is given twice", "pass each rank's once", str(root / twice))
    return naming.by_pattern(names)


def _count(root: Path, pattern: Pattern, entries: list[tuple[str, str]]) -> int:
    """Leaving out a rank whose file lies beside the named ones is almost surely a mistake."""
    if pattern.after is None:
        return 1
    digits = [each for _, each in entries]
    following = max(map(int, digits)) + 1
    return following + (root / pattern.name(following, naming.width(digits))).exists()


def _levels(root: Path) -> Iterator[Groups]:
    """The files that may hold a state, level by level from the top."""
    level, unread = [root], []
    for _ in range(MAX_FOLDER_DEPTH + 1):
        with reading(root):
            entries = sorted(entry for folder in level for entry in folder.iterdir())
        entries = [e for e in entries if e.name == METADATA or not e.name.startswith(".")]
        entries = [e for e in entries if not e.name.startswith(POSITION_PREFIX)]
        files = [e.relative_to(root).as_posix() for e in entries if not e.is_dir()]
        groups = naming.by_pattern(name for name in files if not name.endswith(".distcp"))
        # All files of a pattern are read if one has a state, so that no damaged rank is missed.
        yield {
            pattern: members
            for pattern, members in groups.items()
            if any(_is_candidate(root / name) for name, _ in members)
        }
        unread += [name for name in files if Path(name).suffix.lower() in _CHECKPOINT_SUFFIXES]
        level = [entry for entry in entries if entry.is_dir()]
    yield naming.by_pattern(unread[:16])  # Reading these shows what is wrong with them.


def _is_candidate(path: Path) -> bool:
    if not path.is_file():
        return False
    # Passing over a truncated file would put another loader, or an older copy, in its place.
    damaged = path.suffix.lower() in _CHECKPOINT_SUFFIXES and is_cut_short(path)
    return damaged or path.name == METADATA or may_hold_state(path)


def _members(
    document: Document, files: Pattern, digits: str, trust: bool
) -> Iterator[tuple[Loader, Member]]:
    if not trees.is_searchable(document.tree):
        return
    name = str(document.path.parent if isinstance(document, Distributed) else document.path)
    for path, state, pickled in trees.find_states(document.tree, name, trust):
        if isinstance(document, File) and document.skimmed and not pickled:
            state = skim.build(state, document.path)
        place = f"{name}[{trees.dotted(path)}]" if path else name
        loader, rank = Loader(files, path, None), digits
        if path and (named := naming.named_rank(str(path[-1]))):
            loader, rank = Loader(files, path[:-1], named[0]), named[1]
        elif path and not digits and _lists_ranks(path):
            loader, rank = Loader(files, path[:-1], int), str(path[-1])
        yield loader, Member(document, rank, state, pickled, place, path)


def _lists_ranks(path: KeyPath) -> bool:
    """A list of states is one that was gathered from the ranks, except for Lightning's loaders."""
    return type(path[-1]) is int and path[-2:-1] != ("combined_loader",)


def choose(checkpoint: Checkpoint, key: str | None) -> Loader:
    """The loader that `key` names: by its whole key, its path, or any run of their parts."""
    loaders = checkpoint.loaders
    if key is not None:
        wanted = _words(key)
        for matches in (
            lambda loader: loader.key == key,
            lambda loader: _words(trees.dotted(loader.path)) == wanted,
            lambda loader: _words(_stem(loader.files)) == wanted,
            lambda loader: wanted in _words(f"{_stem(loader.files)}.{trees.dotted(loader.path)}"),
            lambda loader: f" {key} " in re.sub(r"[\W_]+", " ", f" {loader.key} "),
        ):
            if loaders := list(filter(matches, checkpoint.loaders)):
                break
    if len(loaders) == 1:
        return loaders[0]
    keys = [repr(loader.key) for loader in loaders or checkpoint.loaders]
    problem = f"it holds {len(loaders)} loaders" if loaders else f"no loader is called {key!r}"
    listed = ", ".join(keys[:20]) + (", ..." if len(keys) > 20 else "")
    raise StateError(problem, f"pass `key` as one of {listed}", str(checkpoint.root))


def _words(text: str) -> str:
    return re.sub(r"[./:\[\]]+", " ", f".{text}.")


def _stem(files: Pattern) -> str:
    """`train` for train_dp_rank_*.pt, and for train.pt."""
    if files.after is None:
        return str(Path(files.before).with_suffix("")).removesuffix(METADATA)
    return re.sub(r"(?i)[_\-.]*((dp[_-]?)?rank)?[_\-=. ]?$", "", files.before)
