"""Ties that PEFT broke. It keeps the tied layer in the model, so the tie still looks whole."""

from collections import defaultdict

from torchkeel.contract._inventory import Inventory, Slot
from torchkeel.contract._report import Notes


def check(model: Inventory, notes: Notes) -> None:
    ties = defaultdict(list)
    for slot in model.slots:
        ties[id(slot.tensor)].append(slot)
    for tie in ties.values():
        if len(tie) == 1:
            continue
        used = [_in_use(slot, model) for slot in tie]
        if len({id(slot.tensor) for slot in used}) > 1:
            notes.find("untied", *(slot.name for slot in used))
        elif 0 < sum(".base_layer." in f".{slot.name}" for slot in tie) < len(tie):
            notes.skip(
                "tied, with an adapter on one side only; merging it would change the other too",
                *(slot.name for slot in tie),
            )


def _in_use(slot: Slot, model: Inventory) -> Slot:
    """The copy that `modules_to_save` trains in this parameter's place, if there is one."""
    wrapper, found, inside = slot.name.rpartition("original_module.")
    if not found:
        return slot
    copies = (
        other
        for other in model.slots
        if other.name.startswith(f"{wrapper}modules_to_save.")
        and other.name.endswith(f".{inside}")
        and other.tensor.requires_grad
    )
    return next(copies, slot)
