"""Messages over a gloo group of our own.

gloo has only blocking receives of known size, so each peer has a reading thread, and a message is a
header of fixed size and then a body. gloo authenticates nothing, so both carry a MAC that covers
sender, receiver and the message's number; the header's is checked before anything is allocated.
"""

from __future__ import annotations

import contextlib
import datetime
import hmac
import os
import queue
import struct
import threading
import time
from typing import Any

import torch

from torchkeel.rpc import _upstream
from torchkeel.rpc._backend import Backend, BackendConfig, Message, Peer

if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
    raise ImportError("this torch was built without gloo; use the backend 'socket'")

_HEADER = struct.Struct("<QQ32s")
"""Number of parts, bytes in the body, and the body's MAC."""
_MAC = 32
_ALIGN = 64
_DATA, _NEVER_SENT = 0, 1
_NO_LIMIT = datetime.timedelta(days=3650)

_Outbox = queue.SimpleQueue[tuple[int, bytearray] | None]


def _padded(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


class ProcessGroupBackend(Backend):
    survives_lost_peer = True

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self._peers: list[Peer] = []
        self._group: Any = None
        self._outboxes: dict[int, _Outbox] = {}
        self._readers: list[threading.Thread] = []
        self._writers: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._closed = False

    def add_peer(self, peer: Peer) -> None:
        self._peers.append(peer)

    def start(self) -> None:
        config = self.config
        if self._peers:
            host = None if os.environ.get("GLOO_SOCKET_IFNAME") else config.host
            size = len(self._peers) + 1
            self._group = _upstream.gloo_group(
                config.store, config.rank, size, host, config.timeout
            )
        for peer in self._peers:
            self._readers.append(self._thread(self._read, peer))

    def send(self, peer: Peer, message: Message) -> None:
        sizes = [len(part) for part in message]
        table = struct.pack(f"<{len(sizes)}Q", *sizes)
        pieces = (x for part in (table, *message) for x in (part, bytes(-len(part) % _ALIGN)))
        body = bytearray().join(pieces)
        with self._lock:
            if self._closed:
                return
            if peer.incarnation not in self._outboxes:
                outbox = self._outboxes[peer.incarnation] = _Outbox()
                self._writers.append(self._thread(self._write, peer, outbox))
            self._outboxes[peer.incarnation].put((len(sizes), body))

    def remove_peer(self, peer: Peer) -> None:
        # gloo cannot close one connection. A message of no parts tells a peer that thaws.
        self.send(peer, [])

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for outbox in self._outboxes.values():
            outbox.put(None)
        deadline = time.monotonic() + 2
        for thread in self._writers:
            thread.join(max(deadline - time.monotonic(), 0))
        # A wait that times out is the only thing that closes gloo's connections under a reader.
        for peer in self._peers if self._group else ():
            with contextlib.suppress(RuntimeError):
                work = self._group.recv([torch.empty(1)], peer.rank, _NEVER_SENT)
                work.wait(datetime.timedelta(milliseconds=1))
        for thread in (*self._readers, *self._writers):
            thread.join(max(deadline + 3 - time.monotonic(), 0))
        self._group = None

    def _thread(self, target: Any, *args: object) -> threading.Thread:
        thread = threading.Thread(target=target, args=args, name="torchkeel-rpc-gloo", daemon=True)
        thread.start()
        return thread

    def _mac(self, sender: int, receiver: int, number: int, data: bytes | bytearray) -> bytes:
        mac = hmac.new(
            self.config.key, struct.pack("<4sQQQ", b"gloo", sender, receiver, number), "sha256"
        )
        mac.update(data)
        return mac.digest()

    def _transfer(self, operation: Any, data: bytearray, peer: Peer) -> None:
        if data:
            operation([torch.frombuffer(data, dtype=torch.uint8)], peer.rank, _DATA).wait(_NO_LIMIT)

    def _write(self, peer: Peer, outbox: _Outbox) -> None:
        route, number = (self.config.incarnation, peer.incarnation), 0
        # The reader meets the same failure, and reports it after delivering what came before.
        with contextlib.suppress(RuntimeError):
            while entry := outbox.get():
                parts, body = entry
                header = _HEADER.pack(parts, len(body), self._mac(*route, number + 1, body))
                signed = bytearray(header + self._mac(*route, number, header))
                self._transfer(self._group.send, signed, peer)
                self._transfer(self._group.send, body, peer)
                number += 2
                del entry, body

    def _read(self, peer: Peer) -> None:
        number, reason = 0, "it has given this worker up"
        try:
            while message := self._receive(peer, number):
                self.config.inbox.deliver(message)
                number += 2
                del message
        except PermissionError as error:
            reason = str(error)
        except Exception:
            reason = "its gloo connection closed, so it has died or stopped"
        self.config.inbox.lost(peer.incarnation, reason)

    def _receive(self, peer: Peer, number: int) -> Message:
        route = (peer.incarnation, self.config.incarnation)

        def verify(number: int, data: bytearray, mac: bytes | bytearray) -> None:
            if not hmac.compare_digest(mac, self._mac(*route, number, data)):
                raise PermissionError("a message in its name failed authentication")

        signed = bytearray(_HEADER.size + _MAC)
        self._transfer(self._group.recv, signed, peer)
        verify(number, signed[:-_MAC], signed[-_MAC:])
        parts, size, mac = _HEADER.unpack_from(signed)
        body = bytearray(size)
        self._transfer(self._group.recv, body, peer)
        verify(number + 1, body, mac)
        view, start, message = memoryview(body), _padded(8 * parts), []
        for length in struct.unpack_from(f"<{parts}Q", body):
            message.append(view[start : start + length])
            start += _padded(length)
        return message
