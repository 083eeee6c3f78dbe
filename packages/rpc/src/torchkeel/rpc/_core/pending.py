"""Calls that await an answer, and their deadlines. Whoever pops one completes it."""

from __future__ import annotations

import math
import queue
import time
from collections.abc import Callable
from typing import Any

from torchkeel.rpc._backend import Message
from torchkeel.rpc._core.attachments import Linker
from torchkeel.rpc._core.clock import Clock
from torchkeel.rpc._core.future import Future
from torchkeel.rpc._core.peers import Contact


class AsyncCall:
    __slots__ = ("callee", "deadline", "first", "future", "is_remote", "linker", "timeout", "what")

    def __init__(
        self, callee: Contact, first: Any, linker: Linker | None, what: object, timeout: float
    ) -> None:
        self.callee = callee
        self.first = first
        """The first part of its message."""
        self.linker = linker
        self.what = what
        self.is_remote = False
        """Whether it makes the value of an RRef."""
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout
        self.future: Future[Any] = Future()


class SyncCall:
    """Its thread unpickles its own reply, or gets None if none will come."""

    __slots__ = ("callee", "reply")

    def __init__(self, callee: Contact) -> None:
        self.callee = callee
        self.reply: queue.SimpleQueue[Message | None] = queue.SimpleQueue()


class Pending(dict[int, AsyncCall | SyncCall]):
    """One alarm serves the earliest deadline: one for each call would outlive it by a minute."""

    def __init__(self, clock: Clock, expired: Callable[[int, AsyncCall], None]) -> None:
        self._clock = clock
        self._expired = expired
        self._alarm = math.inf

    def add(self, number: int, call: AsyncCall) -> None:
        self[number] = call
        if call.deadline < self._alarm:
            self._clock.post((self._set_alarm, call.deadline))

    def _set_alarm(self, deadline: float) -> None:
        if deadline < self._alarm:
            # An alarm that an earlier one replaces stays in the clock, so none is far off.
            self._alarm = min(deadline, time.monotonic() + 1)
            self._clock.after(max(self._alarm - time.monotonic(), 0.002), self._ring, self._alarm)

    def _ring(self, alarm: float) -> None:
        if alarm != self._alarm:
            return
        self._alarm = earliest = math.inf
        now = time.monotonic()
        for number, call in self.copy().items():
            if isinstance(call, AsyncCall):
                if call.deadline > now:
                    earliest = min(earliest, call.deadline)
                elif self.pop(number, None) is call:
                    self._expired(number, call)
        self._set_alarm(earliest)
