"""The paths of one role, and nested input flattened into edits of them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torchkeel.roles._config_files.nodes import EMPTY, MAX_DEPTH, MAX_VALUES, Bare, Table
from torchkeel.roles._errors import Invalid, OverrideError
from torchkeel.roles._lazy import is_lazy
from torchkeel.roles._schedulers import sbatch_flags
from torchkeel.roles._values import kinds, macros
from torchkeel.roles._values.convert import convert, unfold
from torchkeel.roles._values.edits import Edit, Op
from torchkeel.roles._values.kinds import ANY, KeyPath, Kind, ListOf, MapOf, OneOf, Record, Scalar

TORCHRUN_FIELDS: dict[str, Kind] = {
    "nproc_per_node": OneOf((Scalar(int), kinds.TEXT)),
    "max_restarts": Scalar(int),
    "launcher": kinds.TEXT,
}
SETUP = ("slurm", "setup")


@dataclass
class _Slurm:
    """What `slurm` holds besides flags."""

    setup: list[str]


_SLURM = Record(_Slurm)


@dataclass(frozen=True, slots=True)
class Schema:
    name: str
    cls: type

    @property
    def fields(self) -> dict[str, Kind]:
        own = {k: v for k, v in kinds.fields_of(Record(self.cls)).items() if k != "overrides"}
        return {**TORCHRUN_FIELDS, "slurm": MapOf(sbatch_flags.VALUE), "pod": ANY, **own}

    def find(self, dotted: str) -> tuple[KeyPath, Kind]:
        head, dot, rest = dotted.partition(".")
        if head not in self.fields and (meant := self._meant(head)):
            raise Invalid(f"no field {head!r}; did you mean {meant!r}?")
        kind = self.fields[kinds.field_name(head, self.fields)]
        if head == "pod":
            kind = kinds.model_kind("V1Pod")
        path, kind = _descend((head,), kind, rest) if dot else ((head,), kind)
        return path, kind

    def _meant(self, name: str) -> str | None:
        """The field that a component's or torchrun's option of this name sets."""
        nested = {n.lower(): f"resource.{n}" for n in kinds.members(self.fields["resource"])}
        others = {"nnodes": "num_replicas", "j": "num_replicas", "h": "resource"}
        return (nested | others).get(name.lower().replace("gpus", "gpu").replace("cpus", "cpu"))


def _descend(path: KeyPath, kind: Kind, dotted: str) -> tuple[KeyPath, Kind]:
    if path == ("slurm",) and dotted.partition(".")[0] == "setup":
        kind = _SLURM
    elif path == ("slurm",):
        dotted = sbatch_flags.flag_name(dotted)
    elif path == ("pod",):
        dotted = _in_pod(kind, dotted)
    elif path == ("env",) and ("=" in dotted or "\0" in dotted):
        raise Invalid("expected a variable's name, without '='")
    further, kind = kinds.descend(kind, dotted)
    return path + further, kind


def _in_pod(pod: Kind, dotted: str) -> str:
    """`pod.tolerations` and `pod.labels` are short for paths in `spec` and `metadata`."""
    parts = kinds.members(pod)
    homes = {
        name: f"{part}." for part in ("metadata", "spec") for name in kinds.members(parts[part])
    }
    homes |= dict.fromkeys(parts, "")
    return homes[kinds.field_name(dotted.partition(".")[0], homes, model=True)] + dotted


def split_op(key: object) -> tuple[str, Op]:
    """A mapping's key: `~path` deletes and `path+` appends."""
    if isinstance(key, bool) or not isinstance(key, str | int):
        raise Invalid(f"expected text as a key, found {key!r}")
    text = str(key)
    if text.startswith("~"):
        return text[1:], Op.DELETE
    if text.endswith(("+", "+=")):
        return text.removesuffix("=")[:-1], Op.APPEND
    return text, Op.SET


def source_of(mapping: object, key: Any, source: str) -> str:
    """The source with the line of this key, if it names a line already."""
    file, found, _ = source.rpartition(", line ")
    return f"{file}{found}{mapping.lines[key]}" if found and isinstance(mapping, Table) else source


def flatten(schema: Schema, values: Mapping[Any, Any], source: str) -> list[Edit]:
    """The edits of a mapping whose keys are paths within the role."""
    return _entries(schema.name, (), schema.find, values, source)


