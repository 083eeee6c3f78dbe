"""Tensor parallelism: whole tensors that will meet shards."""

from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from torchkeel.contract._inventory import Inventory, Slot
from torchkeel.contract._report import Notes
from torchkeel.contract._tree import Node
from torchkeel.contract._upstream import tensors


def check(model: Inventory, notes: Notes) -> None:
    slots = [slot for slot in model.slots if not slot.scope.opaque]
    parallel = [slot for slot in slots if slot.scope.parallelized and slot.tensor_parallel]
    if not any(slot.scope.parallelized for slot in slots):
        return
    shared = {id(slot.tensor) for slot in parallel}
    mixed = {
        slot
        for slot in slots
        if (slot.scope.parallelized and not slot.tensor_parallel)
        or (
            not slot.scope.parallelized
            and id(slot.tensor) in shared
            and isinstance(slot.node.module, tensors.LAYERS)
        )
    } | set(_whole_adapters(slots, parallel))
    notes.find("added-after-tensor-parallel", *(slot.name for slot in slots if slot in mixed))
    for slot in slots:
        if slot.tensor.requires_grad and not slot.tensor_parallel and slot not in mixed:
            notes.skip(
                "outside the tensor-parallel mesh, so they drift apart if they see sharded "
                "activations; assert_ranks_agree(values=True) tells after a step",
                slot.name,
            )


def _whole_adapters(slots: list[Slot], parallel: list[Slot]) -> Iterator[Slot]:
    """Unsharded low-rank pairs in a layer that wraps one parallel Linear, as LoRA's does."""
    wrappers: defaultdict[Node, list[Slot]] = defaultdict(list)
    for slot in parallel:
        if slot.node.parent and slot.attribute == "weight":
            wrappers[slot.node.parent].append(slot)
    rest: defaultdict[Node, list[Slot]] = defaultdict(list)
    for slot in slots:
        node: Node | None = slot.node
        while node and node not in wrappers:
            node = node.parent
        if node and not slot.tensor_parallel:
            rest[node].append(slot)
    for wrapper, (base, *others) in wrappers.items():
        layer, layout = base.node.module, tensors.layout(base.tensor)
        if others or not layout or not isinstance(layer, nn.Linear):
            continue
        shapes = [s for slot in rest[wrapper] if len(s := tensors.shape(slot.tensor) or ()) == 2]
        ranks, sides = set(map(min, shapes)), set(map(max, shapes))
        if (
            len(shapes) > 1
            and sides == {layer.in_features, layer.out_features}
            and max(ranks) < min(sides)
            and tensors.exchanges_shards(layer, layout[0].shape[-1])
        ):
            yield from rest[wrapper]
