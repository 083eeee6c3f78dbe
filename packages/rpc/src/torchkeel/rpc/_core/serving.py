"""The callee's side of a call."""

from __future__ import annotations

import contextvars
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from torchkeel.rpc import _upstream
from torchkeel.rpc._backend import Message
from torchkeel.rpc._core import pickling, propagation, rref
from torchkeel.rpc._core.async_execution import is_async
from torchkeel.rpc._core.attachments import Attachments
from torchkeel.rpc._core.failure import Failure
from torchkeel.rpc._core.future import Future
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._core.refcounts import Owned
from torchkeel.rpc._core.wire import ERROR, HEADER, pack_result
from torchkeel.rpc._errors import RpcError

if TYPE_CHECKING:
    from torchkeel.rpc._core.agent import Agent

_SPECIAL = (rref.Later, rref.Unready, Failure)


class IncomingCall:
    """One call, from its arrival to its answer."""

    _owned: Owned | None = None
    _linker: Any = None
    _payloads: dict[str, bytes] | None = None
    _devices: Any = None
    _grad = True

    def __init__(
        self, agent: Agent, caller: Contact, number: int, reply: Callable[[Message], None] | None
    ) -> None:
        self._agent = agent
        self._caller = caller
        self._number = number
        self._reply = reply
        agent.serving.add(self)

    def run(self, message: Message, extra: int) -> None:
        if not self._agent.ready:
            self._agent.await_start()
        view, start = memoryview(message[0]), HEADER.size + extra
        attachments = self._take_extras(view[HEADER.size : start]) if extra else None
        self._invoke(None, view[start:], message[1:], attachments)

    def _take_extras(self, data: memoryview) -> Attachments:
        agent = self._agent
        self._payloads, loans, autograd, self._devices, notes, keep_as = pickle.loads(data)
        for note in notes:
            agent.run_note(note)
        if keep_as is not None:
            value_id, hold = keep_as
            self._owned = agent.refcounts.owned(value_id, arrived=True)
            if hold is not None:
                agent.refcounts.apply([(value_id, (self._caller.key, hold, 0), 1)])
        if autograd is not None:
            self._linker, self._grad = agent.training.enter(self._caller, autograd)
        attachments = Attachments(None, self._linker)
        if loans:
            attachments.references = rref.borrow(agent, loans, self._caller)
        return attachments

    def _invoke(self, call: Any, *packed: Any) -> None:
        propagators = self._agent.propagators
        entered = propagation.enter(propagators, self._payloads) if propagators else None
        # Grad mode belongs to the thread, and an earlier function may have changed it.
        if torch.is_grad_enabled() is not self._grad:
            torch.set_grad_enabled(self._grad)
        try:
            func, args, kwargs = call = call or pickling.loads(*packed)
            result = func(*args, **kwargs) if kwargs else func(*args)
            if is_async(func):
                result = rref.Later(result)
        except BaseException as error:
            result = self._caught(error)
            if entered:
                propagation.leave(entered, error)
            error.__traceback__ = None  # Whoever keeps the error must not keep our arguments.
        else:
            if entered:
                propagation.leave(entered, None)
        if type(result) not in _SPECIAL:
            self._answer(result, None)
        elif isinstance(result, Failure):
            self._answer(None, result)
        elif isinstance(result, rref.Unready):
            result.future.add_done_callback(lambda _: self._resume(self._invoke, call))
        elif _upstream.is_future(result.future):
            context = contextvars.copy_context()
            result.future.add_done_callback(lambda done: context.run(self._answer_with, done))
        else:
            wrong = RpcError(
                "Functions decorated with @rpc.async_function must return a torch.futures.Future "
                f"object, found {type(result.future).__name__}"
            )
            self._answer(None, self._caught(wrong))

    def _resume(self, *task: Any) -> None:
        self._agent.calls.submit(contextvars.copy_context().run, *task)

    def _answer_with(self, future: Any) -> None:
        if isinstance(future, Future) and future.failure is not None and future.failure.origin:
            self._answer(None, future.failure)
            return
        try:
            value = future.wait()
        except BaseException as error:
            self._answer(None, self._caught(error))
            error.__traceback__ = None  # torch's future keeps the error, and would keep us.
        else:
            self._answer(value, None)

    def _caught(self, error: BaseException) -> Failure:
        return Failure.caught(error, f"on {self._agent.me}")

    def _answer(self, value: Any, failure: Failure | None) -> None:
        agent, caller = self._agent, self._caller
        try:
            if self._owned is not None:
                if failure is not None:
                    failure.unseen = f"a remote() call by {caller}"
                agent.refcounts.fill(self._owned, value, failure)
                value = failure = self._owned = None
            if failure is None:
                try:
                    message = pack_result(
                        agent, caller, self._number, value, self._devices, self._linker
                    )
                except BaseException as error:
                    failure = self._caught(error)
            if failure is not None:
                message = [HEADER.pack(ERROR, agent.me.key, self._number, 0) + failure.pack()]
            if self._reply is None:
                agent.send(caller, message)
            else:
                self._reply(message)
        finally:
            agent.serving.discard(self)
