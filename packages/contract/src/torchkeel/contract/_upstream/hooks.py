"""Everything that a watch puts into torch: installed for the first listener, gone with the last.

Nothing goes on a module or a parameter, where it would follow `deepcopy` and break pickling.

The hard part is `torch.compile`. Dynamo guards on what it traces, so a hook that it traced would
cause a second compilation when it is removed. There are three defences:

- Our frames are marked so that dynamo never compiles them by themselves.
- The hooks on modules are taken out while dynamo traces. Compiled code then never calls them.
- A replaced function that dynamo does trace, such as clipping inside a compiled step, calls only
  the original there. It is then left in place, idle, so that the guard on it holds.
"""

import functools
import math
import sys
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.distributed import distributed_c10d
from torch.nn.modules import module as module_hooks
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from torchkeel.contract._imports import after_import

F = TypeVar("F", bound=Callable[..., Any])
Args: TypeAlias = tuple[object, ...]
Keywords: TypeAlias = dict[str, object]


class Listener(Protocol):
    def module_built(self, module: nn.Module) -> None: ...
    def module_ran(self, module: nn.Module, inputs: object, output: object) -> None: ...
    def before_backward(self) -> None: ...
    def after_backward(self) -> None: ...
    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None: ...
    def after_step(self, optimizer: Optimizer, has_closure: bool) -> None: ...
    def clipped(self, parameters: list[Tensor], limit: float) -> None: ...
    def unscaling(self, optimizer: Optimizer, scale: Tensor) -> None: ...
    def emptied(self, module: nn.Module, recurse: bool) -> None: ...
    def ignored_by_fsdp(self, owners: list[nn.Module], ignored: set[Tensor]) -> None: ...
    def compiled(self) -> None: ...
    def group_started(self) -> None: ...
    def group_ending(self) -> None: ...
    def failed(self, error: Exception) -> None: ...


_optimizer_hooks: Any = sys.modules[Optimizer.__module__]
_STEP_CODE = Optimizer.profile_hook_step(lambda: None).__code__
_FSDP_INIT = "torch.distributed.fsdp._fully_shard._fsdp_init"
_KEY = -0x7042  # torch's handles count up from 0.
_listeners: list[Listener] = []
_undo: list[Callable[[], None]] = []
_traced: set[str] = set()


def _uncompiled(function: F, *, recursive: bool = False) -> F:
    """Dynamo starts no graph in this frame. It can still inline it, unless `recursive`."""
    actions = eval_frame._FrameAction
    below = actions.SKIP if recursive else actions.DEFAULT
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, below)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    vars(function)["_torchdynamo_disable"] = recursive
    return function


def _never_traced(function: F) -> F:
    return _uncompiled(function, recursive=True)


def _while_tracing(function: F) -> F:
    """Dynamo calls it as it traces, and takes the result for a constant."""
    return vars(function).update(_dynamo_marked_constant=True) or function


@_while_tracing
def _keep(name: str) -> bool:
    _traced.add(name)
    return True


@_while_tracing
def _cannot_break_graph() -> bool:
    tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.error_on_graph_break)


@_never_traced
def _tell(event: str, *args: object) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return  # Reading a tensor would spoil the CUDA graph.
    for listener in tuple(_listeners):
        try:
            getattr(listener, event)(*args)
        except Exception as error:  # A fault of the watch must not end the job.
            listener.failed(error)


@_never_traced
def _on_forward(module: nn.Module, args: object, kwargs: object, output: object = None) -> None:
    if not torch._C._is_tracing():
        _tell("module_ran", module, (args, kwargs), output)


@_never_traced
def _on_submodule(parent: nn.Module, name: str, child: object) -> None:
    _tell("module_built", parent)


@_never_traced
def _on_step(event: str, optimizer: Optimizer, args: Args, kwargs: Keywords) -> None:
    frame: Any = sys._getframe()
    depth = 0
    while frame := frame.f_back:
        depth += frame.f_code is _STEP_CODE
    if depth > 1:  # A subclass or a wrapper has called another `step`.
        return
    hooks = _optimizer_hooks._global_optimizer_post_hooks
    if event == "before_step" and _KEY in hooks:
        hooks.move_to_end(_KEY)  # Only the last hook can remove itself while torch iterates.
    has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))
    _tell(event, optimizer, has_closure)


def _step_hook(event: str) -> Callable[..., None]:
    @_uncompiled
    def hook(optimizer: Optimizer, args: Args, kwargs: Keywords) -> None:
        if not (torch.compiler.is_dynamo_compiling() and _cannot_break_graph() and _keep("step")):
            _on_step(event, optimizer, args, kwargs)

    return hook


def _backward(original: Any, outputs: object, *args: Any, **kwargs: Any) -> object:
    if torch._C._current_graph_task_id() != -1:  # A reentrant checkpoint.
        return original(outputs, *args, **kwargs)
    _follow_accelerate()
    _tell("before_backward")
    result = original(outputs, *args, **kwargs)
    _tell("after_backward")
    return result


def _clip(original: Any, parameters: Any, *args: Any, **kwargs: Any) -> object:
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    result = original(given, *args, **kwargs)
    limit = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value", math.inf))
    _tell("clipped", given, float(limit))
    return result


