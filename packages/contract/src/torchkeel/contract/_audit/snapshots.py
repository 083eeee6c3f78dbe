"""A model's structure at one moment, and what has become of its ties."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from torchkeel.contract._inventory import Inventory, Slot, members, take_inventory
from torchkeel.contract._report import Notes
from torchkeel.contract._tree import join, without_stage
from torchkeel.contract._upstream import plans, tensors


@dataclass(frozen=True, slots=True)
class Recorded:
    name: str
    shape: tuple[int, ...] | None
    dtype: torch.dtype
    identity: int
    """The tensor's `id`. Even a weak reference would make `swap_tensors`, and so `to`, fail."""
    memory: object
    owner: int
    """Its module's `id`."""
    under_fsdp: bool


@dataclass(frozen=True, slots=True, repr=False)
class Snapshot:
    """The names, ties, shapes, dtypes and identities of a model's parameters, for `audit`."""

    _parameters: tuple[Recorded, ...]
    _misses: frozenset[plans.Miss]
    _to_fill: frozenset[tuple[int, str, int | None]] = frozenset()
    """In a model on the meta device, each tensor's module, name and, if it has data, identity."""

    @property
    def names(self) -> tuple[str, ...]:
        """Canonical names, in order. A tied parameter has several."""
        return tuple(recorded.name for recorded in self._parameters)

    @property
    def ties(self) -> tuple[tuple[str, ...], ...]:
        """Each group of names that share one parameter, or one piece of memory."""
        groups = defaultdict(list)
        for recorded in self._parameters:
            groups[recorded.memory].append(recorded.name)
        return tuple(tuple(names) for names in groups.values() if len(names) > 1)

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self._parameters)} parameters and {len(self.ties)} ties>"


def snapshot(model: nn.Module | Sequence[nn.Module]) -> Snapshot:
    """Record a model's structure, so that `audit` can tell what later transforms broke.

    Call it after you tie the weights, and before the first transform. The snapshot keeps no tensor
    or module alive.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
        >>> model[1].weight = model[0].weight
        >>> before = contract.snapshot(model)
        >>> before.ties
        (('0.weight', '1.weight'),)
        >>> model[1].weight = torch.nn.Parameter(model[1].weight.clone())
        >>> contract.audit(model, before=before).findings[0].code
        'untied'
    """
    inventory = take_inventory(model, "snapshot")
    to_fill = []
    if any(slot.tensor.is_meta for slot in inventory.slots):
        for node, name, tensor in members([inventory]):
            to_fill.append((id(node.module), name, None if tensor.is_meta else id(tensor)))
    return Snapshot(tuple(map(_record, inventory.slots)), plans.misses(), frozenset(to_fill))


def _check_written(before: Snapshot, model: Inventory, notes: Notes) -> None:
    """A tensor that was assigned, or written through `.data`, looks the same: so no finding."""
    were = {(owner, name): identity for owner, name, identity in before._to_fill}
    for node, name, tensor in members([model]):
        if were.get((id(node.module), name), id(tensor)) == id(tensor):
            continue
        if not (tensor.is_meta or tensors.is_lazy(tensor)) and tensors.is_unwritten(tensor):
            notes.skip(
                "torch counted no write since to_empty, so these are uninitialized unless you "
                "assigned them or wrote through .data; torchkeel-contract run can tell",
                join(node.name, name),
            )


def _record(slot: Slot) -> Recorded:
    tensor, owner = slot.tensor, id(slot.node.module)
    shape, memory = tensors.shape(tensor), tensors.memory(tensor)
    return Recorded(slot.name, shape, tensor.dtype, id(tensor), memory, owner, slot.scope.fsdp)


@dataclass(frozen=True, slots=True)
class Past:
    """What a snapshot tells the other checks."""

    tensors: frozenset[int] = frozenset()
    predate_fsdp: frozenset[Slot] = frozenset()
    misses: frozenset[plans.Miss] | None = None


def _new_root(before: Snapshot, model: Inventory) -> str:
    """The prefix of the recorded model, if it has been put inside another, as PEFT does."""
    old = set(map(without_stage, before.names))
    votes: Counter[str] = Counter({"": 0})
    for slot in model.slots:
        name, start = without_stage(slot.name), 0
        while name[start:] not in old and (start := name.find(".", start) + 1):
            pass
        votes[name[:start]] += name[start:] in old
    return votes.most_common(1)[0][0]


def _successors(before: Snapshot, model: Inventory) -> dict[str, list[Slot]]:
    """Where each recorded parameter is now: under its name, or inside a layer that wraps it."""
    # A snapshot of the whole model also serves for its stages, if they keep their names.
    staged = any(name.startswith("[") for name in before.names) and len(model.stages) > 1
    key = str if staged else without_stage
    root = "" if staged else _new_root(before, model)
    named, wrapped = defaultdict(list), defaultdict(list)
    for slot in model.slots:
        if not (name := key(slot.name)).startswith(root):
            continue
        named[name[len(root) :]].append(slot)
        *path, leaf = name[len(root) :].split(".")
        if path:
            wrapped[".".join([*path[:-1], leaf])].append(slot)
    return {
        old.name: named.get(key(old.name))
        or [s for s in wrapped.get(key(old.name), ()) if tensors.shape(s.tensor) == old.shape][:1]
        for old in before._parameters
    }


def check(before: Snapshot, model: Inventory, notes: Notes) -> Past:
    now = _successors(before, model)
    identities = {old.name: old.identity for old in before._parameters}
    for names in before.ties:
        slots = [slot for name in names for slot in now[name]]
        tie = id if len({identities[name] for name in names}) == 1 else tensors.memory
        if len({tie(slot.tensor) for slot in slots}) > 1:
            if any(slot.tensor.requires_grad for slot in slots):
                notes.find("untied", *(slot.name for slot in slots))
            else:
                reason = "untied but frozen, which is harmless only if their values are equal"
                notes.skip(reason, *(slot.name for slot in slots))
    for old in before._parameters:
        if not now[old.name]:
            notes.skip("in the snapshot but no longer a parameter; ties not checked", old.name)
        for slot in now[old.name]:
            if old.shape not in (None, tensors.shape(slot.tensor)) or (
                old.dtype != slot.tensor.dtype
            ):
                notes.skip("the shape or dtype has changed since the snapshot", slot.name)
    if before._to_fill:
        _check_written(before, model, notes)
    # FSDP keeps the modules that it sharded alive, so no newer one can have taken such an id.
    predate_fsdp = frozenset(
        slot
        for old in before._parameters
        for slot in now[old.name]
        if old.owner == id(slot.node.module) and not old.under_fsdp
    )
    return Past(frozenset(old.identity for old in before._parameters), predate_fsdp, before._misses)
