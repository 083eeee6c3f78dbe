"""Autograd contexts: how they spread with calls, and how they are freed everywhere.

A release follows the calls, and tells each callee how many it was sent. So a callee that gets the
release first keeps a closed record until the late calls are in, and they do not open it anew.
The release itself rides with the next call to that worker, so a training loop pays no message.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from typing import Any

import torch
from torch import Tensor

from torchkeel.rpc import _upstream
from torchkeel.rpc._core import current
from torchkeel.rpc._core.endpoint import Endpoint
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._errors import RpcError
from torchkeel.rpc._training import local_grad, reducers
from torchkeel.rpc._training.context import RELEASE, Context, active
from torchkeel.rpc._training.links import Linker, running


class _TorchHooks:
    """Our wrappers in torch, which stay while any worker of this process has used a context."""

    def __init__(self) -> None:
        self.users: set[object] = set()
        self._lock = threading.Lock()
        self._installed = contextlib.ExitStack()

    def add(self, user: object) -> None:
        with self._lock:
            if not self.users:
                self._installed.close()  # Of an attempt that was interrupted.
                self._installed.enter_context(reducers.watching())
                self._installed.enter_context(local_grad.guarding())
            self.users.add(user)

    def remove(self, user: object) -> None:
        with self._lock:
            self.users.discard(user)
            if not self.users:
                self._installed.close()


_hooks = _TorchHooks()


class Contexts:
    """All of one worker's contexts."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._serials = itertools.count()
        self.table: dict[int, Context] = {}
        endpoint.on_loss.append(self._lost)
        endpoint.note_handlers |= {RELEASE: self.release, "autograd.adopt": self._adopt}

    def open(self) -> Context:
        # Unique among the living by the rank, and among a rank's lives by the random start.
        me = self._endpoint.me
        with self._lock:  # So that the ids enter the table in order.
            serial = (me.key + next(self._serials)) % (1 << 48)
            return self._add((me.peer.rank << 48) + serial, me.key)

    def _add(self, context_id: int, creator: int) -> Context:
        if self not in _hooks.users and not self._endpoint.closed:
            _hooks.add(self)
        context = self.table[context_id] = Context(self._endpoint, context_id, creator)
        return context

    def get(self, context_id: int) -> Context:
        if not isinstance(context_id, int):
            raise TypeError(f"incompatible function arguments: context id {context_id!r} is no int")
        context = self.table.get(context_id)
        if context is None or context.closed:
            raise RpcError(
                f"Could not find autograd context with id: {context_id} on {self._endpoint.me}; "
                "it is closed, or no call made inside it has reached this worker"
            )
        return context

    def release(self, context_id: int, caller: int, calls: int) -> None:
        with self._lock:
            context = self.table.get(context_id) or self._add(context_id, 0)
            self._owe(context, caller, -calls)
        self.leave(context)

    def leave(self, context: Context) -> None:
        context.close()
        self._forget_if_settled(context)

    def is_oldest(self, context: Context) -> bool:
        """Whether this worker opened it, and has left all that it opened before."""
        with self._lock:
            for other in self.table.values():
                if not other.closed and other.precedes(context):
                    return False
        return context.creator == self._endpoint.me.key

    def mark_changed(self, context: Context, tensors: list[Tensor], oldest: bool) -> None:
        """Make a backward that saved these tensors raise, unless it could be another trainer's.

        If it is its creator's `oldest`, the earlier ones only await a release that is under way.
        """
        with self._lock:
            for other in self.table.values():
                if not (other is context or other.closed or (oldest and other.precedes(context))):
                    return
            torch.autograd.graph.increment_version(tensors)

    def linker_for(self, to: Contact) -> Linker | None:
        if running.part is not None and _upstream.is_recomputing():
            raise RpcError(
                f"activation checkpointing would repeat a call to {to}, without restoring that "
                "worker's state or random numbers; move the call out of the checkpointed function"
            )
        context = active.get()
        if context is None or context.closed or context.endpoint is not self._endpoint:
            return None
        return Linker(context, to, torch.is_grad_enabled())

    def enter(self, caller: Contact, description: Any) -> tuple[Linker, bool]:
        context_id, creator, grad = description
        with self._lock:
            context = self.table.get(context_id) or self._add(context_id, creator)
            self._owe(context, caller.key, 1)
        origin = self._endpoint.peers.live.get(creator)
        if origin is None or caller.lost:
            self._orphaned(context)
        else:
            self._endpoint.watch(origin)
        if context.closed:
            self._forget_if_settled(context)
        active.set(context)
        return Linker(context, caller, grad), grad

    def abort_passes(self, error: Exception) -> None:
        for context in self.table.copy().values():
            for part in context.parts.copy().values():
                part.abort(error)

    def _lost(self, contact: Contact) -> None:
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
        _hooks.remove(self)

    def _orphaned(self, context: Context) -> None:
        """The worker whose release we awaited is lost, so ask the creator for one."""
        creator = self._endpoint.peers.live.get(context.creator)
        if creator is None:
            context.close()
        elif creator is not self._endpoint.me:
            self._endpoint.notify(creator, "autograd.adopt", context.id, self._endpoint.me.key)
        self._forget_if_settled(context)

    def _owe(self, context: Context, caller: int, calls: int) -> None:
        total = context.owed.pop(caller, 0) + calls
        if total and caller in self._endpoint.peers.live:
            context.owed[caller] = total

    def _forget_if_settled(self, context: Context) -> None:
        with self._lock:
            if context.closed and not context.owed and self.table.get(context.id) is context:
                del self.table[context.id]

    def _adopt(self, context_id: int, key: int) -> None:
        if (orphan := self._endpoint.peers.live.get(key)) is None:
            return
        if (context := self.table.get(context_id)) is not None:
            with context.lock:
                if not context.closed:
                    context.callees.setdefault(orphan, 0)
                    return
        self._endpoint.notify(orphan, RELEASE, context_id, self._endpoint.me.key, 0)


def contexts() -> Contexts:
    training: Contexts = current.agent().training
    return training
