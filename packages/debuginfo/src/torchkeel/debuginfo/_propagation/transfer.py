"""Values as bytes, for another process.

This module is also the `torchkeel.rpc.propagators` entry point. The bytes are a pickle, for peers
that already trust each other with theirs.
"""

import contextlib
import pickle
from collections.abc import Container

from torchkeel.debuginfo._core import observers, scope_stack
from torchkeel.debuginfo._core.frame import Frame
from torchkeel.debuginfo._core.secrets import secret_names
from torchkeel.debuginfo._errors import warn_once

_VERSION = 2
_ATOMS = frozenset({str, int, float, bool, type(None)})
_UNCHANGED = contextlib.nullcontext()


def pack(frame: Frame, without: Container[str] = ()) -> bytes:
    """Each value is pickled alone, so that one which cannot travel does not hold up the rest."""
    values = {name: value for name, value in frame.values.items() if name not in without}
    packed: dict[str, object] = {}
    for name, value in values.items():
        try:
            packed[name] = value if type(value) in _ATOMS else pickle.dumps(value)
        except Exception as error:
            _warn_lost(name, "pickled", error)
    # The peer looks for quoted secrets only once it knows of a secret name.
    names, quoted = secret_names.intersection(values), frame.quoted_secrets(values)
    return pickle.dumps((_VERSION, packed, set(secret_names) if quoted else names, quoted))


def unpack(data: bytes) -> Frame:
    version, *message = pickle.loads(data)
    if version != _VERSION:
        warn_once("version", "a peer runs another release, whose values are lost here; upgrade")
        return scope_stack.NOTHING
    packed, names, quoted = message
    for name in names:
        observers.make_secret(name)
    values = {}
    for name, value in packed.items():
        try:
            values[name] = pickle.loads(value) if type(value) is bytes else value
        except Exception as error:
            _warn_lost(name, "unpickled", error)
    return scope_stack.detached(values, quoted)


def _warn_lost(name: str, action: str, error: Exception) -> None:
    # The error's text could quote a secret.
    warn_once(
        (name, action),
        f"key {name!r}: its value cannot be {action} ({type(error).__name__}), so it does not "
        "cross between processes; use a value that pickles",
    )


class Adopted:
    """In one `with`: this frame's values, and only those."""

    __slots__ = ("_frame",)

    def __init__(self, frame: Frame | None) -> None:
        self._frame = frame

    def __enter__(self) -> None:
        scope_stack.adopt(self, self._frame)
        self._frame = None  # The new frame refers to us, and must be able to forget its past.

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        scope_stack.leave(self, error)


def capture() -> bytes | None:
    """On the caller's thread: the present values, or None if there are none."""
    frame = scope_stack.top()
    return pack(frame) if frame is not None and frame.values else None


def restore(data: bytes | None) -> contextlib.AbstractContextManager[object]:
    """On the callee: the caller's values. With none, whatever this thread had is hidden."""
    if data is not None:
        return Adopted(unpack(data))
    return _UNCHANGED if scope_stack.top() is None else Adopted(None)
