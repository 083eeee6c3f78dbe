"""Values as bytes, for another process.

This module is also the `torchkeel.rpc.propagators` entry point. The bytes are a pickle, for peers
that already trust each other with theirs.
"""

import contextlib
import pickle
from collections.abc import Mapping

from torchkeel.debuginfo._core import observers, scope_stack
from torchkeel.debuginfo._core.frame import Frame
from torchkeel.debuginfo._core.values import secret_names
from torchkeel.debuginfo._errors import warn_once

_VERSION = 1
_ATOMS = frozenset({str, int, float, bool, type(None)})
_UNCHANGED = contextlib.nullcontext()


def pack(values: Mapping[str, object]) -> bytes:
    """Each value is pickled alone, so that one which cannot travel does not hold up the rest."""
    packed: dict[str, object] = {}
    for name, value in values.items():
        try:
            packed[name] = value if type(value) in _ATOMS else pickle.dumps(value)
        except Exception as error:
            _warn_lost(name, "pickled", error)
    return pickle.dumps((_VERSION, packed, secret_names.intersection(packed)))


def unpack(data: bytes) -> Frame:
    version, *message = pickle.loads(data)
    if version != _VERSION:
        warn_once("version", "a peer runs a newer release, whose values are lost here; upgrade")
        return scope_stack.NOTHING
    packed, secrets = message
    for name in secrets:
        observers.make_secret(name)
    values = {}
    for name, value in packed.items():
        try:
            values[name] = pickle.loads(value) if type(value) is bytes else value
        except Exception as error:
            _warn_lost(name, "unpickled", error)
    return scope_stack.detached(values)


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
    return pack(frame.values) if frame is not None and frame.values else None


def restore(data: bytes | None) -> contextlib.AbstractContextManager[object]:
    """On the callee: the caller's values. With none, whatever this thread had is hidden."""
    if data is not None:
        return Adopted(unpack(data))
    return _UNCHANGED if scope_stack.top() is None else Adopted(None)
