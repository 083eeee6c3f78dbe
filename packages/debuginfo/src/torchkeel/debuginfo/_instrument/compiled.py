"""Checks inside a compiled graph, where no Python hook runs.

A custom operator is opaque to the compiler, and runs with live values. It returns a copy, since an
operator with no result would be removed as dead code.
"""

import functools
import weakref
from typing import Any

import torch

from torchkeel.debuginfo._instrument.findings import Reporter, flaw

reporters: weakref.WeakValueDictionary[int, Reporter] = weakref.WeakValueDictionary()


def _watch(
    tensor: torch.Tensor,
    given: torch.Tensor | None,
    reporter_id: int,
    module: str,
    caller: str,
    role: str,
) -> torch.Tensor:
    """`caller` is the module's parent, and empty for the model itself."""
    reporter = reporters.get(reporter_id)
    if reporter is None or not reporter.active or not reporter.checking:
        return tensor.clone()
    if role != "input" and (found := flaw(tensor)):
        phase, how = (
            ("forward", "in its output") if role == "output" else ("backward", "made by it")
        )
        if role == "output" and given is not None and flaw(given):
            module, how = caller or module, f"in the input of {module!r}"
        elif role == "output gradient":
            module, how = caller or module, f"in the gradient that reached {module!r}"
        if reporter.watches(module):
            reporter.report(module, phase, found, how, reporter.calls - (phase == "backward"))
    if role == "output" and not caller:
        reporter.calls += 1
    return tensor.clone()


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.watched_place = inputs[2:]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    *place, role = ctx.watched_place
    watched = torch.ops.torchkeel_debuginfo.watch(gradient, None, *place, f"{role} gradient")
    return watched, None, None, None, None, None


@functools.cache
def register() -> None:
    operator = torch.library.custom_op("torchkeel_debuginfo::watch", _watch, mutates_args=())
    operator.register_fake(lambda tensor, *rest: torch.empty_like(tensor))
    operator.register_autograd(_backward, setup_context=_keep_arguments)


def watch(value: Any, *arguments: Any) -> Any:
    """Pass a tensor, or those in a plain tuple, list or dict, through the operator."""
    if is_plain(value):
        return torch.ops.torchkeel_debuginfo.watch(value, *arguments)
    if type(value) in (tuple, list):
        return type(value)([watch(item, *arguments) for item in value])
    if type(value) is dict:
        return {name: watch(item, *arguments) for name, item in value.items()}
    return value


def is_watch(node: object) -> bool:
    """Whether an autograd node is the operator's, as under a backend that leaves backward eager."""
    return hasattr(node, "watched_place")


def is_plain(value: object) -> bool:
    return type(value) is torch.Tensor and value.is_floating_point()
