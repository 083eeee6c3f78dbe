"""Record modules before a transform, to tell what it changed and to put them back.

This runs twice for each transform, so it reads `__dict__` directly, visits each module once and
builds no names. Names are worked out later, and only if something changed. Scans and backups are
flat lists, because every object that the garbage collector tracks brings a full
collection nearer, and one of those costs more than all of this.
"""

import contextlib
import functools
import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from torchkeel.contract._upstream import fsdp, tensors
from torchkeel.contract._upstream.modules import fsdp1_kinds
from torchkeel.contract._upstream.writes import Writes

# Name, id, shape, dtype, requires_grad.
TensorRecord: TypeAlias = tuple[str, int, tuple[int, ...] | None, torch.dtype, bool]
# Children (name, id), parameters, buffers, and the buffers that `state_dict` leaves out.
ModuleRecord: TypeAlias = tuple[
    Sequence[tuple[str, int]], Sequence[TensorRecord], Sequence[TensorRecord], Sequence[str]
]

_PLAIN = frozenset({nn.Parameter, Tensor})
_CONTAINERS = frozenset({dict, OrderedDict, list, set})


@functools.lru_cache(maxsize=4096)
def _chooses_keys(cls: type) -> bool:
    methods = ("state_dict", "_save_to_state_dict", "get_extra_state")
    return any(getattr(cls, name) is not getattr(nn.Module, name) for name in methods)


class Scan:
    """The structure under some modules. It keeps them alive, so that its ids stay theirs."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.roots = roots
        self.modules = modules = list(roots)
        self.tensors: list[Tensor] = []
        # Four runs for each module, those of a ModuleRecord, and where each of them ends.
        self._facts: list[Any] = []
        self._ends = ends = [0]
        facts, seen, custom = self._facts, set(map(id, roots)), False
        for module in modules:
            own = module.__dict__
            for name, child in own["_modules"].items():
                if child is not None:
                    facts.append((name, key := id(child)))
                    if key not in seen:
                        seen.add(key)
                        modules.append(child)
            ends.append(len(facts))
            if parameters := own["_parameters"]:
                self._record(parameters)
            ends.append(end := len(facts))
            if buffers := own["_buffers"]:
                self._record(buffers)
                end = len(facts)
                facts += sorted(own["_non_persistent_buffers_set"])
            ends += end, len(facts)
            if own["_state_dict_hooks"] or _chooses_keys(type(module)):  # type: ignore[arg-type]
                custom = True
        self.keys = self._state_dict_keys() if custom else None
        """Each root's keys, where they do not simply follow from the records."""

    def _record(self, members: dict[str, Tensor | None]) -> None:
        for name, t in members.items():
            if t is not None:
                self.tensors.append(t)
                shape = tuple(t.shape) if type(t) is nn.Parameter else tensors.shape(t)
                self._facts.append((name, id(t), shape, t.dtype, t.requires_grad))

    def aliased(self) -> list[Tensor]:
        """The tensors whose memory something else holds too. Ask before making a backup."""
        return [t for t in self.tensors if type(t) in _PLAIN and tensors.has_alias(t)]

    def is_same(self, other: "Scan") -> bool:
        return (
            self._facts == other._facts
            and self._ends == other._ends
            and self.keys == other.keys
            and all(map(operator.is_, self.roots, other.roots))
        )

    def is_alike(self, other: "Scan") -> bool:
        """The same but for identities, where what was shared still is, and nothing else."""
        if self._ends != other._ends or self.keys != other.keys:
            return False
        became = dict(zip(map(id, self.roots), map(id, other.roots), strict=True))
        for old, new in zip(self._facts, other._facts, strict=True):
            if type(old) is str:
                if old != new:
                    return False
            elif (old[0], became.setdefault(old[1], new[1]), *old[2:]) != new:
                return False
        return len(set(became.values())) == len(became)

    @functools.cached_property
    def records(self) -> dict[int, ModuleRecord]:
        """By the module's id."""
        runs = (self._facts[start:end] for start, end in itertools.pairwise(self._ends))
        return {id(m): (next(runs), next(runs), next(runs), next(runs)) for m in self.modules}

    def _state_dict_keys(self) -> list[list[str]] | None:
        if any(isinstance(module, fsdp1_kinds()) for module in self.modules):
            return None  # Its `state_dict` is a collective.
        # Extra state may be unavailable until the model is set up; then the records must do.
        with contextlib.suppress(Exception):
            return [list(root.state_dict(keep_vars=True)) for root in self.roots]
        return None


