"""Who is in the group, and who of them is still alive."""

from __future__ import annotations

import collections
import numbers
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from torchkeel.rpc._backend import Message, Peer
from torchkeel.rpc._errors import PeerLostError, RpcError, choices

TICKS = 8
"""Checks per heartbeat timeout."""
LEFT = "it shut down"


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """A worker's name and its rank, `id`. It can stand for the worker in any call."""

    name: str
    id: int

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w:-]{1,127}", self.name, re.A):
            raise RpcError(
                "Worker name must match [A-Za-z0-9_:-]+, so it must be non-empty, and be "
                f"shorter than 128 characters; found {self.name!r:.140}"
            )

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


class Contact:
    """This worker's view of one peer, or of itself."""

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.key = peer.incarnation
        self.info = WorkerInfo(peer.name, peer.rank)
        self.lost: str | None = None
        self.is_leaving = False
        self.watched = False
        """Set by any dealings with it. Only such peers get heartbeats, and so connections."""
        self.silence = 0
        self.devices: dict[torch.device, torch.device] | None = None
        self.devices_back: dict[torch.device, torch.device] | None = None
        self.notes: collections.deque[Message] = collections.deque()
        """They wait for a call to ride with."""
        self.notes_due = 0.0
        self._taking_notes = threading.Lock()
        self.unstarted: dict[int, tuple[int, int]] = {}
        """The depth and size of each call that we sent and it is not known to have started."""
        self.unstarted_bytes = 0
        """At least their sum."""
        self.shortage = ("", 0.0)
        """Why it last could not start a call of ours, and when."""

    def take_notes(self) -> list[Message]:
        taken = []
        while self.notes:
            with self._taking_notes:
                if self.notes:
                    taken.append(self.notes.popleft())
        return taken

    def __str__(self) -> str:
        return f"worker {self.peer.name!r} (rank {self.peer.rank})"

    def error(self) -> RpcError:
        return PeerLostError(f"{self} is lost: {self.lost}", self.peer.name)


class Peers:
    """Live contacts by incarnation, and the latest holder of each name and rank."""

    def __init__(self) -> None:
        self.live: dict[int, Contact] = {}
        self.named: dict[object, Contact] = {}
        self.changed = threading.Condition()
        self.expected = 0.0
        """Until this time, workers that were in the group before us may still turn up."""

    def find(self, to: object) -> Contact:
        if type(to) is WorkerInfo:
            key: object = to.name
        elif isinstance(to, int | numbers.Integral) and not isinstance(to, bool):
            key = int(to)
        else:
            key = getattr(to, "name", to)
            if not isinstance(key, str):
                raise ValueError(f"expected a worker's name, rank or WorkerInfo, found {to!r}")
        if contact := self.named.get(key):
            return contact
        while time.monotonic() < self.expected:
            time.sleep(0.005)
            if contact := self.named.get(key):
                return contact
        known = (str(name) for name in list(self.named) if type(name) is type(key))
        raise RpcError(f"could not find destination {key!r}; {choices(str(key), known)}")

    def name(self, contact: Contact) -> set[Contact]:
        """Let calls find it. Returns those whose name or rank it took."""
        with self.changed:
            keys = (contact.peer.name, contact.peer.rank)
            former = {self.named[key] for key in keys if key in self.named} - {contact}
            self.named.update(dict.fromkeys(keys, contact))
            self.changed.notify_all()
        return former

    def lose(self, key: int, reason: str) -> Contact | None:
        """Returns the contact if it was alive until now."""
        with self.changed:
            if (contact := self.live.get(key)) is not None:
                contact.lost = reason
                del self.live[key]
                self.changed.notify_all()
        return contact

    def members(self) -> list[Contact]:
        named = (c for c in list(self.live.values()) if self.named.get(c.peer.name) is c)
        return sorted(named, key=lambda contact: contact.peer.rank)

    def tick(self, ping: Callable[[Contact], None], give_up: Callable[[Contact], None]) -> None:
        """Silence is counted in our own ticks, so a pause of this process blames no peer."""
        for contact in list(self.live.values()):
            if contact.watched:
                contact.silence += 1
                if contact.silence > TICKS + 1:
                    give_up(contact)
                elif contact.silence > 1:
                    ping(contact)
