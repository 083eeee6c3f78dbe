"""The dense tensors of a message, as a table of storages and of the views into them.

As in torch's RPC, a storage travels once and whole, so tensors that share it arrive tied. The
exception is a thin view, which has at most half of a storage of 8 KiB or more: it travels alone.
"""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchkeel.rpc import _upstream
from torchkeel.rpc._errors import RpcError
from torchkeel.rpc._interrupts import from_signal_handler

OUT_OF_BAND = 1 << 15
"""From this many bytes in all, storages are parts of their own. Large ones are used in place."""
_MANY = 100
_ALWAYS_IN_BAND = 1 << 10
_THIN_FROM = 1 << 13

_DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)
_NAMES = {dtype: str(dtype) for dtype in _DTYPES}
_BY_NAME = {name: dtype for dtype, name in _NAMES.items()}
# `Tensor.numpy()` would lack many dtypes, and forbid resizing the caller's tensor ever after.
_ALL = memoryview((ctypes.c_char * (1 << 62)).from_address(1)).cast("B")
"""The address space, from 1. Slicing it is several times cheaper than a call through ctypes."""
_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_BY_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)
_LAYOUTS = {str(layout): layout for layout in (*_BY_ROWS, *_BY_COLUMNS)}
_CPU = torch.device("cpu")
_STRIDED = torch.strided

DeviceMap = Mapping[torch.device, torch.device]
View = tuple[int, str, tuple[int, ...], tuple[int, ...], int | None]
"""Its storage's index, dtype, shape, strides and offset. No offset: it fills the whole storage."""
Table = tuple[list[View], list[bytes | int], dict[int, str]]
"""The views, each storage's bytes or the index of its part, and the storages' devices."""


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is _STRIDED and not (
        tensor.is_nested or tensor.is_quantized or tensor.is_meta
    )


class TableWriter:
    """Its buffers point into the tensors' memory, and are valid only while it lives."""

    __slots__ = ("_data", "_devices", "_owners", "_size", "_storages", "_views")

    def __init__(self) -> None:
        self._storages: dict[object, int] = {}
        self._owners: list[object] = []
        self._data: list[Any] = []
        self._views: list[View] = []
        self._devices: dict[int, str] = {}
        self._size = 0

    def add(self, tensor: Tensor, device: torch.device | None = None) -> int:
        """Returns the index of this dense tensor. Only one on the CPU needs no `device`."""
        dtype = tensor.dtype
        if tensor.is_neg() or (dtype.is_complex and tensor.is_conj()):
            tensor = tensor.resolve_conj().resolve_neg()
        storage, size = tensor.untyped_storage(), tensor.nbytes
        total, views = storage.nbytes(), self._views
        offset: Any = tensor.storage_offset()
        if size == total and not offset and tensor.is_contiguous():
            offset = None
        else:
            _check_bounds(tensor, total)
            if total >= _THIN_FROM and total >= 2 * size:
                return self._add_alone(tensor, device)
        if (index := self._storages.get(storage)) is None:
            memory = storage if device is None else storage.cpu()
            index = self._storages[storage] = self._add_bytes(memory, total, device)
        views.append((index, _NAMES[dtype], tuple(tensor.shape), tensor.stride(), offset))
        return len(views) - 1

    def _add_alone(self, tensor: Tensor, device: torch.device | None) -> int:
        tensor = tensor.detach()
        if device is not None or not tensor.is_contiguous():
            tensor = tensor.to(_CPU, copy=True)
        index = self._add_bytes(tensor, tensor.nbytes, device)
        self._views.append((index, _NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride(), 0))
        return len(self._views) - 1

    def _add_bytes(self, owner: Any, size: int, device: torch.device | None) -> int:
        address, index = owner.data_ptr(), len(self._data)
        if size and not address:
            raise RpcError(_NO_STORAGE)
        self._owners.append(owner)
        self._data.append(_ALL[address - 1 : address - 1 + size])
        self._size += size
        if device is not None and device != _CPU:
            self._devices[index] = str(device)
        return index

    def finish(self, buffers: list[memoryview]) -> Table:
        """Adds the large storages to `buffers`."""
        if self._size < OUT_OF_BAND:
            return self._views, list(map(bytes, self._data)), self._devices
        storages: list[bytes | int] = []
        for data in self._data:
            if len(data) < _ALWAYS_IN_BAND:
                storages.append(bytes(data))
            else:
                storages.append(len(buffers))
                buffers.append(data)
        return self._views, storages, self._devices


