"""One worker's share of an autograd context."""

from __future__ import annotations

import threading
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from torchkeel.rpc._core.endpoint import Endpoint
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._errors import RpcError

active: ContextVar[Context | None] = ContextVar("torchkeel.rpc.autograd", default=None)

RELEASE = "autograd.release"


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a received tensor's gradient goes."""

    context_id: int
    sender: Contact
    link: int

    def foreign(self) -> RpcError:
        return RpcError(
            f"backward reached a tensor that came from {self.sender} in autograd context "
            f"{self.context_id}; use autograd.backward with that context, or detach the tensor"
        )


class RunningPass(Protocol):
    def abort(self, error: Exception) -> None: ...

    def lost(self, contact: Contact) -> None: ...


class Context:
    def __init__(self, endpoint: Endpoint, context_id: int, creator: int) -> None:
        self.endpoint = endpoint
        self.id = context_id
        self.creator = creator
        self.closed = self.has_received = False
        self.lock = threading.Lock()
        self.sends: dict[int, tuple[Tensor, Contact]] = {}
        self.received_leaves: dict[Tensor, Origin] = {}
        self.copies: dict[Tensor, Contact] = {}
        """The parameters of modules that arrived whole, and their senders."""
        self.originals: set[Tensor] = set()
        """The parameters of modules that were sent whole."""
        self.copy_has_gradient = False
        self.gradients: dict[Tensor, Tensor] = {}
        self.parts: dict[Any, RunningPass] = {}
        self.callees: dict[Contact, int] = {}
        self.owed: dict[int, int] = {}
        """For each caller, the calls that arrived, less those that its releases announced."""
        self.block: Any = None
        """On its creator, a weak reference to the object of its `with` block."""
        self._time = 0

    def precedes(self, other: Context) -> bool:
        return self.creator == other.creator and self.id < other.id

    def tick(self) -> int:
        with self.lock:
            self._time += 1
            return self._time

    def witness(self, time: int) -> None:
        with self.lock:
            self._time, self.has_received = max(self._time, time), True

    def count_call(self, callee: Contact) -> None:
        with self.lock:
            if not self.closed:
                self.callees[callee] = self.callees.get(callee, 0) + 1
                return
        self.endpoint.notify(callee, RELEASE, self.id, self.endpoint.me.key, 1)

    def close(self) -> None:
        """Calling it again finishes what an interrupt left undone."""
        with self.lock:
            self.closed = True
            parts, self.parts = self.parts, {}
        for part in parts.values():
            part.abort(RpcError(f"autograd context {self.id} was closed during backward"))
        self.sends, self.received_leaves, self.copies, self.gradients = {}, {}, {}, {}
        self.originals = set()
        for callee in list(self.callees):
            if (calls := self.callees.pop(callee, None)) is not None:
                self.endpoint.notify_soon(callee, RELEASE, self.id, self.endpoint.me.key, calls)