def _clip_in_accelerate(
    original: Any, accelerator: object, parameters: Any, *args: Any, **kwargs: Any
) -> object:
    """After `zero_grad`, Accelerate finds nothing to clip, and does not call torch."""
    if parameters is None:  # Under DeepSpeed, it does not read them.
        return original(accelerator, parameters, *args, **kwargs)
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if all(tensor.grad is None for tensor in given):
        _tell("clipped", given, float(args[0] if args else kwargs.get("max_norm", math.inf)))
    return original(accelerator, given, *args, **kwargs)


def _unscale(original: Any, scaler: Any, optimizer: Optimizer) -> object:
    if scaler.is_enabled() and scaler._scale is not None:
        _tell("unscaling", optimizer, scaler._scale)
    return original(scaler, optimizer)


def _to_empty(original: Any, module: nn.Module, **kwargs: Any) -> object:
    result = original(module, **kwargs)
    _tell("emptied", module, kwargs.get("recurse", True))
    return result


def _leave_out_of_fsdp(original: Any, modules: object, ignored_params: object) -> object:
    _tell("ignored_by_fsdp", modules, ignored_params)
    return original(modules, ignored_params)


def _set_default_group(original: Any, group: object) -> object:
    if group is None:  # `destroy_process_group`, while the store can still be found.
        _tell("group_ending")
    result = original(group)
    if group is not None:
        _tell("group_started")
    return result


def _has_other_hooks(original: Any) -> object:
    """torch warns at each call of a compiled module if there is a global hook."""
    _set_module_hooks(False)
    try:
        return bool(original())
    finally:
        _set_module_hooks(True)


def _compile_starts(original: Any, *args: object) -> object:
    _tell("compiled")
    _set_module_hooks(False)
    return original(*args)


def _compile_ends(original: Any, *args: object) -> object:
    _set_module_hooks(True)
    return original(*args)


def _set_module_hooks(present: bool) -> None:
    for name, value in (
        ("_global_forward_hooks", _on_forward),
        ("_global_forward_hooks_with_kwargs", True),
        ("_global_module_registration_hooks", _on_submodule),
    ):
        if present and _listeners:
            getattr(module_hooks, name)[_KEY] = value
        else:
            getattr(module_hooks, name).pop(_KEY, None)


def _replace(owner: object, name: str, through: Callable[..., object], traceable: bool) -> None:
    original = getattr(owner, name)
    if getattr(original, "_torchkeel_through", None) is through:
        return
    was_own = isinstance(owner, CellType) or name in vars(owner)
    key: str = getattr(original, "__qualname__", name)
    _uncompiled(through)

    def replacement(*args: object, **kwargs: object) -> object:
        if (traceable and torch.compiler.is_dynamo_compiling() and _keep(key)) or not _listeners:
            return original(*args, **kwargs)
        return through(original, *args, **kwargs)

    def undo() -> None:
        if getattr(owner, name) is not replacement or key in _traced:
            return
        if was_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)

    functools.update_wrapper(_uncompiled(replacement), original)
    vars(replacement)["_torchkeel_through"] = through
    setattr(owner, name, replacement)
    _undo.append(undo)


@_never_traced
def _follow_accelerate() -> None:
    # At a backward, because Accelerate may be what is importing torch when the watch begins.
    if accelerator := getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None):
        _replace(accelerator, "clip_grad_norm_", _clip_in_accelerate, True)


def _follow_fsdp() -> None:
    if hasattr(module := sys.modules[_FSDP_INIT], "_adjust_managed_modules"):
        _replace(module, "_adjust_managed_modules", _leave_out_of_fsdp, False)


def _inside(decorated: Any) -> tuple[object, str]:
    """Where a decorated function keeps its body. A script may have imported the name already."""
    for cell in decorated.__closure__ or ():
        if isinstance(cell.cell_contents, FunctionType):
            return cell, "cell_contents"
    return clip_grad, decorated.__name__


def _follow_dynamo() -> None:
    # Registered callbacks would not do: `torch.compiler.reset` drops them.
    handler = sys.modules["torch._dynamo.callback"].callback_handler
    _replace(handler, "run_start_callbacks", _compile_starts, False)
    _replace(handler, "run_end_callbacks", _compile_ends, False)


_STEP_HOOKS = (
    (_optimizer_hooks._global_optimizer_pre_hooks, _step_hook("before_step")),
    (_optimizer_hooks._global_optimizer_post_hooks, _step_hook("after_step")),
)


def add(listener: Listener) -> None:
    _listeners.append(listener)
    if len(_listeners) > 1:
        return
    for owner, name, through in (
        (torch.autograd, "_engine_run_backward", _backward),
        (*_inside(clip_grad._clip_grads_with_norm_), _clip),
        (*_inside(clip_grad.clip_grad_value_), _clip),
        (torch.amp.GradScaler, "unscale_", _unscale),
        (nn.Module, "to_empty", _to_empty),
        (distributed_c10d, "_update_default_pg", _set_default_group),
        (module_hooks, "_has_any_global_hook", _has_other_hooks),
    ):
        _replace(owner, name, through, True)
    _undo.append(after_import("torch._dynamo.callback", _follow_dynamo))
    _undo.append(after_import(_FSDP_INIT, _follow_fsdp))
    for hooks, hook in _STEP_HOOKS:
        hooks[_KEY] = hook
    _set_module_hooks(True)


def remove(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
    if _listeners:
        return
    _set_module_hooks(False)
    for hooks, _ in _STEP_HOOKS:
        if "step" not in _traced:
            hooks.pop(_KEY, None)
    while _undo:
        _undo.pop()()


def inside_function() -> bool:
    """Whether gradients are off for an `autograd.Function`, such as a reentrant checkpoint."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
