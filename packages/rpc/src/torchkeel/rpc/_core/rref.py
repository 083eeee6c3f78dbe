"""References to values on other workers. `refcounts` tells how they are counted."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from torchkeel.rpc._core import current
from torchkeel.rpc._core.agent import Agent
from torchkeel.rpc._core.async_execution import Later, Unready, is_async
from torchkeel.rpc._core.attachments import Reference
from torchkeel.rpc._core.future import Future, collected
from torchkeel.rpc._core.peers import Contact, WorkerInfo
from torchkeel.rpc._core.refcounts import Handle
from torchkeel.rpc._core.threads import making_room
from torchkeel.rpc._errors import RpcError
from torchkeel.rpc._interrupts import from_signal_handler

T = TypeVar("T")

_MAKING = "making the RRef's value"


class RRef(Reference, Generic[T]):
    """A reference to a value on its owner, which keeps it while any live worker has a reference.

    `remote` makes one for a function's result, and `RRef(value)` one for a local value. It can be
    an argument or a result of any call. Once the owner is lost, its use raises `PeerLostError`.

    Examples:
        >>> with rpc.testing.Cluster(["trainer", "server"]):
        ...     items = rpc.remote("server", list)
        ...     items.rpc_sync().append(1)  # Runs on the server.
        ...     items.to_here()
        [1]
    """

    _creation: Future[None] | None = None
    _creation_is_timed = False
    _methods: frozenset[str] = frozenset()
    _type: type | None = None

    def __init__(self, value: T, type_hint: object = None) -> None:
        self._agent = agent = current.agent()
        self._owner = agent.endpoint.me
        self._handle = agent.refcounts.new(self._owner)
        assert self._handle.owned is not None
        agent.refcounts.fill(self._handle.owned, value, None)

    def __reduce__(self) -> NoReturn:
        self._serialize()

    def __copy__(self) -> RRef[T]:
        return self

    def __deepcopy__(self, memo: object) -> RRef[T]:
        return self

    def __repr__(self) -> str:
        name, handle = "GloballyUniqueId(created_on={}, local_id={})".format, self._handle
        if handle.owned is not None:
            return f"OwnerRRef({name(*handle.id[1:])})"
        hold = name(handle.me.peer.rank, handle.hold)
        return f"UserRRef(RRefId = {name(*handle.id[1:])}, ForkId = {hold})"

    def owner(self) -> WorkerInfo:
        """The worker that has the value."""
        return self._owner.info

    def owner_name(self) -> str:
        """The name of the worker that has the value."""
        return self._owner.info.name

    def is_owner(self) -> bool:
        """Whether this worker has the value."""
        return self._handle.owned is not None

    def confirmed_by_owner(self) -> bool:
        """Whether the owner has, or is making, the value. Use never needs to wait for this."""
        if self.is_owner():
            return True
        if self._creation is not None:
            return self._creation.done() and self._creation.failure is None
        try:
            return bool(self._agent.caller.call(self._owner, _is_known, (self,), None, -1))
        except RpcError as error:
            if from_signal_handler(error):
                raise
            return False

    def local_value(self) -> T:
        """The value itself, on the owner only. Waits until it is made, up to the RPC timeout."""
        if self._handle.owned is None:
            if self._owner.lost:
                raise self._owner.error()
            raise RpcError(
                f"{self._handle.me}: local_value() works only on the owner, {self._owner}; "
                "call to_here() for a copy"
            )
        return self.to_here()

    def to_here(self, timeout: float = -1.0) -> T:
        """A copy of the value, or on the owner the value itself. Raises what making it raised."""
        agent, owned = self._agent, self._handle.owned
        if owned is not None and owned.ready:
            return owned.get()  # type: ignore[no-any-return]
        timeout = self._await_creation(timeout)
        if owned is None:
            return agent.caller.call(self._owner, _fetch, (self,), None, timeout, exact=True)  # type: ignore[no-any-return]
        # Making room each time would start a thread for every queued call that needs the value.
        with contextlib.nullcontext() if owned.has_thread else making_room():
            if not agent.refcounts.when_ready(owned).join(timeout):
                raise agent.endpoint.timeout_error(self._owner, _MAKING, timeout)
        return owned.get()  # type: ignore[no-any-return]

    def rpc_sync(self, timeout: float = -1.0) -> Any:
        """A proxy: `rref.rpc_sync().method(*args)` runs the value's method on the owner."""
        return _Proxy(functools.partial(self._call_method, timeout))

    def rpc_async(self, timeout: float = -1.0) -> Any:
        """A proxy whose methods run on the owner and return futures."""
        return _Proxy(functools.partial(self._start_method, timeout))

    def remote(self, timeout: float = -1.0) -> Any:
        """A proxy whose methods run on the owner and return RRefs to their results."""
        return _Proxy(functools.partial(self._keep_method, timeout))

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Run backward from the value, a scalar: in that context, or locally on the owner."""
        if dist_autograd_ctx_id != -1:
            self._agent.backward_from(self, dist_autograd_ctx_id, retain_graph)
        elif not self.is_owner():
            raise RpcError("backward() away from the RRef's owner needs an autograd context id")
        else:
            self.to_here().backward(retain_graph=retain_graph)  # type: ignore[attr-defined]

    # These are private in torch, but libraries use them.

    def _get_type(self, timeout: float = -1.0, blocking: bool = True) -> Any:
        """The value's class, or a future for it."""
        if self._type is None and not blocking:
            return self._agent.caller.start(self._owner, _type_of, (self,), None, timeout)
        if self._type is None:
            timeout = self._await_creation(timeout)
            self._type = self._agent.caller.call(self._owner, _type_of, (self,), None, timeout)
        return self._type if blocking else _finished(self._type)

    def _get_future(self) -> Future[Any]:
        """It is done when the value has been made."""
        if self._creation is not None:
            return self._creation
        if (owned := self._handle.owned) is not None:
            return self._agent.refcounts.when_ready(owned)
        return self._agent.caller.start(self._owner, _is_made, (self,), None, -1)

    def _serialize(self) -> NoReturn:
        self._check_open("fork an UserRRef")
        raise RpcError("Can not pickle rref in python pickler; an RRef travels only in a call")

    @staticmethod
    def _deserialize(data: object) -> NoReturn:
        raise RpcError("torchkeel.rpc cannot unpickle an RRef; it travels only in a call")

    def _get_profiling_future(self, *_: object) -> NoReturn:
        raise RpcError("torchkeel.rpc does not support the profiler's remote events")

    _set_profiling_future = _get_profiling_future

    def _check_open(self, action: str) -> None:
        if self._agent.endpoint.closed:
            raise RpcError(f"RPC was shut down. Cannot call {action} after deletion.")

    def _await_creation(self, timeout: float) -> float:
        """Raise if `remote` timed out. Returns the seconds that are left."""
        self._check_open("to_here() on it")
        seconds, creation = self._agent.endpoint.seconds(timeout), self._creation
        if creation is None:
            return seconds
        if self._creation_is_timed and not creation.done():
            start = time.monotonic()
            if not creation.join(seconds):
                raise self._agent.endpoint.timeout_error(self._owner, _MAKING, seconds)
            seconds = max(seconds - (time.monotonic() - start), 1e-3)
        if creation.failure is not None:
            raise creation.failure.error()
        return seconds

    def _call_method(self, timeout: float, name: str, /, *args: Any, **kwargs: Any) -> Any:
        timeout = self._await_creation(timeout)
        return self._agent.caller.call(self._owner, _invoke, (self, name, *args), kwargs, timeout)

    def _start_method(self, timeout: float, name: str, /, *args: Any, **kwargs: Any) -> Any:
        caller = self._agent.caller
        return collected(caller.start(self._owner, _invoke, (self, name, *args), kwargs, timeout))

    def _keep_method(self, timeout: float, name: str, /, *args: Any, **kwargs: Any) -> Any:
        # As in torch, this waits for the value once, so that a wrong name raises here.
        if name not in self._methods:
            self._agent.caller.call(self._owner, _check_method, (self, name), None, timeout)
            self._methods |= {name}
        return create(self._agent, self._owner, _invoke, (self, name, *args), kwargs, timeout)