class Backup:
    """Classes, attributes, hooks, members, and each tensor's storage. It copies no tensor data."""

    def __init__(self, scan: Scan, aliased: list[Tensor]) -> None:
        self._scan = scan
        self._classes = list(map(type, scan.modules))
        self._attributes = [module.__dict__.copy() for module in scan.modules]
        self._containers: dict[int, Any] = {
            id(value): value.copy()
            for own in self._attributes
            for value in own.values()
            if type(value) in _CONTAINERS and value
        }
        # A parametrization is a property on a class that torch made for that one module.
        self._properties = {
            cls: _properties(cls)
            for cls, own in zip(self._classes, self._attributes, strict=True)
            if "parametrizations" in own["_modules"]
        }
        self._kinds = list(map(type, scan.tensors))
        self._data = [tensor.data for tensor in scan.tensors]
        self._trained = [tensor.requires_grad for tensor in scan.tensors]
        self.writes = Writes(scan.tensors, self._data, aliased)

    def _modules(self) -> Iterator[tuple[nn.Module, type, dict[str, Any]]]:
        return zip(self._scan.modules, self._classes, self._attributes, strict=True)

    def under_fsdp(self) -> list[nn.Module]:
        """The modules that FSDP managed when the backup was made."""
        sharded = fsdp.kinds()
        return [
            module
            for module, cls, own in self._modules()
            if fsdp.MANAGED in own or issubclass(cls, sharded)
        ]

    def restore(self) -> None:
        for module, cls, own in self._modules():
            if type(module) is not cls:
                object.__setattr__(module, "__class__", cls)
            module.__dict__.clear()
            module.__dict__.update(own)
            for value in own.values():
                if type(value) in _CONTAINERS:
                    value.clear()
                    refill = value.extend if type(value) is list else value.update
                    refill(self._containers.get(id(value), ()))
        for saved in zip(self._scan.tensors, self._kinds, self._data, self._trained, strict=True):
            with torch.inference_mode(not tensors.is_lazy(saved[2]) and saved[2].is_inference()):
                _restore_tensor(*saved)
        for cls, properties in self._properties.items():
            for name in _properties(cls).keys() - properties.keys():
                delattr(cls, name)
            for name, value in properties.items():
                setattr(cls, name, value)
        for module in self._scan.modules:
            fsdp.after_undo(module)


def _properties(cls: type) -> dict[str, property]:
    return {name: value for name, value in vars(cls).items() if isinstance(value, property)}


def _restore_tensor(tensor: Tensor, cls: Any, data: Tensor, requires_grad: bool) -> None:
    """Take back `tensor.data = ...`, which is how `Module.to` converts."""
    if cls in _PLAIN or issubclass(cls, tensors.LAZY):
        tensor.__class__ = cls
        if tensor.is_leaf:
            tensor.requires_grad = False
        # Assigning `data` of another dtype drops the hooks of DDP, so only where it is needed.
        if cls not in _PLAIN or not _same_memory(tensor, data):
            _set_data(tensor, data)
    elif not all(map(_same_memory, tensors.local_parts(tensor), tensors.local_parts(data))):
        _swap(tensor, data)
    if tensor.is_leaf:
        tensor.requires_grad = requires_grad
        if (grad := tensor.grad) is not None and grad.dtype != data.dtype:
            grad.data = grad.data.to(data.dtype)


def _same_memory(a: Tensor, b: Tensor) -> bool:
    if a.layout != torch.strided or a.is_nested or a.is_meta or b.is_meta:
        return (a.dtype, tensors.shape(a), a.device) == (b.dtype, tensors.shape(b), b.device)
    return (a.dtype, a.device) == (b.dtype, b.device) and a.is_set_to(b)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    if tensor.is_meta == data.is_meta:
        tensor.data = data
    else:
        _swap(tensor, data)


def _swap(tensor: Tensor, data: Tensor) -> None:
    is_parameter = isinstance(tensor, nn.Parameter)
    torch.utils.swap_tensors(tensor, nn.Parameter(data, False) if is_parameter else data)
