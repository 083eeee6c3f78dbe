"""A shorter way for the commonest messages: a named function's numbers, strings, tensors and RRefs.

A pickler spends most of such a call importing names and setting itself up. These bodies are
marshalled instead: a list of items, with a tuple in each tensor's place and an ellipsis in each
RRef's, and last the table of tensors. Whatever does not fit gives None.
"""

import importlib
import marshal
import sys
import types
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchkeel.rpc import _upstream
from torchkeel.rpc._core import tensors
from torchkeel.rpc._core.attachments import Attachments, Reference
from torchkeel.rpc._interrupts import from_signal_handler

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_VERSION = 4
FIRST_BYTES = (ord("["), ord("[") | 0x80)
"""How marshal begins a list. No pickle begins so."""


def dumps_call(func: Any, args: Sequence[Any], attachments: Attachments) -> bytes | None:
    if type(func) is not types.FunctionType:
        return None
    module, name = func.__module__, func.__name__
    if getattr(sys.modules.get(module), name, None) is not func:
        return None
    return dumps([module, name, *args], attachments)


def dumps(items: list[Any], attachments: Attachments) -> bytes | None:
    """It changes `items`."""
    table = None
    for item in items:
        if type(item) not in _ATOMS:
            if not _replace_objects(items, attachments):
                return None
            table = attachments.table and attachments.table.finish(attachments.buffers)
            break
    items.append(table)
    try:
        return marshal.dumps(items, _VERSION)
    except ValueError as error:  # A string of 2 GiB or more.
        if from_signal_handler(error):
            raise
        return None


def _replace_objects(items: list[Any], attachments: Attachments) -> bool:
    places = {}
    for place, item in enumerate(items):
        if (kind := type(item)) not in _ATOMS:
            if kind is Tensor:
                fits = item.is_cpu and not item.__dict__ and tensors.is_dense(item)
            else:
                fits = isinstance(item, Reference)
            if not fits or id(item) in places:  # One object twice must stay one.
                return False
            places[id(item)] = place
    if _upstream.in_transform():
        return False
    for place in places.values():
        if type(item := items[place]) is Tensor:
            table = attachments.table = attachments.table or tensors.TableWriter()
            grad, linker = item.requires_grad, attachments.linker
            items[place] = (
                table.add(item),
                grad,
                linker.sending(item) if grad and linker else None,
            )
        else:
            attachments.references.append(item)
            items[place] = ...
    return True


def loads(data: Any, buffers: Sequence[Any], attachments: Any) -> list[Any]:
    items: list[Any] = marshal.loads(data)
    table = items.pop()
    if table is None and not (attachments and attachments.references):
        return items
    arrived, references = tensors.read_table(table, buffers) if table else [], 0
    for place, item in enumerate(items):
        if type(item) is tuple:
            index, grad, link = item
            tensor = arrived[index]
            if link is not None:
                tensor = attachments.linker.received(tensor, link, False)
            elif grad:
                tensor.requires_grad_()
            items[place] = tensor
        elif item is ...:
            items[place] = attachments.references[references]
            references += 1
    return items


def find_function(module: str, name: str) -> Any:
    func = getattr(sys.modules.get(module), name, None)
    # The import also waits for another thread that is still running the module.
    if func is None and (func := getattr(importlib.import_module(module), name, None)) is None:
        raise AttributeError(f"Can't get attribute {name!r} on module {module!r}")
    return func
