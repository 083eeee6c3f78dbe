"""An optimizer on each worker that owns parameters, stepped with a context's gradients."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchkeel.rpc._core import current
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._core.rref import RRef
from torchkeel.rpc._errors import RpcError
from torchkeel.rpc._interrupts import from_signal_handler
from torchkeel.rpc._training import copies
from torchkeel.rpc._training.context import active
from torchkeel.rpc._training.contexts import contexts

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
        self.optim = kind(twins, *args, **kwargs)
        self._closure: tuple[Any, ...] = ()
        if isinstance(self.optim, torch.optim.LBFGS):
            settings = self.optim.defaults
            if settings["max_iter"] != 1 or settings["line_search_fn"] is not None:
                raise ValueError(
                    "LBFGS cannot compute the loss again inside a distributed step; "
                    "pass max_iter=1 and no line_search_fn"
                )
            self._closure = (lambda: torch.zeros(()),)

    def step(self, context_id: int, oldest: bool) -> None:
        table = contexts()
        context = table.get(context_id)
        if context.copy_has_gradient:
            copies.check_step(context, (parameter for parameter, _ in self._pairs))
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
                self.optim.step(*self._closure)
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


def _state_dict(optimizer: RRef[_Local]) -> Any:
    with _stepping:
        return copy.deepcopy(optimizer.local_value().optim.state_dict())


def _load_state_dict(optimizer: RRef[_Local], state: dict[str, Any]) -> None:
    with _stepping:
        optimizer.local_value().optim.load_state_dict(copy.deepcopy(state))


def _get_lr(optimizer: RRef[_Local]) -> list[float]:
    return [float(group["lr"]) for group in optimizer.local_value().optim.param_groups]


def _set_lr(optimizer: RRef[_Local], lr: float) -> None:
    with _stepping:
        for group in optimizer.local_value().optim.param_groups:
            group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr


class DistributedOptimizer:
    """Runs `optimizer_class(params, *args, **kwargs)` on each worker that owns some parameters.

    Steps on one worker take turns, so concurrent trainers lose no update. They do not wait for
    other trainers' forward or backward passes, which may therefore see newer weights.

    Args:
        optimizer_class: Any class of `torch.optim`, or one like them.
        params_rref: RRefs to parameters, local or remote.

    Examples:
        >>> with rpc.testing.Cluster(2), rpc.autograd.context() as context_id:
        ...     weight = rpc.remote("worker1", torch.ones, (1,), {"requires_grad": True})
        ...     optimizer = rpc.DistributedOptimizer(torch.optim.SGD, [weight], lr=0.25)
        ...     rpc.autograd.backward(context_id, [weight.to_here().sum()])
        ...     optimizer.step(context_id)
        ...     weight.to_here().item()
        0.75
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
        """One for each owner. On it, `local_value().optim` is the optimizer itself."""

    def step(self, context_id: int) -> None:
        """Update every parameter that has a gradient in this context. `.grad` is left alone."""
        table = contexts()
        context = table.get(context_id)
        oldest = table.is_oldest(context)
        # Inside the context, so that an owner which it has not reached yet knows it.
        outer = active.get()
        try:
            active.set(context)
            _on_all(_step, [(o._owner, (o, context_id, oldest)) for o in self.remote_optimizers])
        finally:
            active.set(outer)

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """A copy of each worker's `optimizer.state_dict()`, by the worker's name."""
        return self._ask(_state_dict)

    def load_state_dict(self, state_dict: Mapping[str, dict[str, Any]]) -> None:
        """Restore what `state_dict` gave. The same workers must own the same parameters."""
        names = sorted(optimizer.owner_name() for optimizer in self.remote_optimizers)
        if sorted(state_dict) != names:
            raise ValueError(
                f"state_dict: expected the states of the workers {names}, "
                f"found {sorted(state_dict)}; pass what DistributedOptimizer.state_dict() gave"
            )
        calls = [(o._owner, (o, state_dict[o.owner_name()])) for o in self.remote_optimizers]
        _on_all(_load_state_dict, calls)

    def get_lr(self) -> dict[str, list[float]]:
        """The learning rate of each parameter group, by the worker's name."""
        return self._ask(_get_lr)

    def set_lr(self, lr: float) -> None:
        """Set the learning rate of every parameter group on every worker."""
        if not lr >= 0:
            raise ValueError(f"lr: expected 0 or more, found {lr!r}")
        _on_all(_set_lr, [(o._owner, (o, float(lr))) for o in self.remote_optimizers])

    def _ask(self, func: Any) -> dict[str, Any]:
        answers = _on_all(func, [(o._owner, (o,)) for o in self.remote_optimizers])
        return dict(zip((o.owner_name() for o in self.remote_optimizers), answers, strict=True))


def _on_all(func: Any, calls: list[tuple[Contact, Any]]) -> list[Any]:
    """Wait for all, even after one fails. One runs on this thread, which saves hand-offs."""
    agent = current.agent()
    owners, me = [to for to, _ in calls], agent.endpoint.me
    mine = owners.index(me) if me in owners else len(calls) - 1
    to, args = calls[mine]
    others = calls[:mine] + calls[mine + 1 :]
    futures = [agent.caller.start(other, func, its, None, -1) for other, its in others]
    try:
        result = func(*args) if to is me else agent.caller.call(to, func, args, None, -1)
    except Exception as error:
        for future in () if from_signal_handler(error) else futures:
            future.join(float("inf"))
        raise
    for future in futures:
        future.join(float("inf"))
    results = [future.wait() for future in futures]
    results.insert(mine, result)
    return results
