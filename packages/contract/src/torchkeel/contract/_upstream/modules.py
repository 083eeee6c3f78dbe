"""A module's own members, torch's wrappers, and the marks that torch's transforms leave."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.distributed._composable.checkpoint_activation import checkpoint as checkpoint
from torch.distributed._composable.contract import REGISTRY_KEY
from torch.distributed._composable.replicate import replicate as replicate
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as _activation

checkpoint_wrapper = _activation.checkpoint_wrapper
CHECKPOINT_CHILD = "_checkpoint_wrapped_module"
FSDP1 = "FullyShardedDataParallel"
# The wrappers that stand between a tensor-parallel plan and the names that it lists.
HIDING = frozenset({"compile", "checkpoint_wrapper", "offload_wrapper"})

_WRAPPERS: tuple[tuple[type, str, str], ...] = (
    (nn.parallel.DistributedDataParallel, "DistributedDataParallel", "module"),
    (nn.DataParallel, "DataParallel", "module"),
    (_activation.OffloadWrapper, "offload_wrapper", CHECKPOINT_CHILD),
    (_activation.ActivationWrapper, "checkpoint_wrapper", CHECKPOINT_CHILD),
)
_WRAPPED = frozenset({"_orig_mod", "_fsdp_wrapped_module", *(child for _, _, child in _WRAPPERS)})


def is_compile_wrapper(cls: type) -> bool:
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return dynamo is not None and issubclass(cls, dynamo.OptimizedModule)


def fsdp1_kinds() -> tuple[type, ...]:
    """FSDP1's wrapper. There is none before FSDP is imported, which is slow."""
    found = getattr(sys.modules.get("torch.distributed.fsdp"), FSDP1, None)
    return (found,) if found else ()


def wrapping(module: nn.Module) -> tuple[str, str, nn.Module] | None:
    """For one of torch's wrappers: its name, its child's name, and the child."""
    children = module._modules
    if _WRAPPED.isdisjoint(children.keys()):
        return None
    # No compiled wrapper can exist before dynamo is imported, which takes seconds.
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    compiled = [(dynamo.OptimizedModule, "compile", "_orig_mod")] if dynamo else []
    flattened = [(cls, FSDP1, "_fsdp_wrapped_module") for cls in fsdp1_kinds()]
    for cls, name, key in (*_WRAPPERS, *compiled, *flattened):
        if isinstance(module, cls) and (child := children.get(key)) is not None:
            return name, key, child
    return None


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, this lists a child under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def parameters(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, tensor) for name, tensor in module._parameters.items() if tensor is not None]


def buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, tensor) for name, tensor in module._buffers.items() if tensor is not None]


def all_parameters(root: nn.Module) -> list[Tensor]:
    """Unlike `root.parameters()`, this runs none of a subclass's code."""
    found, seen = [root], {id(root)}
    for module in found:
        fresh = {id(child): child for _, child in children(module) if id(child) not in seen}
        seen.update(fresh)
        found += fresh.values()
    return [tensor for module in found for _, tensor in parameters(module)]


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of the buffers that `state_dict` leaves out, and so no checkpoint fills."""
    return module._non_persistent_buffers_set


def checkpoints_reentrantly(module: nn.Module) -> bool:
    """Whether torch's wrapper or Hugging Face's switch puts it in a reentrant checkpoint."""
    own = module.__dict__
    if own.get("gradient_checkpointing") and not hasattr(module, "config"):
        function = own.get("_gradient_checkpointing_func")
        return bool(getattr(function, "keywords", {}).get("use_reentrant"))
    return own.get("checkpoint_impl") is _activation.CheckpointImpl.REENTRANT


def marks(module: nn.Module) -> list[str]:
    """torch's transforms that changed this very module. Only the registry's are in order."""
    own = module.__dict__
    found = ["parallelize_module"] if "_distribute_module_applied" in own else []
    if REGISTRY_KEY in own:
        found += own[REGISTRY_KEY]
    if own.get("_compiled_call_impl") is not None:
        found.append("compile")
    return found


def plain_type(module: nn.Module) -> str:
    """The class's name from before `fully_shard` or `replicate` swapped the class."""
    for cls in type(module).__mro__:
        if not (cls.__module__.startswith("torch.distributed.") and cls is not nn.Module):
            return cls.__name__
    return type(module).__name__


def stage_module(stage: object) -> object:
    """The module of a `PipelineStage`; anything else unchanged."""
    pipelining = sys.modules.get("torch.distributed.pipelining.stage")
    if pipelining and isinstance(stage, pipelining._PipelineStageBase):
        return stage.submod
    return stage


def versions(state_dict: object) -> dict[str, Any] | None:
    """Each module's version, which loading hooks use to read older checkpoints."""
    return getattr(state_dict, "_metadata", None)


def set_versions(state_dict: Any, found: Iterable[tuple[str, Any]]) -> None:
    state_dict._metadata = dict(found)


def compile_backend(module: nn.Module) -> str | None:
    """The backend of a compile wrapper or of `Module.compile`: None if neither, "" if unknown."""
    own = module.__dict__
    if (compiled := own.get("_compiled_call_impl")) is not None:
        closure = inspect.getclosurevars(compiled).nonlocals if inspect.isfunction(compiled) else {}
        context = closure.get("self")
    elif (context := own.get("dynamo_ctx")) is None:
        return None
    backend = getattr(context, "callback", "")
    if backend is None:
        return None  # `torch.compiler.disable` uses the same wrapper.
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return str(getattr(backend, "compiler_name", ""))


def is_never_compiled(module: nn.Module) -> bool:
    """Whether `torch.compiler.disable` is on the module or its forward."""
    return bool(getattr(module.forward, "_torchdynamo_disable", False))
