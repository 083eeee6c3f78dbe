"""A shorter way for the commonest messages: a named function's numbers, strings, tensors and RRefs.

A pickler spends most of such a call importing names and setting itself up. These bodies are
marshalled instead, with a tuple in each tensor's place and an ellipsis in each RRef's. Whatever
does not fit gives None.
"""

import importlib
import marshal
import sys
import types
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchkeel.rpc._core import tensors
from torchkeel.rpc._core.attachments import Attachments, Reference

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_VERSION = 4
PICKLE = 0x80
"""The first byte of any pickle, and of no marshalled value."""


def dumps_call(func: Any, args: Sequence[Any], attachments: Attachments) -> bytes | None:
    if type(func) is not types.FunctionType:
        return None
    module, name = func.__module__, func.__name__
    if getattr(sys.modules.get(module), name, None) is not func:
        return None
    items: list[Any] = [module, name, *args]
    for item in args:
        if type(item) not in _ATOMS:
            break
    else:
        return _dumps(items)
    places = {}
    for place, item in enumerate(items):
        if type(item) not in _ATOMS:
            # One object twice must stay one.
            if id(item) in places or not (type(item) is Tensor or isinstance(item, Reference)):
                return None
            places[id(item)] = place
    for place in places.values():
        if type(item := items[place]) is not Tensor:
            attachments.references.append(item)
            items[place] = ...
        elif (flat := _flatten(item, attachments)) is None:
            return None
        else:
            items[place] = flat
    return _dumps(items)


def dumps_value(value: Any, attachments: Attachments) -> bytes | None:
    if type(value) in _ATOMS:
        return _dumps(value)
    flat = _flatten(value, attachments) if type(value) is Tensor else None
    return None if flat is None else _dumps(flat)


def _flatten(tensor: Tensor, attachments: Attachments) -> tuple[Any, ...] | None:
    if (flat := tensors.flatten(tensor, attachments.buffers)) is None:
        return None
    grad = tensor.requires_grad
    return flat, grad, attachments.linker.sending(tensor) if grad and attachments.linker else None


def _unflatten(item: tuple[Any, ...], buffers: Sequence[Any], attachments: Any) -> Tensor:
    flat, grad, link = item
    tensor = tensors.unflatten(flat, buffers)
    if link is not None:
        return attachments.linker.received(tensor, link, False)  # type: ignore[no-any-return]
    return tensor.requires_grad_() if grad else tensor


def _dumps(value: Any) -> bytes | None:
    try:
        return marshal.dumps(value, _VERSION)
    except ValueError:  # A string of 2 GiB or more.
        return None


def loads(data: Any, buffers: Sequence[Any], attachments: Any) -> Any:
    """A value, or a function with its arguments."""
    found = marshal.loads(data)
    if type(found) is tuple:
        return _unflatten(found, buffers, attachments)
    if type(found) is not list:
        return found
    module, name, *args = found
    func = getattr(sys.modules.get(module), name, None)
    # The import also waits for another thread that is still running the module.
    if func is None and (func := getattr(importlib.import_module(module), name, None)) is None:
        raise AttributeError(f"Can't get attribute {name!r} on module {module!r}")
    references = 0
    for place, item in enumerate(args):
        if type(item) is tuple:
            args[place] = _unflatten(item, buffers, attachments)
        elif item is ...:
            args[place] = attachments.references[references]
            references += 1
    return func, args, None
