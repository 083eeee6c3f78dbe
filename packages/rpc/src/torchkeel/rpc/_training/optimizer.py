"""An optimizer on each worker that owns parameters, stepped with a context's gradients."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchkeel.rpc import _upstream
from torchkeel.rpc._core import current
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._core.rref import RRef
from torchkeel.rpc._errors import RpcError
from torchkeel.rpc._training.contexts import active, contexts

# One for the process: the optimizers of different trainers may share parameters.
_stepping = threading.Lock()


class _Local:
    """It steps *twins*, which share the parameters' memory but not their version counters.

    A step would otherwise fail every other trainer that is between its forward and its backward.
    With no other trainer about, the counters do advance, so autograd still catches a stale graph.
    """

    def __init__(self, kind: Any, parameters: list[Tensor], args: Any, kwargs: Any) -> None:
        twins = [torch.nn.Parameter(p.data, p.requires_grad) for p in parameters]
        self._pairs = list(zip(parameters, twins, strict=True))
        for parameter, twin in self._pairs:
            if not parameter.is_leaf:
                raise ValueError("can't optimize a non-leaf Tensor; pass RRefs to parameters")
            vars(twin).update(vars(parameter))
        self._optimizer = kind(twins, *args, **kwargs)
        self._closure: tuple[Any, ...] = ()
        if isinstance(self._optimizer, torch.optim.LBFGS):
            settings = self._optimizer.defaults
            if settings["max_iter"] != 1 or settings["line_search_fn"] is not None:
                raise ValueError(
                    "LBFGS cannot compute the loss again inside a distributed step; "
                    "pass max_iter=1 and no line_search_fn"
                )
            self._closure = (lambda: torch.zeros(()),)

    def step(self, context_id: int, oldest: bool) -> None:
        table = contexts()
        context = table.get(context_id)
        with _stepping:
            addresses, changed = [], []
            for parameter, twin in self._pairs:
                addresses.append(address := _address(parameter))
                if _address(twin) != address:  # Such as after `module.to(...)`.
                    twin.data = parameter.data
                twin.grad = gradient = context.gradients.get(parameter)
                if gradient is not None:
                    changed.append(parameter)
            try:
                _upstream.step(self._optimizer, self._closure)
                table.mark_changed(context, changed, oldest)
            finally:
                for (parameter, twin), address in zip(self._pairs, addresses, strict=True):
                    twin.grad = None
                    if _address(twin) != address:  # The optimizer assigned to `.data`.
                        parameter.data = twin.data


def _address(tensor: Tensor) -> object:
    """Equal to no other for a sparse tensor, since any change may replace its memory."""
    return tensor.data_ptr() if tensor.layout is torch.strided else object()


def _create(kind: Any, references: list[RRef[Tensor]], args: Any, kwargs: Any) -> RRef[_Local]:
    return RRef(_Local(kind, [reference.local_value() for reference in references], args, kwargs))


def _step(optimizer: RRef[_Local], context_id: int, oldest: bool) -> None:
    optimizer.local_value().step(context_id, oldest)


class DistributedOptimizer:
    """Runs `optimizer_class(params, *args, **kwargs)` on each worker that owns some parameters.

    Steps on one worker take turns, so concurrent trainers lose no update. They do not wait for
    other trainers' forward or backward passes, which may therefore see newer weights.

    Args:
        optimizer_class: Any class of `torch.optim`, or one like them.
        params_rref: RRefs to parameters, local or remote.
    """

    def __init__(
        self, optimizer_class: Any, params_rref: Iterable[RRef[Any]], *args: Any, **kwargs: Any
    ) -> None:
        owned: dict[Contact, list[RRef[Any]]] = {}
        for reference in params_rref:
            if not isinstance(reference, RRef):
                raise TypeError(
                    f"params_rref: expected RRefs, found a {type(reference).__name__}; "
                    "wrap a local parameter as RRef(parameter)"
                )
            owned.setdefault(reference._owner, []).append(reference)
        if not owned:
            raise RpcError("params_rref: expected RRefs to parameters, found none")
        calls = [(to, (optimizer_class, some, args, kwargs)) for to, some in owned.items()]
        self.remote_optimizers: list[RRef[Any]] = _on_all(_create, calls)

    def step(self, context_id: int) -> None:
        """Update every parameter that has a gradient in this context. `.grad` is left alone."""
        table = contexts()
        context = table.get(context_id)
        oldest = table.is_oldest(context)
        # Inside the context, so that an owner which it has not reached yet knows it.
        token = active.set(context)
        try:
            _on_all(_step, [(o._owner, (o, context_id, oldest)) for o in self.remote_optimizers])
        finally:
            active.reset(token)


def _on_all(func: Any, calls: list[tuple[Contact, Any]]) -> list[Any]:
    """Wait for all, even after one fails. The last runs on this thread, which saves hand-offs."""
    agent = current.agent()
    *others, (to, args) = sorted(calls, key=lambda call: call[0] is agent.me)
    futures = [agent.start(other, func, its, None, -1) for other, its in others]
    try:
        last = func(*args) if to is agent.me else agent.call(to, func, args, None, -1)
    finally:
        for future in futures:
            future.join(float("inf"))
    return [*(future.wait() for future in futures), last]
