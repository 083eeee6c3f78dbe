"""The caller's side of a call: pack it, send it, and turn the reply into a value or an error."""

from __future__ import annotations

import itertools
import math
import pickle
import queue
import time
from collections.abc import Callable
from typing import Any

from torchkeel.rpc._backend import Message
from torchkeel.rpc._core import flow, pickling, propagation, wire
from torchkeel.rpc._core.attachments import Attachments, Linker
from torchkeel.rpc._core.clock import FOREVER, log
from torchkeel.rpc._core.endpoint import Endpoint
from torchkeel.rpc._core.failure import Failure
from torchkeel.rpc._core.future import Future, fail_callbacks, run_callbacks
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._core.pending import AsyncCall, Pending, SyncCall
from torchkeel.rpc._core.refcounts import RefCounts
from torchkeel.rpc._core.threads import GIVE_UP, Pool, no_thread, running
from torchkeel.rpc._core.wire import CALL, HEADER, RESULT
from torchkeel.rpc._errors import RpcError, RpcMemoryError, RpcTimeoutError
from torchkeel.rpc._interrupts import from_signal_handler


class _NeverSent(TimeoutError):
    pass


class Caller:
    def __init__(self, endpoint: Endpoint, refcounts: RefCounts) -> None:
        self._endpoint = endpoint
        self._refcounts = refcounts
        self._propagators = propagation.installed()
        self._numbers = itertools.count(1)
        self._pending = Pending(endpoint.clock, self._expired)
        self._callback_pools: dict[int, Pool] = {}
        self.linker_for: Callable[[Contact], Linker | None] = lambda callee: None
        """Distributed autograd's hook: the linker for a call from this thread's context."""
        self.last_call = 0
        self.open: set[int] = set()
        """Calls that await their answer."""
        self.finishing: set[int] = set()
        """Answered calls whose callbacks still run."""
        endpoint.on_loss.append(self.fail)

    def call(
        self,
        callee: Contact,
        func: Any,
        args: Any,
        kwargs: Any,
        timeout: float,
        *,
        plain: bool = False,
        exact: bool = False,
    ) -> Any:
        """A `plain` call stays outside the autograd context. For `exact`, see `Failure.error`."""
        endpoint = self._endpoint
        timeout = (endpoint.rpc_timeout or math.inf) if timeout == -1 else endpoint.seconds(timeout)
        number = self.last_call = next(self._numbers)
        linker = None if plain else self.linker_for(callee)
        if callee.lost or endpoint.closed:
            raise endpoint.gone(callee)
        message = self._pack(callee, number, func, args, kwargs, linker, None)
        try:
            self.open.add(number)
            if callee is endpoint.me:
                reply = self.exchange(callee, message, timeout)
            else:
                callee.watched = True
                reply = endpoint.backend.request(callee.peer, message, timeout)
        except BaseException as error:
            if not isinstance(error, OSError) or from_signal_handler(error):
                endpoint.clock.post((self._withdraw, callee, number, message[0]))
                raise
            if isinstance(error, TimeoutError):
                unsent = type(error) is _NeverSent or self._withdraw(callee, number, message[0])
                raise self._timeout_error(callee, _named(func, args), timeout, unsent) from None
            endpoint.lose(callee.key, str(error))
            raise endpoint.gone(callee) from None
        finally:
            self.open.discard(number)
        callee.silence = 0
        try:
            value, failure = self._unpack(callee, reply, linker)
        except Exception as error:
            if from_signal_handler(error):
                raise
            failure = _unreadable(error, callee)
        if failure is not None:
            raise failure.error(exact=exact)
        return value

    def exchange(self, callee: Contact, message: Message, timeout: float) -> Message:
        """Send a call the way that an asynchronous one goes, and wait for its reply."""
        endpoint, deadline = self._endpoint, time.monotonic() + timeout
        number, call = HEADER.unpack_from(message[0])[3], SyncCall(callee)
        reply = None
        try:
            if not self._await_room(callee, message, deadline):
                raise _NeverSent
            self._pending[number] = call
            if not (callee.lost or endpoint.closed):
                self._send(callee, number, message)
                try:
                    left = min(max(deadline - time.monotonic(), 0), FOREVER)
                    reply = call.reply.get(timeout=left)
                except queue.Empty:
                    if self._pending.pop(number, None):
                        raise TimeoutError from None
                    reply = call.reply.get()
        finally:
            self._pending.pop(number, None)
        if reply is None:
            raise ConnectionError("it is gone")
        return reply

    def start(
        self,
        callee: Contact,
        func: Any,
        args: Any,
        kwargs: Any,
        timeout: float,
        keep_as: Any = None,
        *,
        plain: bool = False,
    ) -> Future[Any]:
        endpoint = self._endpoint
        timeout = (endpoint.rpc_timeout or math.inf) if timeout == -1 else endpoint.seconds(timeout)
        number = self.last_call = next(self._numbers)
        linker = None if plain else self.linker_for(callee)
        message = self._pack(callee, number, func, args, kwargs, linker, keep_as)
        call = AsyncCall(callee, message[0], linker, _named(func, args), timeout)
        call.is_remote = keep_as is not None
        if not self._await_room(callee, message, call.deadline):
            self._fail(number, call, self._timeout_error(callee, call.what, timeout, True))
            return call.future
        try:
            self.open.add(number)
            self._pending.add(number, call)
            if not (callee.lost or endpoint.closed):
                self._send(callee, number, message)
            elif self._pending.pop(number, None):
                self._fail(number, call, endpoint.gone(callee))
        except BaseException:
            endpoint.clock.post((self._forget, callee, number, message[0]))
            raise
        return call.future

    def count_unconfirmed_rrefs(self) -> int:
        calls = (call for call in self._pending.copy().values() if isinstance(call, AsyncCall))
        return sum(call.is_remote and call.callee is not self._endpoint.me for call in calls)

    def _pack(
        self,
        to: Contact,
        number: int,
        func: Any,
        args: Any,
        kwargs: Any,
        linker: Linker | None,
        keep_as: Any,
    ) -> Message:
        payloads = propagation.capture(self._propagators) if self._propagators else None
        attachments, extras = Attachments(to.devices, linker), None
        body = pickling.dumps_call(func, args, kwargs, attachments)
        if attachments.buffers or len(body) > wire.LARGE:
            wire.check_size(body, attachments.buffers)
        references = attachments.references
        if payloads or references or linker or keep_as or to.devices or to.notes:
            loans = self._refcounts.lend(references, to) if references else None
            autograd = linker and linker.describe()
            extras = (payloads, loans, autograd, to.devices_back, to.take_notes(), keep_as)
        me = self._endpoint.me.key
        return wire.pack(CALL, running.depth, me, number, extras, body, attachments)

    def _await_room(self, callee: Contact, message: Message, deadline: float) -> bool:
        if callee.unstarted_bytes < flow.WINDOW:
            return True
        has_room = False
        try:
            has_room = flow.await_room(self._endpoint, callee, message[0][1], deadline)
        finally:
            if not has_room:
                self._endpoint.clock.post((self._send_stub, callee, message[0]))
        return has_room

    def _send(self, callee: Contact, number: int, message: Message) -> None:
        size = wire.size(message) + flow.OVERHEAD
        try:
            callee.unstarted[number] = (message[0][1], size)
            callee.unstarted_bytes += size
            self._endpoint.send(callee, message, self._out_of_memory)
        except BaseException as error:
            callee.unstarted.pop(number, None)
            if not isinstance(error, MemoryError) or from_signal_handler(error):
                raise
            self._out_of_memory(callee, message[0], error)

    def _out_of_memory(self, callee: Contact, first: Any, error: MemoryError) -> None:
        number = HEADER.unpack_from(first)[3]
        reason = f"{self._endpoint.me} is out of memory, and cannot queue the call: {error!r}"
        self._send_stub(callee, first, reason)
        reply = wire.stub(HEADER.pack(RESULT, 0, callee.key, number, 0), reason)
        self._endpoint.clock.post((self.answered, callee, number, reply))

    def _withdraw(self, callee: Contact, number: int, first: Any) -> bool:
        """Returns whether the call was still unsent, and so will never run."""
        endpoint = self._endpoint
        if callee is endpoint.me or not endpoint.backend.withdraw(callee.peer, first):
            return False
        callee.unstarted.pop(number, None)
        self._send_stub(callee, first)
        return True

    def _send_stub(self, callee: Contact, first: Any, reason: str = wire.WITHDRAWN) -> None:
        if HEADER.unpack_from(first)[4]:
            self._endpoint.send_soon(callee, wire.stub(first, reason))

    def _forget(self, callee: Contact, number: int, first: Any) -> None:
        self._withdraw(callee, number, first)
        self._pending.pop(number, None)
        self.open.discard(number)

    def _timeout_error(
        self, callee: Contact, what: object, timeout: float, unsent: bool
    ) -> RpcTimeoutError:
        name = what if isinstance(what, str) else getattr(what, "__qualname__", type(what).__name__)
        if unsent:
            name += " was never sent, and will not run, since that worker was not taking calls"
        return self._endpoint.timeout_error(callee, name, timeout)

    def _expired(self, number: int, call: AsyncCall) -> None:
        unsent = self._withdraw(call.callee, number, call.first)
        error = self._timeout_error(call.callee, call.what, call.timeout, unsent)
        self._endpoint.control_pool.submit(self._fail, number, call, error)

    def answered(self, callee: Contact, number: int, message: Message) -> None:
        callee.unstarted.pop(number, None)
        call = self._pending.pop(number, None)
        if isinstance(call, SyncCall):
            call.reply.put(message)
        elif call is not None:
            self._endpoint.control_pool.submit(self._complete, number, call, message)
        elif HEADER.unpack_from(message[0])[4]:  # Nobody wants it, but its RRefs must be dropped.
            self._endpoint.control_pool.submit(
                self._unpack, callee, wire.stub(message[0], ""), None
            )

    def fail(self, callee: Contact | None) -> None:
        """End the calls to this worker, or to all."""
        endpoint = self._endpoint
        for number, call in self._pending.copy().items():
            if callee in (None, call.callee) and self._pending.pop(number, None) is call:
                if isinstance(call, SyncCall):
                    call.reply.put(None)
                else:
                    self._fail(number, call, endpoint.gone(call.callee))

    def _unpack(
        self, callee: Contact, message: Message, linker: Linker | None
    ) -> tuple[Any, Failure | None]:
        view = memoryview(message[0])
        kind, _, _, _, extra = HEADER.unpack_from(view)
        start, attachments = HEADER.size + extra, None
        if extra or linker:
            attachments = Attachments(None, linker)
            if extra:
                loans = pickle.loads(view[HEADER.size : start])
                attachments.references = self._refcounts.borrow(loans, callee)
        if kind == RESULT:
            return pickling.loads_items(view[start:], message[1:], attachments)[0], None
        if kind == wire.ERROR:
            return None, Failure.unpack(view[start:])
        return None, Failure(RpcMemoryError(str(view[start:], "utf-8")))

    def _complete(self, number: int, call: AsyncCall, message: Message) -> None:
        try:
            value, failure = self._unpack(call.callee, message, call.linker)
        except BaseException as error:
            value, failure = None, _unreadable(error, call.callee)
        if failure is not None:
            failure.warn_if_unseen(f"an asynchronous call to {call.callee}")
        self._settle(number, call, value, failure)

    def _fail(self, number: int, call: AsyncCall, error: Exception) -> None:
        failure = Failure(error)
        if isinstance(error, TimeoutError):  # A lost peer has had its warning.
            failure.warn_if_unseen("an asynchronous call")
        self._settle(number, call, None, failure)

    def _settle(self, number: int, call: AsyncCall, value: Any, failure: Failure | None) -> None:
        callbacks = None
        try:
            self.finishing.add(number)
            self.open.discard(number)
            callbacks = call.future.mark(value, failure)
        finally:
            if not callbacks:
                self.finishing.discard(number)
        if callbacks:
            # A callback may wait for a call whose own callback must then run, so they nest too.
            depth = call.first[1]
            if (pool := self._callback_pools.get(depth)) is None:
                size = self._endpoint.options.num_worker_threads
                pool = self._endpoint.pool(size, depth + 1, self._starved)
                pool = self._callback_pools.setdefault(depth, pool)
            pool.submit(self._run_callbacks, number, call.future, callbacks)

    def _run_callbacks(self, number: int, future: Future[Any], callbacks: Any) -> None:
        try:
            run_callbacks(future, callbacks)
        finally:
            self.finishing.discard(number)

    def _starved(self, pool: Pool, cause: Exception, seconds: float) -> None:
        if seconds > GIVE_UP:
            error = RpcError(no_thread(self._endpoint.me, "a future's callback", cause))
            log.warning("%s", error)
            for _, (number, _, callbacks) in pool.take_tasks():
                fail_callbacks(callbacks, Failure(error))
                self.finishing.discard(number)


def _unreadable(error: BaseException, callee: Contact) -> Failure:
    return Failure.caught(error, f"unpickling the answer of {callee}")


def _named(func: Any, args: Any) -> object:
    """What to name in an error. It must not keep the arguments alive."""
    describe = getattr(func, "_describe_rpc", None) if type(func) is type(_named) else None
    return func if describe is None else describe(args)
