"""The first part of every message: a header, a pickle of extras if there are any, and a body.

The extras are plain data, kept apart so that they can be read even where the body cannot:
propagators' payloads, the RRefs in the body, the autograd context, the device map for the answer,
notes that ride along, and, for `remote`, the id under which the callee keeps the result. Further
parts are the body's large buffers.
"""

from __future__ import annotations

import pickle
import struct
from typing import TYPE_CHECKING, Any

from torchkeel.rpc._backend import MAX_BYTES, MAX_PARTS, Message
from torchkeel.rpc._core import pickling, propagation, rref
from torchkeel.rpc._core.attachments import Attachments
from torchkeel.rpc._core.failure import Failure
from torchkeel.rpc._core.peers import Contact
from torchkeel.rpc._errors import RpcError

if TYPE_CHECKING:
    from torchkeel.rpc._core.agent import Agent

VERSION = 3
"""Workers compare it when they start."""

HEADER = struct.Struct("<BQQI")
"""Kind, sender's incarnation, call number, and length of the extras."""

CALL, RESULT, ERROR, NOTE, PING, PONG, HELLO, GOODBYE = range(8)

_LARGE = 1 << 30


def pack_call(
    agent: Agent,
    to: Contact,
    number: int,
    func: Any,
    args: Any,
    kwargs: Any,
    linker: Any,
    keep_as: Any,
) -> Message:
    payloads = propagation.capture(agent.propagators) if agent.propagators else None
    attachments = Attachments(to.devices, linker)
    body = pickling.dumps_call(func, args, kwargs, attachments)
    buffers, references = attachments.buffers, attachments.references
    if buffers or len(body) > _LARGE:
        _check_size(body, buffers)
    if not (payloads or references or linker or keep_as or to.devices or to.notes):
        return [HEADER.pack(CALL, agent.me.key, number, 0) + body, *buffers]
    loans = rref.lend(agent, references, to) if references else None
    autograd = linker and linker.describe()
    extras = pickle.dumps((payloads, loans, autograd, to.devices_back, to.take_notes(), keep_as))
    return [HEADER.pack(CALL, agent.me.key, number, len(extras)) + extras + body, *buffers]


def pack_result(
    agent: Agent, to: Contact, number: int, value: Any, devices: Any, linker: Any
) -> Message:
    attachments = Attachments(devices, linker)
    body = pickling.dumps_value(value, attachments)
    buffers, references = attachments.buffers, attachments.references
    if buffers or len(body) > _LARGE:
        _check_size(body, buffers)
    extras = pickle.dumps(rref.lend(agent, references, to)) if references else b""
    return [HEADER.pack(RESULT, agent.me.key, number, len(extras)) + extras + body, *buffers]


def pack_note(agent: Agent, func: Any, args: Any) -> Message:
    attachments = Attachments(None, None)
    body = pickling.dumps_call(func, args, None, attachments)
    return [HEADER.pack(NOTE, agent.me.key, 0, 0) + body, *attachments.buffers]


def unpack_reply(
    agent: Agent, callee: Contact, message: Message, linker: Any, wanted: bool = True
) -> tuple[Any, Failure | None]:
    """Call this even for a reply that is no longer `wanted`, so that its RRefs are dropped."""
    view = memoryview(message[0])
    kind, _, _, extra = HEADER.unpack_from(view)
    start, attachments = HEADER.size + extra, None
    if extra or linker:
        attachments = Attachments(None, linker)
        if extra:
            attachments.references = rref.borrow(
                agent, pickle.loads(view[HEADER.size : start]), callee
            )
    if not wanted:
        return None, None
    if kind == ERROR:
        return None, Failure.unpack(view[start:])
    return pickling.loads(view[start:], message[1:], attachments), None


def _check_size(body: bytes, buffers: list[memoryview]) -> None:
    size = len(body) + sum(map(len, buffers))
    if size > MAX_BYTES - _LARGE or len(buffers) >= MAX_PARTS:
        raise RpcError(
            f"a message may hold 63 GiB in {MAX_PARTS - 1} large buffers, found {size} bytes in "
            f"{len(buffers)}; send it in pieces"
        )