class _Proxy:
    def __init__(self, call: Callable[..., Any]) -> None:
        self.__call = call

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_Proxy") or name in ("__deepcopy__", "__setstate__"):
            raise AttributeError(name)
        return functools.partial(self.__call, name)


def _finished(value: object) -> Future[Any]:
    future: Future[Any] = Future()
    future.settle(value)
    return future


def _on_value(what: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Serve a function of an RRef's value, once there is one. `what` names it in errors."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def served(rref: RRef[Any], /, *args: Any, **kwargs: Any) -> Any:
            owned = rref._handle.owned
            assert owned is not None
            if not owned.ready:
                return Unready(rref._agent.refcounts.when_ready(owned))
            return owned.failure or function(owned.value, *args, **kwargs)

        vars(served)["_describe_rpc"] = lambda args: what.format(*args)
        return served

    return decorate


@_on_value("fetching the RRef's value")
def _fetch(value: Any) -> Any:
    return value


@_on_value("the RRef's method {1}")
def _invoke(value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    method = getattr(value, name)
    result = method(*args, **kwargs)
    return Later(result) if is_async(method) else result


@_on_value(_MAKING)
def _check_method(value: Any, name: str) -> None:
    getattr(value, name)


@_on_value(_MAKING)
def _type_of(value: Any) -> type:
    return type(value)


@_on_value(_MAKING)
def _is_made(value: Any) -> None:
    pass


def _is_known(rref: RRef[Any]) -> Any:
    owned = rref._handle.owned
    assert owned is not None
    return owned.arrived or (not owned.ready and Unready(rref._agent.refcounts.when_ready(owned)))


def from_handle(agent: Agent, handle: Handle) -> RRef[Any]:
    rref: RRef[Any] = RRef.__new__(RRef)
    rref._agent, rref._owner, rref._handle = agent, handle.owner, handle
    return rref


def create(
    agent: Agent, owner: Contact, func: Any, args: Any, kwargs: Any, timeout: float
) -> RRef[Any]:
    handle = agent.refcounts.new(owner)
    rref = from_handle(agent, handle)
    keep_as = (handle.id, handle.hold)
    try:
        rref._creation = agent.caller.start(owner, func, args, kwargs, timeout, keep_as)
    except BaseException as error:
        if handle.owned is None and from_signal_handler(error):  # The value may yet be made.
            agent.refcounts.count_drop(handle)
        raise
    if handle.owned is None:
        agent.refcounts.count_drop(handle)
    rref._creation_is_timed = timeout != -1
    return rref
