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
import queue
import time
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from torchkeel.rpc import _upstream
from torchkeel.rpc._core import current
from torchkeel.rpc._core.clock import FOREVER
from torchkeel.rpc._core.failure import Failure, as_runtime_error
from torchkeel.rpc._core.future import Future, wait_all
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._core.threads import making_room
from torchkeel.rpc._errors import PeerLostError, RpcError
from torchkeel.rpc._interrupts import from_signal_handler
from torchkeel.rpc._training import copies, links, reducers
from torchkeel.rpc._training.context import Context, Origin
from torchkeel.rpc._training.contexts import contexts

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
        self._hooked: list[Tensor] = []
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._inbox: Gradients = {}
        self._failure: Failure | None = None
        self._outbox: dict[Contact, Gradients] = {}
        self.held: dict[Contact, Gradients] = {}
        """Gradients for these workers are not sent, but kept here."""
        self._replicated: set[Tensor] | None = None

    def replicated(self) -> set[Tensor]:
        """The parameters that DDP will reduce. Ask only once all links are known."""
        if self._replicated is None:
            self._replicated = reducers.replicated(self._leaves, self._hooked)
        return self._replicated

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
            if type(origin := getattr(node, "origin", None)) is Origin:
                if origin.context_id != context.id:
                    raise origin.foreign()
                found.append(origin)
            elif following := node.next_functions:
                for child, _ in following:
                    stack.append(child)
            elif (leaf := getattr(node, "variable", None)) is not None and leaf.requires_grad:
                self._leaves.append(leaf)
                if _upstream.has_python_hooks(node):
                    self._hooked.append(leaf)
                if context.received_leaves and leaf in context.received_leaves:
                    found.append(context.received_leaves[leaf])
        return found

    def _send(self, link: int) -> tuple[Tensor, Contact]:
        if (entry := self.context.sends.get(link)) is None:
            raise RpcError(f"autograd context {self.context.id} was closed during backward")
        return entry

    def run(self, retain_graph: bool) -> None:
        context = self.context
        if context.copies:
            copies.tell_senders(context, self._leaves)
        if not self._links <= self._inbox.keys():
            latest = max(self._links)
            for node in self._nodes:
                if (priority := _upstream.priority(node)) <= latest:
                    _upstream.set_priority(node, priority + _ABOVE_LINKS)
        starts = [(root, torch.ones_like(root)) for root in self._roots]
        starts += [(self._send(link)[0], links.UNUSED) for link in self._links]
        replicated, outer = self.replicated(), links.running.part
        was_multithreaded = torch.autograd.is_multithreading_enabled()
        hooks = [
            leaf.register_hook(functools.partial(self._give_if_running, origin))
            for leaf in (self._leaves if context.received_leaves else ())
            if (origin := context.received_leaves.get(leaf))
        ]
        try:
            links.running.part = self
            _upstream.set_multithreading(False)  # So that the priorities hold across devices.
            if replicated:
                gradients = self._run_with_reducers(starts, replicated, retain_graph)
            else:
                gradients = _upstream.gradients(starts, [*self._leaves, links.ANCHOR], retain_graph)
        finally:
            links.running.part = outer
            _upstream.set_multithreading(was_multithreaded)
            for hook in hooks:
                hook.remove()
        self._flush()
        self._accumulate(gradients)

    def _run_with_reducers(
        self, starts: list[tuple[Tensor, Tensor]], replicated: set[Tensor], retain_graph: bool
    ) -> Sequence[Tensor | None]:
        """Let DDP's parameters accumulate, and take each other gradient just before it would."""
        taken: dict[Tensor, Tensor | None] = {}

        def take(leaf: Tensor, gradients: tuple[Tensor | None]) -> tuple[None] | None:
            if links.running.part is not self:
                return None
            taken[leaf] = gradients[0]
            return (None,)

        with contextlib.ExitStack() as stack:
            for node in self._nodes:
                leaf = None if node.next_functions else getattr(node, "variable", None)
                if leaf is not None and leaf not in replicated:
                    stack.enter_context(node.register_prehook(functools.partial(take, leaf)))
            stack.enter_context(reducers.lent_gradients(replicated, self.context.gradients))
            _upstream.accumulate(starts, [*self._leaves, links.ANCHOR], retain_graph)
        return [taken.get(leaf) for leaf in self._leaves]

    def _accumulate(self, gradients: Sequence[Tensor | None]) -> None:
        totals, storages = self.context.gradients, set()
        with self.context.lock:
            for leaf, gradient in zip(self._leaves, gradients, strict=False):
                if gradient is None:
                    continue
                if (before := totals.get(leaf)) is not None:
                    gradient = gradient + before if before.is_sparse else before + gradient
                elif not (_is_plain(gradient) and leaf.layout is torch.strided):
                    gradient = gradient.clone()
                elif gradient.stride() != leaf.stride() or (at := _storage(gradient)) in storages:
                    # Like `.grad`, it must be safe to change in place: not expanded, not shared.
                    gradient = torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
                else:
                    storages.add(at)
                totals[leaf] = gradient

    def give(self, origin: Origin, gradient: Tensor | None) -> None:
        if gradient is not None and not gradient.is_cpu and not gradient.is_meta:
            gradient = gradient.cpu()
        box = self.held if origin.sender in self.held else self._outbox
        box.setdefault(origin.sender, {})[abs(origin.link)] = gradient
        if self._replicated:  # The pass ends by waiting for other ranks, which may wait for this.
            self._flush()

    def _give_if_running(self, origin: Origin, gradient: Tensor | None) -> None:
        if links.running.part is self:
            self.give(origin, gradient)

    def _flush(self) -> None:
        endpoint = self.context.endpoint
        while self._outbox:
            to, gradients = self._outbox.popitem()
            if to is endpoint.me:
                self.put({k: None if g is None else g.clone() for k, g in gradients.items()})
            else:
                endpoint.notify(to, "autograd.put", self.context.id, *self.id, *_spread(gradients))

    def put(self, gradients: Gradients) -> None:
        self._inbox.update(gradients)
        self._news.put(None)

    def take(self, link: int) -> Tensor | None:
        self._flush()
        if link not in self._inbox:
            with making_room():
                self._await(link)
        if self._failure is not None:
            raise self._failure.error()
        return self._inbox.pop(link)

    def _await(self, link: int) -> None:
        endpoint, receiver = self.context.endpoint, self._send(link)[1]
        timeout = min(endpoint.seconds(-1), FOREVER)
        deadline = time.monotonic() + timeout
        while link not in self._inbox and self._failure is None:
            if receiver.lost:
                raise receiver.error()
            try:
                self._news.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                raise endpoint.timeout_error(receiver, "its part of backward", timeout) from None

    def abort(self, error: Exception | Failure) -> None:
        if self._failure is None:
            self._failure = error if isinstance(error, Failure) else Failure(error)
        self._news.put(None)

    def lost(self, contact: Contact) -> None:
        if contact.key == self.id[0]:
            self.abort(contact.error())
            self.context.parts.pop(self.id, None)
        self._news.put(None)