_NO_STORAGE = "cannot send a tensor whose storage is freed or absent"


def _check_bounds(tensor: Tensor, total: int) -> None:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((length - 1) * step for length, step in steps)
    if tensor.numel() and (last + 1) * tensor.itemsize > total:
        raise RpcError(_NO_STORAGE)


def read_table(table: Table, buffers: Sequence[Any]) -> list[Tensor]:
    if _upstream.wraps_new_tensors():
        raise RpcError(
            "a tensor cannot be received inside a transform of torch.func; make the "
            "call before the transform, or apply the transform inside the remote function"
        )
    views, storages, devices = table
    tensors: list[Tensor] = []
    first_users: list[Tensor] = []
    in_place_from = OUT_OF_BAND if len(buffers) < _MANY else _least_in_place(buffers)
    for index, name, shape, strides, offset in views:
        dtype = _BY_NAME[name]
        if index < len(first_users):
            tensors.append(_view_of(first_users[index], dtype, shape, strides, offset))
            continue
        data: Any = storages[index]
        if is_part := type(data) is int:
            data = buffers[data]
        if index in devices or len(data) % dtype.itemsize:
            whole = move(_copied(data, torch.uint8), torch.device(devices.get(index, "cpu")))
            tensor = _view_of(whole, dtype, shape, strides, offset)
        elif offset is None and not is_part:
            tensor = _filled(torch.empty_strided(shape, strides, dtype=dtype, device=_CPU), data)
        else:
            in_place = is_part and len(data) >= in_place_from
            if not in_place or (tensor := torch.frombuffer(data, dtype=dtype)).data_ptr() % 16:
                tensor = _copied(data, dtype)
            if offset is not None or strides != (1,):
                tensor.as_strided_(shape, strides, offset)
        first_users.append(tensor)
        tensors.append(tensor)
    return tensors


def _least_in_place(buffers: Sequence[Any]) -> int:
    """A small storage is copied, or whoever kept it would keep its whole message in memory.

    The exception is a message that is mostly many small ones, where that costs half as much again.
    """
    sizes = list(map(len, buffers))
    small = [size for size in sizes if size < OUT_OF_BAND]
    return 0 if len(small) >= _MANY and 2 * sum(small) >= sum(sizes) else OUT_OF_BAND


def _copied(data: Any, dtype: torch.dtype) -> Tensor:
    return _filled(torch.empty(len(data) // dtype.itemsize, dtype=dtype, device=_CPU), data)


def _filled(tensor: Tensor, data: Any) -> Tensor:
    if data:
        if not (address := tensor.data_ptr()):
            raise RpcError("cannot receive a tensor under a mode that gives it no storage")
        _ALL[address - 1 : address - 1 + len(data)] = data
    return tensor


def _view_of(other: Tensor, dtype: torch.dtype, shape: Any, strides: Any, offset: Any) -> Tensor:
    """On the same storage, but no view to autograd."""
    tensor = torch.empty(0, dtype=dtype, device=other.device)
    return tensor.set_(other.untyped_storage(), offset or 0, shape, strides)


def shielded(view: memoryview) -> Any:
    """The same bytes, as an array, which hides the view and what it holds from the collector.

    CPython before 3.13 crashes if it collects a memoryview that has exported its buffer, as one
    does to a `PickleBuffer`. Any traceback can put a message into a cycle, so only arrays export.
    """
    return np.frombuffer(view, np.uint8)


def reduce_other(tensor: Tensor) -> Any:
    """For a plain tensor that is not dense and needs no gradient."""
    layout = tensor.layout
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
        return Tensor.to_mkldnn, (tensor.to_dense(),)
    return tensor.__reduce_ex__(5)


def _coo(indices: Any, values: Any, shape: tuple[int, ...], coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, is_coalesced=coalesced, check_invariants=False
    )


def _compressed(first: Any, second: Any, values: Any, shape: Any, layout: str) -> Tensor:
    kind, device = _LAYOUTS[layout], values.device
    return torch.sparse_compressed_tensor(
        first, second, values, shape, layout=kind, device=device, check_invariants=False
    )


def move(tensor: Tensor, device: torch.device) -> Tensor:
    try:
        return tensor.to(device)
    except (RuntimeError, AssertionError) as error:
        if from_signal_handler(error):
            raise
        raise RpcError(
            f"a tensor is meant for {device}, which this worker cannot use ({error}); "
            "send it from the CPU, or give the caller a device map"
        ) from None
