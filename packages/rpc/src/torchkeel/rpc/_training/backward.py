"""One backward pass over several workers.

The worker that calls `backward` leads. First it finds, worker by worker, which links the roots
depend on, so that nobody waits for a gradient that will never come. Then each worker runs torch's
engine exactly once, from all its links together; so a subgraph that several calls share runs once.

A `Send` node blocks the engine until its gradient arrives. That cannot deadlock: every other node
has a higher priority, so it blocks only when nothing else can run, and `Send` nodes go latest
first. The latest unfinished link anywhere depends only on later ones, which are finished.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchkeel.rpc import _upstream
from torchkeel.rpc._core import current
from torchkeel.rpc._core.failure import Failure
from torchkeel.rpc._core.future import Future, wait_all
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._core.threads import FOREVER
from torchkeel.rpc._errors import PeerLostError, RpcError
from torchkeel.rpc._training import ddp, links
from torchkeel.rpc._training.links import Origin

if TYPE_CHECKING:
    from torchkeel.rpc._training.contexts import Context

PassId = tuple[int, int]
"""The leader's incarnation, and a serial number."""
Gradients = dict[int, Tensor | None]

_ABOVE_LINKS = 1 << 48
_serials = itertools.count()


class Part:
    """One worker's part in one pass."""

    def __init__(self, context: Context, pass_id: PassId) -> None:
        self.context = context
        self.id = pass_id
        self._roots: list[Tensor] = []
        self._links: set[int] = set()
        self._nodes: set[Any] = set()
        self._leaves: list[Tensor] = []
        self._arrived = threading.Condition(threading.Lock())
        self._inbox: Gradients = {}
        self._failure: Failure | None = None
        self._outbox: dict[Contact, Gradients] = {}
        self.held: dict[Contact, Gradients] = {}
        """Gradients for these workers are not sent, but kept here."""

    def reach(self, roots: Sequence[Tensor], numbers: Sequence[int]) -> list[Origin]:
        """Add roots and links. Returns the crossings below them that were not yet known."""
        context, seen, found = self.context, self._nodes, []
        stack: list[Any] = [root.grad_fn for root in roots]
        self._roots += roots
        for link in numbers:
            if link not in self._links:
                self._links.add(link)
                stack.append(self._send(link)[0].grad_fn.next_functions[0][0])  # type: ignore[union-attr]
        while stack:
            node = stack.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if isinstance(origin := getattr(node, "origin", None), Origin):
                if origin.context_id != context.id:
                    raise origin.foreign()
                found.append(origin)
            elif following := node.next_functions:
                stack += [edge[0] for edge in following]
            elif (leaf := getattr(node, "variable", None)) is not None and leaf.requires_grad:
                self._leaves.append(leaf)
                if context.received_leaves and leaf in context.received_leaves:
                    found.append(context.received_leaves[leaf])
        return found

    def _send(self, link: int) -> tuple[Tensor, Contact]:
        if (entry := self.context.sends.get(link)) is None:
            raise RpcError(f"autograd context {self.context.id} was closed during backward")
        return entry

    def run(self, retain_graph: bool) -> None:
        context = self.context
        if self._links:
            latest = max(self._links)
            for node in self._nodes:
                if (priority := _upstream.priority(node)) <= latest:
                    _upstream.set_priority(node, priority + _ABOVE_LINKS)
        handles = [self._send(link)[0] for link in self._links]
        outer = getattr(links.running, "part", None)
        links.running.part = self
        hooks = [
            leaf.register_hook(functools.partial(self._give_if_running, origin))
            for leaf in (self._leaves if context.received_leaves else ())
            if (origin := context.received_leaves.get(leaf))
        ]
        try:
            # On one thread, so that the priorities hold across devices.
            with torch.autograd.set_multithreading_enabled(False):
                gradients = torch.autograd.grad(
                    [*self._roots, *handles],
                    [*self._leaves, context.anchor] if context.has_received else self._leaves,
                    retain_graph=retain_graph,
                    allow_unused=True,
                )
        finally:
            links.running.part = outer
            for hook in hooks:
                hook.remove()
        self._flush()
        self._accumulate(gradients)
        if context.replicas:
            ddp.average(context.replicas, set(self._leaves), context.gradients)

    def _accumulate(self, gradients: Sequence[Tensor | None]) -> None:
        totals, storages = self.context.gradients, set()
        with self.context.lock:
            for leaf, gradient in zip(self._leaves, gradients, strict=False):
                if gradient is None:
                    continue
                if (before := totals.get(leaf)) is not None:
                    gradient = gradient + before if before.is_sparse else before + gradient
                elif gradient.layout is not torch.strided or leaf.layout is not torch.strided:
                    gradient = gradient.clone()
                elif gradient.stride() != leaf.stride() or _storage(gradient) in storages:
                    # Like `.grad`, it must be safe to change in place: not expanded, not shared.
                    gradient = torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
                else:
                    storages.add(_storage(gradient))
                totals[leaf] = gradient

    def give(self, origin: Origin, gradient: Tensor | None) -> None:
        if gradient is not None and not gradient.is_cpu and not gradient.is_meta:
            gradient = gradient.cpu()
        box = self.held if origin.sender in self.held else self._outbox
        box.setdefault(origin.sender, {})[abs(origin.link)] = gradient

    def _give_if_running(self, origin: Origin, gradient: Tensor | None) -> None:
        if getattr(links.running, "part", None) is self:
            self.give(origin, gradient)

    def _flush(self) -> None:
        agent = self.context.agent
        while self._outbox:
            to, gradients = self._outbox.popitem()
            if to is agent.me:
                self.put({k: None if g is None else g.clone() for k, g in gradients.items()})
            else:
                agent.notify(to, _put, self.context.id, self.id, gradients)

    def put(self, gradients: Gradients) -> None:
        with self._arrived:
            self._inbox.update(gradients)
            self._arrived.notify()

    def take(self, link: int) -> Tensor | None:
        self._flush()
        agent, receiver = self.context.agent, self._send(link)[1]
        timeout = min(agent.seconds(-1), FOREVER)
        deadline = time.monotonic() + timeout
        with self._arrived:
            while link not in self._inbox or self._failure:
                if self._failure is not None:
                    raise self._failure.error()
                if receiver.lost:
                    raise receiver.error()
                if not self._arrived.wait(deadline - time.monotonic()):
                    raise agent.timeout_error(receiver, "its part of backward", timeout)
            return self._inbox.pop(link)

    def abort(self, error: Exception | Failure) -> None:
        with self._arrived:
            if self._failure is None:
                self._failure = error if isinstance(error, Failure) else Failure(error)
            self._arrived.notify()

    def lost(self, contact: Contact) -> None:
        if contact.key == self.id[0]:
            self.abort(contact.error())
            self.context.parts.pop(self.id, None)
        with self._arrived:
            self._arrived.notify()


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def run(context: Context, roots: Sequence[Tensor], retain_graph: bool) -> None:
    """Lead a pass."""
    agent = context.agent
    part = _part(context, (agent.me.key, next(_serials)), create=True)
    assert part is not None
    wanted: dict[Contact, list[int]] = {}
    try:
        last = _discover(part, roots, wanted)
        futures = [
            agent.start(
                to, _run, (context.id, part.id, numbers, {}, retain_graph), None, -1, plain=True
            )
            for to, numbers in wanted.items()
            if to is not last
        ]
        for future in futures:
            future.add_done_callback(functools.partial(_pass_on_failure, part))
        if last is not None:
            part.held[last] = {}
        _run_here(part, retain_graph)
        if last is not None:
            args = (context.id, part.id, wanted[last], part.held[last], retain_graph)
            agent.call(last, _run, args, None, -1, plain=True)
        if futures:
            wait_all(futures)
    except BaseException:
        for to in wanted:
            agent.notify(to, _abort, context.id, part.id)
        raise
    finally:
        context.parts.pop(part.id, None)


