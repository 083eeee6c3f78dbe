"""Layers that a tensor-parallel plan was meant to reach, and did not."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from torch import nn

from torchkeel.contract._audit import data_parallel
from torchkeel.contract._errors import ContractError
from torchkeel.contract._inventory import Inventory
from torchkeel.contract._report import Notes
from torchkeel.contract._tree import Node, without_stage
from torchkeel.contract._upstream import modules, plans, tensors


def check_plan(model: Inventory, plan: object, notes: Notes) -> None:
    """A path may be relative to any module, as when the plan is applied block by block."""
    by_name, by_last = defaultdict(list), defaultdict(list)
    for node in model.scopes:
        if not node.wrapper:
            by_name[without_stage(node.name)].append(node)
            by_last[without_stage(node.name).rpartition(".")[2]].append(node)
    reached = {node for node, scope in model.scopes.items() if scope.parallelized}
    # A layer may have been wrapped, by LoRA say, since the plan reached it.
    reached |= {node.parent for node in reached if node.parent}
    for path, shards in _parse(plan).items():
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


def _parse(plan: object) -> dict[str, bool]:
    """Each path, and whether its style shards parameters rather than only prepares activations."""
    paths = list(plan) if isinstance(plan, Iterable) and not isinstance(plan, str) else [plan]
    if wrong := [path for path in paths if not isinstance(path, str)]:
        raise ContractError(
            "audit: expected plan to be the dict given to parallelize_module, or its keys, "
            f"found {type(wrong[0]).__name__}"
        )
    styles = plan if isinstance(plan, dict) else {}
    return {str(p): not type(styles.get(p)).__name__.startswith("PrepareModule") for p in paths}


def check_traces(model: Inventory, earlier: frozenset[plans.Miss] | None, notes: Notes) -> None:
    """Without the plan. `earlier` is what torch had warned of by the time of the snapshot."""
    if not any(node.wrapper for node in model.scopes):
        return
    reached = _with_ancestors(node for node, scope in model.scopes.items() if scope.parallelized)
    layers = [node for node in model.scopes if isinstance(node.module, tensors.LAYERS)]
    missed = [*_unlike_their_twins(model, layers), *_on_a_split_sequence(model, layers)]
    warned = list(_warned_of(model, plans.misses() - (earlier or set()), reached))
    if earlier is not None:
        missed += warned
    elif warned:
        # The warning may have been about another model like this one.
        reason = "torch warned that a wrapper hid such layers from a tensor-parallel plan"
        notes.skip(f"{reason}; pass before= or plan= to tell if it was these", *warned)
    notes.find("not-parallelized", *missed)
    if not missed and (reached or data_parallel.world_size() > max(data_parallel.ranks(model), 1)):
        whole = _with_ancestors(layers) - reached
        if names := [n.name for n in model.scopes if n.wrapper in modules.HIDING and n in whole]:
            notes.skip(
                "no tensor parallelism inside these compile or checkpoint wrappers; if there "
                "should be, pass plan=, or call parallelize_module before wrapping",
                *names,
            )


def _with_ancestors(nodes: Iterable[Node]) -> set[Node]:
    found: set[Node] = set()
    for start in nodes:
        node: Node | None = start
        while node and node not in found:
            found.add(node)
            node = node.parent
    return found


def _unlike_their_twins(model: Inventory, layers: list[Node]) -> Iterator[str]:
    """The same layer is parallel in each block that has fewer wrappers."""
    twins: defaultdict[str, list[Node]] = defaultdict(list)
    for node in layers:
        twins[re.sub(r"\d+(?=\.)", "*", without_stage(node.name), count=1)].append(node)
    for group in twins.values():
        fewest = min(model.scopes[node].wrappers for node in group)
        if all(model.scopes[n].parallelized for n in group if model.scopes[n].wrappers == fewest):
            yield from (node.name for node in group if not model.scopes[node].parallelized)


def _on_a_split_sequence(model: Inventory, layers: list[Node]) -> Iterator[str]:
    """The embedding gives each rank a part of the sequence, and only a head could gather it."""
    parallel = [node.module for node in layers if model.scopes[node].parallelized]
    if sum(isinstance(layer, nn.Linear) for layer in parallel) > 1:
        return
    if any(map(tensors.splits_sequence, parallel)) and not any(
        tensors.prepares_inputs(node.module) for node in model.scopes
    ):
        scopes = {node.name: model.scopes[node] for node in layers}
        yield from (
            name for name, scope in scopes.items() if scope.wrappers and not scope.parallelized
        )


def _warned_of(
    model: Inventory, misses: frozenset[plans.Miss], reached: set[Node]
) -> Iterator[str]:
    """The modules that these entries would have matched, had there been no wrapper."""
    paths = defaultdict(set)
    for miss in misses:
        paths[miss.child, miss.child_class].add(miss.path)
    children = defaultdict(list)
    for node in model.scopes:
        children[node.parent].append(node)
    for node in model.scopes:
        if not (node.parent and node.parent.wrapper):
            continue
        kinds = [(node.path.rpartition(".")[2], cls.__name__) for cls in type(node.module).__mro__]
        for path in sorted({path for kind in kinds for path in paths.get(kind, ())}):
            found = [node]
            for token in path.split("."):
                while any(n.wrapper for n in found):
                    found = [inner for n in found for inner in (children[n] if n.wrapper else [n])]
                found = [
                    child
                    for n in found
                    for child in children[n]
                    if fnmatchcase(child.name.rpartition(".")[2], token)
                ]
            yield from (n.name for n in found if n not in reached)
