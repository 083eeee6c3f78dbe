"""Modules as arguments, and their canonical names: those they would have with no wrapper."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass

from torch import Tensor, nn

from torchkeel.contract._errors import ContractError
from torchkeel.contract._upstream import modules as upstream


def one_module(value: object, place: str) -> nn.Module:
    if not isinstance(value, nn.Module):
        raise ContractError(f"{place}: expected an nn.Module, found {_kind(value)}")
    if not hasattr(value, "training"):
        raise ContractError(f"{place}: this {_kind(value)} has not called super().__init__()")
    return value


def _kind(value: object) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__


def several_modules(value: object, place: str) -> list[nn.Module]:
    """A module, or distinct modules in an order that is the same on every rank."""
    if isinstance(value, nn.Module):
        return [one_module(value, place)]
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping | Set | Tensor):
        raise ContractError(
            f"{place}: expected an nn.Module or a sequence of them, found {_kind(value)}"
        )
    found = [one_module(item, f"{place}: item {index}") for index, item in enumerate(value)]
    if not found:
        raise ContractError(f"{place}: expected at least one module, found an empty sequence")
    if len(counts := Counter(map(id, found))) < len(found):
        twice = max(counts, key=counts.__getitem__)
        places = [index for index, module in enumerate(found) if id(module) == twice]
        raise ContractError(
            f"{place}: expected distinct modules, found the same one repeated as items "
            f"{places[0]} and {places[1]}; pass it once"
        )
    return found


def stages(model: object, place: str) -> dict[str, nn.Module]:
    """The pipeline stages, by the prefix of their names. A single stage has none."""
    if isinstance(model, list | tuple):
        model = [upstream.stage_module(stage) for stage in model]
    found = several_modules(upstream.stage_module(model), place)
    return {f"[{index}]" if len(found) > 1 else "": stage for index, stage in enumerate(found)}


def without_stage(name: str) -> str:
    return name.partition("].")[2] if name.startswith("[") else name


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def layers(module: nn.Module) -> list[nn.Module]:
    """The module, what it wraps, and so on inwards."""
    found = [module]
    while wrapped := upstream.wrapping(found[-1]):
        found.append(wrapped[2])
    return found


@dataclass(slots=True, eq=False)
class Node:
    """A module at one place in the tree. A wrapper has the name of the module that it wraps."""

    name: str
    path: str
    """The name that torch gives it."""
    module: nn.Module
    parent: "Node | None"
    wrapper: str | None


def walk(root: nn.Module, prefix: str = "") -> Iterator[Node]:
    """In torch's order, but a shared module under each of its names. Cycles are cut."""
    ancestors: dict[int, None] = {}
    stack: list[tuple[str, str, nn.Module, Node | None, int]] = [(prefix, "", root, None, 0)]
    while stack:
        name, path, module, parent, depth = stack.pop()
        while len(ancestors) > depth:
            ancestors.popitem()
        if id(module) in ancestors:
            continue
        ancestors[id(module)] = None
        wrapper, inner, _ = upstream.wrapping(module) or (None, None, None)
        yield (node := Node(name, path, module, parent, wrapper))
        for key, child in reversed(upstream.children(module)):
            below = name if key == inner else join(name, key)
            stack.append((below, join(path, key), child, node, depth + 1))
