"""After a backward: the trainable parameters that it did not reach."""

from torchkeel.contract._inventory import Inventory
from torchkeel.contract._report import Notes
from torchkeel.contract._tree import Node
from torchkeel.contract._upstream import modules


def check(model: Inventory, optimizers: int, notes: Notes) -> None:
    trainable = [s for s in model.slots if s.tensor.requires_grad and s.tensor.is_leaf]
    if all(slot.tensor.grad is None for slot in trainable):
        return
    # A reentrant checkpoint gives no gradient if nothing ahead of it trains. Where optimizers take
    # turns, another one's gradients may simply have been cleared.
    first = optimizers <= 1
    for slot in trainable:
        if slot.tensor.grad is not None:
            first = False
        elif first and _is_reentrant(slot.node):
            notes.find("no-gradient", slot.name)
        else:
            notes.skip(
                "got no gradient in the last backward, which is a fault if their modules ran; "
                "torchkeel-contract run can tell",
                slot.name,
            )


def _is_reentrant(node: Node | None) -> bool:
    while node and not modules.checkpoints_reentrantly(node.module):
        node = node.parent
    return node is not None
