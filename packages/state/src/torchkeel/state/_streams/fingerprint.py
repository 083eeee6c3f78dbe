"""A cheap digest of a row, the same in every process, to notice a dataset that does not repeat."""

import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

_ITEMS = 16
_ELEMENTS = 64
_DEPTH = 3


def fingerprint(row: object) -> int:
    """Large values are sampled, and unknown types ignored. Saved states hold these values."""
    return zlib.crc32(b"\0".join(_parts(row, _DEPTH)))


def _parts(value: Any, depth: int) -> Iterator[bytes]:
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
    elif isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            yield from _array(_sample(value.reshape(-1)))
    elif not depth:
        return
    elif isinstance(value, Mapping):
        # In any order of keys, which may come from a set.
        named = sorted(islice((key for key in value if isinstance(key, str)), 1024))
        for key in named[:_ITEMS]:
            yield from _parts(value[key], depth - 1)
    elif isinstance(value, list | tuple):
        for item in value[:: -(-len(value) // _ITEMS) or 1]:
            yield from _parts(item, depth - 1)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value)[:_ITEMS]:
            yield from _parts(getattr(value, field.name, None), depth - 1)


def _sample(flat: Any) -> Any:
    return flat[:: -(-len(flat) // _ELEMENTS) or 1]


def _array(sample: Any) -> Iterator[bytes]:
    values = sample.tolist()
    if values and isinstance(values[0], float):
        yield (b"%.4g" * len(values[::4])) % tuple(values[::4])
    else:
        yield repr(values).encode(errors="replace")
