"""What `DistributedDataParallel` and `replicate` hold."""

import gc
import sys
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import Reducer
from torch.distributed._composable.replicate import DDP as Replicated
from torch.nn.parallel import DistributedDataParallel

from torchkeel.contract._upstream import heap, reading
from torchkeel.contract._upstream.modules import replicate

KINDS = (DistributedDataParallel, Replicated)


@dataclass(frozen=True, slots=True, eq=False)
class Replicas:
    """One DDP. Parameters are keyed by `id`."""

    ranks: int
    started: bool
    """`replicate` collects its parameters at the first forward, and holds none until then."""
    seen: dict[int, Tensor]
    reduced: dict[int, Tensor]
    ignored: frozenset[int]
    allows_unused: bool
    converted: frozenset[int]
    """Reduced parameters that have lost their hooks, or no longer fit their buckets."""
    group: dist.ProcessGroup | None = None
    elsewhere: frozenset[int] = frozenset()
    """The wrapper's parameters that lie outside the part of it that is being looked at."""


def _is_held_in_cpp(tensor: Any) -> bool:
    return bool(tensor._use_count() > 1)


def _reduced(ddp: Any, seen: dict[int, Any], count: int) -> dict[int, Tensor]:
    # torch lists the buckets only by allocating a copy of each, so try without. The reducer owns a
    # C++ reference to each of its parameters: when just `count` have one, those are they.
    referenced = {key: tensor for key, tensor in seen.items() if _is_held_in_cpp(tensor)}
    if len(referenced) == count:
        return referenced
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    return {id(tensor): tensor for bucket in buckets for tensor in bucket.parameters()}


def _lost_accumulator(tensor: Any) -> bool:
    """DDP hooks a parameter's gradient accumulator, which a new dtype or device discards.

    Asking for the accumulator then makes a new one, and that takes a reference to the parameter.
    """
    if not tensor.requires_grad or torch.is_inference_mode_enabled():
        return False
    references = tensor._use_count()
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge is not None and bool(tensor._use_count() > references)


def _started(ddp: Any, ignored: set[int]) -> Replicas:
    seen = {id(tensor): tensor for tensor in ddp._module_parameters}
    reduced: dict[int, Tensor] = {}
    converted: list[int] = []
    if not ddp._delay_all_reduce_all_params:
        sizes = ddp.logger._get_ddp_logging_data().ints_map
        reduced = _reduced(ddp, seen, sizes["num_parameter_tensors"])
        size = sum(tensor.numel() * tensor.element_size() for tensor in reduced.values())
        if ddp.mixed_precision is None:
            converted = [key for key, tensor in reduced.items() if _lost_accumulator(tensor)]
            if not converted and size != sizes["total_parameter_size_bytes"]:
                converted = list(reduced)
    delayed = {id(tensor): tensor for tensor in ddp._delay_all_reduce_params}
    if names := ddp.parameters_to_ignore:
        named = ddp.module.named_parameters(remove_duplicate=False)
        ignored = ignored | {id(tensor) for name, tensor in named if name in names}
    return Replicas(
        ranks=ddp.process_group.size(),
        started=True,
        seen=seen | delayed,
        reduced=reduced | delayed,
        ignored=frozenset(ignored - delayed.keys()),
        allows_unused=ddp.find_unused_parameters or ddp.static_graph,
        converted=frozenset(converted),
        group=ddp.process_group,
    )


def replicas(module: nn.Module) -> Replicas:
    with reading("DDP's state"):
        if isinstance(module, DistributedDataParallel):
            return _started(module, set())
        state: Any = replicate.state(module)
        if hasattr(state, "_ddp"):
            return _started(state._ddp, set())
        ignored = frozenset(id(p) for other in state._init_args[1] for p in other.parameters())
        group = state._init_kwargs.get("process_group") or state._init_kwargs.get("device_mesh")
        world = dist.get_world_size() if dist.is_initialized() else 1
        return Replicas(
            group.size() if group else world, False, {}, {}, ignored, False, frozenset()
        )


def policies(module: nn.Module) -> dict[str, str]:
    """The settings that decide which collectives DDP runs, and on what."""
    with reading("DDP's settings"):
        ddp: Any = module
        if not isinstance(module, DistributedDataParallel):
            state: Any = replicate.state(module)
            if not hasattr(state, "_ddp"):
                return {
                    key: str(value)
                    for key, value in state._init_kwargs.items()
                    if isinstance(value, int | float) and "device" not in key
                }
            ddp = state._ddp
        syncs = ddp.__dict__.get("forward_sync_buffers", ddp.__dict__.get("broadcast_buffers"))
        return {
            "find_unused_parameters": str(ddp.find_unused_parameters),
            "static_graph": str(ddp.static_graph),
            "bucket size in bytes": str(ddp.bucket_bytes_cap),
            "broadcast of buffers": str(syncs),
            "number of communication hooks": str(len(getattr(ddp, "_comm_hooks", ()))),
        }


