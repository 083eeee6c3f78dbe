"""Links and lanes.

A *link* is a peer's one shared connection, made by the first message and read by the loop. Its end
means that the peer is lost. A *lane* carries one synchronous call at a time: the caller reads its
own reply, and the callee runs the function on the thread that reads the lane, so no thread hands
work to another. Lanes are an optimisation. They are dialled in the background for peers that are
called often, capped, and closed when idle; without one, a call takes the link.
"""

from __future__ import annotations

import collections
import contextlib
import math
import os
import select
import selectors
import socket
import threading
import time
import weakref
from collections.abc import Callable

from torchkeel.rpc._backend import Backend, BackendConfig, Message, Peer
from torchkeel.rpc._backends.socket.busy_poll import BusyPoll
from torchkeel.rpc._backends.socket.connector import OPTIONS, Connector, option
from torchkeel.rpc._backends.socket.handshake import ACCEPTED, DEDICATED, FULL, GIVEN_UP, SHARED
from torchkeel.rpc._backends.socket.loop import Loop
from torchkeel.rpc._backends.socket.memory import Memory
from torchkeel.rpc._backends.socket.stream import SLICE, Stream
from torchkeel.rpc._errors import InitError

MAX_SERVED_LANES, MAX_LANES_PER_PEER = 64, 16
_CALLS_BEFORE_LANE = 4
_IDLE_LANE = 5.0
_BURST, _BURST_GAP = 8, 0.0002
_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE
_BROKEN = (OSError, EOFError, ValueError, MemoryError)
_CLOSED = "its connection closed, so it has died or stopped"

_instances: weakref.WeakSet[SocketBackend] = weakref.WeakSet()


class _Route:
    """All that is held for one peer."""

    def __init__(self) -> None:
        self.peer: Peer | None = None
        self.lock = threading.Lock()
        self.link: Stream | None = None
        self.queued: list[Message] = []
        """What was sent before the link was up."""
        self.idle_lanes: collections.deque[Stream] = collections.deque()
        self.lanes = 0
        self.misses = 0
        self.next_lane = 0.0


