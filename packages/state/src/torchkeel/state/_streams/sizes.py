"""A quick estimate of the memory that a row or a state holds."""

import sys
from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch

_SAMPLED = 4


def size_of(value: Any, depth: int = 12) -> int:
    """In bytes. A long container is judged by a few of its items."""
    if isinstance(value, int | float) or value is None:
        return 32
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size() + 128
    if isinstance(size := getattr(value, "nbytes", None), int):  # Arrays and tables.
        return size + 128
    if isinstance(value, str | bytes | bytearray) or not depth:
        return sys.getsizeof(value)
    if isinstance(value, list | tuple):
        count, items = len(value), value
        if count > 4 * _SAMPLED:
            items = value[:: count // _SAMPLED]
    elif isinstance(value, Mapping):
        count, items = len(value), list(islice(value.values(), 64))
    elif hasattr(value, "getbands"):  # A PIL image keeps its pixels out of sight.
        return int(value.width * value.height * 4)
    else:
        slots = getattr(value, "__slots__", ())
        items = [getattr(value, name, None) for name in slots]
        items += getattr(value, "__dict__", {}).values()
        count, depth = len(items), min(depth, 3)  # An object may refer to the whole dataset.
    inside = sum(size_of(item, depth - 1) for item in items)
    return sys.getsizeof(value) + inside * count // max(len(items), 1)
