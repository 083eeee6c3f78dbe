"""Run every check over one inventory."""

from collections.abc import Iterable, Sequence

from torch import nn
from torch.optim import Optimizer

from torchkeel.contract._audit import (
    adapters,
    checkpointing,
    data_parallel,
    gradients,
    optimizers,
    snapshots,
    tensor_parallel,
    unreached,
)
from torchkeel.contract._audit.snapshots import Past, Snapshot
from torchkeel.contract._errors import ContractError
from torchkeel.contract._inventory import Inventory, take_inventory
from torchkeel.contract._report import Notes, Report
from torchkeel.contract._upstream import tensors


def audit(
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    before: Snapshot | None = None,
    plan: Iterable[str] | None = None,
) -> Report:
    """Find what will make this model train wrongly, or fail later.

    It changes nothing, reads no tensor data and runs no collective, so it sees one rank only.
    Call it before the first step. After a backward, it also names what got no gradient.

    Args:
        model: The model, or this rank's pipeline stages. A DDP wrapper around it is found.
        optimizer: All the optimizers that train it.
        before: A `snapshot` from before the transforms. Without it, most broken ties and
            what `to_empty` left unwritten cannot be seen, and FSDP's `ignored_params` look like
            parameters that were added later.
        plan: The plan given to `parallelize_module`. Without it, a plan that missed every layer
            shows only in torch's warning, which a filter may have dropped.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4))
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> model[0] = torch.nn.Linear(4, 4)  # too late for the optimizer
        >>> [(f.code, f.names) for f in contract.audit(model, optimizer).findings]
        [('stale-optimizer', ('0.weight', '0.bias'))]
    """
    if before is not None and not isinstance(before, Snapshot):
        raise ContractError(
            f"audit: expected before to be a Snapshot, found {type(before).__name__}; "
            "pass snapshot(model)"
        )
    inventory = take_inventory(model, "audit", look_outside=True)
    given = [] if optimizer is None else optimizers.several(optimizer, "audit")
    notes = Notes()
    past = Past() if before is None else snapshots.check(before, inventory, notes)
    if given:
        optimizers.check(inventory, optimizers.held_by(given), past.tensors, notes)
    else:
        notes.skip("optimizers: none was given")
    check_structure(inventory, past, plan, notes)
    gradients.check(inventory, len(given), notes)
    if before is None:
        notes.skip("ties: no snapshot was given as before=")
    for slot in inventory.slots:
        if tensors.is_lazy(slot.tensor):
            notes.skip("lazy; audit again after the first forward", slot.name)
        elif slot.tensor.is_meta:
            notes.skip("on the meta device; audit again after to_empty", slot.name)
    return notes.report()


def check_structure(model: Inventory, past: Past, plan: object, notes: Notes) -> None:
    """The checks that need neither an optimizer nor a backward."""
    for reason in model.unreadable:
        notes.skip(f"optimizers and gradient reduction: {reason}")
    data_parallel.check(model, past.predate_fsdp, notes)
    if plan is None:
        unreached.check_traces(model, past.misses, notes)
    else:
        unreached.check_plan(model, plan, notes)
    tensor_parallel.check(model, notes)
    checkpointing.check(model, notes)
    adapters.check(model, notes)
