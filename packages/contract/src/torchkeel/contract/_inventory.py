"""Every parameter of a model, with what holds it. It reads no tensor data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from torchkeel.contract._tree import Node, join, layers, stages, walk
from torchkeel.contract._upstream import Unreadable, ddp, fsdp, modules, tensors


@dataclass(frozen=True, slots=True)
class Scope:
    """What is in force on a module, from itself and from those above it."""

    fsdp: bool = False
    replicas: tuple[ddp.Replicas, ...] = ()
    parallelized: bool = False
    wrappers: int = 0
    """The compile and checkpoint wrappers around it."""
    opaque: bool = False
    """What holds it could not be read."""


@dataclass(slots=True, eq=False)
class Slot:
    """A parameter under one of its names."""

    name: str
    node: Node
    attribute: str
    scope: Scope
    tensor: Tensor
    """What an optimizer must hold: FSDP's shard, even while the module shows the whole."""
    sharded: fsdp.Sharded | None = None
    displaced: bool = False
    """FSDP manages this place, and something else has been put there."""

    @property
    def tensor_parallel(self) -> bool:
        if self.sharded and not self.displaced:
            return self.sharded.tensor_parallel
        return tensors.layout(self.tensor) is not None


@dataclass(slots=True)
class Inventory:
    stages: dict[str, nn.Module]
    scopes: dict[Node, Scope] = field(default_factory=dict)
    """Every module, in order."""
    slots: list[Slot] = field(default_factory=list)
    units: dict[Node, fsdp.Unit] = field(default_factory=dict)
    replicas: dict[Node, ddp.Replicas] = field(default_factory=dict)
    unreadable: dict[str, None] = field(default_factory=dict)


def take_inventory(
    model: object, place: str, *, look_outside: bool = False, prefix: str = ""
) -> Inventory:
    """With `look_outside`, a DDP wrapper around the model counts as if it had been given."""
    found = Inventory(stages(model, place))
    sharded: set[int] = set()
    for key, stage in found.stages.items():
        for node in walk(stage, key or prefix):
            above = found.scopes[node.parent] if node.parent else Scope()
            try:
                if look_outside and not node.parent:
                    above = _around(node, found)
                found.scopes[node] = _enter(node, above, found, sharded)
            except Unreadable as error:
                found.unreadable[str(error)] = None
                found.scopes[node] = replace(above, opaque=True)
    places = {
        (id(module), attribute): held
        for unit in found.units.values()
        for held in unit.parameters
        for module, attribute in held.places
    }
    for node, scope in found.scopes.items():
        for attribute, tensor in modules.parameters(node.module):
            slot = Slot(join(node.name, attribute), node, attribute, scope, tensor)
            if places and (held := places.get((id(node.module), attribute))):
                shard = _shard_behind(tensor, held)
                slot.sharded, slot.displaced = held, shard is None
                slot.tensor = tensor if shard is None else shard
            found.slots.append(slot)
    return found


def members(models: Iterable[Inventory]) -> Iterator[tuple[Node, str, Tensor]]:
    """Each parameter and buffer, with its module and attribute."""
    for model in models:
        yield from ((slot.node, slot.attribute, slot.tensor) for slot in model.slots)
        for node in model.scopes:
            yield from ((node, name, buffer) for name, buffer in modules.buffers(node.module))


def _around(root: Node, found: Inventory) -> Scope:
    if any(isinstance(layer, ddp.KINDS) for layer in layers(root.module)):
        return Scope()
    if (held := ddp.enclosing(layers(root.module)[-1])) is None:
        return Scope()
    found.replicas[root] = held
    return Scope(replicas=(held,))


def _enter(node: Node, scope: Scope, found: Inventory, sharded: set[int]) -> Scope:
    module = node.module
    if node.wrapper == modules.FSDP1:
        raise Unreadable("FullyShardedDataParallel (FSDP1) flattens its parameters")
    if node.wrapper in modules.HIDING:
        scope = replace(scope, wrappers=scope.wrappers + 1)
    if tensors.is_parallelized(module):
        scope = replace(scope, parallelized=True)
    if isinstance(module, fsdp.kinds()):
        if id(module) not in sharded:
            found.units[node] = unit = fsdp.unit(module)
            sharded.update(map(id, unit.modules))
        scope = replace(scope, fsdp=True)
    if isinstance(module, ddp.KINDS):
        found.replicas[node] = held = ddp.replicas(module)
        scope = replace(scope, replicas=(*scope.replicas, held))
    return scope


def _shard_behind(tensor: Tensor, held: fsdp.Sharded) -> Tensor | None:
    if any(tensor is form for form in held.forms):
        return held.shard if held.linked else None
    module, attribute = held.places[0]
    first = dict(modules.parameters(module)).get(attribute)
    like = (tensors.layout(held.shard), held.shard.shape)
    if held.adopts and all(
        t is not None and (tensors.layout(t), tensors.shape(t)) == like for t in (tensor, first)
    ):
        return first
    return None
