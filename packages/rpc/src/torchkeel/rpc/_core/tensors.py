"""Tensors as pickle sees them: a few numbers, and the bytes, which stay out of band if many."""

import ctypes
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchkeel.rpc import _upstream
from torchkeel.rpc._errors import RpcError

OUT_OF_BAND = 1 << 15
"""From this many bytes on, a buffer is a part of its own, and its tensor uses it in place."""

_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# `Tensor.numpy()` would lack many dtypes, and forbid resizing the caller's tensor ever after.
_Memory = ctypes.c_char * (1 << 62)
_ALL = memoryview(_Memory.from_address(1)).cast("B")
"""The address space, from 1. Slicing it is several times cheaper than a call through ctypes."""
_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_BY_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)
_LAYOUTS = {str(layout): layout for layout in (*_BY_ROWS, *_BY_COLUMNS)}
_CPU = torch.device("cpu")

DeviceMap = Mapping[torch.device, torch.device]


def reduce(tensor: torch.Tensor) -> Any:
    """For a plain CPU or meta tensor that needs no gradient."""
    layout = tensor.layout
    if layout is torch.strided and tensor.is_cpu and not (tensor.is_nested or tensor.is_quantized):
        return _reduce_strided(tensor)
    shape = None if tensor.is_nested else tuple(tensor.shape)
    if layout is torch.sparse_coo:
        return _coo, (*_upstream.coo_parts(tensor), shape, tensor.is_coalesced())
    if layout in _BY_ROWS:
        indices = (tensor.crow_indices(), tensor.col_indices())
        return _compressed, (*indices, tensor.values(), shape, str(layout))
    if layout in _BY_COLUMNS:
        indices = (tensor.ccol_indices(), tensor.row_indices())
        return _compressed, (*indices, tensor.values(), shape, str(layout))
    if tensor.is_mkldnn:
        return torch.Tensor.to_mkldnn, (tensor.to_dense(),)
    return NotImplemented


def _reduce_strided(tensor: torch.Tensor) -> Any:
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    size = tensor.nbytes
    if size and not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = (1 + sum((length - 1) * step for length, step in steps)) * tensor.itemsize
        if span > 2 * size + 1024:  # Such as a column of a large matrix.
            tensor = tensor.contiguous()
        else:
            size = span
    data = _bytes(tensor, size)
    wrapped = data if isinstance(data, bytes) else pickle.PickleBuffer(shielded(data))
    return _strided, (wrapped, _NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride())


def shielded(view: memoryview) -> Any:
    """The same bytes, as an array, which hides the view and what it holds from the collector.

    CPython before 3.13 crashes if it collects a memoryview that has exported its buffer, as one
    does to a `PickleBuffer`. Any traceback can put a message into a cycle, so only arrays export.
    """
    return np.frombuffer(view, np.uint8)


def _bytes(tensor: torch.Tensor, size: int) -> bytes | memoryview:
    """A copy if they are few, or else a view that keeps the tensor alive."""
    address = tensor.data_ptr()
    storage = tensor.untyped_storage()
    if size and (not address or address + size > storage.data_ptr() + storage.nbytes()):
        raise RpcError("cannot send a tensor whose storage is freed or absent")
    if size < OUT_OF_BAND:
        return _ALL[address - 1 : address - 1 + size].tobytes() if size else b""
    memory = _Memory.from_address(address)
    memory.owner = tensor  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")[:size]


def _strided(data: Any, name: str, shape: tuple[int, ...], stride: tuple[int, ...]) -> torch.Tensor:
    if type(data) is not bytes:
        return _in_place(data, name, shape, stride)
    tensor = torch.empty_strided(shape, stride, dtype=_DTYPES[name], device=_CPU)
    if data:
        if not (address := tensor.data_ptr()):
            raise RpcError("cannot receive a tensor under a mode that gives it no storage")
        _ALL[address - 1 : address - 1 + len(data)] = data
    return tensor


def _in_place(data: Any, name: str, shape: Any, stride: Any) -> torch.Tensor:
    tensor = torch.frombuffer(data, dtype=_DTYPES[name])
    if tensor.data_ptr() % 16:
        tensor = torch.frombuffer(bytearray(data), dtype=_DTYPES[name])
    return tensor if stride == (1,) else tensor.as_strided_(shape, stride)


def flatten(tensor: torch.Tensor, buffers: list[memoryview]) -> tuple[Any, ...] | None:
    """The values of a contiguous CPU tensor without attributes as plain data, or else None."""
    if (
        not tensor.is_cpu
        or tensor.layout is not torch.strided
        or tensor.is_nested
        or tensor.is_quantized
        or tensor.__dict__
        or not tensor.is_contiguous()
        or tensor.is_conj()
        or tensor.is_neg()
    ):
        return None
    data: bytes | memoryview | int = _bytes(tensor, tensor.nbytes)
    if type(data) is memoryview:
        buffers.append(data)
        data = len(buffers) - 1
    return data, _NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride()


def unflatten(flat: tuple[Any, ...], buffers: Sequence[Any]) -> torch.Tensor:
    return _in_place(buffers[flat[0]], *flat[1:]) if type(flat[0]) is int else _strided(*flat)


def _coo(indices: Any, values: Any, shape: tuple[int, ...], coalesced: bool) -> torch.Tensor:
    with torch.sparse.check_sparse_tensor_invariants(False):
        return torch.sparse_coo_tensor(
            indices, values, shape, device=values.device, is_coalesced=coalesced
        )


def _compressed(first: Any, second: Any, values: Any, shape: Any, layout: str) -> torch.Tensor:
    with torch.sparse.check_sparse_tensor_invariants(False):
        return torch.sparse_compressed_tensor(
            first, second, values, shape, layout=_LAYOUTS[layout], device=values.device
        )


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    try:
        return tensor.to(device)
    except (RuntimeError, AssertionError) as error:
        raise RpcError(
            f"a tensor is meant for {device}, which this worker cannot use ({error}); "
            "send it from the CPU, or give the caller a device map"
        ) from None
