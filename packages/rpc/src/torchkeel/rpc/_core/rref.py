"""References to values on other workers. `refcounts` tells how they are counted."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from torchkeel.rpc._backend import Peer
from torchkeel.rpc._core import current
from torchkeel.rpc._core.async_execution import is_async
from torchkeel.rpc._core.attachments import Reference
from torchkeel.rpc._core.future import Future
from torchkeel.rpc._core.peers import Contact, WorkerInfo
from torchkeel.rpc._core.refcounts import Change, Owned, ValueId
from torchkeel.rpc._errors import RpcError

if TYPE_CHECKING:
    from torchkeel.rpc._core.agent import Agent

T = TypeVar("T")

Loan = tuple[ValueId, int, str, int, int]
"""An RRef in a message: its value, the owner's incarnation, name and rank, the sender's hold."""

_lending = threading.Lock()


class RRef(Reference, Generic[T]):
    """A reference to a value on its owner, which keeps it while any live worker has a reference.

    `remote` makes one for a function's result, and `RRef(value)` one for a local value. It can be
    an argument or a result of any call. Once the owner is lost, its use raises `PeerLostError`.
    """

    _owned: Owned | None = None
    _hold = -1
    _lent: dict[int, int] | None = None
    _creation: Future[None] | None = None
    _creation_is_timed = False
    _methods: frozenset[str] = frozenset()

    def __init__(self, value: T, type_hint: object = None) -> None:
        self._agent = agent = current.agent()
        self._owner = agent.me
        self._id = agent.refcounts.new_id()
        self._owned = agent.refcounts.owned(self._id, arrived=True)
        agent.refcounts.fill(self._owned, value, None)

    def __del__(self) -> None:
        if self._lent is not None and not self._agent.closed:
            me, hold = self._agent.me.key, self._hold
            loans = [(self._id, (me, hold, to), -count) for to, count in self._lent.items()]
            self._agent.refcounts.report(self._owner, [*loans, (self._id, (me, hold, 0), -1)])

    def __reduce__(self) -> NoReturn:
        raise RpcError("Can not pickle rref in python pickler; an RRef travels only in a call")

    def __copy__(self) -> RRef[T]:
        return self

    def __deepcopy__(self, memo: object) -> RRef[T]:
        return self

    def __repr__(self) -> str:
        name = "GloballyUniqueId(created_on={}, local_id={})".format
        if self._owned is not None:
            return f"OwnerRRef({name(*self._id[1:])})"
        hold = name(self._agent.me.peer.rank, self._hold)
        return f"UserRRef(RRefId = {name(*self._id[1:])}, ForkId = {hold})"

    def owner(self) -> WorkerInfo:
        """The worker that has the value."""
        return self._owner.info

    def owner_name(self) -> str:
        """The name of the worker that has the value."""
        return self._owner.info.name

    def is_owner(self) -> bool:
        """Whether this worker has the value."""
        return self._owned is not None

    def confirmed_by_owner(self) -> bool:
        """Whether the owner has, or is making, the value. Use never needs to wait for this."""
        if self._owned is not None:
            return True
        if self._creation is not None:
            return self._creation.done() and self._creation.failure is None
        try:
            return bool(self._agent.call(self._owner, _is_known, (self,), None, -1))
        except RpcError:
            return False

    def local_value(self) -> T:
        """The value itself, on the owner only. Waits until it is made, up to the RPC timeout."""
        if self._owned is None:
            if self._owner.lost:
                raise self._owner.error()
            raise RpcError(
                f"{self._agent.me}: local_value() works only on the owner, {self._owner}; "
                "call to_here() for a copy"
            )
        return self.to_here()

    def to_here(self, timeout: float = -1.0) -> T:
        """A copy of the value, or on the owner the value itself. Raises what making it raised."""
        agent, owned = self._agent, self._owned
        if owned is not None and owned.ready:
            return owned.get()  # type: ignore[no-any-return]
        timeout = self._await_creation(timeout)
        if owned is None:
            return agent.call(self._owner, _fetch, (self,), None, timeout)  # type: ignore[no-any-return]
        if not agent.refcounts.when_ready(owned).join(timeout):
            raise agent.timeout_error(self._owner, "making the RRef's value", timeout)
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
            self._agent.training.backward_from(self, dist_autograd_ctx_id, retain_graph)
        elif self._owned is None:
            raise RpcError("backward() away from the RRef's owner needs an autograd context id")
        else:
            self.to_here().backward(retain_graph=retain_graph)  # type: ignore[attr-defined]

    def _await_creation(self, timeout: float) -> float:
        """Raise if `remote` timed out. Returns the seconds that are left."""
        if self._agent.closed:
            raise RpcError("RPC was shut down. Cannot call to_here() on it after deletion.")
        seconds, creation = self._agent.seconds(timeout), self._creation
        if creation is None:
            return seconds
        if self._creation_is_timed and not creation.done():
            start = time.monotonic()
            if not creation.join(seconds):
                raise self._agent.timeout_error(self._owner, "making the RRef's value", seconds)
            seconds = max(seconds - (time.monotonic() - start), 1e-3)
        if creation.failure is not None:
            raise creation.failure.error()
        return seconds

    def _call_method(self, timeout: float, name: str, /, *args: Any, **kwargs: Any) -> Any:
        timeout = self._await_creation(timeout)
        return self._agent.call(self._owner, _invoke, (self, name, *args), kwargs, timeout)

    def _start_method(self, timeout: float, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._agent.start(self._owner, _invoke, (self, name, *args), kwargs, timeout)

    def _keep_method(self, timeout: float, name: str, /, *args: Any, **kwargs: Any) -> Any:
        # As in torch, this waits for the value once, so that a wrong name raises here.
        if name not in self._methods:
            self._agent.call(self._owner, _check_method, (self, name), None, timeout)
            self._methods |= {name}
        return create(self._agent, self._owner, _invoke, (self, name, *args), kwargs, timeout)


class _Proxy:
    def __init__(self, call: Callable[..., Any]) -> None:
        self.__call = call

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_Proxy") or name in ("__deepcopy__", "__setstate__"):
            raise AttributeError(name)
        return functools.partial(self.__call, name)


class Later:
    """Returned by a served function: answer with this future's value."""

    __slots__ = ("future",)

    def __init__(self, future: Any) -> None:
        self.future = future


