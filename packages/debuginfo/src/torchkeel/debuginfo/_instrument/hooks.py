"""Forward hooks: a scope around each module, and a look at what it returns."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from torchkeel.debuginfo import _torch
from torchkeel.debuginfo._core import scope_stack
from torchkeel.debuginfo._core.scopes import scope
from torchkeel.debuginfo._errors import BadInputError, WrongTypeError
from torchkeel.debuginfo._handle import Handle
from torchkeel.debuginfo._instrument import backward, compiled
from torchkeel.debuginfo._instrument.findings import Reporter, first_flaw, flaw, tensors_in


@dataclass(slots=True, eq=False)
class _Call:
    """One running call of a module. It owns that call's frame."""

    hooks: "_Hooks"
    caller: "_Call | None"
    inputs: list[tuple[torch.Tensor, int | None]]
    """Each with its version at the start."""
    handling: BaseException | None

    def flaw_in_inputs(self, output: object) -> str | None:
        for index, (tensor, version) in enumerate(self.inputs):
            untouched = version == _torch.version(tensor)
            if version is None:
                untouched = not any(tensor is result for result in tensors_in(output))
            found = flaw(tensor) if untouched else None
            if found and not (index and found == "-Inf"):  # That is a mask.
                return found
        return None


class _Hooks:
    def __init__(self, name: str, parent: str, reporter: Reporter) -> None:
        self.name = name
        self._parent = parent
        self._reporter = reporter
        self._reporter_id = id(reporter)
        self._in_graphs = reporter.checking
        self._scope = scope(module=name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _inert, ()

    def _running_call(self) -> _Call | None:
        """The innermost call of any module of this model."""
        frame = scope_stack.entered_last()
        while frame is not None:
            if isinstance(frame.owner, _Call) and frame.owner.hooks._reporter is self._reporter:
                return frame.owner
            frame = frame.outer
        return None

    @_torch.never_compiled
    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self.name:
            return None
        if is_dynamo_compiling():
            return self._before_in_graph(module, args, kwargs)
        caller = self._running_call()
        inputs = list(tensors_in((args, kwargs)))
        if caller is None:
            backward.fence(inputs)
        else:
            caller.hooks._claim(inputs)
        versions = [(tensor, _torch.version(tensor)) for tensor in inputs]
        self._scope._enter(_Call(self, caller, versions, sys.exception()))
        return None

    @_torch.never_compiled
    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not self.name:
            return None
        if is_dynamo_compiling():
            return self._after_in_graph(args, output)
        call = self._running_call()
        if call is None or call.hooks is not self:  # An earlier pre-hook raised.
            return None
        error = sys.exception() if sys.exception() is not call.handling else None
        try:
            if error is None:
                self._claim(list(tensors_in(output)))
                if self._reporter.checking and (found := first_flaw(output)):
                    self._report(module, call, output, found)
        except BaseException as raised:
            error = raised
            raise
        finally:
            scope_stack.leave(call, error)
            if not self._parent and _torch.backward_id() == -1:
                self._reporter.calls += 1
            call.inputs, call.handling = [], None  # A bound function may keep the frame for long.
        return None

    def _claim(self, tensors: list[torch.Tensor]) -> None:
        backward.claim(tensors, self.name, self._scope, self._reporter)

    def _report(self, module: nn.Module, call: _Call, output: object, found: str) -> None:
        if not self._reporter.watches(self.name):
            return
        how = f"in the output of {type(module).__name__}"
        culprit = call
        while earlier := culprit.flaw_in_inputs(output):
            found = earlier
            if culprit.caller is None:
                how = "already in its input"
                break
            how = f"made by its own code, and passed to {culprit.hooks.name!r}"
            culprit = culprit.caller
        if culprit is call and not earlier:
            own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            if spoilt := [name for name, tensor in own if flaw(tensor) in ("NaN", "Inf")]:
                how += f", whose {spoilt[0]!r} was not finite to begin with"
        if found == "-Inf":
            how += "; if that is a mask, name the module in `ignore`"
        if self._reporter.watches(culprit.hooks.name):
            step = self._reporter.present_step()
            self._reporter.report(culprit.hooks.name, "forward", found, how, step)

    def _before_in_graph(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self._in_graphs or getattr(module, "inplace", False):
            return None
        place = (None, self._reporter_id, self.name, self._parent, "input")
        watched = [
            compiled.watch(a, *place) if compiled.is_plain(a) and a.requires_grad else a
            for a in args
        ]
        return tuple(watched), kwargs

    def _after_in_graph(self, args: Any, output: Any) -> Any:
        if not self._in_graphs:
            return None
        given = args[0] if args and compiled.is_plain(args[0]) and args[0] is not output else None
        return compiled.watch(output, given, self._reporter_id, self.name, self._parent, "output")


def _inert() -> _Hooks:
    """What the hooks become in a copy or a pickle of the model. Pickles refer to this name."""
    return _Hooks("", "", Reporter("ignore", ()))


def instrument(
    model: nn.Module,
    *,
    on_nonfinite: Literal["raise", "warn", "ignore"] = "raise",
    ignore: Sequence[str] = (),
) -> Handle:
    """Run each module, forward and backward, in a scope `module`, and find the first NaN or Inf.

    The finding names the module, the step (the scope `step`) and the rank. It is raised as a
    `NonFiniteError`, or with `"warn"` is reported once. Checking waits for the device after each
    module and each backward operator. `"ignore"` keeps the scopes and does not check.

    `ignore` holds patterns, such as `"*.mask"`, of modules that are infinite by design.
    Copies of the model are not instrumented.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Threshold(0, float("nan")))
        >>> try:
        ...     with debuginfo.instrument(model), debuginfo.scope(step=7):
        ...         model(-torch.ones(2))
        ... except debuginfo.NonFiniteError as error:
        ...     print(error)
        module '1', step 7: first NaN in forward, in the output of Threshold
    """
    if not isinstance(model, nn.Module):
        raise WrongTypeError(f"instrument: expected an nn.Module, found {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise BadInputError("instrument: a ScriptModule takes no hooks; pass the eager model")
    if on_nonfinite not in ("raise", "warn", "ignore"):
        raise BadInputError(
            f"instrument: on_nonfinite should be raise, warn or ignore, found {on_nonfinite!r}"
        )
    reporter = Reporter(on_nonfinite, [ignore] if isinstance(ignore, str) else list(ignore))
    compiled.register()
    compiled.reporters[id(reporter)] = reporter
    root = type(model).__name__
    handles = []
    for name, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            parent = (name.rpartition(".")[0] or root) if name else ""
            hooks = _Hooks(name or root, parent, reporter)
            handles.append(module.register_forward_pre_hook(hooks.before, with_kwargs=True))
            handles.append(module.register_forward_hook(hooks.after, always_call=True))

    def undo(_: BaseException | None) -> None:
        reporter.active = False
        for handle in handles:
            handle.remove()

    return Handle(undo)
