"""Tensor parallelism: layers that the plan missed, and whole tensors that will meet shards."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from torch import nn

from torchkeel.contract._audit import data_parallel
from torchkeel.contract._audit.report import Notes
from torchkeel.contract._errors import ContractError
from torchkeel.contract._inventory import Inventory, Slot
from torchkeel.contract._tree import Node, without_stage
from torchkeel.contract._upstream import tensors

_LAYERS = (nn.Linear, nn.Embedding)


def parse_plan(plan: object) -> dict[str, bool]:
    """Each path, and whether its style shards parameters rather than only prepares activations."""
    paths = list(plan) if isinstance(plan, Iterable) and not isinstance(plan, str) else [plan]
    if wrong := [path for path in paths if not isinstance(path, str)]:
        raise ContractError(
            "audit: expected plan to be the dict given to parallelize_module, or its keys, "
            f"found {type(wrong[0]).__name__}"
        )
    styles = plan if isinstance(plan, dict) else {}
    return {str(p): not type(styles.get(p)).__name__.startswith("PrepareModule") for p in paths}


def check(model: Inventory, plan: dict[str, bool] | None, notes: Notes) -> None:
    slots = [slot for slot in model.slots if not slot.scope.opaque]
    parallel = [slot for slot in slots if slot.scope.parallelized and slot.tensor_parallel]
    if plan is not None:
        _check_plan(model, plan, notes)
    else:
        _check_wrapped(model, slots, parallel, notes)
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
            and isinstance(slot.node.module, _LAYERS)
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


def _check_plan(model: Inventory, plan: dict[str, bool], notes: Notes) -> None:
    """A path may be relative to any module, as when the plan is applied block by block."""
    by_name, by_last = defaultdict(list), defaultdict(list)
    for node in model.scopes:
        if not node.wrapper:
            by_name[without_stage(node.name)].append(node)
            by_last[without_stage(node.name).rpartition(".")[2]].append(node)
    reached = {node for node, scope in model.scopes.items() if scope.parallelized}
    # A layer may have been wrapped, by LoRA say, since the plan reached it.
    reached |= {node.parent for node in reached if node.parent}
    for path, shards in plan.items():
        tokens = path.split(".")
        matches = by_name.get(path) or [
            node
            for last, nodes in by_last.items()
            if fnmatchcase(last, tokens[-1])
            for node in nodes
            if len(parts := without_stage(node.name).split(".")) >= len(tokens)
            and all(map(fnmatchcase, parts[-len(tokens) :], tokens))
        ]
        exact = [node for node in matches if without_stage(node.name).count(".") == path.count(".")]
        if not matches:
            notes.skip("in the plan, but no module here has that name", path)
        elif shards:
            notes.find("not-parallelized", *(n.name for n in exact or matches if n not in reached))


def _check_wrapped(model: Inventory, slots: list[Slot], parallel: list[Slot], notes: Notes) -> None:
    """A plan that misses leaves no trace, unless it reached the same layer of a bare block."""
    if any(slot.scope.hidden for slot in parallel):
        return
    hidden = [s for s in slots if s.scope.hidden and isinstance(s.node.module, _LAYERS)]
    reached = {_in_any_block(slot.name) for slot in parallel}
    missed = [slot.node.name for slot in hidden if _in_any_block(slot.name) in reached]
    notes.find("not-parallelized", *missed)
    room = parallel or data_parallel.world_size() > max(data_parallel.ranks(model), 1)
    if hidden and room and not missed:
        notes.skip(
            "tensor parallelism: no layer inside a compile or checkpoint wrapper is parallelized; "
            "if one should be, pass plan=, or call parallelize_module before wrapping"
        )


def _in_any_block(name: str) -> str:
    return re.sub(r"\b\d+\b", "*", without_stage(name), count=1)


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
        shapes = [tensors.shape(slot.tensor) or () for slot in rest[wrapper]]
        ranks = {min(shape, default=0) for shape in shapes}
        sides = {max(shape) for shape in shapes if len(shape) == 2}
        if (
            len(shapes) > 1
            and sides == {layer.in_features, layer.out_features}
            and max(ranks) < min(sides)
            and tensors.exchanges_shards(layer, layout[0].shape[-1])
        ):
            yield from rest[wrapper]