class Unready:
    """Returned by a served function: run it again when this future is done. No thread waits."""

    __slots__ = ("future",)

    def __init__(self, future: Future[None]) -> None:
        self.future = future


def _on_value(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def served(rref: RRef[Any], /, *args: Any, **kwargs: Any) -> Any:
        owned = rref._owned
        assert owned is not None
        if not owned.ready:
            return Unready(rref._agent.refcounts.when_ready(owned))
        return owned.failure or function(owned.value, *args, **kwargs)

    return served


@_on_value
def _fetch(value: Any) -> Any:
    return value


@_on_value
def _invoke(value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    method = getattr(value, name)
    result = method(*args, **kwargs)
    return Later(result) if is_async(method) else result


@_on_value
def _check_method(value: Any, name: str) -> None:
    getattr(value, name)


def _is_known(rref: RRef[Any]) -> Any:
    owned = rref._owned
    assert owned is not None
    return owned.arrived or (not owned.ready and Unready(rref._agent.refcounts.when_ready(owned)))


def _new(agent: Agent, owner: Contact, value_id: ValueId) -> RRef[Any]:
    rref: RRef[Any] = RRef.__new__(RRef)
    rref._agent, rref._owner, rref._id = agent, owner, value_id
    return rref


def create(
    agent: Agent, owner: Contact, func: Any, args: Any, kwargs: Any, timeout: float
) -> RRef[Any]:
    rref = _new(agent, owner, agent.refcounts.new_id())
    if owner is agent.me:
        rref._owned = agent.refcounts.owned(rref._id, arrived=True)
        rref._creation = agent.start(owner, func, args, kwargs, timeout, (rref._id, None))
    else:
        rref._hold = next(agent.refcounts.serials)
        rref._creation = agent.start(owner, func, args, kwargs, timeout, (rref._id, rref._hold))
        rref._lent = {}
    rref._creation_is_timed = timeout != -1
    return rref


def lend(agent: Agent, references: list[RRef[Any]], to: Contact) -> list[Loan]:
    """Count these RRefs as sent. Nothing may stop the message after this."""
    for rref in references:
        if rref._agent.closed:
            raise RpcError("RPC was shut down. Cannot call fork an UserRRef after deletion.")
        if rref._agent is not agent:
            raise RpcError(f"{agent.me}: this RRef is {rref._agent.me}'s; pass it in a call")
    for rref in references:
        if rref._lent is None:
            agent.refcounts.apply([(rref._id, (agent.me.key, -1, to.key), -1)])
        else:
            with _lending:
                rref._lent[to.key] = rref._lent.get(to.key, 0) + 1
    return [
        (r._id, r._owner.key, r._owner.peer.name, r._owner.peer.rank, r._hold) for r in references
    ]


def borrow(agent: Agent, loans: list[Loan], sender: Contact) -> list[RRef[Any]]:
    """The RRefs of a message. This must run for every message, even one that nobody awaits."""
    references = []
    for value_id, key, name, rank, parent in loans:
        owner = agent.peers.live.get(key)
        if owner is None:
            owner = Contact(Peer(name=name, rank=rank, incarnation=key, address=""))
            owner.lost = "it is no longer in the group"
        rref = _new(agent, owner, value_id)
        receipt: Change = (value_id, (sender.key, parent, agent.me.key), 1)
        if owner is agent.me:
            rref._owned = agent.refcounts.owned(value_id)
            agent.refcounts.apply([receipt])
        else:
            rref._hold, rref._lent = next(agent.refcounts.serials), {}
            agent.refcounts.report(owner, [(value_id, (agent.me.key, rref._hold, 0), 1), receipt])
        references.append(rref)
    return references
