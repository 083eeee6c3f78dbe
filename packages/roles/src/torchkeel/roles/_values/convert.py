"""Turn input into a value of a field's kind, or say what was expected."""

import contextlib
import copy
import dataclasses
import enum
import inspect
import numbers
import os
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from torchx import specs

from torchkeel.roles._config_files.nodes import EMPTY, MAX_DEPTH, Bare, Malformed, Table
from torchkeel.roles._config_files.yaml_reader import read_yaml
from torchkeel.roles._errors import Invalid, suggest
from torchkeel.roles._values.kinds import (
    ANY,
    ApiInt,
    Kind,
    ListOf,
    MapOf,
    OneOf,
    Record,
    Scalar,
    field_name,
    fields_of,
    solid,
)

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_NAMES = {str: "a str", int: "an int", float: "a float", bool: "a bool (true or false)"}
_NAMES[ApiInt] = "an int"
_MOUNTS = {"bind": specs.BindMount, "volume": specs.VolumeMount, "device": specs.DeviceMount}


def convert(kind: Kind, value: Any, depth: int = 0) -> Any:
    """A value of this kind that shares nothing with the input."""
    if depth > MAX_DEPTH:
        raise Invalid(f"nested more than {MAX_DEPTH} levels deep; flatten it")
    value = unfold(kind, value)
    match kind:
        case OneOf():
            return _one_of(kind, value, depth)
        case Record():
            return _record(kind, value, depth)
        case ListOf(item) if isinstance(value, list | tuple):
            return [_item(item, each, depth + 1) for each in value]
        case ListOf(OneOf(options)) if Record(specs.BindMount) in options and _spelling(value):
            return _mounts(_text(value))
        case MapOf(item) if isinstance(value, Mapping):
            return {_text(key): convert(item, each, depth + 1) for key, each in value.items()}
        case Scalar(cls):
            return _free(value, depth) if cls is object else _scalar(cls, value)
    raise _mismatch(kind, value)


def _item(kind: Kind, value: Any, depth: int) -> Any:
    try:
        return convert(kind, value, depth)
    except Invalid as fault:
        if fault.line is None and isinstance(value, Table):
            fault.line = min(value.lines.values(), default=None)
        raise


def _without_lines(node: object) -> object:
    if isinstance(node, dict):
        return {key: _without_lines(each) for key, each in node.items()}
    return [_without_lines(each) for each in node] if isinstance(node, list) else node


def unfold(kind: Kind, value: Any) -> Any:
    """Read text such as `[a, b]` or `{gpu: 1}`, where the field is not a scalar."""
    kind = solid(kind)
    options = kind.options if isinstance(kind, OneOf) else (kind,)
    if any(isinstance(option, Scalar) for option in options):
        return value
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return _without_lines(read_yaml(value))
        except Malformed as error:
            raise Invalid(str(error)) from None
    return value


def _describe(kind: Kind) -> str:
    match kind:
        case Scalar(cls) if issubclass(cls, enum.Enum):
            return f"a {cls.__name__} ({', '.join(cls.__members__)})"
        case Scalar(cls):
            return _NAMES.get(cls, f"a {cls.__name__}")
        case Record(cls):
            return f"a {cls.__name__} or a mapping of its fields"
        case OneOf(options):
            return " or ".join(map(_describe, options))
    return "a list, as in [a, b]" if isinstance(kind, ListOf) else "a mapping, as in {a: b}"


def _mismatch(kind: Kind, value: object) -> Invalid:
    # Text in the place of a collection is often `env=TOKEN=...`, so it is not repeated.
    if isinstance(value, Mapping | list | tuple):
        found = "a mapping" if isinstance(value, Mapping) else "a list"
    elif isinstance(value, str | Bare) and isinstance(kind, ListOf | MapOf):
        found = "a single value" if _spelling(value) else "nothing"
    else:
        found = reprlib.repr(value)
    remedy = ""
    if value is None:
        remedy = "; to remove a value, put ~ before its path"
    elif kind == Scalar(str):
        remedy = "; quote it"
    elif isinstance(kind, ListOf):
        remedy = "; += appends one item"
    return Invalid(f"expected {_describe(kind)}, found {found}{remedy}")


def _spelling(value: object) -> str | None:
    if isinstance(value, Bare):
        return value.text
    return str.__str__(value) if isinstance(value, str) else None


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _text(value: Any) -> str:
    # Python's floats and bools are refused: 1.10 and True have lost the spelling that a job wants.
    if isinstance(value, Bare) and value.value is None:
        raise Invalid(
            f'expected a str, found {value!r}; write "{value.text}" in quotes for that text, '
            "or put ~ before the path to remove the value"
        )
    text = _spelling(value)
    if isinstance(value, os.PathLike):
        text = os.fsdecode(value)
    elif _is_integer(value):
        text = str(int(value))
    if text is None:
        raise _mismatch(Scalar(str), value)
    if bad := re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
        name = "a NUL character" if bad[0] == "\0" else "half of a surrogate pair"
        raise Invalid(f"expected text, found {name}, which no process can receive")
    return text


