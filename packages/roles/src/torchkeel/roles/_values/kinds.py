"""The type of every field, read from the installed TorchX's and Kubernetes client's classes."""

import collections.abc
import dataclasses
import functools
import re
import types
import typing
from dataclasses import dataclass
from typing import Any

from torchkeel.roles._errors import Invalid, suggest

Key = str | int
KeyPath = tuple[Key, ...]


@dataclass(frozen=True, slots=True)
class Scalar:
    """A value without parts. `object` stands for a field of no declared type."""

    type: type


@dataclass(frozen=True, slots=True)
class ListOf:
    item: "Kind"


@dataclass(frozen=True, slots=True)
class MapOf:
    value: "Kind"


@dataclass(frozen=True, slots=True)
class Record:
    """A dataclass, or a Kubernetes model (which we hold as a dict with the API's key names)."""

    type: type

    @property
    def is_model(self) -> bool:
        return not dataclasses.is_dataclass(self.type)


@dataclass(frozen=True, slots=True)
class OneOf:
    options: tuple["Kind", ...]
    optional: bool = False


class ApiInt(int):
    """An int of the Kubernetes API. kubectl reads one with a leading zero as octal."""


Kind = Scalar | ListOf | MapOf | Record | OneOf
ANY = Scalar(object)
TEXT = Scalar(str)


def kind_of(hint: Any) -> Kind:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        options = tuple(kind_of(arg) for arg in args if arg is not type(None))
        return OneOf(options, optional=len(options) < len(args))
    if (origin or hint) in (list, collections.abc.Sequence):
        return ListOf(kind_of(args[0]) if args else ANY)
    if (origin or hint) in (dict, collections.abc.Mapping):
        return MapOf(kind_of(args[1]) if args else ANY)
    if origin is not None or hint is Any or not isinstance(hint, type):
        return ANY
    return Record(hint) if dataclasses.is_dataclass(hint) else Scalar(hint)


def model_kind(name: str) -> Kind:
    """The kind that the Kubernetes client spells `name`, such as `list[V1Toleration]`."""
    try:
        from kubernetes.client import models
    except ImportError:
        raise Invalid("pod fields need the Kubernetes client; pip install kubernetes") from None
    if found := re.fullmatch(r"[Ll]ist\[(.+)\]", name):
        return ListOf(model_kind(found[1]))
    if found := re.fullmatch(r"[Dd]ict[(\[]str, ?(.+)[)\]]", name):
        return MapOf(model_kind(found[1]))
    if name[0].isupper() and hasattr(models, name):
        return Record(getattr(models, name))
    return Scalar({"str": str, "int": ApiInt, "bool": bool, "float": float}.get(name, object))


@functools.cache
def fields_of(record: Record) -> dict[str, Kind]:
    cls: Any = record.type
    if record.is_model:
        return {cls.attribute_map[name]: model_kind(t) for name, t in cls.openapi_types.items()}
    try:
        hints = typing.get_type_hints(cls)
    except NameError:  # a subclass whose annotations name something local
        hints = {}
    return {f.name: kind_of(hints.get(f.name, f.type)) for f in dataclasses.fields(cls) if f.init}


def solid(kind: Kind) -> Kind:
    """The kind without its `| None`."""
    return kind.options[0] if isinstance(kind, OneOf) and len(kind.options) == 1 else kind


def members(kind: Kind) -> dict[str, Kind]:
    """The named fields that a value of this kind may have."""
    if isinstance(kind, OneOf):
        return {name: k for option in kind.options for name, k in members(option).items()}
    return fields_of(kind) if isinstance(kind, Record) else {}


def field_name(name: str, known: collections.abc.Collection[str], *, model: bool = False) -> str:
    """A field's proper name. A model's may be spelt as in Python, `node_selector`."""
    if name in known:
        return name
    for candidate in known if model else ():
        if name.islower() and candidate.lower() == name.replace("_", ""):
            return candidate
    raise Invalid(f"no field {name!r}; {suggest(name, known)}")


def descend(kind: Kind, dotted: str) -> tuple[KeyPath, Kind]:
    """Follow a dotted path. A mapping of plain values takes all the rest as its key."""
    path: list[Key] = []
    rest: str | None = dotted
    while rest is not None:
        kind = solid(kind)
        head, dot, tail = rest.partition(".")
        if isinstance(kind, MapOf):
            if isinstance(solid(kind.value), Scalar):
                head, dot = rest, ""
            if not head:
                raise Invalid("expected a key after the dot, found none")
            path.append(head)
            kind = kind.value
        elif isinstance(kind, ListOf):
            if not re.fullmatch(r"-?[0-9]{1,9}", head):
                raise Invalid(f"expected a position in the list, such as 0, found {head!r}")
            path.append(int(head))
            kind = kind.item
        elif known := members(kind):
            name = field_name(head, known, model=isinstance(kind, Record) and kind.is_model)
            path.append(name)
            kind = known[name]
        else:
            raise Invalid(f"expected the path to end before {rest!r}: a plain value has no fields")
        rest = tail if dot else None
    return tuple(path), kind


def child(kind: Kind, key: Key) -> Kind:
    kind = solid(kind)
    if isinstance(kind, MapOf):
        return kind.value
    return kind.item if isinstance(kind, ListOf) else members(kind)[str(key)]


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))