class SocketBackend(Backend):
    survives_lost_peer = adds_peers = True
    option_names = (*OPTIONS, "wait")

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        wait = option(config.options, "wait") or "auto"
        if wait not in ("auto", "sleep"):
            raise InitError(f"wait: expected 'auto' or 'sleep', found {wait!r}")
        self._busy_poll = BusyPoll() if wait == "auto" else None
        self._inbox = config.inbox
        self._routes: dict[int, _Route] = {}
        self._given_up: set[int] = set()
        self._streams: set[Stream] = set()
        self._links: set[Stream] = set()
        self._servers: set[threading.Thread] = set()
        self._closing = self._sweeping = False
        self._loop = Loop(f"torchkeel-rpc-{config.name}-io")
        self._memory = Memory(lambda: self._loop.soon(self._sweep_later))
        self._connector = Connector(config, self._loop, self._admit, self._accepted)
        _instances.add(self)
        try:
            self._connector.open()
        except BaseException:
            self.close()
            raise

    def address(self) -> str:
        return self._connector.address()

    def add_peer(self, peer: Peer) -> None:
        self._connector.check(peer)
        self._routes.setdefault(peer.incarnation, _Route()).peer = peer

    def send(self, peer: Peer, message: Message) -> None:
        if (route := self._routes.get(peer.incarnation)) is None:
            return
        if (link := route.link) is None:
            with route.lock:
                if (link := route.link) is None:
                    route.queued.append([p if type(p) is bytes else bytes(p) for p in message])
                    if len(route.queued) == 1:
                        self._loop.soon(lambda: self._dial_link(peer, route))
                    return
        self._write(link, message)

    def _write(self, link: Stream, message: Message) -> None:
        # In a burst, writing each message alone would cost a system call and a wake-up.
        now = time.monotonic()
        if now - link.used > _BURST_GAP:
            link.streak = 0
        link.used = now
        link.streak += 1
        try:
            queued = link.write(message, keep=False, at_once=link.streak < _BURST)
        except OSError as error:
            reason = _reason(error)
            self._loop.soon(lambda: self._broken(link, reason))
            return
        if queued and not link.flushing:
            link.flushing = True
            self._loop.soon(lambda: self._on_link(link, _WRITE))

    def request(self, peer: Peer, message: Message, timeout: float) -> Message:
        if (route := self._routes.get(peer.incarnation)) is None:
            raise ConnectionError(_CLOSED)
        try:
            lane = route.idle_lanes.pop()
        except IndexError:
            self._miss(peer, route)
            return self._inbox.exchange(peer, message, timeout)
        lane.used = now = time.monotonic()
        deadline, left = now + timeout, timeout
        try:
            if lane.write(message, keep=True):
                self._drain(lane, deadline)
            if self._busy_poll and route.lanes == 1 and left > SLICE:
                self._busy_poll.wait(lane.sock)
            while not (replies := lane.read(left > SLICE)):
                left = deadline - time.monotonic()
                if left <= 0:
                    raise TimeoutError
                if replies is not None:
                    self._inbox.heard(lane.peer)
                elif left <= SLICE:
                    lane.wait(select.POLLIN, left)
        except BaseException as error:
            if isinstance(error, _BROKEN) and not (type(error) is TimeoutError and not error.errno):
                self._close(lane)
                raise ConnectionError(_reason(error)) from None
            # The call must still go out whole, and its reply may carry RRefs.
            lane.own()
            self._loop.soon(lambda: self._abandon(lane, route))
            raise
        route.idle_lanes.append(lane)
        if lane.peer in self._given_up or self._closing:
            self._close_idle(route, math.inf)
        return replies[0]

    def _drain(self, lane: Stream, deadline: float) -> None:
        while lane.flush():
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            lane.wait(select.POLLOUT, min(left, SLICE))

    def _miss(self, peer: Peer, route: _Route) -> None:
        route.misses += 1
        due = route.misses >= _CALLS_BEFORE_LANE and time.monotonic() > route.next_lane
        if due and route.lanes < MAX_LANES_PER_PEER:
            route.next_lane = math.inf
            self._loop.soon(lambda: self._dial_lane(peer, route))

    def remove_peer(self, peer: Peer) -> None:
        self._given_up.add(peer.incarnation)
        self._loop.soon(lambda: self._remove(peer))

    def close(self) -> None:
        def unsent() -> bool:
            links = (link.backlog for link in self._links.copy())
            return any(links) or any(route.queued for route in self._routes.copy().values())

        _wait_while(unsent, 2)
        self._closing = True
        # Closing with unread input would reset the connection, and could destroy our last words.
        for link in self._links.copy():
            link.interrupt(socket.SHUT_WR)
        _wait_while(lambda: bool(self._links), 0.5)
        self._loop.soon(self._connector.close)
        self._loop.stop()
        for stream in self._streams.copy():
            stream.interrupt()
        for link in self._links.copy():
            self._close(link)
        for route in self._routes.values():
            self._close_idle(route, math.inf)
        deadline = time.monotonic() + 1
        for thread in self._servers.copy() - {threading.current_thread()}:
            thread.join(max(deadline - time.monotonic(), 0))
        self._memory.close()
        _instances.discard(self)

    def _serve(self, lane: Stream) -> None:
        def reply(message: Message) -> None:
            with contextlib.suppress(*_BROKEN):
                if lane.write(message, keep=True):
                    self._drain(lane, math.inf)

        try:
            while True:
                try:
                    messages = lane.read(True)
                except _BROKEN:
                    return
                if messages:
                    self._inbox.serve(messages.pop(), reply)
                    if self._busy_poll and len(self._servers) == 1:
                        self._busy_poll.wait(lane.sock)
                elif messages is not None:
                    self._inbox.heard(lane.peer)
        finally:
            self._close(lane)
            self._servers.discard(threading.current_thread())

    def _close(self, stream: Stream) -> None:
        stream.close()
        self._streams.discard(stream)
        self._links.discard(stream)

    def _close_idle(self, route: _Route, before: float) -> None:
        for _ in range(len(route.idle_lanes)):
            with contextlib.suppress(IndexError):
                lane = route.idle_lanes.popleft()
                if lane.used >= before:
                    route.idle_lanes.appendleft(lane)
                    return
                self._close(lane)
                route.lanes -= 1
                route.misses = 0

    # From here on, all runs on the loop's thread.

    def _admit(self, purpose: int, dialer: int) -> int:
        if dialer in self._given_up or self._closing:
            return GIVEN_UP
        return FULL if purpose == DEDICATED and len(self._servers) >= MAX_SERVED_LANES else ACCEPTED

    def _stream(self, sock: socket.socket, peer: int) -> Stream:
        self._streams.add(stream := Stream(sock, peer, self._memory))
        return stream

    def _accepted(self, sock: socket.socket, purpose: int, dialer: int) -> None:
        stream = self._stream(sock, dialer)
        if purpose == SHARED:
            self._linked(stream, self._routes.setdefault(dialer, _Route()))
            return
        name = f"torchkeel-rpc-{self.config.name}-lane"
        thread = threading.Thread(target=self._serve, args=(stream,), name=name, daemon=True)
        self._servers.add(thread)
        thread.start()

    def _dial_link(self, peer: Peer, route: _Route) -> None:
        def done(sock: socket.socket, answer: int) -> None:
            if answer == ACCEPTED:
                self._linked(self._stream(sock, peer.incarnation), route)
            else:
                sock.close()
                failed("it has given this worker up, or is shutting down")

        def failed(reason: str) -> None:
            if route.link is None:
                route.queued.clear()
                self._inbox.lost(peer.incarnation, reason)

        def wanted() -> bool:
            return route.link is None and peer.incarnation not in self._given_up

        self._connector.dial(peer, SHARED, done, failed, wanted)

    def _linked(self, link: Stream, route: _Route) -> None:
        """If both sides dialled at once there are two links, and both are read."""
        self._links.add(link)
        self._watch(link, _READ)
        with route.lock:
            if route.link is None:
                for message in route.queued:
                    self._write(link, message)
                route.link, route.queued = link, []

    def _watch(self, link: Stream, events: int) -> None:
        link.events = events
        self._loop.watch(link.sock, events, lambda events: self._on_link(link, events))

    def _on_link(self, link: Stream, events: int) -> None:
        if link.closed:
            return
        try:
            if events & _READ:
                messages = link.read(False)
                if messages:
                    link.streak -= link.streak > 0  # Taking turns is no burst.
                    for message in messages:
                        self._inbox.deliver(message)
                    if link.is_spent:
                        self._loop.ignore(link.sock)
                        self._close(link)
                        return
                elif messages is not None:
                    self._inbox.heard(link.peer)
            if events & _WRITE:
                link.flushing = False  # First, so that a write from now on asks again.
                wanted = _READ | _WRITE if link.flush() else _READ
                link.flushing |= wanted != _READ
                if wanted != link.events:
                    self._watch(link, wanted)
        except Exception as error:
            self._broken(link, _reason(error))

    def _broken(self, link: Stream, reason: str) -> None:
        if link.closed:
            return
        for other in [s for s in self._links if s.peer == link.peer]:
            with contextlib.suppress(Exception):  # What it sent before its end still counts.
                while (messages := other.read(False)) is not None:
                    for message in messages:
                        self._inbox.deliver(message)
        self._loop.ignore(link.sock)
        self._close(link)
        self._inbox.lost(link.peer, reason)
        if (route := self._routes.get(link.peer)) is not None and route.peer is None:
            del self._routes[link.peer]

    def _dial_lane(self, peer: Peer, route: _Route) -> None:
        def wanted() -> bool:
            return peer.incarnation not in self._given_up and not self._closing

        def done(sock: socket.socket, answer: int) -> None:
            if answer != ACCEPTED or not wanted():
                sock.close()
                failed("")
                return
            lane = self._stream(sock, peer.incarnation)
            lane.slice_reads()
            route.lanes += 1
            route.idle_lanes.append(lane)
            route.next_lane = 0
            self._sweep_later()

        def failed(reason: str) -> None:
            route.next_lane = time.monotonic() + 1

        self._connector.dial(peer, DEDICATED, done, failed, wanted)

    def _abandon(self, lane: Stream, route: _Route) -> None:
        route.lanes -= 1
        lane.is_spent = True
        self._links.add(lane)
        self._watch(lane, _READ | _WRITE)

    def _remove(self, peer: Peer) -> None:
        key = peer.incarnation
        for stream in [stream for stream in self._streams.copy() if stream.peer == key]:
            stream.interrupt()
            if stream in self._links:
                self._loop.ignore(stream.sock)
                self._close(stream)
        if (route := self._routes.pop(key, None)) is not None:
            self._close_idle(route, math.inf)
        self._memory.sweep(key)
        self._connector.forget(peer)

    def _sweep_later(self) -> None:
        if not self._sweeping:
            self._sweeping = True
            self._loop.after(1, self._sweep)

    def _sweep(self) -> None:
        self._sweeping = False
        self._memory.sweep()
        routes = self._routes.copy().values()
        for route in routes:
            self._close_idle(route, time.monotonic() - _IDLE_LANE)
        if any(route.lanes for route in routes) or not self._memory.is_empty():
            self._sweep_later()

    def _leave_to_parent(self) -> None:
        """A forked child's copies would keep our connections open after our death."""
        for sock in (*self._connector.sockets(), *(stream.sock for stream in self._streams)):
            sock.close()
        self._loop.release()


def _reason(error: BaseException) -> str:
    closed = isinstance(error, EOFError | ConnectionError)
    return _CLOSED if closed else f"its connection failed: {error!r}"


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while condition() and time.monotonic() < deadline:
        time.sleep(0.001)


def _after_fork() -> None:
    for backend in list(_instances):
        backend._leave_to_parent()
    _instances.clear()


os.register_at_fork(after_in_child=_after_fork)
