"""Sharded, lazy and wrapped tensors, and the layers that tensor parallelism has changed."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)
# What torch's column-wise and row-wise styles accept.
LAYERS = (nn.Linear, nn.Embedding)


def is_lazy(tensor: Tensor) -> bool:
    return isinstance(tensor, LAZY)


def shape(tensor: Tensor) -> tuple[int, ...] | None:
    """The whole tensor's shape, or None where it has none yet."""
    return None if is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)


def layout(tensor: Tensor) -> tuple[DeviceMesh, tuple[Placement, ...]] | None:
    """How the tensor is spread, also after DDP has replaced it with its local part."""
    if isinstance(tensor, DTensor):
        return tensor.device_mesh, tuple(tensor.placements)
    if spec := tensor.__dict__.get("_st_info"):
        return spec.mesh, tuple(spec.placements)
    return None


def local_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The plain tensors that hold this rank's data."""
    inner: Any = tensor
    if isinstance(tensor, DTensor):
        yield from local_parts(tensor._local_tensor)
    elif hasattr(tensor, "__tensor_flatten__"):
        for name in inner.__tensor_flatten__()[0]:
            yield from local_parts(getattr(tensor, name))
    elif tensor.is_quantized:
        yield tensor.dequantize()
    else:
        yield tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()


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
    if not isinstance(layer, nn.Embedding) or not (spread := layout(layer.weight)):
        return False
    outputs = _style_arguments(layer._forward_hooks)
    return spread[0].shape[-1] > 1 and any(layouts == (Shard(1),) for layouts, *_ in outputs)


def prepares_inputs(module: nn.Module) -> bool:
    """Whether a style such as `PrepareModuleInput` redistributes what it takes or gives."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return any(getattr(hook, "__qualname__", "").startswith("PrepareModule") for hook in hooks)
