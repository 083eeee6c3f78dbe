"""Read layers, and assign their edits to the roles that they name."""

import copy
import fnmatch
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from torchkeel.roles._config_files import READERS, read_file
from torchkeel.roles._config_files.nodes import Table
from torchkeel.roles._errors import Invalid, OverrideError, nearest
from torchkeel.roles._overrides.schema import (
    Schema,
    edits_at,
    flatten,
    is_empty,
    source_of,
    split_op,
)
from torchkeel.roles._snapshots.build import link_paths
from torchkeel.roles._snapshots.contents import Snapshot
from torchkeel.roles._snapshots.store import store_path, user_path
from torchkeel.roles._values.edits import Edit, Op


@dataclass(frozen=True, slots=True)
class Package:
    directory: Path
    store: Path
    link: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Assignment:
    """An assignment that knows where it was typed, such as `--set 2`."""

    text: str
    source: str


Layer: TypeAlias = str | Mapping[str, Any] | os.PathLike[str] | Package | Snapshot | Assignment
"""An assignment, a mapping from roles to values, its file's path, a `package` or a `Snapshot`."""

# What one entry of a layer asks: the edits, by the position of each role that it matched.
Entry = dict[int, list[Edit]]


def package(
    directory: str | os.PathLike[str],
    *,
    store: str | os.PathLike[str] | None = None,
    link: Iterable[str | os.PathLike[str]] = (),
) -> Package:
    """Return a layer that makes every role run from a snapshot of `directory`.

    Each job gets its own working directory with the snapshot's files. Later edits and `gc` do
    not affect a queued job, and its output stays out of the store.

    The directory is read each time the layer is applied. To run many jobs on one version of the
    code, use a `Snapshot` as the layer instead. The arguments are those of `snapshot`.

    Examples:
        >>> from pathlib import Path
        >>> Path("code").mkdir()
        >>> _ = Path("code/train.py").write_text("print('v1')")
        >>> from torchx import specs
        >>> app = specs.AppDef("job", [specs.Role("train", image="base", entrypoint="true")])
        >>> packaged = roles.apply(app, roles.package("code", store="store"))
        >>> [(tree / "train.py").read_text() for tree in Path("store/trees").iterdir()]
        ["print('v1')"]
    """
    return Package(
        user_path("directory", directory).absolute(), store_path(store), link_paths(link)
    )


def entries(layer: object, number: int, roles: Sequence[Schema]) -> Iterator[Entry]:
    source = f"layer {number}"
    if isinstance(layer, str):
        yield _assignment(layer, source, roles)
    elif isinstance(layer, Assignment):
        yield _assignment(layer.text, layer.source, roles)
    elif isinstance(layer, Mapping):
        yield from _mapping(layer, "", source, roles)
    elif isinstance(layer, os.PathLike):
        content = read_file(Path(layer))
        source = f"{Path(layer)}, line 1" if isinstance(content, Table) else str(Path(layer))
        used = copy.copy(content)
        for key in content:
            # As in Compose files, such a key is a place for anchors, unless it names a role.
            if key.startswith("x-") and not _names_role(split_op(key)[0], roles):
                del used[key]
        yield from map(_without_repeats, _mapping(used, "", source, roles))
    else:
        remedy = "; unpack it with *" if isinstance(layer, list | tuple) else ""
        raise OverrideError(
            "expected an assignment, a mapping, a Path, package(...) or a Snapshot, "
            f"found {type(layer).__name__}{remedy}",
            source=source,
        )


def _names_role(key: str, roles: Sequence[Schema]) -> bool:
    head = key.partition(".")[0]
    return bool(_matching(head, roles)) or any(role.name.startswith(f"{head}.") for role in roles)


def _without_repeats(entry: Entry) -> Entry:
    """`env.A` beside `env: {A: ...}` is a duplicate key that no file format can see."""
    for edits in entry.values():
        first: dict[object, Edit] = {}
        for edit in edits:
            if edit.op is Op.SET and (earlier := first.setdefault(edit.path, edit)) is not edit:
                _, found, line = earlier.source.rpartition(", line ")
                first_on = f", first on line {line}" if found else ""
                raise edit.error(f"duplicate key{first_on}; keep one of them")
    return entry


def _assignment(text: str, source: str, roles: Sequence[Schema]) -> Entry:
    target, equals, value = text.partition("=")
    if target.startswith("~"):
        if equals:
            raise OverrideError(f"expected no value after {target!r}, which deletes", source=source)
        return _targeted(target[1:], Op.DELETE, None, source, roles)
    if not equals:
        is_file = text.lower().endswith(tuple(READERS))
        remedy = "; give a file as a Path, or with -f" if is_file else ""
        found = text.split(maxsplit=1)[0][:200] if text.strip() else text
        raise OverrideError(f"expected ROLE.PATH=VALUE, found {found!r}{remedy}", source=source)
    op = Op.APPEND if target.endswith("+") else Op.SET
    target = target.removesuffix("+")
    if target != target.strip():
        raise OverrideError(f"expected no space around {target.strip()!r}", source=source)
    return _targeted(target, op, value, source, roles)


def _mapping(
    layer: Mapping[Any, Any], prefix: str, source: str, roles: Sequence[Schema]
) -> Iterator[Entry]:
    for key, value in layer.items():
        where = source_of(layer, key, source)
        try:
            target, op = split_op(key)
        except Invalid as fault:
            raise OverrideError(str(fault), source=where) from None
        target = prefix + target
        value = {} if op is Op.SET and is_empty(value) and _matching(target, roles) else value
        nested = op is Op.SET and isinstance(value, Mapping)
        if nested and (matched := _matching(target, roles)):
            yield {index: flatten(roles[index], value, where) for index in matched}
        elif nested and any(role.name.startswith(f"{target}.") for role in roles):
            # TOML reads [my.role] as two tables.
            yield from _mapping(value, f"{target}.", where, roles)
        else:
            yield _targeted(target, op, value, where, roles)


def _matching(pattern: str, roles: Sequence[Schema]) -> list[int]:
    exact = [index for index, role in enumerate(roles) if role.name == pattern]
    return exact or [i for i, role in enumerate(roles) if fnmatch.fnmatchcase(role.name, pattern)]


def _targeted(target: str, op: Op, value: Any, source: str, roles: Sequence[Schema]) -> Entry:
    """Split ROLE.PATH. A role's name may hold dots, so try each against the app's roles."""
    names = [role.name for role in roles]
    dots = [at for at, char in enumerate(target[:1000]) if char == "."]
    splits = [(at, found) for at in dots if (found := _matching(target[:at], roles))]
    if not splits:
        if _matching(target, roles):
            problem = f"expected a field after {target!r}, or a mapping of its fields"
            raise OverrideError(problem, source=source)
        guesses = [target.partition(".")[0], *(target[:at] for at in dots[1:5]), target]
        close = next(filter(None, (nearest(guess, names) for guess in guesses)), None)
        remedy = f"did you mean {close[0]!r}? " if close else ""
        if not close and roles and guesses[0] in roles[0].fields:
            remedy = "put a role or '*' before the field; "
        listed = ", ".join(map(repr, names)) or "none"
        problem = f"no role matches {guesses[0]!r}; {remedy}the app's roles: {listed}"
        raise OverrideError(problem, source=source)

    def rank(split: tuple[int, list[int]]) -> tuple[bool, int]:
        at, found = split
        is_field = target[at + 1 :].partition(".")[0] in roles[found[0]].fields
        return is_field, at if target[:at] in names else -at

    at, found = max(splits, key=rank)
    return {index: edits_at(roles[index], target[at + 1 :], op, value, source) for index in found}
