"""DistributedDataParallel inside a context.

DDP averages `.grad` from hooks that only an ordinary backward fires. Gradients of a context never
reach `.grad`, so they are averaged here, after the pass. torch keeps no list of DDP modules, so
from a worker's first context until its shutdown, their `forward` is wrapped to note them.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from torchkeel.rpc import _upstream

_lock = threading.Lock()
_watchers = 0
_original: Any = None


def watch(replicas: Callable[[], list[Any] | None]) -> None:
    """`replicas()` is the current context's list of modules, or None outside any."""
    global _watchers, _original
    with _lock:
        _watchers += 1
        if _watchers > 1:
            return
        original: Any = DistributedDataParallel.forward
        _original = original

        @functools.wraps(original)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            noted = replicas()
            if noted is None or not torch.is_grad_enabled():
                return original(self, *args, **kwargs)
            syncs = self.require_backward_grad_sync
            if syncs and self not in noted:
                noted.append(self)
            elif not syncs and self in noted:
                noted.remove(self)
            try:
                with self.no_sync(), _upstream.static_graph_asleep(self):
                    return original(self, *args, **kwargs)
            finally:
                self.require_forward_param_sync = syncs  # Buffers are still broadcast.

        DistributedDataParallel.forward = forward  # type: ignore[method-assign]


def unwatch() -> None:
    global _watchers
    with _lock:
        _watchers -= 1
        if not _watchers:
            DistributedDataParallel.forward = _original  # type: ignore[method-assign]


def average(replicas: list[Any], reached: set[Tensor], gradients: dict[Tensor, Tensor]) -> None:
    """Average the gradients of each module that this pass reached, as DDP would."""
    for module in list(replicas):
        ignored = module.parameters_to_ignore
        named = module.module.named_parameters()
        parameters = [p for name, p in named if p.requires_grad and name not in ignored]
        if not reached.isdisjoint(parameters):
            _average(parameters, module.process_group, gradients)


def _average(parameters: list[Tensor], group: Any, gradients: dict[Tensor, Tensor]) -> None:
    size = group.size()
    # Ranks may have used different parameters, and must agree on what to reduce.
    kinds = [0 if (g := gradients.get(p)) is None else 1 if g.is_sparse else 2 for p in parameters]
    agreed = torch.tensor(kinds, device=parameters[0].device)
    dist.all_reduce(agreed, dist.ReduceOp.MAX, group)
    buckets: dict[object, list[Tensor]] = {}
    for parameter, kind in zip(parameters, agreed.tolist(), strict=True):
        if kind and parameter not in gradients:
            zeros = torch.zeros_like(parameter)
            gradients[parameter] = zeros.to_sparse(1) if kind == 1 else zeros
        if kind == 1:
            gradients[parameter] = gradients[parameter] / size
            dist.all_reduce(gradients[parameter], group=group)
        elif kind == 2:
            buckets.setdefault((parameter.device, parameter.dtype), []).append(parameter)
    for bucket in buckets.values():
        flat = torch.cat([gradients[p].to_dense().reshape(-1) for p in bucket]).div_(size)
        dist.all_reduce(flat, group=group)
        for parameter, piece in zip(bucket, flat.split([p.numel() for p in bucket]), strict=True):
            gradients[parameter] = piece.view(parameter.shape)