class _Census:
    """The process's DDP wrappers. Nothing on a module leads to the wrapper around it.

    Searching the heap takes tens of milliseconds, so it is repeated only when a wrapper has come
    or gone. Each has a `Reducer`, and each of those holds one reference to its class.
    """

    def __init__(self) -> None:
        self._stamp = self._thawed_at = (-1, 0)
        self._found: weakref.WeakKeyDictionary[
            nn.Module, tuple[frozenset[int], weakref.WeakSet[nn.Module]]
        ] = weakref.WeakKeyDictionary()

    def _search(self) -> None:
        classes: list[type] = [DistributedDataParallel]
        for cls in classes:
            classes += cls.__subclasses__()
        for ddp in gc.get_referrers(*classes):
            # One whose constructor raised has no reducer.
            if type(ddp) in classes and "reducer" in ddp.__dict__ and ddp not in self._found:
                held = frozenset(map(id, getattr(ddp, "_module_parameters", ())))
                self._found[ddp] = held, weakref.WeakSet(ddp.modules())

    def around(self, modules: list[nn.Module], tensors: list[Tensor]) -> list[nn.Module]:
        """The wrappers that hold any of these."""
        if not dist.is_initialized():
            return []
        references = sys.getrefcount(Reducer)
        if self._stamp != (references, len(self._found)):
            self._search()
            self._stamp = (references, len(self._found))
        found = self._holding(modules, tensors)
        # A reducer has a C++ reference to each of its parameters. If no known wrapper explains
        # one, `gc.freeze()` may have hidden the wrapper.
        if found or not modules or self._thawed_at == self._stamp:
            return found
        if any(map(_is_held_in_cpp, tensors)):
            with heap.thawed(modules[0]):
                self._search()
            self._stamp = self._thawed_at = (sys.getrefcount(Reducer), len(self._found))
        return self._holding(modules, tensors)

    def _holding(self, modules: list[nn.Module], tensors: list[Tensor]) -> list[nn.Module]:
        return [
            ddp
            for ddp, (held, inside) in self._found.items()
            if not held.isdisjoint(map(id, tensors)) or any(m in inside for m in modules)
        ]


wrappers_around = _Census().around


def enclosing(module: nn.Module) -> Replicas | None:
    """The DDP that this module is somewhere inside."""

    def search() -> list[nn.Module]:
        return [
            wrapper
            for wrapper in wrappers_around([module], list(module.parameters()))
            if wrapper is not module and any(inner is module for inner in wrapper.modules())
        ]

    if not search():
        return None
    gc.collect()  # A wrapper that the user has dropped can linger in a cycle.
    own = set(map(id, module.parameters()))
    trainable = {id(tensor) for tensor in module.parameters() if tensor.requires_grad}
    found = [
        replace(replicas(wrapper), elsewhere=frozenset(map(id, wrapper.parameters())) - own)
        for wrapper in search()
    ]
    # Building DDP again is the cure for several findings, and the old wrapper may live on.
    return min(found, key=lambda held: len(held.reduced.keys() ^ trainable), default=None)


def _wrapper_of(module: nn.Module) -> Any:
    if isinstance(module, Replicated):
        return getattr(replicate.state(module), "_ddp", None)
    return module if isinstance(module, DistributedDataParallel) else None


def group_of(module: nn.Module) -> dist.ProcessGroup | None:
    """The group of a DDP wrapper, or of a `replicate` that has started."""
    return getattr(_wrapper_of(module), "process_group", None)


def skips_sync(module: nn.Module) -> bool:
    """Whether it is a DDP that is under `no_sync` now, or that has torch's hook for local SGD."""
    if (ddp := _wrapper_of(module)) is None:
        return False
    local = any("localSGD" in getattr(hook, "__name__", "") for hook, _ in ddp._comm_hooks)
    # Lightning's manual optimization turns the flag off too, and reduces in `manual_backward`.
    manual = getattr(getattr(ddp, "module", None), "automatic_optimization", None) is False
    return local or not (ddp.require_backward_grad_sync or manual)
