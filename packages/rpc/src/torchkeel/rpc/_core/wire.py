"""The first part of every message: a header, a pickle of extras if there are any, and a body.

The extras are plain data, kept apart so that they can be read even where the body cannot. Those of
a call are the propagators' payloads, the RRefs in the body, the autograd context, the device map
for the answer, notes that ride along, and, for `remote`, the id under which the callee keeps the
result. Those of a result are its RRefs. Further parts are the body's large buffers.
"""

from __future__ import annotations

import pickle
import struct
from typing import Any

from torchkeel.rpc._backend import MAX_BYTES, MAX_PARTS, Message
from torchkeel.rpc._core.attachments import Attachments, Parts
from torchkeel.rpc._errors import RpcError

VERSION = 4
"""Workers compare it when they start."""

HEADER = struct.Struct("<BBQQI")
"""Kind, the call's depth of nesting, sender's incarnation, call number, length of the extras."""

CALL, RESULT, ERROR, NOTE, STARTED, SHORTAGE, PING, PONG, HELLO, GOODBYE = range(10)
STUB = 0x80
"""Added to the kind of a message that has lost its body. The reason stands there instead."""

WITHDRAWN = "the call timed out, or failed, before it was sent"
LARGE = 1 << 30


def pack(
    kind: int, depth: int, sender: int, number: int, extras: Any, body: bytes, parts: Attachments
) -> Message:
    packed = b"" if extras is None else pickle.dumps(extras)
    first = HEADER.pack(kind, depth, sender, number, len(packed)) + packed + body
    return Parts(first, parts) if parts.buffers else [first]


def stub(first: bytes | bytearray | memoryview, reason: str) -> Message:
    """What is left of a message that is not delivered: its extras, since RRefs must be counted."""
    kind, depth, sender, number, extra = HEADER.unpack_from(first)
    extras = bytes(first[HEADER.size : HEADER.size + extra])
    if len(extras) < extra:
        extras = b""
    return [HEADER.pack(kind | STUB, depth, sender, number, len(extras)) + extras + reason.encode()]


def size(message: Message) -> int:
    return len(message[0]) if len(message) == 1 else sum(map(len, message))


def check_size(body: bytes, buffers: list[memoryview]) -> None:
    total = len(body) + sum(map(len, buffers))
    if total > MAX_BYTES - LARGE or len(buffers) >= MAX_PARTS:
        raise RpcError(
            f"a message may hold 63 GiB in {MAX_PARTS - 1} buffers, found {total} bytes in "
            f"{len(buffers)}; send it in pieces"
        )
