"""Fields of the Kubernetes pods in a Volcano job."""

import contextlib
import copy
import re
from collections.abc import Collection, Sequence
from typing import Any

from torchx import specs

from torchkeel.roles._errors import Invalid, OverrideError
from torchkeel.roles._schedulers.pod_check import faults
from torchkeel.roles._values import macros
from torchkeel.roles._values.convert import model_to_dict
from torchkeel.roles._values.edits import Edit, write
from torchkeel.roles._values.kinds import Kind, ListOf, MapOf, Record, fields_of, model_kind
from torchkeel.roles._values.secrets import hide

_ROLE_LABEL = "torchx.pytorch.org/role-name"


def patch(
    request: Any,
    role: specs.Role,
    edits: Sequence[Edit],
    typed_env: Collection[str],
    typed_args: Sequence[str],
) -> None:
    for task in _tasks(request, role):
        _keep_as_typed(task["template"].spec.containers[0], typed_env, typed_args)
        if edits:
            task["template"] = _edited(task["template"], edits)


def _tasks(request: Any, role: specs.Role) -> list[Any]:
    tasks = request.resource["spec"]["tasks"]
    mine = [t for t in tasks if t["template"].metadata.labels.get(_ROLE_LABEL) == role.name]
    if not mine:
        raise OverrideError("found no pod of this role in TorchX's request", role=role.name)
    return mine


def variables(request: Any, role: specs.Role) -> dict[str, str]:
    spec = _tasks(request, role)[0]["template"].spec
    containers = (*spec.containers, *(spec.init_containers or ()))
    return {v.name: v.value for each in containers for v in each.env or () if v.value}


def hide_secrets(request: Any) -> None:
    for task in request.resource["spec"]["tasks"]:
        spec = task["template"].spec
        for container in (*spec.containers, *(spec.init_containers or ())):
            for variable in container.env or ():
                variable.value = hide(variable.value, variable.name)


def _keep_as_typed(container: Any, env: Collection[str], args: Sequence[str]) -> None:
    names = {variable.name for variable in container.env or ()}
    for variable in container.env or ():
        if variable.name in env and variable.value:
            variable.value = macros.for_kubernetes(variable.value, names)
    # TorchX has expanded its macros by now, so look for the text between them.
    pieces = {piece for arg in args for piece in macros.BRACED.split(arg)}
    fragile = [piece for piece in pieces if macros.for_kubernetes(piece, names) != piece]
    if fragile:
        pattern = re.compile("|".join(map(re.escape, sorted(fragile, key=len, reverse=True))))
        container.command = [
            pattern.sub(lambda found: macros.for_kubernetes(found[0], names), word)
            for word in container.command
        ]


def _edited(pod: Any, edits: Sequence[Edit]) -> Any:
    kind, data = model_kind("V1Pod"), model_to_dict(pod)
    before = copy.deepcopy(data)
    for edit in edits:
        if edit.path == ("pod",):
            data = copy.deepcopy(edit.value)
            continue
        with edit.blamed():
            write(data, kind, edit.path[1:], edit.op, copy.deepcopy(edit.value))
    try:
        edited = _model(kind, data, "pod")
    except Invalid as fault:
        raise OverrideError(str(fault), role=edits[0].role) from None
    for problem in faults(before, model_to_dict(edited)):
        raise OverrideError(problem, role=edits[0].role, field="pod")
    return edited


def preview(edits: Sequence[Edit]) -> dict[str, Any]:
    """Our own share of the pod, with the one container that TorchX will fill."""
    data: dict[str, Any] = {"spec": {"containers": [{}]}}
    for edit in edits:
        if len(edit.path) > 1:
            with contextlib.suppress(Invalid):
                write(data, model_kind("V1Pod"), edit.path[1:], edit.op, copy.deepcopy(edit.value))
    return data


def _model(kind: Kind, data: Any, place: str) -> Any:
    match kind:
        case ListOf(item):
            return [_model(item, each, f"{place}.{at}") for at, each in enumerate(data)]
        case MapOf(item):
            return {key: _model(item, each, f"{place}.{key}") for key, each in data.items()}
        case Record():
            cls: Any = kind.type
            names, known = {key: name for name, key in cls.attribute_map.items()}, fields_of(kind)
            fields = {names[k]: _model(known[k], v, f"{place}.{k}") for k, v in data.items()}
            try:
                return cls(**fields)
            except (ValueError, TypeError) as error:
                reason = " ".join(str(error).partition("[type=")[0].split())
                raise Invalid(f"{place} is not a valid {cls.__name__}: {reason}") from None
    return data