def edits_at(schema: Schema, dotted: str, op: Op, value: Any, source: str) -> list[Edit]:
    try:
        path, kind = schema.find(dotted)
    except Invalid as fault:
        raise OverrideError(str(fault), role=schema.name, field=dotted, source=source) from None
    return expand(Edit(schema.name, path, kind, op, value, source))


def _entries(
    role: str,
    base: KeyPath,
    find: Callable[[str], tuple[KeyPath, Kind]],
    values: Mapping[Any, Any],
    source: str,
) -> list[Edit]:
    edits = []
    for key, value in values.items():
        where = source_of(values, key, source)
        try:
            dotted, op = split_op(key)
            path, kind = find(dotted)
        except Invalid as fault:
            field = kinds.dotted((*base, key))
            raise OverrideError(str(fault), role=role, field=field, source=where) from None
        edits += expand(Edit(role, path, kind, op, value, where))
    return edits


def expand(edit: Edit) -> list[Edit]:
    """Check and convert an edit's value. A mapping merges, so it becomes an edit for each key."""
    if edit.op is Op.DELETE:
        return [replace(edit, value=None)]
    with edit.blamed():
        if len(edit.path) > MAX_DEPTH:
            raise Invalid(f"nested more than {MAX_DEPTH} levels deep; flatten it")
        kind, value = kinds.solid(edit.kind), edit.value
        if edit.path == SETUP and isinstance(value, str | Bare) and not str(value).startswith("["):
            value = [value]  # one line, or a block of them
        if edit.op is Op.APPEND:
            if not isinstance(kind, ListOf) and kind != ANY:
                raise Invalid("expected a list to append to; set the value with = instead")
        elif is_empty(value) and isinstance(edit.kind, MapOf | Record):
            return []  # a section whose lines are all commented out
        elif isinstance(value := unfold(kind, value), Mapping) and _merges(kind, value):
            return _entries(
                edit.role, edit.path, lambda key: _descend(edit.path, kind, key), value, edit.source
            )
        if found := list(lazy_parts(value)):
            for part in found:
                _check_callable(part)
            return [replace(edit, value=value, lazy=True)]
        if edit.op is Op.APPEND and not isinstance(value, list | tuple):
            value = [value]
        value = convert(edit.kind, list(value) if edit.op is Op.APPEND else value)
        if edit.path[0] in ("slurm", "pod"):
            _refuse_macros(edit.path, value)
        if edit.path[0] == "slurm" and edit.path[:2] != SETUP:
            value = sbatch_flags.flag_value(str(edit.path[1]), value)
        return [replace(edit, value=value, lazy=False)]


def _refuse_macros(path: KeyPath, value: object) -> None:
    for macro in macros.BRACED.findall(str(value)):
        # TorchX's batch script expands the app's id in the command, where the set-up lines go.
        if path[:2] != SETUP or macro != "${app_id}":
            raise Invalid(
                f"{macro} is not expanded in {path[0]} values; leave it out, or set "
                f"env.NAME={macro} and let the job read that variable"
            )


def is_empty(value: object) -> bool:
    return isinstance(value, Bare) and value == EMPTY


def _merges(kind: Kind, value: Mapping[Any, Any]) -> bool:
    # A mount given with its type is a new mount.
    return isinstance(kind, MapOf | Record) or (bool(kinds.members(kind)) and "type" not in value)


def lazy_parts(value: Any) -> Iterator[Any]:
    stack = [(value, 0)]
    for _ in range(MAX_VALUES):
        if not stack:
            return
        value, depth = stack.pop()
        if depth > MAX_DEPTH:
            raise Invalid(f"nested more than {MAX_DEPTH} levels deep; flatten it")
        if isinstance(value, Mapping | list | tuple):
            items = value.values() if isinstance(value, Mapping) else value
            stack += [(item, depth + 1) for item in reversed(list(items))]
        elif is_lazy(value):
            yield value
    raise Invalid(f"more than {MAX_VALUES:,} values; use fewer")


def with_results(value: Any, result_of: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: with_results(each, result_of) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [with_results(each, result_of) for each in value]
    return result_of(value) if is_lazy(value) else value


def _check_callable(value: Any) -> None:
    if not callable(value) or inspect.isawaitable(value):
        return
    try:
        signature = inspect.signature(value, follow_wrapped=False)
    except (ValueError, TypeError):  # many built-ins have none
        return
    try:
        signature.bind()
    except TypeError as error:
        raise Invalid(f"expected a function of no arguments: {error}; use a lambda") from None
