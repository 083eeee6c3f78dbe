"""What one rank notes for comparison with the others: its inputs, weights and gradients.

Each is filed under the groups of ranks within which it may be compared, so tensor-parallel ranks
and pipeline stages never meet.
"""

import functools
import hashlib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from torchkeel.contract._inventory import Inventory, Slot
from torchkeel.contract._tree import layers
from torchkeel.contract._upstream import ddp, fsdp, modules, tensors, values

_KEPT_STEPS = 16
_DEEPEST = 8


def group_key(group: dist.ProcessGroup) -> str:
    """The same on every rank of the group."""
    return _key_of(tuple(dist.get_process_group_ranks(group)))


@functools.lru_cache(maxsize=64)
def _key_of(ranks: tuple[int, ...]) -> str:
    return _hash(sorted(ranks))


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:12]


@functools.lru_cache(maxsize=1024)
def may_take_batches(cls: type) -> bool:
    return issubclass(cls, (*ddp.KINDS, *fsdp.kinds())) or modules.is_compile_wrapper(cls)


def data_parallel_groups(module: nn.Module) -> list[dist.ProcessGroup]:
    """If the module is where a batch enters DDP or FSDP."""
    found = []
    for layer in layers(module):
        if isinstance(layer, ddp.KINDS) and (group := ddp.group_of(layer)):
            found.append(group)
        elif isinstance(layer, fsdp.kinds()):
            found += fsdp.root_groups(layer)
    return [group for group in found if group.size() > 1]


def model_groups(model: Inventory) -> list[str]:
    """The groups whose ranks should have this same structure."""
    groups = [held.group for held in model.replicas.values() if held.group]
    for slot in model.slots:
        if layout := tensors.layout(slot.tensor):
            groups += layout[0].get_all_groups()
            break
    return sorted({group_key(group) for group in groups})


@dataclass(slots=True)
class Inputs:
    """For each group and step, a hash of all the inputs, and one of the tensors among them."""

    steps: defaultdict[str, list[list[str]]] = field(default_factory=lambda: defaultdict(list))
    unsynchronized: bool = False
    """A step followed a forward under `no_sync`, or local SGD is on."""
    _forwards: deque[tuple[list[str], str, str]] = field(default_factory=lambda: deque(maxlen=16))
    _trained_on: list[tuple[list[str], str, str]] = field(default_factory=list)
    _skipping_sync: bool = False

    def module_ran(self, module: nn.Module, inputs: object) -> None:
        if not (is_distributed() and (groups := data_parallel_groups(module))):
            return
        self._skipping_sync = any(map(ddp.skips_sync, layers(module)))
        with values.unobserved():
            leaves = list(_leaves(inputs, _DEEPEST))
        arrays = [text for is_array, text in leaves if is_array]
        self._forwards.append((list(map(group_key, groups)), _hash(leaves), _hash(arrays)))

    def before_backward(self) -> None:
        self._trained_on += self._forwards
        self._forwards.clear()

    def after_step(self) -> None:
        self.unsynchronized |= self._skipping_sync
        for key in {key for keys, _, _ in self._trained_on for key in keys}:
            calls = [call[1:] for call in self._trained_on if key in call[0]]
            self.steps[key].append([_hash(hashes) for hashes in zip(*calls, strict=True)])
        self._trained_on.clear()


def _leaves(value: Any, depth: int) -> Iterator[tuple[bool, str]]:
    if isinstance(value, Tensor):
        yield True, tensors.digest(value if value.is_nested else values.local(value))
    elif hasattr(value, "tobytes"):
        yield True, hashlib.sha256(value.tobytes()).hexdigest()
    elif isinstance(value, str | bytes | int | float):
        yield False, _hash(value)
    elif depth and not callable(value):
        if isinstance(value, Mapping):
            value = list(value.values())
        elif not isinstance(value, list | tuple):
            value = list(getattr(value, "__dict__", {}).values())
        for item in value:
            yield from _leaves(item, depth - 1)


@dataclass(slots=True)
class History:
    """Fingerprints of one parameter, by the number of steps that it had taken."""

    groups: list[str]
    """Those in which it is a replica. With none, only its gradients can show that it is one."""
    reduced: bool
    steps: int = 0
    weights: dict[str, int] = field(default_factory=dict)
    gradients: dict[str, int] = field(default_factory=dict)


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
            history.steps += 1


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
    return History([group_key(group) for group in groups], reduced)


def is_distributed() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1
