"""Values to buffers and back: pickle, or cloudpickle where pickle fails."""

from __future__ import annotations

import io
import pickle
import sys
import types
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from torchkeel.rpc import _upstream
from torchkeel.rpc._core import fast_serializer, tensors
from torchkeel.rpc._core.attachments import Attachments, Reference
from torchkeel.rpc._errors import RpcError

NO_TORCHSCRIPT = (
    "TorchScript is out of scope for torchkeel.rpc: expected a Python function or module, "
    "found {}; remove torch.jit.script, or call the scripted code from a plain function"
)


_unpacking: ContextVar[Attachments | None] = ContextVar("torchkeel.rpc.attachments", default=None)


def _reference(index: int) -> Any:
    attachments = _unpacking.get()
    assert attachments is not None
    return attachments.references[index]


def _restore(data: Tensor, device: str, kind: type | None, grad: bool, link: int | None) -> Tensor:
    """Give bare data the device, class and place in autograd that its original had."""
    attachments = _unpacking.get()
    target = torch.device(device)
    if target != data.device:
        data = tensors.move(data, target)
    linker = attachments.linker if attachments is not None and link is not None else None
    # A parameter stays a leaf, so that a module that was sent can still be trained.
    leaf = linker is None or (kind is not None and issubclass(kind, torch.nn.Parameter))
    if leaf:
        data = _upstream.make_leaf(kind, data, grad) if kind else data.requires_grad_(grad)
    if linker is not None and link is not None:
        data = linker.received(data, link, leaf)
    return data.as_subclass(kind) if kind and not leaf else data


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


class _Reducers:
    attachments: Attachments
    _bare: Tensor | None = None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType or kind is type:
            return NotImplemented
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, Reference):
            self.attachments.references.append(value)
            return _reference, (len(self.attachments.references) - 1,)
        if isinstance(value, _upstream.SCRIPTED):
            raise RpcError(NO_TORCHSCRIPT.format(f"a {kind.__name__}"))
        if isinstance(value, _upstream.OPERATORS):
            return _upstream.operator, (str(value),)
        return NotImplemented

    def _tensor(self, tensor: Tensor) -> Any:
        kind, attachments, grad = type(tensor), self.attachments, tensor.requires_grad
        if tensor is self._bare:
            return tensors.reduce(tensor) if kind is Tensor else NotImplemented
        if (
            kind is Tensor
            and tensor.is_cpu
            and not (grad or attachments.devices or tensor.__dict__)
        ):
            return tensors.reduce(tensor)
        link = (
            attachments.linker.sending(tensor) if grad and attachments.linker is not None else None
        )
        opaque = _upstream.pickles_itself(kind)
        if opaque and link is None:
            return NotImplemented
        bare = tensor.detach() if opaque else _upstream.bare(tensor)
        self._bare = bare if bare.is_meta else bare.cpu()
        device = (
            attachments.devices.get(tensor.device, tensor.device)
            if attachments.devices
            else tensor.device
        )
        args = (self._bare, str(device), None if opaque or kind is Tensor else kind, grad, link)
        attributes = None if opaque else vars(tensor) or None
        return _restore, args, attributes, None, None, _set_attributes


class _Pickler(_Reducers, pickle.Pickler):
    pass


class _CloudPickler(_Reducers, cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and _has_a_name(value):
            # cloudpickle would copy what `__main__` defines, and the callee's own would go unused.
            return NotImplemented
        reduced = _Reducers.reducer_override(self, value)
        if reduced is NotImplemented:
            return cloudpickle.Pickler.reducer_override(self, value)  # type: ignore[no-untyped-call]
        return reduced


def _has_a_name(value: Any) -> bool:
    if value.__module__ not in ("__main__", "__mp_main__"):
        return False
    found: object = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def dumps_call(func: Any, args: Any, kwargs: Any, attachments: Attachments) -> bytes:
    """Large buffers and references go to `attachments`. The buffers are not copied."""
    short = (
        None
        if kwargs or attachments.devices
        else fast_serializer.dumps_call(func, args, attachments)
    )
    return short or _dumps((func, args, kwargs), attachments)


def dumps_value(value: object, attachments: Attachments) -> bytes:
    short = None if attachments.devices else fast_serializer.dumps_value(value, attachments)
    return short or _dumps(value, attachments)


def _dumps(value: object, attachments: Attachments) -> bytes:
    try:
        return _dump(_Pickler, value, attachments, attachments.keeps_in_band)
    except (pickle.PicklingError, AttributeError, TypeError):
        return _dump(_CloudPickler, value, attachments, attachments.keeps_in_band)


def _dump(kind: Any, value: object, attachments: Attachments, keeps_in_band: object) -> bytes:
    attachments.buffers.clear()  # Of an attempt that failed.
    attachments.references.clear()
    file = io.BytesIO()
    pickler = kind(file, 5, buffer_callback=keeps_in_band)
    pickler.attachments = attachments
    try:
        pickler.dump(value)
    except BaseException:
        pickler.clear_memo()  # The traceback keeps the pickler. See `tensors.shielded`.
        raise
    return file.getvalue()


def dumps_plainly(value: object) -> bytes:
    """One self-contained pickle, for `pickle.loads`."""
    attachments = Attachments(None, None)
    data = _dump(_CloudPickler, value, attachments, None)
    if attachments.references:
        raise pickle.PicklingError("an RRef cannot travel here")
    return data


def loads(data: Any, buffers: Sequence[Any], attachments: Attachments | None) -> Any:
    if buffers:
        buffers = [bytearray(part) if memoryview(part).readonly else part for part in buffers]
    token = None
    try:
        if data[0] != fast_serializer.PICKLE:
            return fast_serializer.loads(data, buffers, attachments)
        token = _unpacking.set(attachments)
        return pickle.loads(data, buffers=buffers)
    except (AttributeError, ImportError) as error:
        if isinstance(error, AttributeError) and "Can't get attribute" not in str(error):
            raise
        raise RpcError(
            f"{error}; the RPC pickler does not serialize the code of a function or class that "
            "has an importable name, so define it on both workers"
        ) from error
    finally:
        if token is not None:
            _unpacking.reset(token)
