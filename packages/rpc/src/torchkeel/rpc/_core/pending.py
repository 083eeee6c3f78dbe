"""Calls that await an answer. Whoever pops one from the table completes it, so just one does."""

from __future__ import annotations

import math
import threading
import time
from typing import TYPE_CHECKING, Any

from torchkeel.rpc._backend import Message
from torchkeel.rpc._core import wire
from torchkeel.rpc._core.failure import Failure
from torchkeel.rpc._core.future import Future
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._core.threads import wait_for_peer

if TYPE_CHECKING:
    from torchkeel.rpc._core.agent import Agent


class Waiting:
    """An asynchronous call."""

    __slots__ = ("callee", "deadline", "future", "linker", "timeout", "what")

    def __init__(
        self, callee: Contact, future: Future[Any], linker: Any, what: object, timeout: float
    ) -> None:
        self.callee = callee
        self.future = future
        self.linker = linker
        self.what = what
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout


class _Blocked:
    """A thread that unpickles its own reply."""

    __slots__ = ("callee", "lock", "reply")
    deadline = math.inf

    def __init__(self, callee: Contact) -> None:
        self.callee = callee
        self.reply: Message | None = None
        self.lock = threading.Lock()
        self.lock.acquire()


class Pending:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._table: dict[int, Waiting | _Blocked] = {}
        self.open: set[int] = set()
        """Calls that a graceful shutdown waits for."""
        self.finishing: set[int] = set()
        """Answered calls whose callbacks still run."""
        # One alarm for the earliest deadline: one for each call would outlive it by a minute.
        self._alarm = math.inf
        self._alarm_lock = threading.Lock()

    def add(self, number: int, waiting: Waiting) -> None:
        self.open.add(number)
        self._table[number] = waiting
        if waiting.callee.lost or self._agent.closed:
            if self._table.pop(number, None):
                self._fail(number, waiting, self._agent.gone(waiting.callee))
        elif waiting.deadline < self._alarm:
            self._set_alarm(waiting.deadline)

    def block(self, number: int, callee: Contact, message: Message, timeout: float) -> Message:
        blocked = self._table[number] = _Blocked(callee)
        try:
            if not (callee.lost or self._agent.closed):
                self._agent.send(callee, message)
                if not wait_for_peer(blocked.lock, timeout):
                    if self._table.pop(number, None):
                        raise TimeoutError
                    blocked.lock.acquire()
        finally:
            self._table.pop(number, None)
        if blocked.reply is None:
            raise ConnectionError("it is gone")
        return blocked.reply

    def answered(self, sender: Contact, number: int, message: Message) -> None:
        entry = self._table.pop(number, None)
        if isinstance(entry, _Blocked):
            entry.reply = message
            entry.lock.release()
        else:
            self._agent.control_pool.submit(self._complete, sender, number, entry, message)

    def fail(self, callee: Contact | None) -> None:
        """End the calls to this worker, or to all."""
        for number, entry in self._table.copy().items():
            if callee in (None, entry.callee) and self._table.pop(number, None) is entry:
                if isinstance(entry, _Blocked):
                    entry.lock.release()
                else:
                    error = self._agent.gone(entry.callee)
                    self._agent.control_pool.submit(self._fail, number, entry, error)

    def _complete(
        self, sender: Contact, number: int, entry: Waiting | None, message: Message
    ) -> None:
        if entry is None:
            wire.unpack_reply(self._agent, sender, message, None, wanted=False)
            return
        try:
            value, failure = wire.unpack_reply(self._agent, sender, message, entry.linker)
        except BaseException as error:
            value, failure = None, Failure.caught(error, f"unpickling the answer of {sender}")
        if failure is not None:
            failure.unseen = f"an asynchronous call to {sender}"
        self._settle(number, entry, value, failure)

    def _fail(self, number: int, entry: Waiting, error: Exception) -> None:
        failure = Failure(error)
        if isinstance(error, TimeoutError):  # A lost peer has had its warning.
            failure.unseen = "an asynchronous call"
        self._settle(number, entry, None, failure)

    def _settle(self, number: int, entry: Waiting, value: Any, failure: Failure | None) -> None:
        self.finishing.add(number)
        self.open.discard(number)
        try:
            entry.future.settle(value, failure)
        finally:
            self.finishing.discard(number)

    def _set_alarm(self, deadline: float) -> None:
        with self._alarm_lock:
            if deadline < self._alarm:
                # An alarm that an earlier one replaces stays in the clock, so none is far off.
                deadline = min(deadline, time.monotonic() + 1)
                self._alarm = deadline
                delay = max(deadline - time.monotonic(), 0.002)
                self._agent.clock.after(delay, lambda: self._ring(deadline))

    def _ring(self, alarm: float) -> None:
        with self._alarm_lock:
            if alarm != self._alarm:
                return
            self._alarm = math.inf
        now, earliest = time.monotonic(), math.inf
        for number, entry in self._table.copy().items():
            if entry.deadline > now:
                earliest = min(earliest, entry.deadline)
            elif isinstance(entry, Waiting) and self._table.pop(number, None) is entry:
                error = self._agent.timeout_error(entry.callee, entry.what, entry.timeout)
                self._agent.control_pool.submit(self._fail, number, entry, error)
        self._set_alarm(earliest)
