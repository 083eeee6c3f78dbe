"""The socket backend: for each peer, one `shared` connection and any `dedicated` ones."""

from __future__ import annotations

import os
import socket
import time
import weakref
from collections.abc import Callable

from torchkeel.rpc._backend import Backend, BackendConfig, Message, Peer
from torchkeel.rpc._backends.socket.busy_poll import BusyPoll
from torchkeel.rpc._backends.socket.connector import Connector
from torchkeel.rpc._backends.socket.dedicated import DedicatedClients, DedicatedServers
from torchkeel.rpc._backends.socket.handshake import ACCEPTED, DEDICATED, FULL, GIVEN_UP
from torchkeel.rpc._backends.socket.loop import Loop
from torchkeel.rpc._backends.socket.settings import NAMES, Settings
from torchkeel.rpc._backends.socket.shared import SharedConnection
from torchkeel.rpc._backends.socket.streams import CLOSED, Streams

_instances: weakref.WeakSet[SocketBackend] = weakref.WeakSet()


class SocketBackend(Backend):
    survives_lost_peer = adds_peers = interrupt_safe = True
    option_names = NAMES

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        settings, name = Settings.parse(config.options), f"torchkeel-rpc-{config.name}"
        self._inbox = inbox = config.inbox
        self._busy_poll = BusyPoll() if settings.polls else None
        self._shared: dict[int, SharedConnection] = {}
        self._dedicated: dict[int, DedicatedClients] = {}
        self._loop = Loop(f"{name}-io", inbox.call_later)
        self._streams = Streams(inbox, self._loop)
        self._servers = DedicatedServers(f"{name}-dedicated", inbox, self._streams, self._busy_poll)
        self._connector = Connector(config, self._loop, self._admit, self._accepted)
        _instances.add(self)
        try:
            self._connector.open(settings)
        except BaseException:
            self.close()
            raise

    def address(self) -> str:
        return self._connector.address()

    def add_peer(self, peer: Peer) -> None:
        self._connector.check(peer)
        self._shared_with(peer.incarnation).peer = peer
        self._dedicated[peer.incarnation] = DedicatedClients(
            peer, self._inbox, self._loop, self._streams, self._connector, self._busy_poll
        )

    def _shared_with(self, key: int) -> SharedConnection:
        new = SharedConnection(key, self._inbox, self._loop, self._streams, self._connector)
        return self._shared.setdefault(key, new)

    def send(self, peer: Peer, message: Message) -> None:
        if (shared := self._shared.get(peer.incarnation)) is not None:
            shared.send(message)

    def request(self, peer: Peer, message: Message, timeout: float) -> Message:
        if (dedicated := self._dedicated.get(peer.incarnation)) is None:
            raise ConnectionError(CLOSED)
        return dedicated.request(message, timeout) or self._inbox.exchange(peer, message, timeout)

    def withdraw(self, peer: Peer, first_part: object) -> bool:
        routes = (self._shared.get(peer.incarnation), self._dedicated.get(peer.incarnation))
        return any(route is not None and route.withdraw(first_part) for route in routes)

    def backlog(self, peer: Peer) -> int:
        shared = self._shared.get(peer.incarnation)
        return 0 if shared is None else shared.backlog()

    def remove_peer(self, peer: Peer) -> None:
        self._streams.given_up.add(peer.incarnation)
        self._loop.soon(lambda: self._remove(peer))

    def close(self) -> None:
        shared = list(self._shared.values())
        _wait_while(lambda: any(each.has_unsent() for each in shared), 2)
        self._streams.is_closing = True
        # Closing with unread input would reset the connection, and could destroy our last words.
        for stream in [stream for each in shared for stream in each.readers]:
            stream.interrupt(socket.SHUT_WR)
        _wait_while(lambda: any(each.readers for each in shared), 0.5)
        self._loop.soon(self._close_connections)
        self._loop.stop()
        self._servers.close()
        self._streams.release_memory()
        _instances.discard(self)

    # From here on, all runs on the loop's thread.

    def _admit(self, purpose: int, dialer: int) -> int:
        if not self._streams.wants(dialer):
            return GIVEN_UP
        return FULL if purpose == DEDICATED and not self._servers.reserve() else ACCEPTED

    def _accepted(self, sock: socket.socket, purpose: int, dialer: int) -> None:
        stream = self._streams.add(sock, dialer)
        if purpose == DEDICATED:
            self._servers.serve(stream)
        else:
            self._shared_with(dialer).attach(stream)

    def _remove(self, peer: Peer) -> None:
        self._disconnect(peer.incarnation)
        self._streams.segments.sweep(0, peer.incarnation)
        self._connector.forget(peer)

    def _disconnect(self, key: int) -> None:
        for stream in self._streams.open.copy():
            if stream.peer == key:
                stream.interrupt()
        for route in (self._shared.pop(key, None), self._dedicated.pop(key, None)):
            if route is not None:
                route.close()

    def _close_connections(self) -> None:
        self._connector.close()
        for key in {*self._shared, *(stream.peer for stream in self._streams.open.copy())}:
            self._disconnect(key)


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while condition() and time.monotonic() < deadline:
        time.sleep(0.001)


def _before_fork() -> None:
    for backend in list(_instances):
        backend._streams.segments.make_private()


def _after_fork() -> None:
    """A child's copies of the sockets would keep our connections open after our death."""
    _before_fork()  # For what other threads received in between.
    for backend in list(_instances):
        for sock in (*backend._connector.sockets(), *(s.sock for s in backend._streams.open)):
            sock.close()
        backend._loop.release()
    _instances.clear()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
