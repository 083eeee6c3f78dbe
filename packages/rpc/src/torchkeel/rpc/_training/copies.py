"""Notice when a program trains a copy of a module while it means to train the original.

A module in a call arrives as a copy, as in torch. Training that copy is right for some programs,
so backward only tells the sender. It is the original's optimizer that can see the mistake.
"""

import contextlib
import functools
from collections.abc import Iterable

from torch import Tensor

from torchkeel.rpc._core import current
from torchkeel.rpc._core.clock import log
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._errors import RpcError
from torchkeel.rpc._training.context import Context
from torchkeel.rpc._training.contexts import contexts

_REMEDY = (
    "To train the original, pass its parameters themselves or use RemoteModule; if the copy is "
    "not meant to learn, call requires_grad_(False) on it"
)


def tell_senders(context: Context, leaves: Iterable[Tensor]) -> None:
    """This waits for each answer, so that a step after `backward` knows."""
    senders: set[Contact] = {context.copies[leaf] for leaf in leaves if leaf in context.copies}
    for sender in senders:
        _warn(str(context.endpoint.me), str(sender))
        with contextlib.suppress(RpcError):  # The gradients do not depend on a lost sender.
            current.agent().caller.call(sender, _mark, (context.id,), None, -1, plain=True)


def _mark(context_id: int) -> None:
    contexts().get(context_id).copy_has_gradient = True


@functools.cache
def _warn(receiver: str, sender: str) -> None:
    log.warning(
        "%s: backward reached a module that came from %s. It is a copy, so the original gets no "
        "gradient. %s",
        receiver,
        sender,
        _REMEDY,
    )


def check_step(context: Context, parameters: Iterable[Tensor]) -> None:
    originals = context.originals.intersection(parameters)
    if originals and originals.isdisjoint(context.gradients):
        raise RpcError(
            f"{context.endpoint.me}: this step would skip a module that was sent in a call, "
            f"because its copy got the gradients. {_REMEDY}"
        )
