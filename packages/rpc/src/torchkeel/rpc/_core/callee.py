"""The callee's side of a call: queue it, run it, and answer."""

from __future__ import annotations

import contextvars
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from torchkeel.rpc import _upstream
from torchkeel.rpc._backend import Message
from torchkeel.rpc._core import flow, pickling, propagation, wire
from torchkeel.rpc._core.async_execution import Later, Unready, is_async
from torchkeel.rpc._core.attachments import Attachments, Linker
from torchkeel.rpc._core.endpoint import Endpoint
from torchkeel.rpc._core.failure import Failure, as_runtime_error
from torchkeel.rpc._core.future import Future
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._core.refcounts import Owned, RefCounts
from torchkeel.rpc._core.threads import DEPTHS, GIVE_UP, STALL, Pool, no_thread, running
from torchkeel.rpc._core.wire import ERROR, HEADER, RESULT
from torchkeel.rpc._errors import RpcError, RpcMemoryError, RpcTimeoutError
from torchkeel.rpc._interrupts import on_main_thread

Reply = Callable[[Message], None]
_SPECIAL = (Later, Unready, Failure)


class IncomingCall:
    """One call, from its arrival to its answer."""

    has_started = False
    is_running = True
    """Whether it has, or is queued for, a thread."""
    func: Any = None
    owned: Owned | None = None
    linker: Linker | None = None
    payloads: dict[str, bytes] | None = None
    devices: Any = None
    grad = True

    def __init__(self, caller: Contact, depth: int, number: int, reply: Reply | None) -> None:
        self.caller = caller
        self.depth = depth
        self.number = number
        self.reply = reply

    def __str__(self) -> str:
        name = getattr(self.func, "__qualname__", "a function")
        return f"{name}, called by {self.caller}"


