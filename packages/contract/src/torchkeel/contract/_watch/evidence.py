"""All that one rank has seen of its job. Parameters are known by `id` until they are named."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from torchkeel.contract._agree import describe
from torchkeel.contract._audit.run import check_structure
from torchkeel.contract._audit.snapshots import Past
from torchkeel.contract._inventory import Inventory, Slot
from torchkeel.contract._report import Notes
from torchkeel.contract._tree import join
from torchkeel.contract._upstream import modules, values
from torchkeel.contract._watch import models, replicas
from torchkeel.contract._watch.carry_over import CarryOver
from torchkeel.contract._watch.clipping import Clipping
from torchkeel.contract._watch.inputs import Inputs
from torchkeel.contract._watch.markers import Markers
from torchkeel.contract._watch.rounding import Rounding
from torchkeel.contract._watch.steps import Steps


@dataclass(slots=True)
class Evidence:
    steps: Steps = field(default_factory=Steps)
    ran: weakref.WeakValueDictionary[int, nn.Module] = field(
        default_factory=weakref.WeakValueDictionary
    )
    compiled: bool = False
    failure: str = ""
    ignored_by_fsdp: set[tuple[int, str]] = field(default_factory=set)
    """By module and attribute, since `to_empty` replaces the tensors."""

    roots: list[nn.Module] = field(default_factory=list)
    models: dict[str, Inventory] = field(default_factory=dict)
    slots: list[Slot] = field(default_factory=list)
    audit: Notes = field(default_factory=Notes)
    structures: dict[str, describe.Structure] = field(default_factory=dict)
    model_groups: dict[str, list[str]] = field(default_factory=dict)

    received: set[int] = field(default_factory=set)
    leftover: set[int] = field(default_factory=set)
    reused: set[int] = field(default_factory=set)
    """Two steps applied one gradient."""
    any_nonzero: bool = False
    idle: dict[int, tuple[object, int]] = field(default_factory=dict)
    """The dtype and fingerprint of those that no optimizer updates. An EMA copy moves anyway."""

    markers: Markers = field(default_factory=Markers)
    carry_over: CarryOver = field(default_factory=CarryOver)
    clipping: Clipping = field(default_factory=Clipping)
    rounding: Rounding = field(default_factory=Rounding)
    inputs: Inputs = field(default_factory=Inputs)
    weights: replicas.Weights = field(default_factory=replicas.Weights)

    _waiting: list[Tensor] = field(default_factory=list)
    _unchanged: dict[int, tuple[Tensor, int]] = field(default_factory=dict)

    def survey(self, roots: list[nn.Module]) -> None:
        """Audit the models now, while they train. A script may convert them before it ends."""
        self.roots, self.models = roots, models.take_inventories(roots)
        self.slots = [slot for model in self.models.values() for slot in model.slots]
        self._waiting = [slot.tensor for slot in self.slots if slot.tensor.is_leaf]
        self.audit = Notes()
        for model in self.models.values():
            ignored = frozenset(
                slot
                for slot in model.slots
                if (id(slot.node.module), slot.attribute) in self.ignored_by_fsdp
            )
            check_structure(model, Past(predate_fsdp=ignored), None, self.audit)
        if replicas.is_distributed():
            self.structures = {key: _structure(model) for key, model in self.models.items()}
            self.model_groups = {key: replicas.model_groups(m) for key, m in self.models.items()}
            with values.unobserved():
                for model in self.models.values():
                    self.weights.follow(model)
        with values.unobserved():
            self.markers.before_first_step(self.models.values())

    def covers(self, parameters: Sequence[Tensor]) -> bool:
        return {id(slot.tensor) for slot in self.slots}.issuperset(map(id, parameters))

    def note_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Called at a step, with its optimizer's parameters."""
        own = set(map(id, parameters)) if self._waiting else set()
        for tensor in self._waiting:
            if tensor.grad is not None and id(tensor) not in self.received:
                self.received.add(id(tensor))
                if id(tensor) not in own:
                    self._unchanged[id(tensor)] = tensor, values.version(tensor.grad)
        self._waiting = [tensor for tensor in self._waiting if id(tensor) not in self.received]
        used = [tensor for tensor in parameters if tensor.grad is not None]
        self.received.update(map(id, used))
        if len(self.steps.current) > 1:
            self.reused.update(id(tensor) for tensor in used if not self.clipping.is_new(tensor))
        if not self.any_nonzero:
            grads = (tensor.grad for tensor in reversed(used) if tensor.grad is not None)
            self.any_nonzero = any(values.nonzero([grad])[0] for grad in grads)

    def note_leftovers(self) -> None:
        """Around each backward. A gradient that nothing touches is from earlier training."""
        self._unchanged = {
            key: (tensor, was)
            for key, (tensor, was) in self._unchanged.items()
            if tensor.grad is not None and values.version(tensor.grad) == was
        }
        self.leftover = set(self._unchanged)

    def note_idle(self, parameters: Sequence[Tensor]) -> None:
        updated = self.received.intersection(map(id, parameters))
        for tensor in (slot.tensor for slot in self.slots):
            if tensor.requires_grad and id(tensor) not in updated and id(tensor) not in self.idle:
                self.idle[id(tensor)] = tensor.dtype, values.fingerprint(tensor)

    def moved_by_itself(self, tensor: Tensor) -> bool:
        dtype, was = self.idle.get(id(tensor), (None, 0))
        return dtype == tensor.dtype and values.fingerprint(tensor) != was


def _structure(model: Inventory) -> describe.Structure:
    found = describe.structure(model)
    for node in model.scopes:  # A cache, such as a rotary table, grows with each rank's batch.
        for attribute in modules.unsaved_buffers(node.module):
            found["buffer"].pop(join(node.name, attribute), None)
    return found
