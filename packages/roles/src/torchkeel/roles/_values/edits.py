"""One change to one path of a role, and how it is made."""

import contextlib
import dataclasses
import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchkeel.roles._errors import Invalid, OverrideError, suggest
from torchkeel.roles._values.convert import default_of
from torchkeel.roles._values.kinds import ANY, Key, KeyPath, Kind, Record, child, dotted, solid


class _Absent(enum.Enum):
    ABSENT = enum.auto()  # unlike `object()`, it survives a deep copy


ABSENT: Any = _Absent.ABSENT


class Op(enum.Enum):
    SET = "="
    APPEND = "+="
    DELETE = "~"


class NothingToDelete(Invalid):
    """No fault yet where a glob names other roles that do have the key."""


@dataclass(frozen=True, slots=True, eq=False)
class Edit:
    """`value` is of the path's `kind` (a list of items, for APPEND), unless it is still `lazy`."""

    role: str
    path: KeyPath
    kind: Kind
    op: Op
    value: Any
    source: str
    lazy: bool = False

    @property
    def name(self) -> str:
        """What the value is called, which tells whether it is a secret."""
        # Only TorchX's request has the name of the pod's variable that `env.2.value` sets.
        return "secret value" if self.path[-1] == "value" else str(self.path[-1])

    def error(self, message: str) -> OverrideError:
        return OverrideError(message, role=self.role, field=dotted(self.path), source=self.source)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Invalid as fault:
            file, found, _ = self.source.rpartition(", line ")
            source = f"{file}{found}{fault.line}" if found and fault.line else self.source
            raise dataclasses.replace(self, source=source).error(str(fault)) from None

    def within(self, other: "Edit") -> bool:
        return self.path[: len(other.path)] == other.path


def read(node: Any, path: KeyPath) -> Any:
    """The value at a path, or ABSENT."""
    for key in path:
        if isinstance(node, dict):
            node = node.get(key, ABSENT)
        elif isinstance(key, int):
            node = node[key] if isinstance(node, list) and -len(node) <= key < len(node) else ABSENT
        else:
            node = getattr(node, key, ABSENT)
    return node


def write(node: Any, kind: Kind, path: KeyPath, op: Op, value: Any) -> None:
    """Change `node`, which is of `kind`, in place."""
    key, rest = path[0], path[1:]
    kind, current = child(kind, key), read(node, (key,))
    if current is ABSENT and isinstance(key, int):
        raise Invalid(f"expected a position below {len(node)}, found {key}; += appends")
    if dataclasses.is_dataclass(node):
        names = [field.name for field in dataclasses.fields(node)]
        if key not in names:
            raise Invalid(f"a {type(node).__name__} has no {key!r}; {suggest(str(key), names)}")
    if op is Op.DELETE and (current is ABSENT or (rest and current is None)):
        known = map(str, node) if isinstance(node, dict) else ()
        raise NothingToDelete(f"no key {key!r} to delete; {suggest(str(key), known)}")
    if rest:
        if current is ABSENT or current is None:
            _put(node, key, current := _blank(kind, rest[0]))
        write(current, kind, rest, op, value)
    elif op is Op.DELETE:
        _delete(node, key)
    elif op is Op.APPEND:
        current = [] if current is ABSENT or current is None else current
        if not isinstance(current, list):
            raise Invalid("expected a list to append to; set the value with = instead")
        _put(node, key, current + value)
    else:
        _put(node, key, _merged(current, value) if kind == ANY else value)


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def _put(node: Any, key: Key, value: Any) -> None:
    if isinstance(node, dict | list):
        node[key] = value  # type: ignore[index]
    else:
        object.__setattr__(node, str(key), value)  # our own copy, though it may be frozen


def _delete(node: Any, key: Key) -> None:
    if isinstance(node, dict | list):
        del node[key]  # type: ignore[arg-type]
        return
    default = next(default_of(field) for field in dataclasses.fields(node) if field.name == key)
    if default is dataclasses.MISSING:
        raise Invalid("has no default to return to; set it with = instead")
    _put(node, key, default)


def _blank(kind: Kind, next_key: Key) -> Any:
    kind = solid(kind)
    if not isinstance(kind, Record) or kind.is_model:
        return [] if isinstance(next_key, int) else {}
    record: Any = object.__new__(kind.type)
    for field in dataclasses.fields(record):
        if (default := default_of(field)) is not dataclasses.MISSING:
            _put(record, field.name, default)
    return record
