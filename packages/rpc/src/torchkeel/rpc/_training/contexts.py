"""Autograd contexts: how they spread with calls, and how they are freed everywhere.

A release follows the calls, and tells each callee how many it was sent. So a callee that gets the
release first keeps a closed record until the late calls are in, and they do not open it anew.
The release itself rides with the next call to that worker, so a training loop pays no message.
"""

from __future__ import annotations

import itertools
import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchkeel.rpc._core import current
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._errors import RpcError
from torchkeel.rpc._training import backward, ddp
from torchkeel.rpc._training.links import Linker, Origin

if TYPE_CHECKING:
    from torchkeel.rpc._core.agent import Agent
    from torchkeel.rpc._core.rref import RRef

active: ContextVar[Context | None] = ContextVar("torchkeel.rpc.autograd", default=None)


class Context:
    """One worker's share of a context."""

    def __init__(self, agent: Agent, context_id: int, creator: int) -> None:
        self.agent = agent
        self.id = context_id
        self.creator = creator
        self.closed = self.has_received = False
        self.lock = threading.Lock()
        self.sends: dict[int, tuple[Tensor, Contact]] = {}
        self.received_leaves: dict[Tensor, Origin] = {}
        self.gradients: dict[Tensor, Tensor] = {}
        self.parts: dict[Any, backward.Part] = {}
        self.replicas: list[Any] = []
        """DDP modules whose gradients are still to be averaged."""
        self.callees: dict[Contact, int] = {}
        self.owed: dict[int, int] = {}
        """For each caller, the calls that arrived, less those that its releases announced."""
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
        self.agent.notify(callee, _release, self.id, self.agent.me.key, 1)

    def close(self) -> None:
        with self.lock:
            if self.closed:
                return
            self.closed = True
            callees, self.callees = self.callees, {}
            parts, self.parts = self.parts, {}
        for part in parts.values():
            part.abort(RpcError(f"autograd context {self.id} was closed during backward"))
        self.sends, self.received_leaves, self.gradients, self.replicas = {}, {}, {}, []
        for callee, calls in callees.items():
            self.agent.notify_soon(callee, _release, self.id, self.agent.me.key, calls)


class Contexts:
    """All of one worker's contexts."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._lock = threading.Lock()
        self._serials = itertools.count()
        self.table: dict[int, Context] = {}
        self._watches_ddp = False

    def open(self) -> Context:
        # Unique among the living by the rank, and among a rank's lives by the random start.
        me = self._agent.me
        with self._lock:  # So that the ids enter the table in order.
            serial = (me.key + next(self._serials)) % (1 << 48)
            return self._add((me.peer.rank << 48) + serial, me.key)

    def _add(self, context_id: int, creator: int) -> Context:
        if not self._watches_ddp:
            self._watches_ddp = True
            ddp.watch(_replicas)
        context = self.table[context_id] = Context(self._agent, context_id, creator)
        return context

    def get(self, context_id: int) -> Context:
        if not isinstance(context_id, int):
            raise TypeError(f"incompatible function arguments: context id {context_id!r} is no int")
        context = self.table.get(context_id)
        if context is None or context.closed:
            raise RpcError(
                f"Could not find autograd context with id: {context_id} on {self._agent.me}; "
                "it is closed, or no call made inside it has reached this worker"
            )
        return context

    def release(self, context_id: int, caller: int = 0, calls: int = 0) -> None:
        with self._lock:
            context = self.table.get(context_id) or self._add(context_id, 0)
            self._owe(context, caller, -calls)
        context.close()
        self._forget_if_settled(context)

    def is_oldest(self, context: Context) -> bool:
        """Whether this worker opened it, and has left all that it opened before."""
        with self._lock:
            for other in self.table.values():
                if not other.closed and other.precedes(context):
                    return False
        return context.creator == self._agent.me.key

    def mark_changed(self, context: Context, tensors: list[Tensor], oldest: bool) -> None:
        """Make a backward that saved these tensors raise, unless it could be another trainer's.

        If it is its creator's `oldest`, the earlier ones only await a release that is under way.
        """
        with self._lock:
            for other in self.table.values():
                if not (other is context or other.closed or (oldest and other.precedes(context))):
                    return
            torch.autograd.graph.increment_version(tensors)

    def leaving(self, to: Contact) -> Linker | None:
        context = active.get()
        if context is None or context.closed or context.agent is not self._agent:
            return None
        return Linker(context, to, torch.is_grad_enabled())

    def enter(self, caller: Contact, description: Any) -> tuple[Linker, bool]:
        context_id, creator, grad = description
        with self._lock:
            context = self.table.get(context_id) or self._add(context_id, creator)
            self._owe(context, caller.key, 1)
        origin = self._agent.peers.live.get(creator)
        if origin is None or caller.lost:
            self._orphaned(context)
        else:
            self._agent.membership.watch(origin)
        if context.closed:
            self._forget_if_settled(context)
        active.set(context)
        return Linker(context, caller, grad), grad

    def backward_from(self, root: RRef[Any], context_id: int, retain_graph: bool) -> None:
        token = active.set(self.get(context_id))
        try:
            owner = self._agent.peers.live.get(root._owner.key, root._owner)
            self._agent.call(owner, _backward_here, (root, context_id, retain_graph), None, -1)
        finally:
            active.reset(token)

    def lost(self, contact: Contact) -> None:
        for context in self.table.copy().values():
            for part in context.parts.copy().values():
                part.lost(contact)
            with self._lock:
                was_a_caller = context.owed.pop(contact.key, None) is not None
            if was_a_caller or context.creator == contact.key:
                self._orphaned(context)

    def close(self) -> None:
        for context in self.table.copy().values():
            context.close()
        self.table.clear()
        if self._watches_ddp:
            self._watches_ddp = False
            ddp.unwatch()

    def _orphaned(self, context: Context) -> None:
        """The worker whose release we awaited is lost, so ask the creator for one."""
        creator = self._agent.peers.live.get(context.creator)
        if creator is None:
            context.close()
        elif creator is not self._agent.me:
            self._agent.notify(creator, _adopt, context.id, self._agent.me.key)
        self._forget_if_settled(context)

    def _owe(self, context: Context, caller: int, calls: int) -> None:
        total = context.owed.pop(caller, 0) + calls
        if total and caller in self._agent.peers.live:
            context.owed[caller] = total

    def _forget_if_settled(self, context: Context) -> None:
        with self._lock:
            if context.closed and not context.owed and self.table.get(context.id) is context:
                del self.table[context.id]


def contexts() -> Contexts:
    training = current.agent().training
    assert isinstance(training, Contexts)
    return training


def _replicas() -> list[Any] | None:
    context = active.get()
    return None if context is None or context.closed else context.replicas


def _release(context_id: int, caller: int, calls: int) -> None:
    contexts().release(context_id, caller, calls)


def _adopt(context_id: int, key: int) -> None:
    agent = current.agent()
    if (orphan := agent.peers.live.get(key)) is None:
        return
    if (context := contexts().table.get(context_id)) is not None:
        with context.lock:
            if not context.closed:
                context.callees.setdefault(orphan, 0)
                return
    agent.notify(orphan, _release, context_id, agent.me.key, 0)


def _backward_here(root: RRef[Any], context_id: int, retain_graph: bool) -> None:
    backward.run(contexts().get(context_id), [root.to_here()], retain_graph)
