"""The leader's side of torch's private `_all_gather`, on which `_barrier` and libraries rest."""

from __future__ import annotations

import collections
import itertools
import threading
from collections.abc import Iterator
from typing import Any

from torchkeel.rpc._core.endpoint import Endpoint
from torchkeel.rpc._core.failure import Failure
from torchkeel.rpc._core.future import Future
from torchkeel.rpc._core.peers import Contact

Names = tuple[str, ...]


class Barriers:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._open: dict[tuple[Names, int], tuple[dict[str, Any], Future[Any]]] = {}
        self.turns: dict[Names, Iterator[int]] = collections.defaultdict(itertools.count)
        """This worker's count of the barriers that it has entered with each group."""
        endpoint.on_loss.append(self._lost)

    def arrive(self, names: Names, turn: int, name: str, value: object) -> Future[Any]:
        """The future gets everyone's value."""
        with self._lock:
            values, future = self._open.setdefault((names, turn), ({}, Future()))
            values[name] = value
            complete = len(values) == len(names)
        if complete:
            self._open.pop((names, turn), None)
            future.settle(values)
        for contact in map(self._endpoint.peers.find, names):
            self._endpoint.watch(contact)
            if contact.lost:
                self._lost(contact)
        return future

    def _lost(self, contact: Contact) -> None:
        for key in [key for key in self._open.copy() if contact.peer.name in key[0]]:
            if barrier := self._open.pop(key, None):
                barrier[1].settle(None, Failure(contact.error()))
