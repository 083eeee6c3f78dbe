"""A shorter way for the commonest messages: numbers, strings and tensors, for a named function.

A pickler spends most of such a call importing names and setting itself up. These bodies are
marshalled instead, with a tuple in each tensor's place. Whatever does not fit gives None.
"""

import importlib
import marshal
import sys
import types
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchkeel.rpc._core import tensors

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_VERSION = 4
PICKLE = 0x80
"""The first byte of any pickle, and of no marshalled value."""


def dumps_call(func: Any, args: Sequence[Any], buffers: list[memoryview]) -> bytes | None:
    if type(func) is not types.FunctionType:
        return None
    module, name = func.__module__, func.__name__
    if getattr(sys.modules.get(module), name, None) is not func:
        return None
    items, seen = [module, name], set()
    for item in args:
        if type(item) not in _ATOMS:
            if type(item) is not Tensor or id(item) in seen:  # One tensor twice stays one.
                return None
            seen.add(id(item))
            if (item := tensors.flatten(item, buffers)) is None:
                return None
        items.append(item)
    return _dumps(items)


def dumps_value(value: Any, buffers: list[memoryview]) -> bytes | None:
    if type(value) in _ATOMS:
        return _dumps(value)
    flat = tensors.flatten(value, buffers) if type(value) is Tensor else None
    return None if flat is None else _dumps(flat)


def _dumps(value: Any) -> bytes | None:
    try:
        return marshal.dumps(value, _VERSION)
    except ValueError:  # A string of 2 GiB or more.
        return None


def loads(data: Any, buffers: Sequence[Any]) -> Any:
    """A value, or a function with its arguments."""
    found = marshal.loads(data)
    if type(found) is tuple:
        return tensors.unflatten(found, buffers)
    if type(found) is not list:
        return found
    module, name, *args = found
    func = getattr(sys.modules.get(module), name, None)
    # The import also waits for another thread that is still running the module.
    if func is None and (func := getattr(importlib.import_module(module), name, None)) is None:
        raise AttributeError(f"Can't get attribute {name!r} on module {module!r}")
    for index, item in enumerate(args):
        if type(item) is tuple:
            args[index] = tensors.unflatten(item, buffers)
    return func, args, None
