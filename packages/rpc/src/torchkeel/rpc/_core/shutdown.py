"""Graceful shutdown.

In a fixed group, the lowest live rank leads. It asks everyone for the number of their last call,
and each answers once it is in `shutdown` and awaits nothing. Two equal rounds prove that there was
a moment without any call in flight. A function whose call has timed out may still be running then,
so the rounds go on while any worker says that it is busy. If the leader dies, the next takes over.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from torchkeel.rpc._core import wire
from torchkeel.rpc._core.callee import Callee
from torchkeel.rpc._core.caller import Caller
from torchkeel.rpc._core.clock import FOREVER
from torchkeel.rpc._core.endpoint import Endpoint
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._errors import RpcTimeoutError

MIN_PATIENCE = 30.0


class Shutdown:
    def __init__(self, endpoint: Endpoint, caller: Caller, callee: Callee) -> None:
        self._endpoint = endpoint
        self._caller = caller
        self._callee = callee
        self._changed = endpoint.peers.changed
        self._questions: list[tuple[int, bool]] = []
        self._answers: dict[int, tuple[int, bool]] = {}
        self._over = False
        self._timeout = self._deadline = self._patience = math.inf
        self._quiet_since = 0.0
        endpoint.note_handlers |= {
            "shutdown.ask": self._asked,
            "shutdown.answer": self._answered,
            "shutdown.end": self._ended,
        }

    def run(self, timeout: float, dynamic: bool) -> None:
        endpoint = self._endpoint
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        if timeout == math.inf:
            self._patience = max(endpoint.rpc_timeout, MIN_PATIENCE)
        self._quiet_since = time.monotonic()
        if dynamic:
            self._leave()
            return
        while not (self._over or endpoint.closed):
            leader = endpoint.peers.members()[0]
            if leader is endpoint.me:
                self._lead()
            else:
                self._follow(leader)

    def _leave(self) -> None:
        endpoint = self._endpoint
        self._await_own_calls()
        # Peers may keep calling, so only what has begun by now is waited for.
        begun = self._callee.incoming.copy()
        limit = min(self._deadline, time.monotonic() + self._patience)
        while begun & self._callee.incoming and time.monotonic() < limit and not endpoint.closed:
            time.sleep(0.005)
        self._await_own_calls()
        endpoint.expects_losses = True
        for contact in self._others():
            endpoint.signal(contact, wire.GOODBYE)

    def _lead(self) -> None:
        endpoint, quiet, pause = self._endpoint, False, 0.001
        before: dict[int, tuple[int, bool]] = {}
        while not endpoint.closed:
            others = self._others()
            self._answers = answers = {endpoint.me.key: self._state(quiet)}
            for contact in others:
                endpoint.notify(contact, "shutdown.ask", endpoint.me.key, quiet)

            def missing(others: list[Contact] = others) -> list[Contact]:
                return [c for c in others if not c.lost and c.key not in self._answers]

            self._wait(missing)
            quiet = answers == before
            busy = [key for key, (_, is_busy) in answers.items() if is_busy]
            if quiet and not busy:
                break
            if quiet:
                if time.monotonic() > self._deadline:
                    workers = (c for c in endpoint.peers.members() if c.key in busy)
                    raise self._late(f"a function to end on {', '.join(map(str, workers))}")
                time.sleep(pause := min(pause * 1.5, 0.2))
            before = answers
        self._over = endpoint.expects_losses = True
        for contact in self._others():
            endpoint.notify(contact, "shutdown.end")

    def _follow(self, leader: Contact) -> None:
        endpoint = self._endpoint
        endpoint.watch(leader)
        if time.monotonic() > self._deadline:
            raise self._late(f"a function to end, or for {leader}")
        self._wait(lambda: [] if self._questions or leader.lost else [leader])
        while self._questions and not self._over:
            key, quiet = self._questions.pop()
            state = self._state(quiet)
            endpoint.expects_losses = True
            if asker := endpoint.peers.live.get(key):
                endpoint.notify(asker, "shutdown.answer", endpoint.me.key, *state)

    def _state(self, quiet: bool) -> tuple[int, bool]:
        """Patience runs out only while the group is `quiet`: nobody awaits what still runs here."""
        self._await_own_calls()
        if not quiet:
            self._quiet_since = time.monotonic()
        is_patient = time.monotonic() < self._quiet_since + self._patience
        if not is_patient:
            self._patience = 0
        busy = is_patient and bool(self._callee.running())
        return self._caller.last_call, busy

    def _others(self) -> list[Contact]:
        endpoint = self._endpoint
        return [contact for contact in endpoint.peers.members() if contact is not endpoint.me]

    def _wait(self, missing: Callable[[], list[Contact]]) -> None:
        with self._changed:
            left = min(self._deadline - time.monotonic(), FOREVER)
            if not self._changed.wait_for(
                lambda: self._over or self._endpoint.closed or not missing(), left
            ):
                raise self._late(", ".join(map(str, missing())))

    def _await_own_calls(self) -> None:
        """Callbacks may start more calls, so they are waited for too, but not for ever."""
        caller, limit = self._caller, time.monotonic() + self._patience
        while not self._endpoint.closed:
            now = time.monotonic()
            if caller.open:
                limit = now + self._patience
            elif not caller.finishing and not caller.open:
                return
            elif now > limit:
                self._patience = 0
                return
            if now > self._deadline:
                raise self._late("the answers to its own calls, or their callbacks")
            time.sleep(0.005)

    def _late(self, what: str) -> RpcTimeoutError:
        return RpcTimeoutError(
            f"{self._endpoint.me}: shutdown waited {self._timeout:g} s for {what}; "
            "this worker has now stopped alone"
        )

    def _asked(self, asker: int, quiet: bool) -> None:
        with self._changed:
            self._questions.append((asker, quiet))
            self._changed.notify_all()

    def _answered(self, key: int, last_call: int, busy: bool) -> None:
        with self._changed:
            self._answers[key] = (last_call, busy)
            self._changed.notify_all()

    def _ended(self) -> None:
        with self._changed:
            self._over = True
            self._changed.notify_all()
