"""What one rank notes for comparison with the others: its weights and gradients.

Each is filed under the groups of ranks within which it may be compared, so tensor-parallel ranks
and pipeline stages never meet.
"""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch.distributed as dist
from torch import Tensor

from torchkeel.contract._inventory import Inventory, Slot
from torchkeel.contract._upstream import tensors, values

_KEPT_STEPS = 16


def group_key(group: dist.ProcessGroup) -> str:
    """The same on every rank of the group."""
    return _key_of(tuple(dist.get_process_group_ranks(group)))


@functools.lru_cache(maxsize=64)
def _key_of(ranks: tuple[int, ...]) -> str:
    return short_hash(sorted(ranks))


def short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:12]


def model_groups(model: Inventory) -> list[str]:
    """The groups whose ranks should have this same structure."""
    groups = [held.group for held in model.replicas.values() if held.group]
    for slot in model.slots:
        if layout := tensors.layout(slot.tensor):
            groups += layout[0].get_all_groups()
            break
    return sorted({group_key(group) for group in groups})


@dataclass(slots=True)
class History:
    """Fingerprints of one parameter, by the number of steps that it had taken."""

    groups: list[str]
    """Those in which it is a replica. With none, only its gradients can show that it is one."""
    reduced: bool
    tensor_parallel: bool
    steps: int = 0
    weights: dict[str, int] = field(default_factory=dict)
    gradients: dict[str, int] = field(default_factory=dict)
    computed: dict[str, tuple[int, float, float]] = field(default_factory=dict)
    """A gradient that each tensor-parallel rank computes: fingerprint, a sample's norm and sum."""


class Weights:
    def __init__(self) -> None:
        self.histories: dict[int, History] = {}

    def follow(self, model: Inventory) -> None:
        """Also notes the values at the start, for frozen parameters too."""
        for slot in model.slots:
            if (found := _history(slot)) is None:
                continue
            history = self.histories.setdefault(id(slot.tensor), found)
            history.groups, history.reduced = found.groups, found.reduced
            if history is found:
                history.weights["0"] = values.fingerprint(slot.tensor)

    def before_step(self, parameters: Sequence[Tensor]) -> None:
        """Not after the step, since a script may still bring its replicas together then."""
        for tensor in parameters:
            if (history := self.histories.get(id(tensor))) and history.steps:
                history.weights[str(history.steps)] = values.fingerprint(tensor)
                if history.steps > _KEPT_STEPS:
                    del history.weights[str(history.steps - 1)]

    def after_step(self, parameters: Sequence[Tensor]) -> None:
        for tensor in parameters:
            if not (tensor.requires_grad and (history := self.histories.get(id(tensor)))):
                continue
            if not history.reduced and history.steps < 2 and tensor.grad is not None:
                history.gradients[str(history.steps)] = values.fingerprint(tensor.grad)
            if history.tensor_parallel and (grad := tensor.grad) is not None and _is_whole(grad):
                sample = values.sample(grad)
                outline = values.fingerprint(grad), float(sample.norm()), float(sample.sum())
                history.computed[str(history.steps)] = outline
            history.steps += 1


def _is_whole(grad: Tensor) -> bool:
    layout = tensors.layout(grad)
    return not (layout and any(placement.is_partial() for placement in layout[1]))


def _history(slot: Slot) -> History | None:
    key = id(slot.tensor)
    if slot.scope.opaque or any(key in held.ignored for held in slot.scope.replicas):
        return None
    groups = [held.group for held in slot.scope.replicas if held.group]
    reduced = any(key in held.reduced for held in slot.scope.replicas)
    if layout := tensors.layout(slot.tensor):
        mesh, placements = layout
        if slot.sharded or mesh.get_coordinate() is None:
            groups = []  # FSDP has taken it from any DDP around it.
        if mesh.get_coordinate() is not None:
            groups += [mesh.get_group(dim) for dim, p in enumerate(placements) if p.is_replicate()]
        if not (groups := [group for group in groups if group.size() > 1]):
            return None
        reduced = True
    return History([group_key(group) for group in groups], reduced, slot.tensor_parallel)


def is_distributed() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1