def _discover(
    part: Part, roots: Sequence[Tensor], wanted: dict[Contact, list[int]]
) -> Contact | None:
    """Fill in each other worker's links, and make sure that it is ready for gradients.

    Returns the one worker, if there is just one, whose links are all known to lead no further.
    It need not be asked, and can get its gradients with the order to run: one round trip in all.
    """
    context = part.context
    agent, me = context.agent, context.agent.me
    found = [(origin.sender, origin.link) for origin in part.reach(roots, ())]
    while found:
        batches: dict[Contact, list[int]] = {}
        for sender, link in found:
            batches.setdefault(sender, []).append(abs(link))
        only = not wanted and len(batches) == 1 and me not in batches
        if only and all(link < 0 for _, link in found):
            wanted.update(batches)
            return found[0][0]
        found = [(o.sender, o.link) for o in part.reach((), batches.pop(me, ()))]
        for to, numbers in batches.items():
            wanted.setdefault(to, []).extend(numbers)
        questions = [(to, _reach, (context.id, part.id, n), None, -1) for to, n in batches.items()]
        if len(questions) == 1:
            answers = [agent.call(*questions[0], plain=True)]
        else:
            answers = wait_all([agent.start(*question, plain=True) for question in questions])
        for key, name, link in itertools.chain(*answers):
            if (upstream := agent.peers.live.get(key)) is None:
                raise PeerLostError(f"worker {name!r} is lost, and backward needs it", name)
            found.append((upstream, link))
    return None


