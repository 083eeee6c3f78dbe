"""One rank's model as plain data, and the first difference between two such descriptions."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import TypeAlias

from torch import Tensor

from torchkeel.contract._errors import ContractError, listed
from torchkeel.contract._history import applied
from torchkeel.contract._inventory import Inventory, Slot
from torchkeel.contract._tree import Node, join
from torchkeel.contract._upstream import ddp, fsdp, modules, tensors

# For parameters, buffers and modules: each one's properties, by name and in order.
Structure: TypeAlias = dict[str, dict[str, dict[str, str]]]
# For each parameter: which of its shards this rank has, and a hash of that.
Values: TypeAlias = dict[str, tuple[str, str]]


def structure(model: Inventory) -> Structure:
    first: dict[int, str] = {}
    found: Structure = {"parameter": {}, "buffer": {}, "module": {}}
    for slot in model.slots:
        other = first.setdefault(id(slot.tensor), slot.name)
        found["parameter"][slot.name] = {
            **_tensor(slot.tensor),
            "requires_grad": str(slot.tensor.requires_grad),
            "tied to": other if other != slot.name else "nothing",
            "reduced by DDP": str(any(id(slot.tensor) in r.reduced for r in slot.scope.replicas)),
        }
    for node in model.scopes:
        for name, buffer in modules.buffers(node.module):
            found["buffer"][join(node.name, name)] = _tensor(buffer)
        # A wrapper comes just before the module that it wraps, and shares its row.
        row = found["module"].setdefault(node.name or "(root)", {})
        if not row:
            row["transforms"] = ", ".join(applied(node.module)) or "none"
        row["class"] = modules.plain_type(node.module)
        row.update(_policies(node, model))
    return found


def _policies(node: Node, model: Inventory) -> dict[str, str]:
    found = ddp.policies(node.module) if isinstance(node.module, ddp.KINDS) else {}
    if isinstance(node.module, fsdp.kinds()):
        is_root = not (node.parent and model.scopes[node.parent].fsdp)
        found |= fsdp.policies(node.module, is_root=is_root)
    return found


def _tensor(tensor: Tensor) -> dict[str, str]:
    layout = tensors.layout(tensor)
    return {
        "shape": str(tensors.shape(tensor) or ("lazy" if tensors.is_lazy(tensor) else ())),
        "dtype": str(tensor.dtype),
        "device": tensor.device.type,
        "sharding": f"{layout[1]} on a mesh of {tuple(layout[0].shape)}" if layout else "none",
    }


def first_difference(a: Structure, b: Structure) -> tuple[str, str, str, str] | None:
    """The name concerned, what differs, and what each side has."""
    for kind, rows in a.items():
        others = b[kind]
        for name, other in zip_longest(rows, others, fillvalue=""):
            if name and name not in others:
                return name, f"{kind} {listed([name])}", "present", "missing"
            if other and other not in rows:
                return other, f"{kind} {listed([other])}", "missing", "present"
            if name != other:
                return name, f"the order of {kind}s", f"{name} first", f"{other} first"
            for key in rows[name] | others[name]:
                ours, theirs = (side[name].get(key, "unset") for side in (rows, others))
                if ours != theirs:
                    return name, f"{key} of {kind} {listed([name])}", ours, theirs
    return None


def values(model: Inventory) -> Values:
    if model.unreadable:
        raise ContractError(f"cannot compare values: {next(iter(model.unreadable))}")
    if empty := [s.name for s in model.slots if s.tensor.is_meta or tensors.is_lazy(s.tensor)]:
        raise ContractError(
            f"{listed(empty)} have no values yet (meta or lazy); materialize them first", empty
        )
    return {
        slot.name: (_shard(slot.tensor), tensors.digest(slot.tensor)) for slot in _replicated(model)
    }


def _replicated(model: Inventory) -> Iterator[Slot]:
    seen = {key for held in model.replicas.values() for key in held.ignored}
    for slot in model.slots:
        if id(slot.tensor) not in seen:
            seen.add(id(slot.tensor))
            yield slot


def _shard(tensor: Tensor) -> str:
    """Equal on the ranks that should hold the same values."""
    if not (layout := tensors.layout(tensor)):
        return ""
    mesh, placements = layout
    if (coordinate := mesh.get_coordinate()) is None:
        return "outside"
    return str([at for at, p in zip(coordinate, placements, strict=True) if not p.is_replicate()])