class Callee:
    def __init__(self, endpoint: Endpoint, refcounts: RefCounts) -> None:
        self._endpoint = endpoint
        self._refcounts = refcounts
        self._propagators = propagation.installed()
        self._pools: dict[int, Pool] = {}
        self._accounts: dict[Contact, flow.CallerAccount] = {}
        self._is_open = False
        self._opened = threading.Event()
        self._warned_at = 0.0
        self.incoming: set[IncomingCall] = set()
        self.enter_autograd: Callable[[Contact, Any], tuple[Linker, bool]]
        """Distributed autograd's hook: join a context. Returns a linker and the grad mode."""
        endpoint.on_loss.append(self._forget)

    def open(self) -> None:
        """Calls that come before this wait for it."""
        self._is_open = True
        self._opened.set()

    def running(self) -> list[IncomingCall]:
        return [call for call in self.incoming.copy() if call.is_running]

    def enqueue(self, caller: Contact, depth: int, number: int, message: Message) -> None:
        self.incoming.add(call := IncomingCall(caller, depth, number, None))
        self._pool(depth).submit(self._start, call, message)

    def serve(self, caller: Contact, depth: int, number: int, message: Message, to: Reply) -> None:
        """Run a call on this thread, which is the backend's."""
        self.incoming.add(call := IncomingCall(caller, depth, number, to))
        running.depth = (depth + 1) % DEPTHS
        self._endpoint.context.copy().run(self._run, call, message)

    def _pool(self, depth: int) -> Pool:
        if (pool := self._pools.get(depth)) is None:
            size = self._endpoint.options.num_worker_threads
            pool = self._pools.setdefault(
                depth, self._endpoint.pool(size, depth + 1, self._starved)
            )
        return pool

    def _account(self, caller: Contact) -> flow.CallerAccount:
        return self._accounts.get(caller) or self._accounts.setdefault(
            caller, flow.CallerAccount(self._endpoint, caller)
        )

    def _forget(self, caller: Contact) -> None:
        self._accounts.pop(caller, None)

    def _start(self, call: IncomingCall, message: Message) -> None:
        account = self._account(call.caller)
        if account.is_congested and account.hold(
            lambda: self._pool(call.depth).submit(self._start, call, message)
        ):
            return
        call.has_started = True
        account.started(wire.size(message), self._unanswered)
        self._run(call, message)

    def _unanswered(self, caller: Contact) -> list[int]:
        return [c.number for c in self.incoming.copy() if c.has_started and c.caller is caller]

    def _run(self, call: IncomingCall, message: Message) -> None:
        if not self._is_open:
            self._opened.wait()
        view = memoryview(message[0])
        kind, _, _, _, extra = HEADER.unpack_from(view)
        start = HEADER.size + extra
        attachments = self._take_extras(call, view[HEADER.size : start]) if extra else None
        if kind == wire.CALL:
            self._invoke(call, None, view[start:], message[1:], attachments)
            return
        reason = str(view[start:], "utf-8")
        error = RpcTimeoutError(reason) if reason == wire.WITHDRAWN else RpcMemoryError(reason)
        self._answer(call, None, Failure(error))

    def _take_extras(self, call: IncomingCall, data: memoryview) -> Attachments:
        call.payloads, loans, autograd, call.devices, notes, keep_as = pickle.loads(data)
        for note in notes:
            self._endpoint.run_note(note)
        if keep_as is not None:
            value_id, hold = keep_as
            call.owned = self._refcounts.owned(value_id, arrived=True)
            call.owned.has_thread = True
            if hold != -1:
                self._refcounts.apply([(value_id, (call.caller.key, hold, 0), 1)])
        if autograd is not None:
            call.linker, call.grad = self.enter_autograd(call.caller, autograd)
        attachments = Attachments(None, call.linker)
        if loans:
            attachments.references = self._refcounts.borrow(loans, call.caller)
        return attachments

    def _invoke(self, call: IncomingCall, loaded: Any, *packed: Any) -> None:
        propagators = self._propagators
        entered = propagation.enter(propagators, call.payloads) if propagators else None
        # Grad mode belongs to the thread, and an earlier function may have changed it.
        if torch.is_grad_enabled() is not call.grad:
            torch.set_grad_enabled(call.grad)
        try:
            func, args, kwargs = loaded = loaded or pickling.loads_call(*packed)
            call.func = func
            result = func(*args, **kwargs) if kwargs else func(*args)
            if is_async(func):
                result = Later(result)
        except BaseException as error:
            result = self._caught(error)
            if entered:
                propagation.leave(entered, error)
            error.__traceback__ = None  # Whoever keeps the error must not keep our arguments.
        else:
            if entered:
                propagation.leave(entered, None)
        if type(result) not in _SPECIAL:
            self._answer(call, result, None)
        elif isinstance(result, Failure):
            self._answer(call, None, result)
        else:
            self._answer_later(call, loaded, result)

    def _answer_later(self, call: IncomingCall, loaded: Any, result: Later | Unready) -> None:
        context, future = contextvars.copy_context(), result.future
        call.is_running = False
        if call.owned is not None:
            call.owned.has_thread = False
        if isinstance(result, Unready):
            pool = self._pool(call.depth)
            future.add_done_callback(lambda _: pool.submit(self._resume, call, context, loaded))
        elif _upstream.is_future(future):
            future.add_done_callback(lambda done: context.run(self._answer_with, call, done))
        else:
            wrong = RpcError(
                "Functions decorated with @rpc.async_function must return a torch.futures.Future "
                f"object, found {type(future).__name__}"
            )
            self._answer(call, None, self._caught(wrong))

    def _resume(self, call: IncomingCall, context: contextvars.Context, loaded: Any) -> None:
        call.is_running = True
        context.run(self._invoke, call, loaded)

    def _answer_with(self, call: IncomingCall, future: Any) -> None:
        if isinstance(future, Future) and future.failure is not None and future.failure.origin:
            self._answer(call, None, future.failure)
            return
        try:
            value = future.wait()
        except BaseException as error:
            self._answer(call, None, self._caught(error))
            error.__traceback__ = None  # torch's future keeps the error, and would keep us.
        else:
            self._answer(call, value, None)

    def _caught(self, error: BaseException) -> Failure:
        return Failure.caught(error, f"on {self._endpoint.me}")

    def _answer(self, call: IncomingCall, value: Any, failure: Failure | None) -> None:
        try:
            if call.owned is not None:
                if failure is not None:
                    failure.warn_if_unseen(f"a remote() call by {call.caller}")
                self._refcounts.fill(call.owned, value, failure)
                value = failure = call.owned = None
            if failure is None:
                try:
                    message = self._pack_result(call, value)
                except Exception as error:
                    failure = self._caught(as_runtime_error(error))
                except BaseException as error:
                    failure = self._caught(error)
            if failure is not None:
                header = HEADER.pack(ERROR, 0, self._endpoint.me.key, call.number, 0)
                message = [header + failure.pack()]
            try:
                self._send(call, message)
            except MemoryError as error:
                self._out_of_memory(call, message[0], error)
        finally:
            self.incoming.discard(call)

    def _pack_result(self, call: IncomingCall, value: Any) -> Message:
        attachments = Attachments(call.devices, call.linker)
        body = pickling.dumps_items((value,), attachments)
        if attachments.buffers or len(body) > wire.LARGE:
            wire.check_size(body, attachments.buffers)
        references = attachments.references
        loans = self._refcounts.lend(references, call.caller) if references else None
        return wire.pack(RESULT, 0, self._endpoint.me.key, call.number, loans, body, attachments)

    def _send(self, call: IncomingCall, message: Message) -> None:
        if call.reply is not None and on_main_thread():  # It has completed the function's future.
            self._endpoint.control_pool.submit(call.reply, list(map(bytes, message)))
        elif call.reply is not None:
            call.reply(message)
        else:
            self._endpoint.send(
                call.caller, message, lambda _, *why: self._out_of_memory(call, *why)
            )
            self._account(call.caller).replied(wire.size(message))

    def _out_of_memory(self, call: IncomingCall, first: Any, error: MemoryError) -> None:
        reason = f"{self._endpoint.me} is out of memory, and cannot queue its answer: {error!r}"
        self._send(call, wire.stub(first, reason))

    def _starved(self, pool: Pool, cause: Exception, seconds: float) -> None:
        """A thread that we have may soon be free, unless it waits for this very call."""
        endpoint, reason = self._endpoint, no_thread(self._endpoint.me, "the call", cause)
        is_nested = pool.depth != 1
        if seconds > (2 * STALL if is_nested else GIVE_UP):
            for task, args in pool.take_tasks():
                endpoint.context.copy().run(self._refuse, task == self._start, reason, *args)
        elif seconds > STALL / 10 and time.monotonic() > self._warned_at + STALL:
            self._warned_at = time.monotonic()
            for caller in {args[0].caller for _, args in pool.tasks.copy()}:
                endpoint.signal(caller, wire.SHORTAGE, 0, reason.encode())

    def _refuse(self, is_packed: bool, reason: str, call: IncomingCall, *rest: Any) -> None:
        if is_packed and (extra := HEADER.unpack_from(first := rest[0][0])[4]):
            self._take_extras(call, memoryview(first)[HEADER.size : HEADER.size + extra])
        self._answer(call, None, Failure(RpcError(reason)))