def _pass_on_failure(part: Part, future: Future[None]) -> None:
    if future.failure is not None:
        future.failure.unseen = ""
        part.abort(future.failure)


def _run_here(part: Part, retain_graph: bool) -> None:
    try:
        part.run(retain_graph)
    except Exception as error:
        # torch raises a RuntimeError for any failure of backward, and this is one as well.
        if type(error) is Exception:
            raise RpcError(f"Error on Node {part.context.agent.me.peer.rank}: {error}") from error
        raise


def _part(context: Context, pass_id: PassId, create: bool) -> Part | None:
    with context.lock:
        if create and pass_id not in context.parts and not context.closed:
            context.parts[pass_id] = Part(context, pass_id)
        return context.parts.get(pass_id)


def _context(context_id: int) -> Context:
    training: Any = current.agent().training
    return training.get(context_id)  # type: ignore[no-any-return]


def _joined(context_id: int, pass_id: PassId) -> Part:
    if (part := _part(_context(context_id), pass_id, create=True)) is None:
        raise RpcError(f"autograd context {context_id} was closed during backward")
    return part


def _reach(context_id: int, pass_id: PassId, numbers: list[int]) -> list[tuple[int, str, int]]:
    origins = _joined(context_id, pass_id).reach((), numbers)
    return [(origin.sender.key, origin.sender.peer.name, origin.link) for origin in origins]


def _run(
    context_id: int, pass_id: PassId, numbers: list[int], gradients: Gradients, retain_graph: bool
) -> None:
    context = _context(context_id)
    # Without gradients in hand, the part was made by `_reach`, and is gone only if aborted.
    part = _joined(context_id, pass_id) if gradients else context.parts.get(pass_id)
    if part is None:
        return
    try:
        part.reach((), numbers)
        part.put(gradients)
        _run_here(part, retain_graph)
    finally:
        context.parts.pop(pass_id, None)


def _put(context_id: int, pass_id: PassId, gradients: Gradients) -> None:
    with contextlib.suppress(RpcError):
        if part := _context(context_id).parts.get(pass_id):
            part.put(gradients)


def _abort(context_id: int, pass_id: PassId) -> None:
    with contextlib.suppress(RpcError):
        if part := _context(context_id).parts.pop(pass_id, None):
            part.abort(RpcError("backward failed on another worker"))
