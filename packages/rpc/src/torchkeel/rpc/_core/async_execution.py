"""Served functions that answer later, and hold no thread meanwhile."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# torch's decorator sets the same attribute, so that either one works.
_MARK = "_wrapped_async_rpc_function"


def async_execution(fn: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that returns a `torch.futures.Future`: its caller gets the future's value.

    No thread is held meanwhile. Put it below `@staticmethod` or `@classmethod`.

    Examples:
        >>> @rpc.functions.async_execution
        ... def forward_to_server(x):
        ...     return rpc.rpc_async("server", torch.neg, args=(x,))
        >>> with rpc.testing.Cluster(["trainer", "relay", "server"]):
        ...     rpc.rpc_sync("relay", forward_to_server, args=(torch.ones(1),))
        tensor([-1.])
    """

    @functools.wraps(fn)
    def marked(*args: P.args, **kwargs: P.kwargs) -> R:
        return fn(*args, **kwargs)

    setattr(marked, _MARK, fn)
    return marked


def is_async(fn: object) -> bool:
    while type(fn) is functools.partial:
        fn = fn.func
    return hasattr(fn, _MARK)


class Later:
    """Returned by a served function: answer with this future's value."""

    __slots__ = ("future",)

    def __init__(self, future: Any) -> None:
        self.future = future


class Unready:
    """Returned by a served function: run it again when this future is done."""

    __slots__ = ("future",)

    def __init__(self, future: Any) -> None:
        self.future = future
