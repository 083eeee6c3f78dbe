"""Find a job's models and optimizers among the objects of the process."""

import gc
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor, nn

from torchkeel.contract._inventory import Inventory, take_inventory
from torchkeel.contract._tree import layers
from torchkeel.contract._upstream import fsdp, heap, modules


def find(
    optimized: Sequence[Tensor], built: Mapping[int, nn.Module], ran: Mapping[int, nn.Module]
) -> list[nn.Module]:
    """The outermost modules with a parameter that is optimized, or that has a gradient.

    A stale optimizer holds nothing of its model, hence the second test. The heap is searched only
    if the modules that were seen to be built or to run do not account for every optimized tensor,
    since that takes a tenth of a second.
    """
    keys = set(map(id, optimized))

    def held(roots: list[nn.Module]) -> list[set[int]]:
        return [keys.intersection(map(id, modules.all_parameters(root))) for root in roots]

    found = _outermost(optimized, {**built, **ran}, ran)
    if all(shares := held(found)) and keys == set().union(*shares):
        return found
    if not all(shares):
        del found
        gc.collect()  # A model that the script has dropped can linger in a cycle.
    alive = {id(module): module for module in heap.instances(nn.Module)}
    return _outermost(optimized, {**alive, **built, **ran}, ran)


def _outermost(
    optimized: Sequence[Tensor], alive: dict[int, nn.Module], ran: Mapping[int, nn.Module]
) -> list[nn.Module]:
    alive = {key: module for key, module in alive.items() if "_modules" in vars(module)}
    inner = {id(child) for module in alive.values() for _, child in modules.children(module)}
    position = {id(tensor): index for index, tensor in enumerate(optimized)}
    candidates = []
    for key, root in alive.items():
        if key in inner:
            continue
        trained = {id(t) for t in modules.all_parameters(root) if id(t) in position or has_grad(t)}
        if trained:
            # `replicate` and dropped wrappers hold the same parameters as the real model.
            is_real = key in ran, not isinstance(layers(root)[-1], nn.ParameterList)
            candidates.append((trained, is_real, root))
    covered: set[int] = set()
    found = []
    for trained, _, root in sorted(candidates, key=lambda c: (len(c[0]), c[1]), reverse=True):
        if not trained <= covered:
            covered |= trained
            first = min(position.get(key, len(position)) for key in trained)
            found.append((first, _class_name(root), root))
    return [root for _, _, root in sorted(found, key=lambda entry: entry[:2])]


def has_grad(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf and tensor.grad is not None


def _class_name(module: nn.Module) -> str:
    return modules.plain_type(layers(module)[-1])


def take_inventories(roots: Iterable[nn.Module]) -> dict[str, Inventory]:
    """By the prefix of their names: none for a single model, or else its class in brackets."""
    roots = list(roots)
    counts: Counter[str] = Counter()
    found = {}
    for root in roots:
        counts[name := _class_name(root)] += 1
        prefix = f"[{name}]" if counts[name] == 1 else f"[{name} {counts[name]}]"
        prefix = prefix if len(roots) > 1 else ""
        # Looking for a DDP around it searches the heap, and FSDP has taken its parameters anyway.
        outside = not isinstance(root, fsdp.kinds())
        found[prefix] = take_inventory(root, "watch", look_outside=outside, prefix=prefix)
    return found
