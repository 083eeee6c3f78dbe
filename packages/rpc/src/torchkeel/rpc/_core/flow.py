"""Bounds on what is queued for a peer, at both ends and on every backend.

A caller may have `WINDOW` bytes of calls that the callee has not started, and then waits. It learns
that one has started from its reply, or from a message that the callee sends for every quarter of
the window. Each depth of nesting has a window of its own, for the reason given in `threads`.

Replies cannot wait in the same way, since they are already in memory. Instead, while a window of
them is queued for a caller, its further calls are not started.
"""

from __future__ import annotations

import collections
import pickle
import threading
import time
from collections.abc import Callable, Iterable

from torchkeel.rpc._core import wire
from torchkeel.rpc._core.endpoint import Endpoint
from torchkeel.rpc._core.peers import Contact

WINDOW = 64 << 20
OVERHEAD = 2048
"""What a queued call costs besides its bytes."""


def await_room(endpoint: Endpoint, callee: Contact, depth: int, deadline: float) -> bool:
    """Returns False if the time ran out. Counting anew leaves an interrupt no total to spoil."""
    pause = 0.0005
    while not (callee.lost or endpoint.closed):
        unstarted = list(callee.unstarted.values())
        callee.unstarted_bytes = sum(size for _, size in unstarted)
        # With less room than this, it would soon have to count again.
        if sum(size for its_depth, size in unstarted if its_depth == depth) < WINDOW * 3 // 4:
            break
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(pause + len(unstarted) * 1e-6, left))
        pause = min(pause * 1.5, 0.05)
    return True


def note_started(callee: Contact, body: bytes) -> None:
    for number in pickle.loads(body):
        callee.unstarted.pop(number, None)


class CallerAccount:
    """The callee's account of one caller."""

    def __init__(self, endpoint: Endpoint, caller: Contact) -> None:
        self._endpoint = endpoint
        self._caller = caller
        self._lock = threading.Lock()
        self._started = self._replied = 0
        self._held: collections.deque[Callable[[], None]] = collections.deque()
        self.is_congested = False

    def started(self, size: int, unanswered: Callable[[Contact], Iterable[int]]) -> None:
        with self._lock:
            self._started += size + OVERHEAD
            if self._started < WINDOW // 4:
                return
            self._started = 0
        numbers = pickle.dumps(list(unanswered(self._caller)))
        self._endpoint.signal(self._caller, wire.STARTED, 0, numbers)

    def replied(self, size: int) -> None:
        self._replied += size
        if self._replied > WINDOW // 64:
            self._replied = 0
            if not self.is_congested and self._is_full():
                self.is_congested = True
                self._endpoint.clock.after(0.005, self._check)

    def hold(self, resume: Callable[[], None]) -> bool:
        """Returns whether the call must wait. If so, `resume` is called when it may start."""
        with self._lock:
            if self.is_congested:
                self._held.append(resume)
            return self.is_congested

    def _is_full(self) -> bool:
        endpoint, caller = self._endpoint, self._caller
        if caller is endpoint.me or caller.lost or endpoint.closed:
            return False
        return endpoint.backend.backlog(caller.peer) > WINDOW

    def _check(self) -> None:
        if self._is_full():
            self._endpoint.clock.after(0.005, self._check)
            return
        with self._lock:
            self.is_congested = False
        while self._held and not self.is_congested:
            self._held.popleft()()