def _spread(gradients: Gradients) -> Iterable[Any]:
    """Links and gradients in turn: as separate arguments, they need no pickler."""
    return itertools.chain(*gradients.items())


def _gather(spread: Sequence[Any]) -> Gradients:
    return dict(zip(spread[::2], spread[1::2], strict=True))


def _is_plain(tensor: Tensor) -> bool:
    """Whether it has a storage, as a sparse tensor or a DTensor has not."""
    return type(tensor) is Tensor and tensor.layout is torch.strided


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def run(context: Context, roots: Sequence[Tensor], retain_graph: bool) -> None:
    """Lead a pass."""
    _check(roots)
    endpoint, caller, retain_graph = context.endpoint, current.agent().caller, bool(retain_graph)
    part = _join(context, (endpoint.me.key, next(_serials)))
    order = (context.id, *part.id, retain_graph)
    wanted: set[Contact] = set()
    try:
        last = _discover(part, roots, wanted)
        futures = [caller.start(to, _run, order, None, -1, plain=True) for to in wanted - {last}]
        for future in futures:
            future.add_done_callback(functools.partial(_pass_on_failure, part))
        if last is not None:
            part.held[last] = {}
        _run_here(part, retain_graph)
        if last is not None:
            caller.call(last, _run, (*order, *_spread(part.held[last])), None, -1, plain=True)
        if futures:
            wait_all(futures)
    except BaseException:
        for to in wanted:
            endpoint.notify(to, "autograd.abort", context.id, part.id)
        raise
    finally:
        context.parts.pop(part.id, None)


