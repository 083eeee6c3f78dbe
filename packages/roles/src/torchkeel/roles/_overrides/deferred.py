"""Values that a role brings along: those of `defer`, and the nightly's `Role.overrides`."""

import copy
from collections.abc import Mapping
from typing import Any, NoReturn

from torchx import specs

from torchkeel.roles._errors import OverrideError
from torchkeel.roles._overrides.schema import Schema, flatten


def defer(role: specs.Role, overrides: Mapping[str, Any]) -> specs.Role:
    """A copy of the role that carries `overrides` as the lowest layer of a later `apply`.

    The keys are paths within the role, as in `{"image": build_image}`. They are checked now, and
    nothing is computed until `apply`. TorchX refuses to submit the returned role unresolved.
    """
    if not isinstance(role, specs.Role) or not isinstance(overrides, Mapping):
        found = f"{type(role).__name__} and {type(overrides).__name__}"
        raise OverrideError(f"defer: expected a Role and a mapping, found {found}")
    cls = plain_class(role)
    flatten(Schema(vars(role)["name"], cls), overrides, "defer")
    # On a class, the values outlive `dataclasses.replace` and are spared TorchX's deep copies,
    # which no coroutine or future would survive.
    members = {
        "_torchkeel_plain": cls,
        "_torchkeel_layers": (*getattr(role, "_torchkeel_layers", ()), dict(overrides)),
        "pre_proc": _refuse,
    }
    deferred = copy_role(role, type(cls.__name__, (cls,), members))
    if "overrides" in vars(role):
        vars(deferred)["overrides"] = dict(vars(role)["overrides"])
    return deferred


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
