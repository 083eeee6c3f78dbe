"""Run every check over one inventory."""

from collections.abc import Iterable, Sequence

from torch import nn
from torch.optim import Optimizer

from torchkeel.contract._audit import (
    checkpointing,
    data_parallel,
    optimizers,
    snapshots,
    tensor_parallel,
    unreached,
)
from torchkeel.contract._audit.report import Notes, Report
from torchkeel.contract._audit.snapshots import Past, Snapshot
from torchkeel.contract._errors import ContractError
from torchkeel.contract._inventory import take_inventory
from torchkeel.contract._upstream import tensors


def audit(
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    before: Snapshot | None = None,
    plan: Iterable[str] | None = None,
) -> Report:
    """Find what will make this model train wrongly, or fail later. Call it before the first step.

    It changes nothing, reads no tensor data and runs no collective, so it sees one rank only.

    Args:
        model: The outermost module, or this rank's pipeline stages.
        optimizer: All the optimizers that train it.
        before: A `snapshot` from before the transforms. Without it, a broken tie cannot be seen,
            and FSDP's `ignored_params` look like parameters that were added later.
        plan: The plan given to `parallelize_module`. Without it, a plan that missed every layer
            shows only in torch's warning, which a filter may have dropped.
    """
    if before is not None and not isinstance(before, Snapshot):
        raise ContractError(
            f"audit: expected before to be a Snapshot, found {type(before).__name__}; "
            "pass snapshot(model)"
        )
    inventory = take_inventory(model, "audit")
    notes = Notes()
    for reason in inventory.unreadable:
        notes.skip(f"optimizers and gradient reduction: {reason}")
    past = Past() if before is None else snapshots.check(before, inventory, notes)
    if optimizer is None:
        notes.skip("optimizers: none was given")
    else:
        optimizers.check(inventory, optimizers.held_by(optimizer), past.tensors, notes)
    data_parallel.check(inventory, past.predate_fsdp, notes)
    if plan is None:
        unreached.check_traces(inventory, past.misses, notes)
    else:
        unreached.check_plan(inventory, plan, notes)
    tensor_parallel.check(inventory, notes)
    checkpointing.check(inventory, notes)
    if before is None:
        notes.skip("ties: no snapshot was given as before=")
    for slot in inventory.slots:
        if tensors.is_lazy(slot.tensor):
            notes.skip("lazy; audit again after the first forward", slot.name)
        elif slot.tensor.is_meta:
            notes.skip("on the meta device; audit again after to_empty", slot.name)
    return notes.report()
