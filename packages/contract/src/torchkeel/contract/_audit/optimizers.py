"""Each trainable parameter must be in one optimizer, once."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from torchkeel.contract._errors import ContractError
from torchkeel.contract._inventory import Inventory
from torchkeel.contract._report import Notes
from torchkeel.contract._upstream import tensors


def several(optimizer: object, place: str) -> list[Any]:
    """One optimizer or a sequence of them. Anything with `param_groups` counts as one."""
    optimizers: list[Any] = [optimizer]
    if not hasattr(optimizer, "param_groups") and isinstance(optimizer, Iterable):
        optimizers = list(optimizer)
    wrong = [type(item).__name__ for item in optimizers if not hasattr(item, "param_groups")]
    if wrong or not optimizers:
        raise ContractError(
            f"{place}: expected an optimizer or a sequence of them, "
            f"found {wrong[0] if wrong else 'an empty sequence'}"
        )
    if len(set(map(id, optimizers))) < len(optimizers):
        raise ContractError(
            f"{place}: expected distinct optimizers, found one repeated; pass it once"
        )
    return optimizers


def held_by(optimizers: Iterable[Any]) -> list[Tensor]:
    return [t for item in optimizers for group in item.param_groups for t in group["params"]]


def check(model: Inventory, held: list[Tensor], former: frozenset[int], notes: Notes) -> None:
    counts = Counter(map(id, held))
    present = {id(slot.tensor) for slot in model.slots}
    foreign = {id(t): t for t in held if id(t) not in present}
    # A transform keeps a parameter's shape, so that is how its predecessor is known.
    shapes = {tensors.shape(t) for t in foreign.values()}
    trainable = [slot for slot in model.slots if slot.tensor.requires_grad]
    if not trainable:
        notes.find("nothing-trainable", *(slot.name for slot in model.slots))
    missing = {id(s.tensor): s.tensor for s in trainable if id(s.tensor) not in counts}
    mastered = _mastered(list(missing.values()), list(foreign.values()), former)
    stale = False
    for slot in trainable:
        if slot.scope.opaque:
            continue
        if (count := counts[id(slot.tensor)]) > 1:
            notes.find("optimized-twice", slot.name)
        elif id(slot.tensor) in mastered:
            notes.skip(
                "the optimizer holds what look like master copies; these train only if the "
                "updates are copied back",
                slot.name,
            )
        elif count == 0 and tensors.shape(slot.tensor) in shapes:
            notes.find("stale-optimizer", slot.name)
            stale = True
        elif count == 0:
            notes.find("not-in-optimizer", slot.name)
    if foreign and not (stale or mastered):
        notes.skip(f"the optimizer also holds {len(foreign)} tensor(s) that are not in the model")


def _mastered(missing: list[Tensor], foreign: list[Tensor], former: frozenset[int]) -> set[int]:
    """The parameters that seem to be trained through copies: one each, or all in flat buffers."""
    missing = [t for t in missing if not tensors.is_lazy(t)]
    copies = [t for t in foreign if not (t.is_meta or tensors.is_lazy(t))]
    # A tensor that is no Parameter was never in a model. One that is may have been replaced.
    plain = [t for t in copies if not isinstance(t, nn.Parameter)]
    copies = [t for t in copies if isinstance(t, nn.Parameter) and id(t) not in former]
    alike = {_form(t) for t in plain}
    widths = {_form(t): t.element_size() for t in copies}
    found = {
        id(t) for t in missing if _form(t) in alike or widths.get(_form(t), 0) > t.element_size()
    }
    narrowest = min((t.element_size() for t in missing), default=0)
    flat = [
        t for t in (*plain, *(t for t in copies if t.element_size() > narrowest)) if t.ndim == 1
    ]
    if sum(t.numel() for t in flat) == sum(t.numel() for t in missing):
        return set(map(id, missing))
    return found


def _form(tensor: Tensor) -> object:
    return tensors.shape(tensor), tensors.layout(tensor)
