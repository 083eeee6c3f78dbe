"""Record modules before a transform, to tell what it changed and to put them back.

This runs twice for each transform, so it reads `__dict__` directly, visits each module once and
builds no names. Names are worked out later, and only if something changed.
"""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from torchkeel.contract._upstream import fsdp, tensors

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

    __slots__ = ("keys", "modules", "records", "roots", "tensors")

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.roots = roots
        self.modules = modules = list(roots)
        self.tensors: list[Tensor] = []
        self.records: dict[int, ModuleRecord] = {}
        records, seen, custom = self.records, set(map(id, roots)), False
        for module in modules:
            own = module.__dict__
            children = []
            for name, child in own["_modules"].items():
                if child is not None:
                    children.append((name, key := id(child)))
                    if key not in seen:
                        seen.add(key)
                        modules.append(child)
            parameters, buffers = own["_parameters"], own["_buffers"]
            records[id(module)] = (
                tuple(children),
                self._record(parameters) if parameters else (),
                self._record(buffers) if buffers else (),
                sorted(own["_non_persistent_buffers_set"]) if buffers else (),
            )
            if own["_state_dict_hooks"] or _chooses_keys(type(module)):
                custom = True
        self.keys = self._state_dict_keys() if custom else None
        """Each root's keys, where they do not simply follow from the records."""

    def _record(self, members: dict[str, Tensor | None]) -> tuple[TensorRecord, ...]:
        found = []
        for name, t in members.items():
            if t is not None:
                self.tensors.append(t)
                shape = t.shape if type(t) is nn.Parameter else tensors.shape(t)
                found.append((name, id(t), shape, t.dtype, t.requires_grad))
        return tuple(found)

    def _state_dict_keys(self) -> list[list[str]] | None:
        if any(isinstance(module, FullyShardedDataParallel) for module in self.modules):
            return None  # Its `state_dict` is a collective.
        # Extra state may be unavailable until the model is set up; then the records must do.
        with contextlib.suppress(Exception):
            return [list(root.state_dict(keep_vars=True)) for root in self.roots]
        return None


class Backup:
    """Classes, attributes, hooks, members, and each tensor's storage. It copies no tensor data."""

    __slots__ = ("_containers", "_modules", "_tensors")

    def __init__(self, scan: Scan) -> None:
        self._modules = [(m, type(m), m.__dict__.copy()) for m in scan.modules]
        self._containers: dict[int, Any] = {
            id(value): value.copy()
            for _, _, own in self._modules
            for value in own.values()
            if type(value) in _CONTAINERS and value
        }
        self._tensors = [(t, type(t), t.data, t.requires_grad) for t in scan.tensors]

    def under_fsdp(self) -> list[nn.Module]:
        """The modules that FSDP managed when the backup was made."""
        return [
            module
            for module, cls, own in self._modules
            if fsdp.MANAGED in own or issubclass(cls, FSDPModule)
        ]

    def restore(self) -> None:
        for module, cls, own in self._modules:
            if type(module) is not cls:
                object.__setattr__(module, "__class__", cls)
            module.__dict__.clear()
            module.__dict__.update(own)
            fsdp.forget(module)
            for value in own.values():
                if type(value) in _CONTAINERS:
                    value.clear()
                    refill = value.extend if type(value) is list else value.update
                    refill(self._containers.get(id(value), ()))
        for saved in self._tensors:
            _restore_tensor(*saved)


def _restore_tensor(tensor: Tensor, cls: type, data: Tensor, requires_grad: bool) -> None:
    """Take back `tensor.data = ...`, which is how `Module.to` converts."""
    if cls in _PLAIN or issubclass(cls, nn.parameter.UninitializedTensorMixin):
        tensor.__class__ = cls
        if tensor.is_leaf:
            tensor.requires_grad = False
        # Assigning `data` of another dtype drops the hooks of DDP, so only where it is needed.
        if cls not in _PLAIN or not _same_memory(tensor, data):
            _set_data(tensor, data)
    elif (tensor.dtype, tensor.shape, tensor.device) != (data.dtype, data.shape, data.device):
        _swap(tensor, data)
    if tensor.is_leaf:
        tensor.requires_grad = requires_grad
        if (grad := tensor.grad) is not None and grad.dtype != data.dtype:
            grad.data = grad.data.to(data.dtype)


def _same_memory(a: Tensor, b: Tensor) -> bool:
    if a.layout != torch.strided or a.is_meta or b.is_meta:
        return (a.dtype, a.shape, a.device) == (b.dtype, b.shape, b.device)
    return (a.dtype, a.device) == (b.dtype, b.device) and a.is_set_to(b)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    if tensor.is_meta == data.is_meta:
        tensor.data = data
    else:
        _swap(tensor, data)


def _swap(tensor: Tensor, data: Tensor) -> None:
    is_parameter = isinstance(tensor, nn.Parameter)
    torch.utils.swap_tensors(tensor, nn.Parameter(data, False) if is_parameter else data)
