"""`torch.autograd.grad` where a path to its inputs goes through a call.

The two ends of a call are not joined in the local graph, so the engine would leave that path out
without a word. Joining them would make every distributed pass visit the calls that it does not use.
So from a worker's first context until its shutdown, such a request is checked first, and refused.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from torchkeel.rpc import _upstream
from torchkeel.rpc._errors import RpcError
from torchkeel.rpc._training.context import Origin, active


def guarding() -> contextlib.AbstractContextManager[None]:
    def guarded(run: Any) -> Any:
        @functools.wraps(run)
        def check_and_run(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if inputs := _upstream.engine_inputs(args, kwargs):
                _check(outputs, inputs)
            return run(outputs, *args, **kwargs)

        return check_and_run

    return _upstream.wrapped_engine(guarded)


def _check(outputs: Iterable[Any], inputs: Iterable[Any]) -> None:
    context = active.get()
    received_leaves = {} if context is None else context.received_leaves
    origins = []
    for node in _graph(getattr(each, "node", None) or each.grad_fn for each in outputs):
        if type(origin := getattr(node, "origin", None)) is Origin:
            origins.append(origin)
        elif received_leaves and (leaf := getattr(node, "variable", None)) in received_leaves:
            origins.append(received_leaves[leaf])
    if not origins:
        return
    for origin in origins:
        if context is None or context.closed or origin.context_id != context.id:
            raise origin.foreign()
    assert context is not None
    latest = max(origins, key=lambda origin: abs(origin.link))
    sent = (handle for link, (handle, _) in context.sends.copy().items() if link < abs(latest.link))
    wanted = {_node(each) for each in inputs}
    if not wanted.isdisjoint(_graph(handle.grad_fn for handle in sent)):
        raise RpcError(
            f"torch.autograd.grad cannot follow a call to {latest.sender}, and would leave that "
            "path out; use autograd.backward and get_gradients, or detach the call's result"
        )


def _node(wanted: Any) -> Any:
    if not isinstance(wanted, Tensor):
        return wanted.node
    return get_gradient_edge(wanted).node if wanted.requires_grad else None


def _graph(roots: Iterable[Any]) -> Iterator[Any]:
    stack, seen = list(roots), set()
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            stack.extend(child for child, _ in node.next_functions)
