"""Listening and dialling: from an address to an authenticated socket, all on the loop's thread."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import secrets
import selectors
import socket
import ssl
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from torchkeel.rpc._backend import BackendConfig, Peer
from torchkeel.rpc._backends.socket import handshake, tls
from torchkeel.rpc._backends.socket.handshake import AuthenticationError, Steps
from torchkeel.rpc._backends.socket.loop import Loop
from torchkeel.rpc._backends.socket.settings import Settings
from torchkeel.rpc._errors import InitError

T = TypeVar("T")

HANDSHAKE_SECONDS, MAX_HANDSHAKES = 2.0, 128
"""A worker that is dropped by mistake, say while it holds the GIL, dials again."""
_ATTEMPTS = 100
_BUFFER = 1 << 20


class Connector:
    def __init__(
        self,
        config: BackendConfig,
        loop: Loop,
        admit: Callable[[int, int], int],
        accepted: Callable[[socket.socket, int, int], None],
    ) -> None:
        self._config = config
        self._loop = loop
        self._admit = admit
        self._accepted = accepted
        self._listeners: list[socket.socket] = []
        self._unauthenticated: dict[socket.socket, None] = {}
        self._dialling: dict[socket.socket, int] = {}
        self._path: str | None = None
        self._tls: tls.Tls | None = None
        self._closed = False

    def open(self, settings: Settings) -> None:
        host, self._tls = self._config.host, tls.load(settings, self._config.key)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listeners.append(socket.create_server((host, 0), family=family, backlog=4096))
        if settings.unix_sockets:
            folder = tempfile.gettempdir()
            name = f"torchkeel-rpc-{secrets.token_hex(8)}.sock"
            path = str(Path(folder if len(os.fsencode(folder)) < 64 else "/tmp", name))
            self._listeners.append(local := socket.socket(socket.AF_UNIX))
            local.bind(path)
            self._path = path
            Path(path).chmod(0o600)  # Nobody can connect before `listen`.
            local.listen(4096)
        for listener in self._listeners:
            listener.setblocking(False)
        self._loop.soon(self._listen)

    def address(self) -> str:
        host, port = self._listeners[0].getsockname()[:2]
        here = {"host": host, "port": port, "path": self._path, "node": socket.gethostname()}
        return json.dumps({**here, "tls": self._tls is not None})

    def check(self, peer: Peer) -> None:
        if json.loads(peer.address)["tls"] != (self._tls is not None):
            raise InitError(
                f"only one of {self._config.name!r} and {peer.name!r} uses TLS; "
                "turn the option `tls` off on all workers or on none"
            )

    def _listen(self) -> None:
        for listener in () if self._closed else self._listeners:
            self._loop.watch(listener, selectors.EVENT_READ, lambda _, s=listener: self._accept(s))  # type: ignore[misc]

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):  # Do not spin until one is free.
                self._loop.ignore(listener)
                self._loop.after(0.1, self._listen)
            return
        try:
            sock = self._prepare(sock, server_side=True)
        except OSError:
            sock.close()
            return
        if len(self._unauthenticated) >= MAX_HANDSHAKES:
            self._drop(next(iter(self._unauthenticated)))
        if not self._unauthenticated:
            self._loop.after(HANDSHAKE_SECONDS / 2, lambda: self._expire(set()))
        self._unauthenticated[sock] = None
        config, certificate = self._config, self._tls.certificate if self._tls else b""
        steps = handshake.listen(sock, config.key, config.incarnation, certificate, self._admit)
        self._drive(sock, steps, lambda who: self._accepted(sock, *who), lambda error: None)

    def _expire(self, old: set[socket.socket]) -> None:
        for sock in old & self._unauthenticated.keys():
            self._drop(sock)
        if present := set(self._unauthenticated):
            self._loop.after(HANDSHAKE_SECONDS / 2, lambda: self._expire(present))

    def dial(
        self,
        peer: Peer,
        purpose: int,
        done: Callable[[socket.socket, int], None],
        failed: Callable[[str], None],
        wanted: Callable[[], bool],
        attempt: int = 0,
        local: bool = True,
    ) -> None:
        """Calls `done(socket, answer)` or `failed(reason)`. Heartbeats bound a silent peer."""
        if self._closed or not wanted():
            return
        address = json.loads(peer.address)
        local = local and bool(
            self._path and address["path"] and os.access(address["path"], os.W_OK)
        )
        target = address["path"] if local else (address["host"], address["port"])
        family = socket.AF_INET6 if ":" in address["host"] else socket.AF_INET

        def again(local: bool) -> None:
            retry = (peer, purpose, done, failed, wanted, attempt + 1, local)
            self._loop.after(min(attempt * 0.01, 0.5), lambda: self.dial(*retry))

        def on_error(error: Exception) -> None:
            refused = isinstance(error, ConnectionRefusedError | FileNotFoundError)
            dropped = isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError)
            if refused and local:  # It is dead, or on another host that shares the folder.
                again(False)
            elif refused:
                failed(f"nothing listens at {target[0]}:{target[1]}, so it has died or stopped")
            elif isinstance(error, AuthenticationError | ssl.SSLError) and not dropped:
                failed(f"authentication failed: {error}")
            elif attempt >= _ATTEMPTS:
                failed(f"connecting to {target} failed: {error}")
            else:
                again(local)

        sock = None
        try:
            sock = socket.socket(socket.AF_UNIX if local else family)
            sock.setblocking(False)
            if (code := sock.connect_ex(target)) not in (0, errno.EINPROGRESS):
                raise OSError(code, os.strerror(code))
        except OSError as error:
            if sock is not None:
                sock.close()
            on_error(error)
            return

        def connected(raw: socket.socket) -> None:
            config = self._config
            try:
                ready = self._prepare(raw, server_side=False)
            except OSError as error:
                raw.close()
                on_error(error)
                return
            self._dialling[ready] = peer.incarnation
            steps = handshake.dial(ready, config.key, config.incarnation, peer.incarnation, purpose)
            self._drive(ready, steps, lambda answer: done(ready, answer), on_error)

        self._dialling[sock] = peer.incarnation
        self._drive(sock, _connect(sock), connected, on_error)

    def _prepare(self, sock: socket.socket, server_side: bool) -> socket.socket:
        sock.setblocking(False)
        if sock.family == socket.AF_UNIX:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
            return sock
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls is None:
            return sock
        context = self._tls.server if server_side else self._tls.client
        return context.wrap_socket(sock, server_side=server_side, do_handshake_on_connect=False)

    def _drive(
        self,
        sock: socket.socket,
        steps: Steps[T],
        done: Callable[[T], None],
        failed: Callable[[Exception], None],
    ) -> None:
        if sock.fileno() < 0:
            return
        try:
            event = next(steps)
        except StopIteration as finished:
            self._release(sock)
            done(finished.value)
        except (OSError, AuthenticationError) as error:
            self._drop(sock)
            failed(error)
        else:
            self._loop.watch(sock, event, lambda _: self._drive(sock, steps, done, failed))

    def _release(self, sock: socket.socket) -> None:
        self._loop.ignore(sock)
        self._unauthenticated.pop(sock, None)
        self._dialling.pop(sock, None)

    def _drop(self, sock: socket.socket) -> None:
        self._release(sock)
        sock.close()

    def forget(self, peer: Peer) -> None:
        """Stop dialling a lost peer, and remove the socket file that it left if it was killed."""
        for sock in [s for s, key in self._dialling.items() if key == peer.incarnation]:
            self._drop(sock)
        address = json.loads(peer.address)
        if address["path"] and address["node"] == socket.gethostname():
            _remove_if_dead(address["path"])
            # Its listener may close a moment after its connections.
            self._loop.after(0.5, lambda: _remove_if_dead(address["path"]))

    def sockets(self) -> list[socket.socket]:
        return [*self._listeners, *self._unauthenticated, *self._dialling]

    def close(self) -> None:
        self._closed = True
        for sock in self.sockets():
            self._drop(sock)
        if self._path is not None:
            Path(self._path).unlink(missing_ok=True)


def _connect(sock: socket.socket) -> Steps[socket.socket]:
    yield selectors.EVENT_WRITE
    if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(code, os.strerror(code))
    return sock


def _remove_if_dead(path: str) -> None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) == errno.ECONNREFUSED:
            Path(path).unlink()
