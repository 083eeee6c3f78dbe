"""The ways in which torch reduces gradients across ranks, inside a context.

All of them wait for a gradient to reach `.grad`, and those of a context do not go there. So a pass
that reaches a DistributedDataParallel module lends each of its parameters the context's gradient
as `.grad`, accumulates as an ordinary backward does, and takes the results back. DDP's own reducer
then does the work, with its buckets, communication hook and `join()`. What cannot be driven like
that is refused before the pass begins.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor

from torchkeel.rpc import _upstream
from torchkeel.rpc._errors import RpcError

_replicas: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_lock = threading.Lock()
_in_use: set[Tensor] = set()

_OUTSIDE = "train it with loss.backward() outside the context"


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """torch keeps no list of DDP modules, so we find those that exist and note each new one."""

    def noting(original: Any) -> Any:
        @functools.wraps(original)
        def set_up(self: Any, *args: Any, **kwargs: Any) -> Any:
            _replicas[id(self)] = self
            return original(self, *args, **kwargs)

        return set_up

    with _upstream.wrapped_ddp_set_up(noting):
        _replicas.update({id(module): module for module in _upstream.existing_ddp_modules()})
        yield


def replicated(leaves: Collection[Tensor], hooked: Collection[Tensor]) -> set[Tensor]:
    """The parameters of each DDP module that these leaves touch. Raises for other reducers.

    `hooked` are the leaves with a hook on their `AccumulateGrad` node, as Horovod adds.
    """
    found: set[Tensor] = set()
    if _replicas:
        reached = set(leaves)
        for module in [module for ref in _replicas.valuerefs() if (module := ref()) is not None]:
            parameters, delayed = _upstream.ddp_parameters(module)
            if reached.isdisjoint(parameters) and reached.isdisjoint(delayed):
                continue
            if delayed:
                _refuse("DDP with delay_all_reduce_named_params", "leave that option out")
            found.update(parameters)
    if _upstream.any_is_fsdp(leaves):
        _refuse("FSDP", f"use DistributedDataParallel, or {_OUTSIDE}")
    for leaf in (*hooked, *filter(_upstream.has_accumulation_hooks, leaves)):
        if leaf not in found:
            what = "a hook or optimizer that runs when a gradient is accumulated"
            _refuse(what, f"use Tensor.register_hook, or {_OUTSIDE}")
    return found


def _refuse(what: str, remedy: str) -> None:
    raise RpcError(
        f"{what} cannot work in a distributed autograd context, where gradients do not go to "
        f".grad; {remedy}"
    )


@contextlib.contextmanager
def lent_gradients(parameters: set[Tensor], gradients: dict[Tensor, Tensor]) -> Iterator[None]:
    """Inside the block, these parameters' `.grad` stands for their entry in `gradients`."""
    own: dict[Tensor, Tensor | None] = {}
    try:
        with _lock:
            if not _in_use.isdisjoint(parameters):
                raise RpcError(
                    "two backward passes reached one DistributedDataParallel module at the same "
                    "time, and its reducer serves only one; let them take turns"
                )
            own = {parameter: parameter.grad for parameter in parameters}
            _in_use.update(parameters)
        for parameter in parameters:
            parameter.grad = gradients.get(parameter)
        yield
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                # A view of DDP's bucket would be overwritten by the next pass.
                is_part = not gradient.is_sparse and _upstream.is_view(gradient)
                gradients[parameter] = gradient.clone() if is_part else gradient
    finally:
        try:
            for parameter, gradient in own.items():
                parameter.grad = gradient
        finally:
            _in_use.difference_update(own)
