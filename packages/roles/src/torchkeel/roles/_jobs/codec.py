"""A resolved app and its snapshot as JSON data, and back."""

import dataclasses
import enum
import json
from pathlib import Path
from typing import Any

from torchx import specs

from torchkeel.roles._schedulers.patch import RequestPatch
from torchkeel.roles._snapshots.access import Access
from torchkeel.roles._snapshots.contents import Origin, Snapshot
from torchkeel.roles._values.convert import convert
from torchkeel.roles._values.edits import Edit, Op
from torchkeel.roles._values.kinds import ANY, Record, fields_of
from torchkeel.roles._values.macros import for_torchx
from torchkeel.roles._values.secrets import hide, secrets_in

# The nightly's. `apply` has resolved the first, and the second has become an image or a snapshot.
_NOT_STORED = ("overrides", "workspace")
_NUMBERS = ("port_map",)


def plain(value: Any) -> Any:
    """JSON data. What has no such form becomes its `repr`, which `obstacle` notices."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, enum.Enum):
        return value.name
    return value if value is None or isinstance(value, str | int | float) else repr(value)


def encode_app(app: specs.AppDef) -> dict[str, Any]:
    """With its secrets."""
    return {"name": app.name, "metadata": plain(app.metadata), "roles": list(map(_role, app.roles))}


def _role(role: specs.Role) -> dict[str, Any]:
    patch = RequestPatch.of(role)
    names = (field.name for field in dataclasses.fields(role) if field.name not in _NOT_STORED)
    pod = [
        # `hide` takes "name" for the name of "value".
        {"path": e.path, "op": e.op.value, "source": e.source, "name": e.name, "value": e.value}
        for e in patch.pod
    ]
    request = {
        "slurm": patch.slurm,
        "setup": patch.setup,
        "pod": pod,
        "launcher": patch.launcher,
        "python_path": patch.python_path,
        "typed_env": sorted(patch.typed_env),
        "typed_args": [arg for arg in patch.typed_args if "$" in arg],
    }
    data: dict[str, Any] = plain(
        {name: getattr(role, name) for name in names} | {"request": request}
    )
    return data


def secrets_of(app: specs.AppDef) -> set[str]:
    return secrets_in(encode_app(app))


def without_secrets(data: dict[str, Any]) -> dict[str, Any]:
    hidden: dict[str, Any] = hide(data, known=secrets_in(data))
    for role, shown in zip(data["roles"], hidden["roles"], strict=True):
        shown |= {name: role[name] for name in _NUMBERS}
        # Apart from its flag, an argument no longer looks like a secret.
        typed = role["request"]["typed_args"]
        command = "\0".join(shown["args"])
        shown["request"]["typed_args"] = [arg for arg in typed if for_torchx(arg) in command]
    return hidden


def obstacle(app: specs.AppDef) -> str | None:
    """Why `decode_app` would not give this app again."""
    for role in app.roles:
        if type(role).pre_proc is not specs.Role.pre_proc or RequestPatch.of(role).earlier:
            return f"the role {role.name} has a pre_proc of its own, which cannot be stored"
        try:
            json.dumps([app.metadata, role.metadata, role.resource.capabilities])
        except (TypeError, ValueError):
            return f"the metadata or capabilities of {role.name} are not plain data"
    return None


def decode_app(data: dict[str, Any]) -> specs.AppDef:
    roles = []
    for stored in data["roles"]:
        known = fields_of(Record(specs.Role))
        role = convert(Record(specs.Role), {k: v for k, v in stored.items() if k in known})
        patch, request = RequestPatch.of(role), stored["request"]
        patch.slurm, patch.setup = dict(request["slurm"]), list(request["setup"])
        patch.launcher, patch.python_path = request["launcher"], request["python_path"]
        patch.typed_env, patch.typed_args = set(request["typed_env"]), list(request["typed_args"])
        patch.pod = [
            Edit(role.name, tuple(e["path"]), ANY, Op(e["op"]), e["value"], e["source"])
            for e in request["pod"]
        ]
        roles.append(role)
    return specs.AppDef(data["name"], roles, dict(data["metadata"]))


def encode_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    origin = snapshot._contents.origin
    return {
        "store": str(snapshot.path.parents[1]),
        "sources": list(map(str, origin.sources)),
        # The others are as open as the project's top, which is not worth a line for each.
        "folder_modes": {
            path: mode
            for path, mode in origin.access.folder_modes.items()
            if not path or mode & 0o055 != 0o055
        },
        "groups": list(origin.access.groups),
    }


def decode_origin(data: dict[str, Any], git_commit: str | None) -> Origin:
    access = Access(data["folder_modes"], tuple(data["groups"]))
    return Origin(tuple(map(Path, data["sources"])), access, git_commit)
