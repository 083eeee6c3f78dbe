"""A cheap digest of a row, the same in every process, to notice a dataset that does not repeat."""

import dataclasses
import datetime
import decimal
import enum
import pathlib
import pickle
import uuid
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

BLANK = 0
"""The fingerprint of a row in which nothing could be read."""
_ITEMS = 16
_ELEMENTS = 64
_SPELT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, enum.Enum, uuid.UUID)


def fingerprint(row: object, version: int = 2) -> int:
    """Large values are sampled. Saved states hold these values, so a version never changes.

    Version 1 ignored all but numbers, text, arrays, tensors, dataclasses and a few containers.
    """
    if version == 1:
        return zlib.crc32(b"\0".join(_parts(row, 3, False)))
    return zlib.crc32(b"\0".join(islice(_parts(row, 8, True), 512)))


def _parts(value: Any, depth: int, any_class: bool) -> Iterator[bytes]:
    if isinstance(value, str):
        yield value[:4096].encode(errors="replace")
    elif isinstance(value, bytes):
        yield value[:4096]
    elif isinstance(value, int | np.integer):
        yield b"%x" % int(value)
    elif isinstance(value, float | np.floating):
        yield b"%.4g" % value  # The last digits differ between processors.
    elif isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not (value.is_nested or value.is_meta):
            sample = _sample(value.detach().reshape(-1))
            yield from _array(sample.float() if sample.is_floating_point() else sample)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from _array(_sample(value.reshape(-1)))
    elif depth:
        for child in _contents(value) if any_class else _plain_contents(value):
            yield from _parts(child, depth - 1, any_class)


def _plain_contents(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        # In any order of keys, which may come from a set.
        named = sorted(islice((key for key in value if isinstance(key, str)), 1024))
        return [value[key] for key in named[:_ITEMS]]
    if isinstance(value, list | tuple):
        return list(value[:: -(-len(value) // _ITEMS) or 1])
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)[:_ITEMS]]
    return []


def _contents(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        keys = sorted(islice(value, 1024), key=_key_order)[: 4 * _ITEMS]
        return [part for key in keys for part in ((key,) * (type(key) is int) + (value[key],))]
    if isinstance(value, list | tuple):
        return _plain_contents(value)
    if isinstance(value, deque):
        return _plain_contents(list(value))
    if isinstance(value, set | frozenset):
        return [sum(map(fingerprint, value))]
    if isinstance(value, np.ndarray):
        return _plain_contents(value.reshape(-1).tolist())
    if isinstance(value, (*_SPELT, pathlib.PurePath, range, complex, np.generic)):
        return [str(value)]
    if isinstance(value, bytearray | memoryview):
        return [bytes(value[:4096])]
    if value is None or isinstance(value, type | FunctionType | MethodType | ModuleType):
        return []
    if hasattr(type(value), "__array_interface__") or hasattr(type(value), "__array__"):
        return [np.asarray(value)]  # Images and data frames.
    # What pickling would save: the attributes or slots, or else a type's own account of itself.
    try:
        return list(value.__reduce_ex__(2)[1:3])
    except (TypeError, NotImplementedError, pickle.PicklingError):
        return [getattr(value, "__dict__", None)]


def _key_order(key: object) -> tuple[str, int]:
    return (key, 0) if isinstance(key, str) else ("", fingerprint(key))


def _sample(flat: Any) -> Any:
    return flat[:: -(-len(flat) // _ELEMENTS) or 1]


def _array(sample: Any) -> Iterator[bytes]:
    values = sample.tolist()
    if values and isinstance(values[0], float):
        yield (b"%.4g" * len(values[::4])) % tuple(values[::4])
    else:
        yield repr(values).encode(errors="replace")
