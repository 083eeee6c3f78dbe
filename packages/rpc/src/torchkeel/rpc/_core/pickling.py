"""Values to buffers and back: pickle, or cloudpickle where pickle fails.

A body is that of `fast_serializer`, or a pickle, or a table of tensors and then a pickle.
"""

from __future__ import annotations

import copyreg
import gc
import io
import marshal
import operator
import pickle
import struct
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from torchkeel.rpc import _upstream
from torchkeel.rpc._core import fast_serializer, tensors
from torchkeel.rpc._core.attachments import COPY, Attachments, Reference
from torchkeel.rpc._errors import RpcError
from torchkeel.rpc._interrupts import from_signal_handler

NO_TORCHSCRIPT = (
    "TorchScript is out of scope for torchkeel.rpc: expected a Python function or module, "
    "found {}; remove torch.jit.script, or call the scripted code from a plain function"
)

Reducer = Callable[[Any], Any]
reducers: dict[type, Reducer] = {}
"""As `copyreg.dispatch_table`, but only for calls and their results."""

_TABLE = struct.Struct("<cQ")
_ORDINARY = operator.methodcaller("__reduce_ex__", 5)
_unpacking: ContextVar[Any] = ContextVar("torchkeel.rpc.attachments", default=None)


def _reference(index: int) -> Any:
    return _unpacking.get().references[index]


def _tensor(index: int) -> Any:
    return _unpacking.get().tensors[index]


def _restore(
    data: Tensor | int, device: str, kind: type | None, grad: bool, link: int | None
) -> Tensor:
    """Give bare data the device, class and place in autograd that its original had."""
    attachments = _unpacking.get()
    if isinstance(data, int):
        tensor = attachments.tensors[data]
    else:
        tensor = tensors.move(data, torch.device(device))
    linker = None if link is None else attachments.linker
    # A parameter stays a leaf, so that it can be trained where it arrives.
    leaf = linker is None or link == COPY or issubclass(kind or Tensor, torch.nn.Parameter)
    if leaf:
        tensor = _upstream.make_leaf(kind, tensor, grad) if kind else tensor.requires_grad_(grad)
    if linker is not None:
        tensor = linker.received(tensor, link, leaf)
    return tensor.as_subclass(kind) if kind and not leaf else tensor  # type: ignore[no-any-return]


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _reduce_array(array: Any) -> Any:
    """numpy's own way is slow for a small array, and would keep a copy read-only."""
    flags, dtype = array.flags, array.dtype
    if array.nbytes < tensors.OUT_OF_BAND and flags.c_contiguous and dtype.kind in "biufc":
        return np.ndarray, (array.shape, dtype, bytearray(array.tobytes()))
    return array.__reduce_ex__(5 if flags.writeable else 4)


def _refuse_torchscript(value: object) -> NoReturn:
    raise RpcError(NO_TORCHSCRIPT.format(f"a {type(value).__name__}"))


def _own_parameters(module: torch.nn.Module) -> Iterator[Tensor | None]:
    """Those that it has registered, and those that it keeps in plain lists or dicts."""
    yield from vars(module).get("_parameters", {}).values()
    stack, seen = list(vars(module).values()), set()
    while stack:
        value = stack.pop()
        if isinstance(value, torch.nn.Parameter):
            yield value
        elif isinstance(value, (list, tuple, set, dict)) and id(value) not in seen:
            seen.add(id(value))
            # Skip a vocabulary's entries in C. What is not tracked cannot lead to a parameter.
            stack += filter(gc.is_tracked, value.values() if isinstance(value, dict) else value)


