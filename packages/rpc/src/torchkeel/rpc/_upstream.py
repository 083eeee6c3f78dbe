"""Every private name of torch that this package uses."""

import contextlib
import datetime
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_Future = torch._C.Future
_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__

SCRIPTED: tuple[type, ...] = tuple(
    kind
    for kind in (
        getattr(torch._C, "ScriptFunction", None),
        getattr(torch._C, "ScriptMethod", None),
        getattr(getattr(torch, "jit", None), "ScriptModule", None),
    )
    if kind is not None
)
OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def is_future(value: object) -> bool:
    """`then` and `collect_all` return the base class of `torch.futures.Future`."""
    return isinstance(value, _Future)


def init_future(future: Any) -> None:
    _Future.__init__(future, [])


def complete_future(future: Any, value: object, throw: Callable[[Any], None] | None) -> None:
    if throw is not None:
        future._set_unwrap_func(throw)
    _Future.set_result(future, value)


def pickles_itself(kind: type[torch.Tensor]) -> bool:
    """Whether a subclass is more than plain data, a class and attributes."""
    plain = (torch.Tensor, torch.nn.Parameter)
    return (
        kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or kind.__reduce_ex__ not in [base.__reduce_ex__ for base in plain]
        or kind.__getstate__ is not torch.Tensor.__getstate__
    )


def bare(tensor: torch.Tensor) -> torch.Tensor:
    """The same data as a plain tensor outside autograd."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def make_leaf(kind: Any, data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return torch.Tensor._make_subclass(kind, data, requires_grad)  # type: ignore[no-any-return]


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The public methods refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def apply(function: Any, args: Sequence[object]) -> torch.Tensor:
    """`function.apply(*args)`, without its preparations for functorch."""
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[no-any-return]


def gradients(
    starts: Sequence[tuple[torch.Tensor, torch.Tensor]],
    leaves: Sequence[torch.Tensor],
    retain_graph: bool,
) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad` from these outputs with their gradients, without its slow checks."""
    return torch.autograd.Variable._execution_engine.run_backward(
        *zip(*starts, strict=True), retain_graph, False, tuple(leaves), True, False
    )


def priority(node: Any) -> int:
    """Of the nodes that are ready, autograd's engine runs the one with the highest first."""
    return node._sequence_nr()  # type: ignore[no-any-return]


def set_priority(node: Any, value: int) -> None:
    node._set_sequence_nr(value)


def step(optimizer: Any, args: Sequence[object]) -> None:
    """`optimizer.step(*args)`, without torch's costly wrapper if no hook or profiler needs it."""
    method = optimizer.step
    optimizer = getattr(method, "__self__", None)  # A wrapper may lend another optimizer's method.
    if getattr(method, "__code__", None) is _HOOKED_STEP and not (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd.profiler._is_profiler_enabled
    ):
        method.__wrapped__(optimizer, *args)
    else:
        method(*args)


@contextlib.contextmanager
def static_graph_asleep(module: Any) -> Iterator[None]:
    """A DDP module with a static graph would otherwise reduce `.grad` in its first backward."""
    before = module._static_graph_delay_allreduce_enqueued if module.static_graph else None
    if before is False:
        module._static_graph_delay_allreduce_enqueued = True
    try:
        yield
    finally:
        if before is False:
            module._static_graph_delay_allreduce_enqueued = False


def gloo_group(store: Any, rank: int, size: int, host: str | None, timeout: float) -> Any:
    """A group that c10d's global state knows nothing of."""
    gloo: Any = dist.ProcessGroupGloo
    limit = datetime.timedelta(seconds=timeout)
    if host is None:
        return gloo(store, rank, size, limit)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=host)], limit
    options._threads = 1
    return gloo(store, rank, size, options)


def tell_torchscript_of(rref: type) -> None:
    """Let modules that script a function with an `RRef[...]` annotation still be imported."""
    with contextlib.suppress(AttributeError):
        internal: Any = torch._jit_internal
        internal.RRef = rref
        # A torch without RPC lacks these names, yet reads them once RPC says it is available.
        vars(torch.jit.annotations).setdefault("is_rref", lambda annotation: False)
        vars(torch.jit.annotations).setdefault("RRef", rref)
