"""How this package survives an exception from a signal handler, such as Ctrl-C's.

Python runs signal handlers on the main thread: on entering a function, at the end of a loop's body,
and after a call to C. So `sent = sock.send(data)` can send bytes and never set `sent`, and a second
signal can cut short the code that cleans up after the first. In `__del__`, the exception is lost.

trio defers the exception by replacing the handler of SIGINT. We cannot: any signal's handler may
raise, and programs install theirs at any time. Moving all work to another thread would double the
time of a short call. So the main thread keeps to these rules:

1. It changes shared state only in single steps that are whole on their own, such as one insertion
   into a dict. It starts no thread, and takes a lock only in a `with` statement.
2. It never writes to a shared connection. It queues a finished frame for the I/O thread.
3. It does I/O only on a dedicated connection, which is thrown away if its state is in doubt. The
   peer discards a frame that ends early, so the call arrives whole or not at all.
4. Its clean-up is one call to C, `clock.post(...)`, which hands the work to another thread.
5. Objects that it may free have no finalizer in Python, only weak references with callbacks in C.
6. Code that catches `Exception` or `OSError` asks `from_signal_handler` before it concludes
   anything: a handler's `TimeoutError` is not the call's, and its `OSError` is no dead peer.
"""

import contextlib
import functools
import inspect
import itertools
import os
import signal
import threading
import traceback
from types import CodeType, FrameType
from typing import Any

_main = threading.main_thread().ident


def _after_fork() -> None:
    global _main
    _main = threading.get_ident()


os.register_at_fork(after_in_child=_after_fork)


def on_main_thread() -> bool:
    return threading.get_ident() == _main


def from_signal_handler(error: BaseException) -> bool:
    """Whether a signal handler raised this, rather than the code that it interrupted."""
    if not on_main_thread():
        return False
    if isinstance(error, KeyboardInterrupt):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if len(frames) < 2:
        return False
    installed = {_code(signal.getsignal(number)) for number in signal.valid_signals()}
    return any(
        frame.f_code in installed or _was_given(frame, interrupted)
        for interrupted, frame in itertools.pairwise(frames)
    )


class Suppress(contextlib.suppress):
    """As `contextlib.suppress`, but a signal handler's exception passes."""

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        if error is None or from_signal_handler(error):
            return False
        return super().__exit__(kind, error, trace)


def _code(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = handler.__call__
    return getattr(handler, "__code__", None)


def _was_given(frame: FrameType, interrupted: FrameType) -> bool:
    """A handler that has uninstalled itself is known by its argument, the interrupted frame."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest and type(values.get(rest)) is tuple:
        arguments += values[rest]
    return any(argument is interrupted for argument in arguments)
