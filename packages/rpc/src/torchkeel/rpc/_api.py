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
        rank: Unique in the group. If this and `world_size` are left out, both are read from
            the environment.
        world_size: The number of workers. A rank without it joins a dynamic group.
        rpc_backend_options: An `RpcBackendOptions`, or torch's options object.

    Raises:
        InitError: With the rank at fault and the cause. You can call `init_rpc` again afterwards.

    Examples:
        >>> import pathlib, secrets
        >>> options = rpc.RpcBackendOptions(
        ...     init_method=pathlib.Path("store").absolute().as_uri(), key=secrets.token_hex(32)
        ... )
        >>> rpc.init_rpc("trainer", rank=0, world_size=1, rpc_backend_options=options)
        >>> rpc.rpc_sync("trainer", max, args=(1, 2))
        2
        >>> rpc.shutdown()
    """
    options = _options.adopt(rpc_backend_options, backend)
    Launch(name, backend, options, training.attach).run(rank, world_size)


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Stop this worker and release all that it holds.

    Args:
        graceful: First serve calls until every live worker is in `shutdown` and no call is in
            flight. In a dynamic group, finish only the calls that this worker makes or serves.
        timeout: Seconds to wait for that; 0 means for as long as the others are alive. With 0, a
            function whose call has timed out gets `rpc_timeout` to finish, but at least 30 s.

    Raises:
        RpcTimeoutError: The time ran out, or such a function still runs. The worker has stopped
            all the same.

    Examples:
        >>> import pathlib, secrets
        >>> options = rpc.RpcBackendOptions(
        ...     init_method=pathlib.Path("store").absolute().as_uri(), key=secrets.token_hex(32)
        ... )
        >>> rpc.init_rpc("trainer", rank=0, world_size=1, rpc_backend_options=options)
        >>> future = rpc.rpc_async("trainer", max, args=(1, 2))
        >>> rpc.shutdown()
        >>> future.done()
        True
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

    If it raises, you get the same exception type with the worker's name and remote traceback.
    `timeout` is in seconds; -1 means `get_rpc_timeout()`, and 0 means no limit.

    Raises:
        RpcTimeoutError: No answer came in time. The function is not interrupted.
        PeerLostError: The worker is gone.

    Examples:
        >>> with rpc.testing.Cluster(["trainer", "server"]):
        ...     rpc.rpc_sync("server", torch.add, args=(torch.ones(2), 1))
        tensor([2., 2.])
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
    """Like `rpc_sync`, but return a future at once. You can also `await` the future.

    The callee sees the arguments as they are now. Calls may run in any order, and in parallel.
    If 64 MiB of your calls are already queued for that worker, this waits, up to the timeout.

    Examples:
        >>> with rpc.testing.Cluster(["trainer", "server"]):
        ...     future = rpc.rpc_async("server", torch.add, args=(torch.ones(2), 1))
        ...     future.wait()
        tensor([2., 2.])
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
    """Like `rpc_async`, but leave the result on that worker and return a reference to it.

    Examples:
        >>> with rpc.testing.Cluster(["trainer", "server"]):
        ...     value = rpc.remote("server", torch.ones, args=(2,))
        ...     value.owner_name(), value.to_here()
        ('server', tensor([1., 1.]))
    """
    agent, callee, args = _address(to, func, args)
    return rref.create(agent, callee, func, args, kwargs, timeout)


def get_worker_info(worker_name: str | int | None = None) -> WorkerInfo:
    """The name and rank of that worker, or of this one.

    Examples:
        >>> with rpc.testing.Cluster(["trainer", "server"]):
        ...     rpc.get_worker_info().name, rpc.get_worker_info("server").id
        ('trainer', 1)
    """
    agent = current.agent()
    contact = agent.endpoint.me if worker_name is None else agent.endpoint.peers.find(worker_name)
    if contact.lost and agent.dynamic:
        raise contact.error()
    return contact.info


def get_rpc_timeout() -> float:
    """The default timeout of a call, in seconds.

    Examples:
        >>> with rpc.testing.Cluster(["trainer", "server"]):
        ...     rpc.get_rpc_timeout()
        60.0
    """
    return current.agent().endpoint.rpc_timeout


def list_workers() -> list[WorkerInfo]:
    """List the workers by rank, including this one, and leaving out those known to be lost.

    In a fixed group, a worker notices a loss only if it has communicated with that peer.

    Examples:
        >>> with rpc.testing.Cluster(["trainer", "server"]):
        ...     [worker.name for worker in rpc.list_workers()]
        ['trainer', 'server']
    """
    return [contact.info for contact in current.agent().endpoint.peers.members()]
