"""Messages over a gloo group of our own.

gloo has only blocking transfers of known size, so each peer has a reading and a writing thread. A
message is a *record* of fixed size, which holds its length and its first bytes, and then as many
records as the rest needs. gloo neither encrypts nor authenticates, so each record is sealed with
AES-GCM, under a key for that sender and receiver, and with its number as the nonce.

gloo does not fail a receive that is under way when the peer dies, but only those that have not
begun. So the tag of a long record follows as a transfer of its own, and is waited for first.
"""

from __future__ import annotations

import collections
import contextlib
import datetime
import hmac
import itertools
import os
import struct
import threading
import time
from typing import Any

import numpy as np
import torch
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from torchkeel.rpc import _upstream
from torchkeel.rpc._backend import Backend, BackendConfig, Message, Peer

if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
    raise ImportError("this torch was built without gloo; use the backend 'socket'")

_PREFIX = struct.Struct("<QQ")
"""The bytes of the whole message, and its number of parts. Their lengths follow."""
_FIRST, _RECORD, _TAG, _ALIGN = 1 << 10, 1 << 23, 16, 64
_KEPT = 1 << 16
"""The bytes that are kept of a message that does not fit, so that its call can be failed."""
_SMALL = 1 << 20
_DATA, _NEVER_SENT = 0, 1
_NO_LIMIT = datetime.timedelta(days=3650)


def _padded(size: int) -> int:
    return size + -size % _ALIGN


def _records(first: memoryview) -> list[tuple[int, int]]:
    """Where each record after the first starts and ends. A large message is cut at `_KEPT`."""
    total, count = _PREFIX.unpack_from(first)
    cuts = {*range(_FIRST, total, _RECORD), max(total, _FIRST)}
    if total > _SMALL:
        cuts.add(min(_table_size(count) + _KEPT, total))
    return list(itertools.pairwise(sorted(cuts)))


def _table_size(count: int) -> int:
    return _padded(_PREFIX.size + 8 * count)


class _Channel:
    """The records from one worker to another, at either end."""

    def __init__(self, transfer: Any, rank: int, key: bytes, sender: int, receiver: int) -> None:
        self._transfer = transfer
        self._rank = rank
        route = struct.pack("<4sQQ", b"gloo", sender, receiver)
        self._key = algorithms.AES(hmac.digest(key, route, "sha256"))
        self._numbers = itertools.count()
        self._sealed = np.empty(_RECORD + 2 * _TAG, np.uint8)

    def send(self, plain: memoryview) -> None:
        size = len(plain)
        sealer = self._cipher().encryptor()
        sealer.update_into(plain, self._sealed.data)
        sealer.finalize()
        self._sealed.data[size : size + _TAG] = sealer.tag
        self._move(size)

    def receive(self, size: int, target: memoryview | None) -> None:
        """`target` has 16 bytes to spare. Without one, the record is discarded."""
        self._move(size)
        opener, sealed = self._cipher().decryptor(), self._sealed.data
        if target is not None:
            opener.update_into(sealed[:size], target)
            opener.finalize_with_tag(bytes(sealed[size : size + _TAG]))

    def _cipher(self) -> Cipher[modes.GCM]:
        return Cipher(self._key, modes.GCM(next(self._numbers).to_bytes(12)))

    def _move(self, size: int) -> None:
        cuts = (0, size + _TAG) if size <= _FIRST else (0, size, size + _TAG)
        pieces = [torch.from_numpy(self._sealed[a:b]) for a, b in itertools.pairwise(cuts)]
        for work in reversed([self._transfer([piece], self._rank, _DATA) for piece in pieces]):
            work.wait(_NO_LIMIT)


class _Outbox:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.queue: collections.OrderedDict[int, tuple[bytearray, object]]
        self.queue = collections.OrderedDict()
        self.closed = False

    def put(self, body: bytearray, first_part: object) -> None:
        with self.changed:
            if not self.closed:
                self.queue[id(first_part)] = (body, first_part)
                self.changed.notify()

    def get(self) -> bytearray | None:
        with self.changed:
            while True:
                with contextlib.suppress(KeyError):  # `withdraw` takes no lock.
                    return self.queue.popitem(last=False)[1][0]
                if self.closed:
                    return None
                self.changed.wait()

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify()


