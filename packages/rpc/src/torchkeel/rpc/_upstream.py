"""Every private name of torch that this package uses.

Apart from the classes at the top, each is looked up on use, so a change in torch can break the one
feature that needs it, and not the import of the package.
"""

import contextlib
import datetime
import functools
import gc
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel

_Future = torch._C.Future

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


def accumulate(
    starts: Sequence[tuple[torch.Tensor, torch.Tensor]],
    leaves: Sequence[torch.Tensor],
    retain_graph: bool,
) -> None:
    """As `gradients`, but into `.grad`, through the nodes on which DDP has its hooks."""
    torch.autograd.Variable._execution_engine.run_backward(
        *zip(*starts, strict=True), retain_graph, False, tuple(leaves), True, True
    )


def priority(node: Any) -> int:
    """Of the nodes that are ready, autograd's engine runs the one with the highest first."""
    return node._sequence_nr()  # type: ignore[no-any-return]


def set_priority(node: Any, value: int) -> None:
    node._set_sequence_nr(value)


def set_multithreading(enabled: bool) -> None:
    """Unlike `set_multithreading_enabled`, it is one call to C, as clean-up must be."""
    torch._C._set_multithreading_enabled(enabled)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view() or tensor.untyped_storage().nbytes() != tensor.nbytes


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, ours := wrap(original))
    try:
        yield
    finally:
        if getattr(owner, name) is ours:
            setattr(owner, name, original)


def wrapped_engine(wrap: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
    """Wrap the function through which `torch.autograd.grad` and `backward` start the engine."""
    return _wrapped(torch.autograd, "_engine_run_backward", wrap)


def engine_inputs(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The `inputs` among the arguments that follow the outputs."""
    return args[3] if len(args) > 3 else kwargs.get("inputs")


def wrapped_ddp_set_up(wrap: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
    """Wrap the method that makes DDP's reducer, for a new module or an unpickled one."""
    return _wrapped(DistributedDataParallel, "_ddp_init_helper", wrap)


def existing_ddp_modules() -> list[Any]:
    if not (dist.is_available() and dist.is_initialized()):
        return []
    kinds: list[type] = [DistributedDataParallel]
    for kind in kinds:
        kinds += kind.__subclasses__()
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()  # The collector would not show us a frozen module.
    try:
        return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]
    finally:
        if was_frozen:
            gc.freeze()


def ddp_parameters(module: Any) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
    """Those that its reducer has, and those that it reduces in a buffer of its own."""
    found = vars(module)
    return found.get("_module_parameters", ()), found.get("_delay_all_reduce_params", ())


def has_accumulation_hooks(leaf: torch.Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks) or "_in_backward_optimizers" in leaf.__dict__


def has_python_hooks(node: Any) -> bool:
    """torch cannot list a node's hooks, but a new hook's handle leads to the table of all."""
    for register in (node.register_hook, node.register_prehook):
        with register(_do_nothing) as handle:
            hooks = list(handle.hooks_dict_ref().values())
        if len(hooks) > 1 and not all(map(_is_ours, hooks)):  # Another thread's pass may add some.
            return True
    return False


def _do_nothing(*_: object) -> None:
    pass


def _is_ours(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torchkeel.rpc.")


def in_transform() -> bool:
    """Whether forward-mode AD or a transform of `torch.func` is active."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def wraps_new_tensors() -> bool:
    """`torch.func.grad` and its kin do, which leaves no storage to fill. `vmap` does not."""
    return torch._C._are_functorch_transforms_active() and is_transformed(torch.empty(0))


def is_transformed(tensor: torch.Tensor) -> bool:
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return True
    return forward_ad.unpack_dual(tensor).tangent is not None


def is_recomputing() -> bool:
    """Whether activation checkpointing is running its function again, for backward."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame in frames)


def any_is_fsdp(leaves: Collection[torch.Tensor]) -> bool:
    """Whether one is what FSDP puts in a parameter's place during forward, in either version."""
    if "torch.distributed.fsdp" not in sys.modules or not dist.is_initialized():
        return False
    if any(getattr(leaf, "_is_flat_param", False) for leaf in leaves):
        return True
    from torch.distributed._composable_state import _module_state_mapping

    unsharded = set()
    for ref in list(_module_state_mapping.values()):
        state = ref()
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in [getattr(state, "_fsdp_param_group", None)] if groups is None else groups:
            for parameter in getattr(group, "fsdp_params", ()):
                unsharded.add(id(getattr(parameter, "_unsharded_param", None)))
    return not unsharded.isdisjoint(map(id, leaves))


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
