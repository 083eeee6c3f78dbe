"""Tell which tensors a transform wrote into, without copying them.

A write moves the tensor's version counter, except one through `.data`, which has a counter of its
own, or through NumPy or a pointer, which have none. Adapters are merged through `.data` more often
than not. So a torch function mode keeps each such alias as it is made, and those are asked too.
An alias from before the call cannot be found, so a tensor that has one gets a checksum.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchkeel.contract._upstream import tensors, values

_DATA = inspect.getattr_static(Tensor, "data")
SET_DATA = _DATA.__set__
_GET_DATA = _DATA.__get__
_EXPORTS = frozenset({"numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage"})
_NOTED = _EXPORTS | {"__get__", "__set__"}
# torch can neither copy nor convert some narrow dtypes, such as uint4, so their bits are read.
_BITS = {1: torch.uint8, 2: torch.int16}


def _version(tensor: Tensor) -> object:
    if tensors.is_lazy(tensor) or tensor.is_meta:
        return None
    if tensor.is_inference():  # These have no counter.
        return tensors.digest(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        return tensor._version, [part._version for part in tensors.local_parts(tensor)]
    return tensor._version


def _versions(several: Sequence[Tensor]) -> list[object]:
    try:
        return [
            t._version if type(t) is nn.Parameter and not t.is_meta else _version(t)
            for t in several
        ]
    except RuntimeError:  # An inference tensor.
        return list(map(_version, several))


def _checksum(tensor: Tensor) -> object:
    """It is summed on the tensor's own device. The sample shows a mere change of order."""
    data = values.local(tensor).detach()
    if not data.untyped_storage().nbytes():  # Sharding libraries free it in place.
        return None
    if bits := _BITS.get(data.itemsize):
        data = data.resolve_neg().view(bits)
    return values.fingerprint(data), values.fingerprint(values.sample(data))


def _memory(tensor: Tensor) -> set[int]:
    if tensors.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized or tensor.is_sparse:
        return set()
    return {part.untyped_storage()._cdata for part in tensors.local_parts(tensor)}


class Writes(TorchFunctionMode):
    """Enter it around the transform. `data` has each tensor's `.data` from before."""

    def __init__(
        self, watched: Sequence[Tensor], data: Sequence[Tensor], aliased: Sequence[Tensor]
    ) -> None:
        self._watched, self._data = watched, data
        self._versions = _versions(watched)
        self._aliases: list[tuple[Tensor, Callable[[Tensor], object], object]] = [
            (tensor.data, _checksum, _checksum(tensor)) for tensor in aliased
        ]
        self._exported: set[tuple[object, int]] = set()
        # The version at which a tensor was given other memory. Later writes are undone with that.
        self._moved: dict[int, object] = {}

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if (name := getattr(func, "__name__", "")) not in _NOTED:
            return func(*args, **(kwargs or {}))
        if func == SET_DATA and _memory(args[0]) != _memory(args[1]):
            self._moved.setdefault(id(args[0]), _version(args[0]))
        result: Any = func(*args, **(kwargs or {}))
        if func == _GET_DATA:
            self._keep(result, _version)
        elif name in _EXPORTS and not self._held.isdisjoint(_memory(args[0])):
            self._export(args[0].detach())
        return result

    @functools.cached_property
    def _held(self) -> set[int]:
        return {key for data in self._data for key in _memory(data)}

    def _keep(self, alias: Tensor, read: Callable[[Tensor], object]) -> None:
        if not self._held.isdisjoint(_memory(alias)):
            self._aliases.append((alias, read, read(alias)))

    def _export(self, tensor: Tensor) -> None:
        """Once for each tensor, since `data_ptr` is also called in loops, only to find ties."""
        if (key := (tensors.memory(tensor), tensor.numel())) not in self._exported:
            self._exported.add(key)
            self._keep(tensor, _checksum)

    def found(self) -> set[int]:
        """The ids of the tensors whose original memory was written."""
        aliased = {
            key
            for alias, read, was in self._aliases
            if read(alias) != was
            for key in _memory(alias)
        }
        written = set()
        for tensor, data, was in zip(self._watched, self._data, self._versions, strict=True):
            if id(tensor) in self._moved:
                counted = self._moved[id(tensor)] != was
            else:  # `set_` and `swap_tensors` change the counter along with the memory.
                counted = _version(tensor) != was and _memory(tensor) == _memory(data)
            if was is not None and (counted or not aliased.isdisjoint(_memory(data))):
                written.add(id(tensor))
        return written