class ProcessGroupBackend(Backend):
    survives_lost_peer = True

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self._peers: list[Peer] = []
        self._group: Any = None
        self._outboxes: dict[int, _Outbox] = {}
        self._readers: list[threading.Thread] = []
        self._writers: list[threading.Thread] = []

    def add_peer(self, peer: Peer) -> None:
        self._peers.append(peer)
        self._outboxes[peer.incarnation] = _Outbox()

    def start(self) -> None:
        config = self.config
        if self._peers:
            host = None if os.environ.get("GLOO_SOCKET_IFNAME") else config.host
            size = len(self._peers) + 1
            self._group = _upstream.gloo_group(
                config.store, config.rank, size, host, config.timeout
            )
        for peer in self._peers:
            me, other = config.incarnation, peer.incarnation
            incoming = _Channel(self._group.recv, peer.rank, config.key, other, me)
            outgoing = _Channel(self._group.send, peer.rank, config.key, me, other)
            self._readers.append(_thread(self._read, peer, incoming))
            self._writers.append(_thread(self._write, self._outboxes[other], outgoing))

    def send(self, peer: Peer, message: Message) -> None:
        sizes = [len(part) for part in message]
        total = _table_size(len(sizes)) + sum(map(_padded, sizes))
        table = _PREFIX.pack(total, len(sizes)) + struct.pack(f"<{len(sizes)}Q", *sizes)
        pieces = [x for part in (table, *message) for x in (part, bytes(-len(part) % _ALIGN))]
        body = bytearray().join([*pieces, bytes(max(_FIRST - total, 0))])
        self._outboxes[peer.incarnation].put(body, message[0] if message else body)

    def withdraw(self, peer: Peer, first_part: object) -> bool:
        return self._outboxes[peer.incarnation].queue.pop(id(first_part), None) is not None

    def backlog(self, peer: Peer) -> int:
        return sum(len(body) for body, _ in list(self._outboxes[peer.incarnation].queue.values()))

    def remove_peer(self, peer: Peer) -> None:
        # gloo cannot close one connection. A message of no parts tells a peer that thaws.
        self._outboxes[peer.incarnation].queue.clear()
        self.send(peer, [])
        self._outboxes[peer.incarnation].close()

    def close(self) -> None:
        for outbox in self._outboxes.values():
            outbox.close()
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

    def _write(self, outbox: _Outbox, channel: _Channel) -> None:
        # The reader meets the same failure, and reports it after delivering what came before.
        with contextlib.suppress(RuntimeError):
            while body := outbox.get():
                with memoryview(body) as view:
                    channel.send(view[:_FIRST])
                    for start, end in _records(view):
                        channel.send(view[start:end])
                del body

    def _read(self, peer: Peer, channel: _Channel) -> None:
        reason = "it has given this worker up"
        try:
            while message := self._receive(peer, channel):
                self.config.inbox.deliver(message)
                del message
        except InvalidTag:
            reason = "a message in its name failed authentication"
        except RuntimeError:
            reason = "its gloo connection closed, so it has died or stopped"
        except Exception as error:
            reason = f"reading from it failed: {error!r}"
        self.config.inbox.lost(peer.incarnation, reason)

    def _receive(self, peer: Peer, channel: _Channel) -> Message:
        first = memoryview(bytearray(_FIRST + _TAG))
        channel.receive(_FIRST, first)
        total, count = _PREFIX.unpack_from(first)
        start, records = _table_size(count), _records(first)
        try:
            body, shortage = _allocate(total), None
        except MemoryError as error:
            body, shortage = _allocate(start + _KEPT if total > _SMALL else total), error
        body[:_FIRST] = first[:_FIRST]
        for begin, end in records:
            channel.receive(end - begin, body[begin:] if end + _TAG <= len(body) else None)
            self.config.inbox.heard(peer.incarnation)
        message = []
        for length in struct.unpack_from(f"<{count}Q", body, _PREFIX.size):
            if shortage is not None:
                kept = bytes(body[start : start + min(length, _KEPT)])
                return self.config.inbox.truncated(kept, shortage)
            message.append(body[start : start + length])
            start += _padded(length)
        return message


def _allocate(size: int) -> memoryview:
    return np.empty(max(size, _FIRST) + _TAG, np.uint8).data


def _thread(target: Any, *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="torchkeel-rpc-gloo", daemon=True)
    thread.start()
    return thread
