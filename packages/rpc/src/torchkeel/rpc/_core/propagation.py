"""Context that other packages carry along a call, found by entry point."""

import contextlib
import functools
import importlib.metadata
from collections.abc import Mapping
from types import TracebackType
from typing import Any

from torchkeel.rpc._core.clock import log
from torchkeel.rpc._interrupts import from_signal_handler

GROUP = "torchkeel.rpc.propagators"
_warned: set[str] = set()


def _warn(name: str, error: BaseException) -> None:
    # Not `warnings.warn`, which a filter could turn into a failed call.
    if name not in _warned:
        _warned.add(name)
        log.warning("the RPC propagator %r is broken; calls go on without it: %r", name, error)


@functools.cache
def installed() -> dict[str, Any]:
    found = {}
    for point in importlib.metadata.entry_points(group=GROUP):
        try:
            found[point.name] = point.load()
        except (Exception, SystemExit) as error:
            _warn(point.name, error)
    return found


def capture(propagators: Mapping[str, Any]) -> dict[str, bytes] | None:
    payloads = None
    for name, propagator in propagators.items():
        try:
            data = propagator.capture()
            if data is None:
                continue
            if type(data) is not bytes:
                raise TypeError(f"capture() returned a {type(data).__name__}, not bytes or None")
        except Exception as error:
            if from_signal_handler(error):
                raise
            _warn(name, error)
            continue
        payloads = payloads or {}
        payloads[name] = data
    return payloads


Entered = list[tuple[str, contextlib.AbstractContextManager[object]]]


def enter(propagators: Mapping[str, Any], payloads: Mapping[str, bytes] | None) -> Entered:
    entered = []
    for name, propagator in propagators.items():
        try:
            manager = propagator.restore(payloads.get(name) if payloads else None)
            manager.__enter__()
        except Exception as error:
            _warn(name, error)
        else:
            entered.append((name, manager))
    return entered


def leave(entered: Entered, error: BaseException | None) -> None:
    """A propagator sees the function's exception, but can neither swallow nor replace it."""
    kind: type[BaseException] | None = None
    trace: TracebackType | None = None
    if error is not None:
        kind, trace = type(error), error.__traceback__
    for name, manager in reversed(entered):
        try:
            manager.__exit__(kind, error, trace)
        except BaseException as raised:
            if raised is not error:
                _warn(name, raised)
