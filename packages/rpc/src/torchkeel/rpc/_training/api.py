"""The functions of `torch.distributed.autograd`."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchkeel.rpc._core.agent import Agent
from torchkeel.rpc._core.rref import RRef
from torchkeel.rpc._errors import RpcError
from torchkeel.rpc._training import backward as passes
from torchkeel.rpc._training.context import active
from torchkeel.rpc._training.contexts import Contexts, contexts


class context:  # torch's name
    """`with context() as context_id:` records the calls made inside, for `backward`.

    The context follows calls to any depth. Leaving it frees it on every worker that it reached.

    Examples:
        >>> with rpc.testing.Cluster(2), rpc.autograd.context():
        ...     rpc.rpc_sync("worker1", torch.neg, args=(torch.ones(1, requires_grad=True),))
        tensor([-1.], grad_fn=<ReceiveBackward>)
    """

    def __enter__(self) -> int:
        self._contexts = contexts()
        outer = active.get()
        if outer is not None and not outer.closed:
            if outer.block is None or outer.block() is not None:
                raise RpcError(
                    f"Already have an autograd context id for this thread ({outer.id}); "
                    "leave it first"
                )
            self._contexts.leave(outer)  # An interrupt kept its block from leaving it.
        self._outer = outer if outer is None or outer.block is None else None
        self._context = self._contexts.open()
        self._context.block = weakref.ref(self)
        active.set(self._context)
        return self._context.id

    def __exit__(self, *_: object) -> None:
        endpoint, context = self._context.endpoint, self._context
        try:
            context.closed = True
            active.set(self._outer)
            self._contexts.leave(context)
        except BaseException:
            endpoint.clock.post((self._contexts.leave, context))
            raise


def backward(context_id: int, roots: Sequence[Tensor], retain_graph: bool = False) -> None:
    """Run backward from these scalars across all workers, and return when all have finished.

    Gradients accumulate in the context, not in `.grad`. An error on another worker is raised here
    with its type and that worker's name.

    Examples:
        >>> x = torch.tensor(3.0, requires_grad=True)
        >>> with rpc.testing.Cluster(2), rpc.autograd.context() as context_id:
        ...     loss = rpc.rpc_sync("worker1", torch.square, args=(x,))
        ...     rpc.autograd.backward(context_id, [loss])
        ...     rpc.autograd.get_gradients(context_id)[x]
        tensor(6.)
    """
    if not isinstance(roots, Sequence) or not all(isinstance(root, Tensor) for root in roots):
        raise TypeError(
            "incompatible function arguments: expected a list of tensors as roots, "
            f"found {type(roots).__name__}; write backward(context_id, [loss])"
        )
    passes.run(contexts().get(context_id), roots, retain_graph)


def get_gradients(context_id: int) -> dict[Tensor, Tensor]:
    """Map this worker's leaf tensors to the gradients that they have in the context.

    Examples:
        >>> x = torch.tensor(3.0, requires_grad=True)
        >>> with rpc.testing.Cluster(2), rpc.autograd.context() as context_id:
        ...     rpc.autograd.backward(context_id, [2 * x])
        ...     rpc.autograd.get_gradients(context_id)[x], x.grad
        (tensor(2.), None)
    """
    return contexts().get(context_id).gradients.copy()


def attach(agent: Agent) -> None:
    """Give a new worker distributed autograd."""
    agent.training = table = Contexts(agent.endpoint)
    agent.caller.linker_for = table.linker_for
    agent.callee.enter_autograd = table.enter
    agent.backward_from = _backward_from
    agent.on_lost_note.append(table.abort_passes)
    agent.on_stop.append(table.close)
    agent.endpoint.note_handlers |= passes.NOTE_HANDLERS


def _backward_from(root: RRef[Any], context_id: int, retain_graph: bool) -> None:
    outer = active.get()
    try:
        active.set(contexts().get(context_id))
        args = (root, context_id, retain_graph)
        root._agent.caller.call(root._owner, _backward_here, args, None, -1)
    finally:
        active.set(outer)


def _backward_here(root: RRef[Any], context_id: int, retain_graph: bool) -> None:
    passes.run(contexts().get(context_id), [root.to_here()], retain_graph)
