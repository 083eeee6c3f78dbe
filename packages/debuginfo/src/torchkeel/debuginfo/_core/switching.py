"""Keep torch's thread-local state (TLS) on the running task under trio and greenlets.

Their tasks share a thread, and so its TLS, but show no asyncio loop. Left alone, a C++ operator
would read the values of whichever task entered a scope last. Both libraries announce each switch,
so the first scope under either one subscribes to that.
"""

import asyncio
import contextlib
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torchkeel.debuginfo._core import torch_tls
from torchkeel.debuginfo._core.frame import Frame


class _GreenletTracer:
    def __init__(self, top: ContextVar[Frame | None], previous: Callable[..., None] | None) -> None:
        self._top, self._previous = top, previous

    def __call__(self, event: str, greenlets: object) -> None:
        if asyncio._get_running_loop() is None:  # A loop has its own rules: see `torch_tls`.
            torch_tls.show(self._top.get())
        if self._previous is not None:
            self._previous(event, greenlets)


class _TrioInstrument:
    def __init__(self, top: ContextVar[Frame | None]) -> None:
        self._top = top

    def before_task_step(self, task: Any) -> None:
        torch_tls.show(task.context.get(self._top))

    def after_task_step(self, task: object) -> None:
        torch_tls.show(self._top.get())


def follower(top: ContextVar[Frame | None]) -> Callable[[], None]:
    """A function that subscribes to the switches of this thread, unless it already has."""
    instrument, modules = _TrioInstrument(top), sys.modules

    def follow() -> None:
        # Every scope pays for this once greenlet is imported, which structlog and SQLAlchemy do.
        try:
            if type(previous := modules["greenlet"].gettrace()) is not _GreenletTracer:
                modules["greenlet"].settrace(_GreenletTracer(top, previous))
        except (AttributeError, KeyError):  # It is absent, or another thread is importing it.
            pass
        # Asking for the hooks is cheaper than trio's error outside a run.
        if "trio" in modules and sys.get_asyncgen_hooks().firstiter is not None:
            with contextlib.suppress(AttributeError, RuntimeError):
                modules["trio"].lowlevel.add_instrument(instrument)

    return follow
