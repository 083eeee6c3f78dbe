"""The functions of `torch.distributed.rpc`, on the current agent."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from torchkeel.rpc import _options
from torchkeel.rpc._core import current, rref
from torchkeel.rpc._core.agent import Agent
from torchkeel.rpc._core.future import collected
from torchkeel.rpc._core.peers import Contact, WorkerInfo
from torchkeel.rpc._core.rref import RRef
from torchkeel.rpc._errors import RpcError
from torchkeel.rpc._rendezvous.launch import Launch
from torchkeel.rpc._training import api as training

T = TypeVar("T")

To = str | int | WorkerInfo


def init_rpc(
    name: str,
    backend: object = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: object = None,
) -> None:
    """Start this worker. In a fixed group, either every rank starts or every rank raises.

    Args:
        name: Unique in the group: letters, digits, `_`, `-` and `:`, fewer than 128.
        backend: One of `list_backends()`. None and torch's `BackendType.TENSORPIPE` mean `socket`.
        rank: Unique in the group. With neither rank nor world size, `RANK` and `WORLD_SIZE` count.
        world_size: The number of workers. A rank without it joins a dynamic group.
        rpc_backend_options: An `RpcBackendOptions`, or torch's options object.

    Raises:
        InitError: With the rank at fault and the cause. Nothing is left behind; retry at will.
    """
    options = _options.adopt(rpc_backend_options, backend)
    Launch(name, backend, options, training.attach).run(rank, world_size)


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Stop this worker and release all that it holds.

    Args:
        graceful: First serve calls until every live worker is in `shutdown` and no call is in
            flight. In a dynamic group, finish only the calls that this worker makes or serves.
        timeout: Seconds to wait for that; 0 means for as long as the others are alive. Then a
            function that nobody awaits any more gets `rpc_timeout`, but at least 30 s.

    Raises:
        RpcTimeoutError: The time ran out, or such a function still runs. The worker has stopped
            all the same.
    """
    agent = current.agent()
    seconds = 0 if timeout == -1 else _options.seconds("timeout", timeout)
    if graceful and current.served.get():
        raise RpcError(
            f"{agent.endpoint.me}: shutdown() inside a served call would wait for itself; "
            "let the call tell the main thread to shut down"
        )
    if graceful:
        agent.shut_down(seconds or math.inf)
    else:
        agent.close(linger=0.5)


def _address(to: To, func: object, args: Any) -> tuple[Agent, Contact, Sequence[Any]]:
    agent = current.agent()
    if not callable(func):
        raise TypeError(f"func: expected a callable, found {func!r:.100}")
    callee = (type(to) is str and agent.endpoint.peers.named.get(to)) or agent.endpoint.peers.find(
        to
    )
    return agent, callee, () if args is None else args if type(args) is tuple else _positional(args)


def _positional(args: object) -> Sequence[Any]:
    if isinstance(args, torch.Tensor | str | bytes | Mapping) or not hasattr(args, "__iter__"):
        raise TypeError(f"args: expected a tuple, found a {type(args).__name__}; write args=(x,)")
    return tuple(args)


def rpc_sync(
    to: To,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = -1.0,
) -> Any:
    """Run `func(*args, **kwargs)` on the worker `to`, and return its result.

    What it raises is raised here with the same type, the worker's name and the remote traceback.
    `timeout` is in seconds; -1 means `get_rpc_timeout()`, and 0 no limit.

    Raises:
        RpcTimeoutError: No answer came in time. The function is not interrupted.
        PeerLostError: The worker is gone.
    """
    agent, callee, args = _address(to, func, args)
    return agent.caller.call(callee, func, args, kwargs, timeout)


def rpc_async(
    to: To,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = -1.0,
) -> torch.futures.Future[Any]:
    """As `rpc_sync`, but return a future at once. It can also be awaited.

    The callee sees the arguments as they are now. Calls may run in any order, and in parallel.
    If that worker has yet to start 64 MiB of earlier calls, this first waits, up to the timeout.
    """
    agent, callee, args = _address(to, func, args)
    return collected(agent.caller.start(callee, func, args, kwargs, timeout))


def remote(
    to: To,
    func: Callable[..., T],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = -1.0,
) -> RRef[T]:
    """As `rpc_async`, but leave the result on that worker, and return a reference to it."""
    agent, callee, args = _address(to, func, args)
    return rref.create(agent, callee, func, args, kwargs, timeout)


def get_worker_info(worker_name: str | int | None = None) -> WorkerInfo:
    """The name and rank of that worker, or of this one."""
    agent = current.agent()
    contact = agent.endpoint.me if worker_name is None else agent.endpoint.peers.find(worker_name)
    if contact.lost and agent.dynamic:
        raise contact.error()
    return contact.info


def get_rpc_timeout() -> float:
    """The seconds that a call may take unless it says otherwise."""
    return current.agent().endpoint.rpc_timeout


def list_workers() -> list[WorkerInfo]:
    """The workers not known to be lost, this one included, by rank.

    In a fixed group, a worker learns of a loss only if it has had dealings with that peer.
    """
    return [contact.info for contact in current.agent().endpoint.peers.members()]