def _check(roots: Sequence[Tensor]) -> None:
    if not roots:
        raise RpcError("No tensors provided for gradient computation; pass [loss]")
    for index, root in enumerate(roots):
        if not isinstance(root, Tensor):
            raise RpcError(f"root {index} should be a tensor, found a {type(root).__name__}")
        if not root.requires_grad:
            raise RpcError(f"requires_grad not set on root {index}, so it has no gradients")
        if root.numel() != 1:
            raise RpcError(f"root {index} is not a scalar, all roots need to be scalar; reduce it")
        if root.is_complex():
            raise RpcError(f"root {index} is complex, and a loss must be real; take its abs()")
        if root.grad_fn is None:
            raise RpcError(
                f"root {index} does not have a valid gradient function; "
                "compute it inside the context, from tensors that require a gradient"
            )


def _discover(part: Part, roots: Sequence[Tensor], wanted: set[Contact]) -> Contact | None:
    """Fill in the other workers that take part, and make sure that each is ready for gradients.

    Returns the one worker, if there is just one, whose links are all known to lead no further.
    It need not be asked, and can get its gradients with the order to run: one round trip in all.
    """
    context = part.context
    caller, me = current.agent().caller, context.endpoint.me
    found = [(origin.sender, origin.link) for origin in part.reach(roots, ())]
    while found:
        batches: dict[Contact, list[int]] = {}
        for sender, link in found:
            batches.setdefault(sender, []).append(abs(link))
        only = not wanted and len(batches) == 1 and me not in batches
        # A reducer here would wait for one there, which would not start before it had finished.
        if only and all(link < 0 for _, link in found) and not part.replicated():
            wanted.update(batches)
            return found[0][0]
        found = [(o.sender, o.link) for o in part.reach((), batches.pop(me, ()))]
        wanted.update(batches)
        questions = [(to, _reach, (context.id, part.id, n), None, -1) for to, n in batches.items()]
        if len(questions) == 1:
            answers = [caller.call(*questions[0], plain=True)]
        else:
            answers = wait_all([caller.start(*question, plain=True) for question in questions])
        for key, name, link in itertools.chain(*answers):
            if (upstream := context.endpoint.peers.live.get(key)) is None:
                raise PeerLostError(f"worker {name!r} is lost, and backward needs it", name)
            found.append((upstream, link))
    return None


def _pass_on_failure(part: Part, future: Future[None]) -> None:
    if future.failure is not None:
        future.failure.mark_seen()
        part.abort(future.failure)


def _run_here(part: Part, retain_graph: bool) -> None:
    try:
        part.run(retain_graph)
    except Exception as error:
        # torch raises a RuntimeError for any failure of backward, and this is one as well.
        if isinstance(error, RuntimeError) or from_signal_handler(error):
            raise
        me = part.context.endpoint.me
        if type(error) is Exception:
            raise RpcError(f"Error on Node {me.peer.rank}: {error}") from error
        raise as_runtime_error(error) from None


def _join(context: Context, pass_id: PassId) -> Part:
    with context.lock:
        if context.closed:
            raise RpcError(f"autograd context {context.id} was closed during backward")
        part = context.parts[pass_id] = _part(context, pass_id) or Part(context, pass_id)
        return part


def _part(context: Context, pass_id: PassId) -> Part | None:
    return cast(Part | None, context.parts.get(pass_id))


def _reach(context_id: int, pass_id: PassId, numbers: list[int]) -> list[tuple[int, str, int]]:
    origins = _join(contexts().get(context_id), pass_id).reach((), numbers)
    return [(origin.sender.key, origin.sender.peer.name, origin.link) for origin in origins]


def _run(context_id: int, leader: int, serial: int, retain_graph: bool, *spread: Any) -> None:
    context, pass_id = contexts().get(context_id), (leader, serial)
    # Without gradients in hand, the part was made by `_reach`, and is gone only if aborted.
    part = _join(context, pass_id) if spread else _part(context, pass_id)
    if part is None:
        return
    try:
        part.reach((), spread[::2])
        part.put(_gather(spread))
        _run_here(part, retain_graph)
    finally:
        context.parts.pop(pass_id, None)


def _put(context_id: int, leader: int, serial: int, *spread: Any) -> None:
    with contextlib.suppress(RpcError):
        if part := _part(contexts().get(context_id), (leader, serial)):
            part.put(_gather(spread))


def _abort(context_id: int, pass_id: PassId) -> None:
    with contextlib.suppress(RpcError):
        if part := contexts().get(context_id).parts.pop(pass_id, None):
            part.abort(RpcError("backward failed on another worker"))


NOTE_HANDLERS: dict[str, Any] = {"autograd.put": _put, "autograd.abort": _abort}
