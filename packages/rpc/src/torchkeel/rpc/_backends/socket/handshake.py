"""Each side proves that it has the key, before a byte is parsed as a message.

    listener -> dialer   magic, nonce
    dialer -> listener   purpose, its incarnation, nonce, proof
    listener -> dialer   answer, proof

All three have a fixed size. A proof is an HMAC of both nonces, both incarnations, the side that
gives it, and the listener's TLS certificate if there is one, so it is of no use anywhere else. The
listener proves itself last, so a stranger who dials gets nothing to guess the key from.

Both sides are generators that yield the event that they need, so one thread runs any number.
"""

from __future__ import annotations

import hmac
import secrets
import selectors
import socket
import ssl
import struct
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[int, None, T]

MAGIC = b"tkrpc\x00\x00\x01"
SHARED, DEDICATED = 1, 2
ACCEPTED, FULL, GIVEN_UP = 1, 2, 3
_NONCE = _PROOF = 32
_HELLO = struct.Struct(f"<BQ{_NONCE}s")


class AuthenticationError(Exception):
    """The other side is not who it should be. Trying again will not help."""


def _proof(key: bytes, side: bytes, listener: int, *transcript: bytes) -> bytes:
    return hmac.digest(key, b"".join((side, listener.to_bytes(8), *transcript)), "sha256")


def _when_ready(event: int, operation: Callable[[], T]) -> Steps[T]:
    while True:
        try:
            return operation()
        except ssl.SSLWantReadError:
            yield selectors.EVENT_READ
        except ssl.SSLWantWriteError:
            yield selectors.EVENT_WRITE
        except BlockingIOError:
            yield event


def _read(sock: socket.socket, size: int) -> Steps[bytes]:
    data = b""
    while len(data) < size:
        piece = yield from _when_ready(selectors.EVENT_READ, lambda: sock.recv(size - len(data)))  # noqa: B023
        if not piece:
            raise ConnectionResetError("the connection closed during the handshake")
        data += piece
    return data


def _write(sock: socket.socket, data: bytes) -> Steps[None]:
    while data:
        data = data[(yield from _when_ready(selectors.EVENT_WRITE, lambda: sock.send(data))) :]  # noqa: B023


def dial(sock: socket.socket, key: bytes, me: int, listener: int, purpose: int) -> Steps[int]:
    """Returns the listener's answer."""
    certificate = b""
    if isinstance(sock, ssl.SSLSocket):
        yield from _when_ready(selectors.EVENT_READ, sock.do_handshake)
        certificate = sock.getpeercert(binary_form=True) or b""
    greeting = yield from _read(sock, len(MAGIC) + _NONCE)
    if not greeting.startswith(MAGIC):
        raise AuthenticationError("another program answers at its address")
    hello = _HELLO.pack(purpose, me, secrets.token_bytes(_NONCE))
    yield from _write(sock, hello + _proof(key, b"D", listener, greeting, hello, certificate))
    reply = yield from _read(sock, 1 + _PROOF)
    expected = _proof(key, b"L", listener, greeting, hello, reply[:1], certificate)
    if not hmac.compare_digest(reply[1:], expected):
        raise AuthenticationError("what answers at its address is another worker, or lacks the key")
    return reply[0]


def listen(
    sock: socket.socket, key: bytes, me: int, certificate: bytes, admit: Callable[[int, int], int]
) -> Steps[tuple[int, int]]:
    """`admit(purpose, dialer)` gives the answer. Returns the same two, if it was welcome."""
    if isinstance(sock, ssl.SSLSocket):
        yield from _when_ready(selectors.EVENT_READ, sock.do_handshake)
    else:
        certificate = b""
    greeting = MAGIC + secrets.token_bytes(_NONCE)
    yield from _write(sock, greeting)
    data = yield from _read(sock, _HELLO.size + _PROOF)
    hello, proof = data[: _HELLO.size], data[_HELLO.size :]
    if not hmac.compare_digest(proof, _proof(key, b"D", me, greeting, hello, certificate)):
        yield from _write(sock, bytes(1 + _PROOF))  # So that an honest dialer stops trying.
        raise AuthenticationError("wrong key")
    purpose, dialer, _ = _HELLO.unpack(hello)
    answer = bytes([admit(purpose, dialer)])
    yield from _write(sock, answer + _proof(key, b"L", me, greeting, hello, answer, certificate))
    if answer[0] != ACCEPTED:
        raise ConnectionRefusedError
    return purpose, dialer
