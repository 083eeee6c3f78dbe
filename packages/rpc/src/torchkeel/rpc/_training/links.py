"""The two ends of a tensor's crossing, as nodes in each worker's local graph.

Each tensor has a link of its own, so an unused result costs nothing in backward and gives no zero
gradient. A link's number is a logical time: it exceeds that of every link that it depends on.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor

from torchkeel.rpc import _upstream
from torchkeel.rpc._core.attachments import COPY
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._training.context import Context, Origin

_CPU = torch.device("cpu")

with torch.inference_mode(False):
    ANCHOR = torch.zeros((), device=_CPU, requires_grad=True)
    """The leaf below every received tensor, which makes the engine visit them."""
    UNUSED = torch.zeros((), device=_CPU)
    """The gradient of a `Send`'s handle."""


class _Running(threading.local):
    part: Any = None
    """The backward pass that this thread's engine is in."""


running = _Running()


class Send(torch.autograd.Function):
    """Its output is only a handle. In backward, it waits for the receiver's gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, link: int) -> Tensor:
        ctx.link, ctx.device = link, tensor.device
        return UNUSED.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None]:
        gradient = running.part.take(ctx.link)
        return None if gradient is None else gradient.to(ctx.device), None


class Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, boxed: list[Tensor], origin: Origin) -> Tensor:
        # Boxed, so that the result is no view of an input, and may be changed in place.
        ctx.origin = origin
        ctx.set_materialize_grads(False)
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, None]:
        part = running.part
        if part is None or part.context.id != ctx.origin.context_id:
            raise ctx.origin.foreign()
        part.give(ctx.origin, gradient)
        return None, None, None


class Linker:
    """For one call, on either side: ties the tensors of the question and of the answer."""

    __slots__ = ("_context", "_grad", "_other")

    def __init__(self, context: Context, other: Contact, grad: bool) -> None:
        self._context = context
        self._other = other
        self._grad = grad

    def describe(self) -> tuple[int, int, bool]:
        """Call this once the call is certain to be sent."""
        self._context.count_call(self._other)
        return self._context.id, self._context.creator, self._grad

    def sending(self, tensor: Tensor) -> int | None:
        context = self._context
        if not self._grad or context.closed:
            return None
        link = context.tick()
        handle = _record(Send, tensor, link)
        _upstream.set_priority(handle.grad_fn, link)
        context.sends[link] = (handle, self._other)
        # If nothing has come in yet, nothing can lie upstream on another worker.
        return link if context.has_received else -link

    def sending_copy(self, tensor: Tensor) -> None:
        self._context.originals.add(tensor)

    def received(self, tensor: Tensor, link: int, leaf: bool) -> Tensor:
        context = self._context
        if link == COPY:
            context.copies[tensor] = self._other
            return tensor
        context.witness(abs(link))
        origin = Origin(context.id, self._other, link)
        if leaf:
            context.received_leaves[tensor] = origin
            return tensor
        return _record(Receive, ANCHOR, [tensor], origin)


def _record(function: Any, *args: object) -> Tensor:
    """The call's grad mode counts, and not that of the thread which happens to pickle."""
    if not torch.is_grad_enabled():
        with torch.enable_grad():
            return _record(function, *args)
    return _upstream.apply(function, args)
