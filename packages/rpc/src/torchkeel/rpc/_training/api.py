"""The functions of `torch.distributed.autograd`."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from torchkeel.rpc._errors import RpcError
from torchkeel.rpc._training import backward as passes
from torchkeel.rpc._training.contexts import active, contexts


class context:  # torch's name
    """`with context() as context_id:` records the calls made inside, for `backward`.

    The context follows calls to any depth. Leaving it frees it on every worker that it reached.
    """

    def __enter__(self) -> int:
        self._contexts = contexts()
        outer = active.get()
        if outer is not None and not outer.closed:
            raise RpcError(
                f"Already have an autograd context id for this thread ({outer.id}); leave it first"
            )
        self._context = self._contexts.open()
        self._token = active.set(self._context)
        return self._context.id

    def __exit__(self, *_: object) -> None:
        active.reset(self._token)
        if not self._context.agent.closed:
            self._contexts.release(self._context.id)


def backward(context_id: int, roots: Sequence[Tensor], retain_graph: bool = False) -> None:
    """Run backward from these scalars across all workers, and return when all have finished.

    Gradients accumulate in the context, not in `.grad`. An error on another worker is raised here
    with its type and that worker's name.
    """
    if not isinstance(roots, Sequence) or not all(isinstance(root, Tensor) for root in roots):
        raise TypeError(
            "incompatible function arguments: expected a list of tensors as roots, "
            f"found {type(roots).__name__}; write backward(context_id, [loss])"
        )
    passes.run(contexts().get(context_id), roots, retain_graph)


def get_gradients(context_id: int) -> dict[Tensor, Tensor]:
    """This worker's leaf tensors, each with the gradient that it has gathered in the context."""
    return contexts().get(context_id).gradients.copy()