class _Reducers:
    """Those that need one message's attachments."""

    def __init__(self, attachments: Attachments, in_modules: set[int]) -> None:
        self._attachments = attachments
        self._bare: set[int] = set()
        self._in_modules = in_modules
        self.linked: set[int] = set()

    def find(self, kind: type) -> Reducer | None:
        if kind in reducers:
            return reducers[kind]
        if issubclass(kind, Tensor):
            return self._untransformed if _upstream.in_transform() else self._tensor
        if kind is np.ndarray:
            return _reduce_array
        if issubclass(kind, Reference):
            return self._reference
        if issubclass(kind, _upstream.SCRIPTED):
            return _refuse_torchscript
        if issubclass(kind, _upstream.OPERATORS):
            return lambda value: (_upstream.operator, (str(value),))
        if issubclass(kind, torch.nn.Module) and self._attachments.linker is not None:
            return self._module
        return None

    def _reference(self, value: Reference) -> Any:
        self._attachments.references.append(value)
        return _reference, (len(self._attachments.references) - 1,)

    def _module(self, module: torch.nn.Module) -> Any:
        """As in torch, a module arrives as a copy, whose gradients stay with the copy."""
        self._in_modules.update(map(id, _own_parameters(module)))
        return copyreg.dispatch_table.get(type(module), _ORDINARY)(module)

    def _untransformed(self, tensor: Tensor) -> Any:
        if _upstream.is_transformed(tensor):
            raise RpcError(
                "torch.func and forward-mode AD cannot follow a tensor to another worker; apply "
                "them inside the remote function, or use autograd.context and autograd.backward"
            )
        return self._tensor(tensor)

    def _tensor(self, tensor: Tensor) -> Any:
        kind, attachments, grad = type(tensor), self._attachments, tensor.requires_grad
        table = attachments.table = attachments.table or tensors.TableWriter()
        devices, linker = attachments.devices, attachments.linker
        if kind is Tensor and tensor.is_cpu and not (grad or devices or tensor.__dict__):
            if tensors.is_dense(tensor):
                return _tensor, (table.add(tensor),)
            return tensors.reduce_other(tensor)
        if id(tensor) in self._bare:
            return tensors.reduce_other(tensor) if kind is Tensor else _ORDINARY(tensor)
        link = None
        if grad and linker is not None:
            if id(tensor) in self._in_modules:
                link = COPY
                linker.sending_copy(tensor)
            else:
                link = linker.sending(tensor)
                self.linked.add(id(tensor))
        opaque = _upstream.pickles_itself(kind)
        if opaque and link in (None, COPY):
            return _ORDINARY(tensor)
        device = devices.get(tensor.device, tensor.device) if devices else tensor.device
        data: Any = tensor.detach() if opaque else _upstream.bare(tensor)
        if not opaque and tensors.is_dense(data):
            data = table.add(data, None if data.is_cpu and device.type == "cpu" else device)
        else:
            data = data if data.is_meta else data.cpu()
            self._bare.add(id(data))  # The pickler's memo keeps it, and so its id.
        args = (data, str(device), None if opaque or kind is Tensor else kind, grad, link)
        attributes = None if opaque else vars(tensor) or None
        return _restore, args, attributes, None, None, _set_attributes


class _DispatchTable(dict[type, Reducer]):
    """Python code runs once for each class, where `reducer_override` would for each object."""

    __slots__ = ("find",)
    find: Callable[[type], Reducer | None]

    def __missing__(self, kind: type) -> Reducer:
        reducer = self.find(kind) or copyreg.dispatch_table.get(kind)
        if reducer is None and issubclass(kind, type):
            raise KeyError(kind)
        self[kind] = reducer or _ORDINARY
        return self[kind]


class _CloudPickler(cloudpickle.Pickler):
    find: Callable[[type], Reducer | None]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and _has_a_name(value):
            # cloudpickle would copy what `__main__` defines, and the callee's own would go unused.
            return NotImplemented
        if reducer := self.find(type(value)):
            return reducer(value)
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


def _has_a_name(value: Any) -> bool:
    if value.__module__ not in ("__main__", "__mp_main__"):
        return False
    found: object = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def dumps_call(func: Any, args: Any, kwargs: Any, attachments: Attachments) -> bytes:
    """Large buffers and references go to `attachments`. The buffers are not copied."""
    if not (kwargs or attachments.devices) and (
        body := fast_serializer.dumps_call(func, args, attachments)
    ):
        return body
    return _dumps((func, args, kwargs), attachments)


def dumps_items(items: Sequence[object], attachments: Attachments) -> bytes:
    if not attachments.devices and (body := fast_serializer.dumps([*items], attachments)):
        return body
    return _dumps(items, attachments)


