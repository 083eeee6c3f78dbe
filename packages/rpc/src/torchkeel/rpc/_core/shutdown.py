"""Graceful shutdown.

In a fixed group, the lowest live rank leads. It asks everyone for the number of their last call,
and each answers once it is in `shutdown` and awaits nothing. Two equal rounds prove that there was
a moment without any call in flight, and so without anything that could start one. If the leader
dies, the next takes over.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from torchkeel.rpc._core import current, wire
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._core.threads import FOREVER
from torchkeel.rpc._errors import RpcTimeoutError

if TYPE_CHECKING:
    from torchkeel.rpc._core.agent import Agent

_PATIENCE = 60.0


class Shutdown:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._changed = agent.peers.changed
        self._questions: list[int] = []
        self._answers: dict[int, int] = {}
        self._over = False
        self.is_ending = False
        """Peers may now close at any moment, and that deserves no warning."""
        self._timeout = self._deadline = math.inf

    def run(self, timeout: float) -> None:
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        agent = self._agent
        if agent.dynamic:
            self._leave()
            return
        while not (self._over or agent.closed):
            leader = agent.peers.members()[0]
            if leader is agent.me:
                self._lead()
            else:
                self._follow(leader)

    def _leave(self) -> None:
        agent = self._agent
        self._await_own_calls()
        # Peers may keep calling, so only what has begun by now is waited for.
        begun = agent.serving.copy()
        limit = min(self._deadline, time.monotonic() + (agent.rpc_timeout or _PATIENCE))
        while begun & agent.serving and time.monotonic() < limit and not agent.closed:
            time.sleep(0.005)
        self._await_own_calls()
        self.is_ending = True
        agent.refcounts.flush()
        for contact in self._others():
            agent.signal(contact, wire.GOODBYE)

    def _lead(self) -> None:
        agent, before = self._agent, None
        while not agent.closed:
            self._await_own_calls()
            others = self._others()
            self._answers = {agent.me.key: agent.last_call}
            for contact in others:
                agent.notify(contact, _asked, agent.me.key)

            def missing(others: list[Contact] = others) -> list[Contact]:
                return [c for c in others if not c.lost and c.key not in self._answers]

            self._wait(missing)
            if self._answers == before:
                break
            before = self._answers
        self._over = self.is_ending = True
        for contact in self._others():
            agent.notify(contact, _ended)

    def _follow(self, leader: Contact) -> None:
        agent = self._agent
        agent.membership.watch(leader)
        self._wait(lambda: [] if self._questions or leader.lost else [leader])
        while self._questions and not self._over:
            self._await_own_calls()
            self.is_ending = True
            if asker := agent.peers.live.get(self._questions.pop()):
                agent.notify(asker, _answered, agent.me.key, agent.last_call)

    def _others(self) -> list[Contact]:
        return [contact for contact in self._agent.peers.members() if contact is not self._agent.me]

    def _wait(self, missing: Callable[[], list[Contact]]) -> None:
        with self._changed:
            left = min(self._deadline - time.monotonic(), FOREVER)
            if not self._changed.wait_for(
                lambda: self._over or self._agent.closed or not missing(), left
            ):
                raise self._late(", ".join(map(str, missing())))

    def _await_own_calls(self) -> None:
        """Callbacks may start more calls, so they are waited for too, but not for ever."""
        agent = self._agent
        patience = agent.rpc_timeout or _PATIENCE
        limit = time.monotonic() + patience
        while not agent.closed:
            now = time.monotonic()
            if agent.pending.open:
                limit = now + patience
            elif (not agent.pending.finishing and not agent.pending.open) or now > limit:
                return
            if now > self._deadline:
                raise self._late("the answers to its own calls")
            time.sleep(0.005)

    def _late(self, what: str) -> RpcTimeoutError:
        return RpcTimeoutError(
            f"{self._agent.me}: shutdown waited {self._timeout:g} s for {what}; "
            "this worker has now stopped alone"
        )


def _asked(asker: int) -> None:
    shutdown = current.agent().shutdown
    with shutdown._changed:
        shutdown._questions.append(asker)
        shutdown._changed.notify_all()


def _answered(key: int, last_call: int) -> None:
    shutdown = current.agent().shutdown
    with shutdown._changed:
        shutdown._answers[key] = last_call
        shutdown._changed.notify_all()


def _ended() -> None:
    shutdown = current.agent().shutdown
    with shutdown._changed:
        shutdown._over = True
        shutdown._changed.notify_all()
