"""Each trainable parameter must be in one optimizer, once."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from torchkeel.contract._audit.report import Notes
from torchkeel.contract._errors import ContractError
from torchkeel.contract._inventory import Inventory
from torchkeel.contract._upstream import tensors


def held_by(optimizer: object) -> list[Tensor]:
    """The tensors of one optimizer or several. Anything with `param_groups` counts as one."""
    optimizers: list[Any] = [optimizer]
    if not hasattr(optimizer, "param_groups") and isinstance(optimizer, Iterable):
        optimizers = list(optimizer)
    wrong = [type(item).__name__ for item in optimizers if not hasattr(item, "param_groups")]
    if wrong or not optimizers:
        raise ContractError(
            "audit: expected an optimizer or a sequence of them, "
            f"found {wrong[0] if wrong else 'an empty sequence'}"
        )
    if len(set(map(id, optimizers))) < len(optimizers):
        raise ContractError("audit: expected distinct optimizers, found one repeated; pass it once")
    return [t for item in optimizers for group in item.param_groups for t in group["params"]]


def check(model: Inventory, held: list[Tensor], notes: Notes) -> None:
    counts = Counter(map(id, held))
    present = {id(slot.tensor) for slot in model.slots}
    foreign = {id(t): t for t in held if id(t) not in present}
    # A transform keeps a parameter's shape, so that is how its predecessor is known.
    shapes = {tensors.shape(t) for t in foreign.values()}
    trainable = [slot for slot in model.slots if slot.tensor.requires_grad]
    if not trainable:
        notes.find("nothing-trainable", *(slot.name for slot in model.slots))
    stale = False
    for slot in trainable:
        if slot.scope.opaque:
            continue
        if (count := counts[id(slot.tensor)]) > 1:
            notes.find("optimized-twice", slot.name)
        elif count == 0 and tensors.shape(slot.tensor) in shapes:
            notes.find("stale-optimizer", slot.name)
            stale = True
        elif count == 0:
            notes.find("not-in-optimizer", slot.name)
    if foreign and not stale:
        notes.skip(f"the optimizer also holds {len(foreign)} tensor(s) that are not in the model")
