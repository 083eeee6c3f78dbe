"""Who is told when scopes change: the record and the profiler."""

import os
import threading
from collections.abc import Callable
from typing import Protocol

from torchkeel.debuginfo._core.frame import Frame
from torchkeel.debuginfo._core.secrets import secret_names
from torchkeel.debuginfo._core.values import forget_encodings
from torchkeel.debuginfo._torch import never_compiled

_Call = Callable[[Frame], None]


class Observer(Protocol):
    def entered(self, frame: Frame) -> None: ...
    def left(self, frame: Frame) -> None: ...
    def unwound(self, frame: Frame, note: str) -> None: ...
    def secrets_grew(self) -> None: ...


present: tuple[Observer, ...] = ()
entered: _Call | None = None
left: _Call | None = None
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def add(observer: Observer) -> None:
    with _lock:
        _set(*(o for o in present if o is not observer), observer)


def remove(observer: Observer) -> None:
    with _lock:
        _set(*(o for o in present if o is not observer))


def _set(*new: Observer) -> None:
    global present, entered, left
    present = new
    entered, left = _as_one([o.entered for o in new]), _as_one([o.left for o in new])


def _as_one(calls: list[_Call]) -> _Call | None:
    """Usually the record is the only observer, and a loop would cost more than its call."""

    def call_each(frame: Frame) -> None:
        for call in calls:
            call(frame)

    return never_compiled(call_each if len(calls) > 1 else calls[0]) if calls else None


def make_secret(name: str) -> None:
    if name not in secret_names:
        secret_names.add(name)
        forget_encodings(name)
        secrets_grew()


def secrets_grew() -> None:
    for observer in present:
        observer.secrets_grew()
