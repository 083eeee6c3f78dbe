"""Workers that arrive, fall silent and go."""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Collection

from torchkeel.rpc._backend import Peer
from torchkeel.rpc._core import wire
from torchkeel.rpc._core.endpoint import Endpoint
from torchkeel.rpc._core.peers import LEFT, TICKS, Contact

INTRODUCE, ANNOUNCE = 1, 2
"""A newcomer first becomes known to all, and only then callable. So an RRef that names a worker
which this one does not know names a dead one."""


class Membership:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._peers = endpoint.peers
        self._greeted: dict[int, int] = {}
        self.former: set[int] = set()
        endpoint.before_loss.append(self._losing)

    def add(self, peer: Peer, *, named: bool = True) -> Contact:
        endpoint = self._endpoint
        with self._peers.changed:
            contact = self._peers.live.get(peer.incarnation)
            if contact is None:
                if peer.incarnation == endpoint.me.key:
                    contact = endpoint.me
                    contact.peer = peer
                else:
                    contact = Contact(peer)
                    endpoint.backend.add_peer(peer)
                if devices := endpoint.options.device_maps.get(peer.name):
                    contact.devices = dict(devices)
                    contact.devices_back = {theirs: ours for ours, theirs in devices.items()}
                self._peers.live[contact.key] = contact
        if named:
            for former in self._peers.name(contact):
                endpoint.lose(former.key, f"a new {contact} took its place")
        return contact

    def name_if_free(self, contact: Contact) -> None:
        """For an earlier member: a later one that announced the same name has outlived it."""
        peers = self._peers
        with peers.changed:
            holders = (peers.named.get(key) for key in (contact.peer.name, contact.peer.rank))
            if not contact.lost and all(holder is None or holder.lost for holder in holders):
                peers.name(contact)

    def _losing(self, contact: Contact) -> None:
        self.former.add(contact.key)
        self._greeted.pop(contact.key, None)

    def start_heartbeats(self, timeout: float) -> None:
        if timeout:
            self._endpoint.clock.post((self._tick, timeout))

    def _tick(self, timeout: float) -> None:
        endpoint = self._endpoint
        reason = (
            f"it sent nothing for {timeout:g} s, so it is frozen or cut off; "
            "if it only holds the GIL that long, raise heartbeat_timeout"
        )
        endpoint.clock.after(timeout / TICKS, self._tick, timeout)
        self._peers.tick(
            lambda contact: endpoint.signal(contact, wire.PING),
            lambda contact: endpoint.lose(contact.key, reason),
        )

    def signalled(self, sender: Contact, kind: int, number: int) -> None:
        endpoint = self._endpoint
        if kind == wire.PING:
            endpoint.signal(sender, wire.PONG)
        elif kind == wire.GOODBYE:
            # Its last answers may be behind this. The backend usually reports the end sooner.
            sender.is_leaving = True
            endpoint.clock.after(2, endpoint.lose, sender.key, LEFT)
        elif kind == wire.PONG and number:
            with self._peers.changed:
                self._greeted[sender.key] = max(number, self._greeted.get(sender.key, 0))
                self._peers.changed.notify_all()

    def hello(self, step: int, body: bytes) -> None:
        peer = Peer(**json.loads(body))
        if peer.incarnation not in self.former:
            self._endpoint.signal(self.add(peer, named=step == ANNOUNCE), wire.PONG, step)

    def greet(self, contacts: Collection[Contact], step: int) -> None:
        body = json.dumps(dataclasses.asdict(self._endpoint.me.peer)).encode()
        for contact in contacts:
            self._endpoint.signal(contact, wire.HELLO, step, body)

    def await_answers(
        self, contacts: Collection[Contact], step: int, deadline: float
    ) -> list[Contact]:
        """Returns those that have neither answered nor been lost by the deadline."""

        def silent() -> list[Contact]:
            return [c for c in contacts if not c.lost and self._greeted.get(c.key, 0) < step]

        with self._peers.changed:
            self._peers.changed.wait_for(lambda: not silent(), deadline - time.monotonic())
            return silent()
