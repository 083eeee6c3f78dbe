"""Workers that arrive, fall silent and go."""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from torchkeel.rpc._backend import Peer
from torchkeel.rpc._core import wire
from torchkeel.rpc._core.peers import LEFT, TICKS, Contact
from torchkeel.rpc._core.threads import log

if TYPE_CHECKING:
    from torchkeel.rpc._core.agent import Agent

INTRODUCE, ANNOUNCE = 1, 2
"""A newcomer first becomes known to all, and only then callable. So an RRef that names a worker
which this one does not know names a dead one."""


class Membership:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._greeted: dict[int, int] = {}
        self.former: set[int] = set()
        self.on_loss: list[Callable[[Contact], None]] = []

    def add(self, peer: Peer, *, named: bool = True) -> Contact:
        agent = self._agent
        with agent.peers.changed:
            contact = agent.peers.live.get(peer.incarnation)
            if contact is None:
                if peer.incarnation == agent.me.key:
                    contact = agent.me
                    contact.peer = peer
                else:
                    contact = Contact(peer)
                    agent.backend.add_peer(peer)
                if devices := agent.options.device_maps.get(peer.name):
                    contact.devices = dict(devices)
                    contact.devices_back = {theirs: ours for ours, theirs in devices.items()}
                agent.peers.live[contact.key] = contact
        if named:
            for former in agent.peers.name(contact):
                self.lose(former.key, f"a new {contact} took its place")
        return contact

    def name_if_free(self, contact: Contact) -> None:
        """For an earlier member: a later one that announced the same name has outlived it."""
        peers = self._agent.peers
        with peers.changed:
            holders = (peers.named.get(key) for key in (contact.peer.name, contact.peer.rank))
            if not contact.lost and all(holder is None or holder.lost for holder in holders):
                peers.name(contact)

    def watch(self, contact: Contact) -> None:
        """Get in touch with a worker whose death matters to us, so that it is noticed at once."""
        if not contact.watched and contact is not self._agent.me:
            contact.watched = True
            self._agent.control_pool.submit(self._agent.signal, contact, wire.PING)

    def lose(self, key: int, reason: str) -> None:
        agent = self._agent
        known = agent.peers.live.get(key)
        if agent.closed or known is None or known is agent.me:
            return
        reason = LEFT if known.is_leaving else reason
        agent.refcounts.losing(key)
        self.former.add(key)
        if (contact := agent.peers.lose(key, reason)) is None:
            return
        if reason != LEFT and agent.ready and not agent.shutdown.is_ending:
            agent.control_pool.submit(log.warning, "%s: %s", agent.me, contact.error())
        self._greeted.pop(key, None)
        agent.pending.fail(contact)
        agent.control_pool.submit(agent.backend.remove_peer, contact.peer)
        for told in (agent.training.lost, *self.on_loss):
            agent.control_pool.submit(told, contact)

    def start_heartbeats(self, timeout: float) -> None:
        agent = self._agent
        reason = (
            f"it sent nothing for {timeout:g} s, so it is frozen or cut off; "
            "if it only holds the GIL that long, raise heartbeat_timeout"
        )

        def tick() -> None:
            agent.peers.tick(
                lambda contact: agent.control_pool.submit(agent.signal, contact, wire.PING),
                lambda contact: self.lose(contact.key, reason),
            )
            agent.clock.after(timeout / TICKS, tick)

        if timeout:
            tick()

    def signalled(self, sender: Contact, kind: int, number: int) -> None:
        agent = self._agent
        if kind == wire.PING:
            agent.control_pool.submit(agent.signal, sender, wire.PONG)
        elif kind == wire.GOODBYE:
            # Its last answers may be behind this. The backend usually reports the end sooner.
            sender.is_leaving = True
            agent.clock.after(2, lambda: self.lose(sender.key, LEFT))
        elif kind == wire.PONG and number:
            with agent.peers.changed:
                self._greeted[sender.key] = max(number, self._greeted.get(sender.key, 0))
                agent.peers.changed.notify_all()

    def hello(self, step: int, card: bytes) -> None:
        peer = Peer(**json.loads(card))
        if peer.incarnation not in self.former:
            contact = self.add(peer, named=step == ANNOUNCE)
            self._agent.control_pool.submit(self._agent.signal, contact, wire.PONG, step)

    def greet(self, contacts: Collection[Contact], step: int) -> None:
        card = json.dumps(dataclasses.asdict(self._agent.me.peer)).encode()
        for contact in contacts:
            self._agent.signal(contact, wire.HELLO, step, card)

    def await_answers(
        self, contacts: Collection[Contact], step: int, deadline: float
    ) -> list[Contact]:
        """Returns those that have neither answered nor been lost by the deadline."""

        def silent() -> list[Contact]:
            return [c for c in contacts if not c.lost and self._greeted.get(c.key, 0) < step]

        with self._agent.peers.changed:
            self._agent.peers.changed.wait_for(lambda: not silent(), deadline - time.monotonic())
            return silent()