def _dumps(value: object, attachments: Attachments) -> bytes:
    try:
        return _dump(value, attachments, attachments.keeps_in_band, cloud=False)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        if from_signal_handler(error):
            raise
        return _dump(value, attachments, attachments.keeps_in_band, cloud=True)


def _dump(
    value: object,
    attachments: Attachments,
    keeps_in_band: Any,
    cloud: bool,
    known: set[int] | None = None,
) -> bytes:
    """`known` has the ids of its modules' parameters, if an earlier attempt has found them."""
    attachments.buffers.clear()  # Of an attempt that failed.
    attachments.references.clear()
    attachments.table = None
    in_modules = known or set()
    file, own = io.BytesIO(), _Reducers(attachments, in_modules)
    pickler: Any
    if cloud:
        pickler = _CloudPickler(file, 5, buffer_callback=keeps_in_band)  # type: ignore[no-untyped-call]
        pickler.find = own.find
    else:
        pickler = pickle.Pickler(file, 5, buffer_callback=keeps_in_band)
        pickler.dispatch_table = _DispatchTable()
        pickler.dispatch_table.find = own.find
    try:
        pickler.dump(value)
    except BaseException:
        pickler.clear_memo()  # The traceback keeps the pickler. See `tensors.shielded`.
        raise
    if known is None and not own.linked.isdisjoint(in_modules):
        # A parameter came before its module, as in an object that has the optimizer first.
        return _dump(value, attachments, keeps_in_band, cloud, in_modules)
    if attachments.table is None:
        return file.getvalue()
    table = marshal.dumps(attachments.table.finish(attachments.buffers))
    return _TABLE.pack(b"T", len(table)) + table + file.getvalue()


def dumps_plainly(value: object) -> bytes:
    """Self-contained bytes, for `loads_plainly`."""
    attachments = Attachments(None, None)
    body = _dump(value, attachments, None, cloud=True)
    if attachments.references:
        raise pickle.PicklingError("an RRef cannot travel here")
    return pickle.dumps((body, list(map(bytearray, attachments.buffers))))


def loads_plainly(data: bytes) -> Any:
    body, buffers = pickle.loads(data)
    return _unpickle(body, buffers, None)


def loads_call(data: Any, buffers: Sequence[Any], attachments: Attachments | None) -> Any:
    """Returns the function, its arguments and its keywords."""
    try:
        if data[0] not in fast_serializer.FIRST_BYTES:
            return _unpickle(data, buffers, attachments)
        module, name, *args = fast_serializer.loads(
            data, buffers and _writable(buffers), attachments
        )
        return fast_serializer.find_function(module, name), args, None
    except (AttributeError, ImportError) as error:
        _explain_missing_name(error)


def loads_items(data: Any, buffers: Sequence[Any], attachments: Attachments | None) -> Any:
    if data[0] in fast_serializer.FIRST_BYTES:
        return fast_serializer.loads(data, buffers and _writable(buffers), attachments)
    try:
        return _unpickle(data, buffers, attachments)
    except (AttributeError, ImportError) as error:
        _explain_missing_name(error)


def _writable(buffers: Sequence[Any]) -> list[Any]:
    return [
        bytearray(part) if type(part) is not bytearray and getattr(part, "readonly", True) else part
        for part in buffers
    ]


def _unpickle(data: Any, buffers: Sequence[Any], attachments: Attachments | None) -> Any:
    buffers = _writable(buffers)
    if data[0] == ord("T"):
        data, attachments = memoryview(data), attachments or Attachments(None, None)
        end = _TABLE.size + _TABLE.unpack_from(data)[1]
        attachments.tensors = tensors.read_table(marshal.loads(data[_TABLE.size : end]), buffers)
        data = data[end:]
    outer = _unpacking.get()
    try:
        _unpacking.set(attachments)
        return pickle.loads(data, buffers=buffers)
    finally:
        _unpacking.set(outer)


def _explain_missing_name(error: Exception) -> NoReturn:
    unrelated = isinstance(error, AttributeError) and "Can't get attribute" not in str(error)
    if unrelated or from_signal_handler(error):
        raise error
    raise RpcError(
        f"{error}; the RPC pickler does not serialize the code of a function or class that "
        "has an importable name, so define it on both workers"
    ) from error
