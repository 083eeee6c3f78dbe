"""Refuse a transform that would break the FSDP or DDP that already holds the module.

One that declares new or removed parameters is refused before it runs. Other changes are harmless
or not according to what they touch, so they are judged afterwards, and undone.
"""

import gc
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchkeel.contract._errors import ContractError, listed
from torchkeel.contract._transform.effects import Layout, layout
from torchkeel.contract._upstream import Unreadable, ddp, fsdp
from torchkeel.contract._upstream.capture import Backup, Scan
from torchkeel.contract._upstream.writes import SET_DATA

RESHAPING = frozenset({"add_parameters", "remove_parameters"})
_FSDP = ("FSDP", "fully_shard")
_DDP = ("DDP", "DistributedDataParallel (or replicate's first forward)")


def _refusal(label: str, does: str, holder: tuple[str, str], names: list[str]) -> ContractError:
    return ContractError(
        f"{label}: {does}, but {holder[0]} already holds {listed(names) or 'the module'} and "
        f"would not pick up the change; apply {label} before {holder[1]}",
        names,
    )


def _owned_by(modules: Iterable[nn.Module], found: Layout) -> dict[str, int]:
    """The parameters of these modules, each with its module's id."""
    keys = set(map(id, modules))
    owners = {name: found.modules[name.rpartition(".")[0]] for name in found.parameters}
    return {name: owner for name, owner in owners.items() if owner in keys}


def _despite_garbage(search: Callable[[], bool]) -> bool:
    """A DDP that the user has dropped can linger in a cycle, and must not refuse anything."""
    if not search():
        return False
    gc.collect()
    return search()


def check_before(label: str, before: Scan, backup: Backup) -> None:
    does = "adds or removes parameters"
    if managed := backup.under_fsdp():
        raise _refusal(label, does, _FSDP, list(_owned_by(managed, layout(before))))
    if _despite_garbage(lambda: bool(ddp.wrappers_around(before.modules, before.tensors))):
        raise _refusal(label, does, _DDP, list(layout(before).parameters))


def is_held(before: Scan, backup: Backup) -> bool:
    return bool(backup.under_fsdp() or ddp.wrappers_around(before.modules, before.tensors))


def guard(label: str, before: Scan) -> AbstractContextManager[object]:
    """Converting a parameter in place drops DDP's hooks for good, so it is stopped, not undone."""
    held = ddp.wrappers_around(before.modules, before.tensors)
    return _NoConversion(label, before) if held else nullcontext()


class _NoConversion(TorchFunctionMode):
    def __init__(self, label: str, before: Scan) -> None:
        super().__init__()
        self._label, self._before = label, before

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func == SET_DATA:
            self._check(*args)
        return func(*args, **(kwargs or {}))

    def _check(self, old: Tensor, new: Tensor) -> None:
        if not old.requires_grad or (old.dtype, old.device) == (new.dtype, new.device):
            return
        if _despite_garbage(lambda: bool(ddp.wrappers_around([], [old]))):
            names = [n for n, r in layout(self._before).parameters.items() if r[1] == id(old)]
            raise _refusal(self._label, "changes the dtype or device of parameters", _DDP, names)


def check_after(
    label: str, before: Scan, after: Scan, backup: Backup, old: Layout, new: Layout
) -> None:
    try:
        if names := _lost_to_fsdp(after, backup, old):
            raise _refusal(label, "replaces or converts parameters, or their modules", _FSDP, names)
        if _despite_garbage(lambda: bool(_lost_to_ddp(before, old, new))):
            does = "replaces, converts, freezes or unfreezes parameters"
            raise _refusal(label, does, _DDP, _lost_to_ddp(before, old, new))
    except Unreadable as error:
        raise ContractError(f"{label}: {error}; apply {label} before FSDP or DDP") from error


def _lost_to_fsdp(after: Scan, backup: Backup, old: Layout) -> list[str]:
    """FSDP writes each parameter back to the module and attribute where it first found it."""
    if not (managed := backup.under_fsdp()):
        return []
    # A forward or a `to_empty` inside the transform makes FSDP itself swap them.
    own = {
        (id(module), attribute, id(form))
        for root in managed
        if isinstance(root, fsdp.kinds())
        for held in fsdp.unit(root).parameters
        if held.linked
        for module, attribute in held.places
        for form in held.forms
    }
    lost = []
    for name, owner in _owned_by(managed, old).items():
        attribute, tensor, shape, dtype, _ = old.parameters[name]
        now = after.records[owner][1] if owner in after.records else ()
        if not any(
            r[:4] == (attribute, tensor, shape, dtype)
            or (r[2] == shape and (owner, attribute, r[1]) in own)
            for r in now
        ):
            lost.append(name)
    return lost


def _lost_to_ddp(before: Scan, old: Layout, new: Layout) -> list[str]:
    """DDP hooks the tensors that were trainable when it was built."""
    if not (wrappers := ddp.wrappers_around(before.modules, before.tensors)):
        return []
    now = {record[1]: record for record in new.parameters.values()}
    lost: dict[str, None] = {}
    for held in map(ddp.replicas, wrappers):
        for name, (_, key, shape, dtype, trained) in old.parameters.items():
            if key not in held.seen:
                continue
            if (record := now.get(key)) is None:
                successor = new.parameters.get(name)
                broken = key in held.reduced or (successor is not None and successor[4])
            elif record[4] != trained:
                reduced = key in held.reduced
                broken = not reduced if record[4] else reduced and not held.allows_unused
            else:
                broken = key in held.converted and record[2:4] != (shape, dtype)
            if broken:
                lost[name] = None
    return list(lost)