def _scalar(cls: type, value: Any) -> Any:
    if cls is str:
        return _text(value)
    text = (_spelling(value) or "").strip()
    if cls is ApiInt and (octal := re.fullmatch(r"0o?([0-9]{1,20})", text)):
        if set(text) & set("89"):
            raise Invalid(f"expected octal digits after the leading zero, found {text}")
        return int(octal[1], 8)
    if cls in (int, ApiInt):
        if isinstance(value, Bare) and _is_integer(value.value):
            return value.value
        if _is_integer(value) or re.fullmatch(r"[-+]?[0-9]{1,30}(_[0-9]{3}){0,9}", text):
            return int(text or value)
    elif cls is float:
        with contextlib.suppress(ValueError, TypeError):
            if not isinstance(value, bool):
                return float(text or value)
    elif isinstance(value, cls):
        return copy.deepcopy(value)
    elif cls is bool and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    elif issubclass(cls, enum.Enum):
        for member in cls:
            if text.lower() in (member.name.lower(), str(member.value).lower()):
                return member
    elif issubclass(cls, os.PathLike) and text:
        return type.__call__(cls, text)
    raise _mismatch(Scalar(cls), value)


def _free(value: Any, depth: int) -> Any:
    if isinstance(value, Bare):
        return value.value
    if isinstance(value, Mapping):
        return {key: convert(ANY, each, depth + 1) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(convert(ANY, each, depth + 1) for each in value)
    if inspect.isawaitable(value) or inspect.isroutine(value):
        raise Invalid("expected a plain value, found a lazy one inside a lazy value's result")
    try:
        return copy.deepcopy(value)
    except (TypeError, copy.Error) as error:
        raise Invalid(f"expected a value that TorchX can copy: {error}") from None


def _one_of(kind: OneOf, value: Any, depth: int) -> Any:
    text = _spelling(value)
    if kind.optional and (value is None or (text or "x").lower() in ("null", "none", "~")):
        return None
    if kind.optional and value == EMPTY:
        return None
    options = kind.options
    if Record(specs.BindMount) in options:
        if text is not None:
            mount, *more = _mounts(text)
            if more:
                raise Invalid(f"expected one mount, found {len(more) + 1}; give a list")
            return mount
        if isinstance(value, Mapping):
            return _mount_from_fields(value, depth)
    if len(options) == 1:
        return convert(options[0], value, depth)
    for option in options:
        with contextlib.suppress(Invalid):
            return convert(option, value, depth)
    raise _mismatch(kind, value)


def _mounts(text: str) -> list[Any]:
    """Mounts as `torchx run --mounts` spells them."""
    options = []
    for option in text.split(","):
        name, equals, value = option.strip().partition("=")
        # To TorchX, `readonly=false` means read-only.
        if name not in ("readonly", "read_only") or not equals or _scalar(bool, value):
            options.append(option.strip())
    try:
        if mounts := specs.parse_mounts(options):
            return list(mounts)
        reason = "no type"
    except (KeyError, ValueError) as error:
        reason = error.args[0]
    raise Invalid(f"expected a mount, as in type=bind,src=/a,dst=/b, found {text!r} ({reason})")


def _mount_from_fields(given: Mapping[str, Any], depth: int) -> object:
    """A mount from its dataclass's field names, or from those of `torchx run --mounts`."""
    guess = "device" if "permissions" in given else "volume" if "src" in given else "bind"
    if "type" not in given and "dst" in given:
        raise Invalid(f"expected the mount's type; add type: {' or '.join(_MOUNTS)}")
    name = _text(given.get("type", guess)).lower()
    if name not in _MOUNTS:
        raise Invalid(f"no mount type {name!r}; {suggest(name, _MOUNTS)}")
    names = {"dst": "dst_path", "readonly": "read_only", "perm": "permissions"}
    names["src"] = "src" if name == "volume" else "src_path"
    fields, lines = Table(), getattr(given, "lines", {})
    for key in (key for key in given if key != "type"):
        fields[names.get(key, key)], fields.lines[names.get(key, key)] = (
            given[key],
            lines.get(key, 0),
        )
    return _record(Record(_MOUNTS[name]), fields, depth)


def _record(kind: Record, value: Any, depth: int) -> Any:
    cls: Any = kind.type
    text = _spelling(value)
    if cls is specs.Resource and text is not None:
        try:
            value = specs.resource(h=text or "?")
        except KeyError as error:
            hint = re.sub(r"^.*?`\. ", "", str(error.args[0]))
            raise Invalid(f"no named resource {text!r}; {hint[:1].lower()}{hint[1:]}") from None
    elif text is not None and hasattr(cls, "from_str") and not kind.is_model:
        value = cls.from_str(text)
    if isinstance(value, cls):
        return model_to_dict(value) if kind.is_model else copy.deepcopy(value)
    if not isinstance(value, Mapping):
        raise _mismatch(kind, value)
    known, fields = fields_of(kind), {}
    for key, each in value.items():
        name = ""
        try:
            name = field_name(str(key), known, model=kind.is_model)
            fields[name] = convert(known[name], each, depth + 1)
        except Invalid as fault:
            fault.args = (f"{name}: {fault}",) if name else fault.args
            fault.line = fault.line or getattr(value, "lines", {}).get(key)
            raise
    if kind.is_model:
        return fields
    for field in dataclasses.fields(cls):
        if field.init and field.name not in fields and default_of(field) is dataclasses.MISSING:
            raise Invalid(f"a {cls.__name__} needs {field.name!r}; add it")
    return cls(**fields)


def default_of(field: "dataclasses.Field[Any]") -> Any:
    """A private copy: TorchX's default `Resource` is one object that all roles share."""
    if field.default_factory is not dataclasses.MISSING:
        return copy.deepcopy(field.default_factory())
    return field.default


def model_to_dict(value: Any) -> Any:
    """A Kubernetes model as the API's JSON."""
    if names := getattr(type(value), "attribute_map", None):
        value = {names[a]: v for a in names if (v := getattr(value, a)) is not None}
    if isinstance(value, dict):
        return {key: model_to_dict(each) for key, each in value.items()}
    return [model_to_dict(each) for each in value] if isinstance(value, list) else value
