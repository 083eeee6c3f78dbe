"""Joining a dynamic group.

The store holds a roster of records. A newcomer adds its own in one atomic step, and greets those
who were there before; later ones will greet it. So every pair meets, and of two workers with one
name the later gives way, unless the earlier turns out to be dead.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

from torchkeel.rpc._core.agent import Agent
from torchkeel.rpc._core.clock import log
from torchkeel.rpc._core.membership import ANNOUNCE, INTRODUCE
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._errors import InitError
from torchkeel.rpc._rendezvous import worker_record
from torchkeel.rpc._rendezvous.store import Store
from torchkeel.rpc._rendezvous.worker_record import WorkerRecord

_HEADING = "roster"
_PATIENCE = 5.0
"""For a member's answer. A slower one is busy or frozen, and reads the greeting when it can."""


class Member:
    def __init__(self, agent: Agent, store: Store, mine: WorkerRecord, key: bytes) -> None:
        self._agent = agent
        self._store = store
        self._mine = mine
        self._key = key
        self._text = mine.signed(key)
        self._closed = threading.Event()
        self._rejoining: threading.Thread | None = None

    def join(self) -> None:
        store, mine, membership = self._store, self._mine, self._agent.membership
        earlier: dict[str, WorkerRecord] = {}

        def enlist(lines: list[str]) -> list[str]:
            earlier.clear()
            for line in lines:
                if line != self._text and not worker_record.read(line).is_dead():
                    earlier[line] = worker_record.accept(line, mine, self._key)
            return [*earlier, self._text]

        self._edit(enlist)
        known = {
            line: membership.add(record.peer, named=False)
            for line, record in earlier.items()
            if record.incarnation not in membership.former
        }
        contacts = list(known.values())
        rivals = [c for c in contacts if c.peer.name == mine.name or c.peer.rank == mine.rank]
        membership.greet(contacts, INTRODUCE)
        silent = membership.await_answers(rivals, INTRODUCE, store.deadline)
        for rival in rivals:
            if not rival.lost:
                what = (
                    f"name {mine.name!r}" if rival.peer.name == mine.name else f"rank {mine.rank}"
                )
                state = "is silent, but not yet lost" if rival in silent else "is alive"
                raise InitError(f"the {what} is not unique: {rival} has it and {state}")
        silent = membership.await_answers(contacts, INTRODUCE, self._soon())
        membership.greet(contacts, ANNOUNCE)
        answering = [contact for contact in contacts if contact not in silent]
        membership.await_answers(answering, ANNOUNCE, self._soon())
        for contact in contacts:
            membership.name_if_free(contact)
        if dead := {line for line in earlier if line not in known or known[line].lost}:
            self._edit(lambda lines: [line for line in lines if line not in dead])
        if store.hosts:
            self._agent.endpoint.peers.expected = time.monotonic() + 1
        store.rest()

    def on_loss(self, contact: Contact) -> None:
        """Rank 0 may have taken the store with it. Its successor must find us in the new one."""
        rendezvous, busy = self._store.rendezvous, self._rejoining and self._rejoining.is_alive()
        if contact.peer.rank == 0 and rendezvous.rank_0_hosts and rendezvous.rank and not busy:
            thread = threading.Thread(target=self._rejoin, name="torchkeel-rpc-rejoin", daemon=True)
            thread.start()
            self._rejoining = thread

    def close(self) -> None:
        self._closed.set()
        if self._rejoining is not None:
            self._rejoining.join(5)
        store = self._store
        store.deadline = time.monotonic()
        if self._rejoining is None or not self._rejoining.is_alive():
            with contextlib.suppress(InitError):
                if store.is_open and store.is_reachable():
                    left = self._edit(lambda lines: [x for x in lines if x != self._text])
                    store.close(lambda: not left)
            store.close()

    def _rejoin(self) -> None:
        rendezvous = self._store.rendezvous
        while not self._closed.wait(0.2):
            self._store.close()
            if not self._store.is_reachable():
                continue
            try:
                self._store = Store(rendezvous, time.monotonic() + 1)
                self.join()
            except InitError as error:
                log.debug("%s could not yet rejoin the roster: %s", self._agent.endpoint.me, error)
            else:
                return

    def _soon(self) -> float:
        return time.monotonic() + _PATIENCE

    def _edit(self, change: Callable[[list[str]], list[str]]) -> list[str]:
        found = self._store.get("roster") or ""
        while True:
            lines = change(found.splitlines()[1:])
            wanted = "\n".join([_HEADING, *lines])
            if (now := self._store.swap("roster", found, wanted)) == wanted:
                return lines
            if time.monotonic() > self._store.deadline + 2:
                raise InitError(f"the roster in {self._store} kept changing; try again")
            found = now
