"""Values that a role brings along: those of `defer`, and the nightly's `Role.overrides`."""

import copy
import inspect
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NoReturn

from torchx import specs

from torchkeel.roles._errors import OverrideError
from torchkeel.roles._lazy import Deferred, Explained, computing, identity
from torchkeel.roles._overrides.schema import Schema, flatten, with_results
from torchkeel.roles._values.kinds import KeyPath, dotted


def defer(role: specs.Role, overrides: Mapping[str, Any]) -> specs.Role:
    """A copy of the role that carries `overrides` as the lowest layer of a later `apply`.

    The keys are paths within the role, as in `{"image": build_image}`. They are checked now, and
    nothing is computed until `apply`. A function runs once, however often the role is applied, and
    may not read another deferred field. TorchX refuses to submit the returned role unresolved.

    Examples:
        >>> from torchx import specs
        >>> role = roles.defer(specs.Role("train", image=""), {"image": lambda: "built"})
        >>> app = specs.AppDef("job", [role])
        >>> roles.apply(app).roles[0].image
        'built'
        >>> roles.apply(app, "train.image=prebuilt").roles[0].image  # Skips the build.
        'prebuilt'
    """
    if not isinstance(role, specs.Role) or not isinstance(overrides, Mapping):
        found = f"{type(role).__name__} and {type(overrides).__name__}"
        raise OverrideError(f"defer: expected a Role and a mapping, found {found}")
    cls = plain_class(role)
    edits = flatten(Schema(vars(role)["name"], cls), overrides, "defer")
    functions: dict[Hashable, Deferred] = {}

    def once(value: Any) -> Any:
        if not callable(value) or inspect.isawaitable(value):
            return value
        return functions.setdefault(identity(value), Deferred(value))

    paths = {*getattr(role, "_torchkeel_paths", ()), *(edit.path for edit in edits)}

    def read(self: specs.Role, name: str) -> Any:
        value = cls.__getattribute__(self, name)
        if work := computing.get():
            return _guarded(value, [path for path in paths - work.paths if path[0] == name])
        return value

    # On a class, the values outlive `dataclasses.replace` and are spared TorchX's deep copies,
    # which no coroutine or future would survive.
    members = {
        "_torchkeel_plain": cls,
        "_torchkeel_layers": (
            *getattr(role, "_torchkeel_layers", ()),
            with_results(overrides, once),
        ),
        "_torchkeel_paths": paths,
        "__getattribute__": read,
        "pre_proc": _refuse,
    }
    deferred = copy_role(role, type(cls.__name__, (cls,), members))
    if "overrides" in vars(role):
        vars(deferred)["overrides"] = dict(vars(role)["overrides"])
    return deferred


def _guarded(value: Any, deferred: list[KeyPath]) -> Any:
    """A field as a lazy value may read it: without the placeholders of other deferred values."""
    if not deferred:
        return value
    if isinstance(value, dict) and all(len(path) > 1 for path in deferred):
        return _Guarded(value, {path[1]: path for path in deferred})
    raise _placeholder_read(deferred[0])


class _Guarded(Mapping[Any, Any]):
    def __init__(self, values: dict[Any, Any], deferred: dict[Any, KeyPath]) -> None:
        self._values, self._deferred = values | deferred, deferred

    def __getitem__(self, key: Any) -> Any:
        if key in self._deferred:
            raise _placeholder_read(self._deferred[key])
        return self._values[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def _placeholder_read(path: KeyPath) -> Explained:
    return Explained(
        f"reads {dotted(path)}, which is deferred too and holds only its placeholder; "
        "let both call one function under functools.cache"
    )


def _refuse(role: specs.Role, scheduler: str, dryrun_info: object) -> NoReturn:
    fields = ", ".join(key for _, layer in own_layers(role) for key in layer)
    raise OverrideError(
        f"has deferred values ({fields}); pass the app through torchkeel.roles.apply, "
        "or submit it with `torchkeel-roles run`",
        role=role.name,
    )


def own_layers(role: specs.Role) -> list[tuple[str, Mapping[str, Any]]]:
    """The role's own layers with their sources, lowest first."""
    # The nightly keeps a lock among the entries, under a key that is no identifier.
    entries = {k: v for k, v in vars(role).get("overrides", {}).items() if not k.startswith("<")}
    deferred = [("defer", layer) for layer in getattr(role, "_torchkeel_layers", ())]
    return [("Role.overrides", entries), *deferred]


def plain_class(role: specs.Role) -> type[specs.Role]:
    return getattr(role, "_torchkeel_plain", type(role))


def copy_role(role: specs.Role, cls: type[specs.Role]) -> specs.Role:
    """A deep copy as a `cls`. It reads `vars`, since the nightly computes overrides on access."""
    clone = object.__new__(cls)
    fields: dict[str, Any] = {
        key: {} if key == "overrides" else value for key, value in vars(role).items()
    }
    vars(clone).update(copy.deepcopy(fields, {id(role): clone}))
    return clone
