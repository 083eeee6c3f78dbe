"""The package's errors, and its one way to warn."""

import contextlib
import sys
import warnings


class DebugInfoError(Exception):
    """The base of every error that this package raises."""


class WrongTypeError(DebugInfoError, TypeError):
    """A value, or a second declaration, does not have the key's type."""


class NoValueError(DebugInfoError, LookupError):
    """A key has no value here, or is not on top."""


class BadInputError(DebugInfoError, ValueError):
    """An argument or a file cannot be used."""


class NonFiniteError(DebugInfoError, FloatingPointError):
    """An instrumented model made a NaN or an Inf."""

    module: str
    """The name in `named_modules()`; the model itself goes by the name of its class."""
    phase: str
    """`"forward"` or `"backward"`."""
    step: object
    """The value of the scope named `step`, or else the count of the model's calls, from 0."""
    rank: int | None
    """None outside a distributed job."""


_warned: set[object] = set()


def warn_once(topic: object, message: str) -> None:
    """Warn about a topic the first time. It never raises: diagnosis must not stop a job."""
    if topic in _warned:
        return
    _warned.add(topic)
    try:
        warnings.warn(f"torchkeel.debuginfo: {message}", RuntimeWarning, stacklevel=3)
    except RuntimeWarning as error:  # Warnings are errors here.
        with contextlib.suppress(OSError, ValueError):
            print(f"RuntimeWarning: {error}", file=sys.stderr)
