"""Workers as threads of one process. A message is copied and handed over."""

from __future__ import annotations

import os
from collections.abc import Callable

from torchkeel.rpc._backend import Backend, BackendConfig, Message, Peer
from torchkeel.rpc._errors import InitError

_backends: dict[int, InprocBackend] = {}


class Network:
    """A perfect one. `testing` has another."""

    def carry(self, sender: int, receiver: int, arrive: Callable[[], None]) -> None:
        arrive()

    def carry_last(self, sender: int, receiver: int, arrive: Callable[[], None]) -> None:
        """After all that is under way between the two."""
        arrive()


class InprocBackend(Backend):
    survives_lost_peer = adds_peers = in_process = True
    option_names = ("network",)

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self.network: Network = config.options.get("network") or Network()
        self._met: set[int] = set()
        _backends[config.incarnation] = self

    def address(self) -> str:
        return str(os.getpid())

    def add_peer(self, peer: Peer) -> None:
        if peer.address != self.address():
            raise InitError(
                f"backend 'inproc' joins threads of one process, but {peer.name!r} is in another; "
                "use 'socket'"
            )

    def send(self, peer: Peer, message: Message) -> None:
        me = self.config.incarnation
        self._met.add(peer.incarnation)
        if (other := _backends.get(peer.incarnation)) is None:
            self._tell(peer.incarnation, self, "it has stopped")
            return
        other._met.add(me)
        copy = [bytearray(part) for part in message]
        self.network.carry(me, peer.incarnation, lambda: other.config.inbox.deliver(copy))

    def remove_peer(self, peer: Peer) -> None:
        self._met.discard(peer.incarnation)
        if (other := _backends.get(peer.incarnation)) is not None:
            self._tell(self.config.incarnation, other, "it has given this worker up")

    def close(self) -> None:
        _backends.pop(self.config.incarnation, None)
        for key in self._met.copy():
            if (other := _backends.get(key)) is not None:
                self._tell(self.config.incarnation, other, "it has stopped")

    def _tell(self, lost: int, whom: InprocBackend, reason: str) -> None:
        config = whom.config
        self.network.carry_last(lost, config.incarnation, lambda: config.inbox.lost(lost, reason))
