"""Where a model has FSDP or DDP, one of them must reduce each trainable parameter's gradient."""

from collections import defaultdict

import torch.distributed as dist

from torchkeel.contract._inventory import Inventory, Slot
from torchkeel.contract._report import Code, Notes
from torchkeel.contract._tree import Node, join
from torchkeel.contract._upstream import ddp, modules, tensors


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def ranks(model: Inventory) -> int:
    """The size of the largest data-parallel group; 0 if there is none."""
    sizes = [held.ranks for unit in model.units.values() for held in unit.parameters]
    return max([*sizes, *(held.ranks for held in model.replicas.values())], default=0)


def check(model: Inventory, predate_fsdp: frozenset[Slot], notes: Notes) -> None:
    if not (model.units or model.replicas):
        if world_size() > 1 and not model.unreadable:
            notes.skip("gradient reduction: found neither FSDP nor DDP in or around the model")
        return
    misplaced = _check_fsdp(model, notes)
    _check_ddp(model, notes)
    # A job of one rank is taken for a rehearsal of a larger one.
    alone = ranks(model) == 1 < world_size()
    reduced = {key for held in model.replicas.values() for key in held.reduced}
    for slot in model.slots:
        if not slot.tensor.requires_grad or slot.sharded or slot.scope.opaque:
            continue
        if slot in misplaced or id(slot.tensor) in reduced:
            continue
        if any(id(slot.tensor) in held.ignored for held in slot.scope.replicas):
            notes.skip("DDP was told to ignore them; they drift unless you reduce them", slot.name)
        elif (code := _unreduced(slot, model)) == "added-after-fsdp" and slot in predate_fsdp:
            notes.skip("FSDP was told to ignore them; they drift unless you reduce them", slot.name)
        elif code and alone:
            notes.skip("not reduced, which is harmless with one data-parallel rank", slot.name)
        elif code:
            notes.find(code, slot.name)


def _unreduced(slot: Slot, model: Inventory) -> Code | None:
    if _will_be_collected(slot, model):
        return None
    if any(id(slot.tensor) in held.seen for held in slot.scope.replicas):
        return "unfrozen-after-ddp"
    if _doubly_marked(slot) in model.replicas:
        return "nothing-to-replicate"
    if slot.scope.fsdp:
        return "added-after-fsdp"
    if slot.scope.replicas:
        return "added-after-ddp"
    return "root-not-sharded" if model.units else "outside-ddp"


def _doubly_marked(slot: Slot) -> Node | None:
    """A module above that has both `fully_shard` and `replicate`. Each leaves it to the other."""
    node: Node | None = slot.node
    while node and not {"fully_shard", "replicate"} <= set(modules.marks(node.module)):
        node = node.parent
    return node


def _will_be_collected(slot: Slot, model: Inventory) -> bool:
    """Whether a `replicate` that has not started will take it. It stops at any FSDP module."""
    if all(held.started for held in slot.scope.replicas):
        return False
    node: Node | None = slot.node
    while node and "fully_shard" not in modules.marks(node.module):
        if (held := model.replicas.get(node)) and not held.started:
            return True
        node = node.parent
    return False


def _check_fsdp(model: Inventory, notes: Notes) -> set[Slot]:
    """Returns the slots that hold one of FSDP's tensors in a place that FSDP does not know."""
    held = [parameter for unit in model.units.values() for parameter in unit.parameters]
    forms = {id(form) for parameter in held for form in parameter.forms}
    misplaced = {s for s in model.slots if not s.sharded and id(s.tensor) in forms}
    notes.find("detached-from-fsdp", *(s.name for s in model.slots if s in misplaced))
    notes.find("replaced-after-fsdp", *(slot.name for slot in model.slots if slot.displaced))
    names = {id(node.module): node.name for node in model.scopes}
    filled = {(id(slot.node.module), slot.attribute) for slot in model.slots}
    origins = defaultdict(list)
    for parameter in held:
        places = [(id(module), key) for module, key in parameter.places if id(module) in names]
        for module, key in places:
            if (module, key) not in filled:
                notes.find("detached-from-fsdp", join(names[module], key))
        if places and parameter.origin is not None:
            origins[parameter.origin].append(join(names[places[0][0]], places[0][1]))
    for group in origins.values():
        if len(group) > 1:
            notes.find("tied-across-fsdp", *group)
    for node, unit in model.units.items():
        if len(unit.modules) > 1 and not (node.parent and model.scopes[node.parent].fsdp):
            notes.find("root-not-sharded", *(names[id(m)] for m in unit.modules if id(m) in names))
    return misplaced


def _check_ddp(model: Inventory, notes: Notes) -> None:
    inside: defaultdict[ddp.Replicas, list[Slot]] = defaultdict(list)
    for slot in model.slots:
        for held in slot.scope.replicas:
            inside[held].append(slot)
    for node, held in model.replicas.items():
        slots = inside[held]
        if not held.started:
            collected = [
                s for s in slots if s.tensor.requires_grad and _will_be_collected(s, model)
            ]
            if not collected:
                notes.find("nothing-to-replicate", node.name)
            split = [s for s in collected if s.tensor_parallel and id(s.tensor) not in held.ignored]
            notes.find("tensor-parallel-in-replicate", *(slot.name for slot in split))
            continue
        names = {id(slot.tensor): slot.name for slot in reversed(slots)}
        # From its first forward on, DDP keeps tensor-parallel parameters outside their modules.
        silent = [
            key
            for key, tensor in held.reduced.items()
            if key not in held.elsewhere
            and (not tensor.requires_grad or (key not in names and not tensors.layout(tensor)))
        ]
        # With no gradient at all, the reducer never starts and so never waits.
        if silent and len(silent) < len(held.reduced) and not held.allows_unused:
            for key in silent:
                shape = tuple(held.reduced[key].shape)
                notes.find("unused-by-ddp", names.get(key, f"(a former {shape} parameter)"))
        notes.find(
            "converted-after-ddp", *(s.name for s in slots if id(s.tensor) in held.converted)
        )
