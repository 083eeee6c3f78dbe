"""Sharded, lazy and wrapped tensors, and the layers that tensor parallelism has changed."""

import ctypes
import functools
import hashlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)
# What torch's column-wise and row-wise styles accept.
LAYERS = (nn.Linear, nn.Embedding)
_CHUNK = 1 << 22
_C: Any = torch._C


def is_dtensor(value: object) -> "TypeGuard[DTensor]":
    """There is none before its module is imported, which is slow."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def clear_sharding_cache() -> None:
    """This thread's cache of DTensor's decisions, which holds their meshes and process groups."""
    getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()


def is_lazy(tensor: Tensor) -> bool:
    return isinstance(tensor, LAZY)


def shape(tensor: Tensor) -> tuple[int, ...] | None:
    """The whole tensor's shape, or None where it has none yet."""
    return None if is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)


def layout(tensor: Tensor) -> "tuple[DeviceMesh, tuple[Placement, ...]] | None":
    """How the tensor is spread, also after DDP has replaced it with its local part."""
    if is_dtensor(tensor):
        return tensor.device_mesh, tuple(tensor.placements)
    if spec := tensor.__dict__.get("_st_info"):
        return spec.mesh, tuple(spec.placements)
    return None


def local_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The plain tensors that hold this rank's data."""
    inner: Any = tensor
    if is_dtensor(tensor):
        yield from local_parts(tensor._local_tensor)
    elif hasattr(tensor, "__tensor_flatten__"):
        for name in inner.__tensor_flatten__()[0]:
            yield from local_parts(getattr(tensor, name))
    elif tensor.is_quantized:
        yield tensor.dequantize()
    else:
        yield tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()


def has_alias(tensor: Tensor) -> bool:
    """Whether another tensor or an array holds this plain tensor's memory too."""
    try:
        if _C._storage_Use_Count(_C._storage_address(tensor)) == 1:
            return False
    except RuntimeError:  # It has no storage, as a sparse tensor has none.
        return False
    # The Python object of the storage is one more holder, and all that safetensors loads has one.
    storage = tensor.untyped_storage()
    return bool(_C._storage_Use_Count(storage._cdata) > 2)


def memory(tensor: Tensor) -> object:
    """Equal for tensors that begin at one address, as a weight and its transpose do."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and torch._C._has_storage(tensor)
    if is_plain and not tensor.is_meta and tensor.numel() and tensor.untyped_storage().nbytes():
        return tensor.device, tensor.data_ptr()
    return id(tensor)


def is_unwritten(tensor: Tensor) -> bool:
    """Whether torch has counted no write into it. It counts none through `.data`."""
    return not tensor.is_inference() and not any(
        part._version for part in (tensor, *local_parts(tensor))
    )


def digest(tensor: Tensor) -> str:
    """A hash of this rank's bits. They go to the CPU in pieces."""
    hashed = hashlib.sha256()
    for part in local_parts(tensor):
        for chunk in part.reshape(-1).split(_CHUNK // part.element_size()):
            data = chunk.cpu().resolve_conj().resolve_neg().contiguous()
            if data.numel() and (address := data.data_ptr()):
                hashed.update((ctypes.c_char * data.nbytes).from_address(address))
    return hashed.hexdigest()[:16]


def is_parallelized(module: nn.Module) -> bool:
    return "_distribute_module_applied" in module.__dict__


def _style_arguments(hooks: Any) -> Iterator[tuple[Any, ...]]:
    for hook in hooks.values():
        if getattr(hook, "__qualname__", "").startswith("distribute_module."):
            for cell in hook.__closure__ or ():
                if isinstance(function := cell.cell_contents, functools.partial) and function.args:
                    yield function.args


def exchanges_shards(layer: nn.Module, ranks: int) -> bool:
    """Whether a column-wise or row-wise layer is known to take or give other than whole tensors."""
    from torch.distributed.tensor import Placement

    inputs = list(_style_arguments(layer._forward_pre_hooks))
    outputs = list(_style_arguments(layer._forward_hooks))
    split = any(
        isinstance(placement, Placement) and not placement.is_replicate()
        for layouts, *_ in inputs + outputs
        if isinstance(layouts, tuple)
        for placement in layouts
    )
    return (split and ranks > 1) or any(arguments[-1] is False for arguments in outputs)


def splits_sequence(layer: nn.Module) -> bool:
    """Whether it is an embedding that gives each rank its own part of the sequence."""
    from torch.distributed.tensor import Shard

    if not isinstance(layer, nn.Embedding) or not (spread := layout(layer.weight)):
        return False
    outputs = _style_arguments(layer._forward_hooks)
    return spread[0].shape[-1] > 1 and any(layouts == (Shard(1),) for layouts, *_ in outputs)


def prepares_inputs(module: nn.Module) -> bool:
    """Whether a style such as `PrepareModuleInput` redistributes what it takes or gives."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return any(getattr(hook, "__qualname__", "").startswith("PrepareModule") for hook in hooks)
