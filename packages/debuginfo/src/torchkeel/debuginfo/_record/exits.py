"""Learn how the process ends: by returning, by an exception or by an exit code."""

import atexit
import contextlib
import ctypes
import dis
import functools
import multiprocessing
import multiprocessing.process
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, NoReturn


class ExitWatch:
    """Calls `failed(error)` at an uncaught exception, and `ending(exiting)` at any orderly end.

    `exiting` says that the C library's `exit` comes next, which a forked child skips. `os._exit`
    calls only `vanishing(code)`, which must not wait.
    There is one for the life of the process, since most of these hooks cannot be taken back.
    """

    def __init__(
        self,
        failed: Callable[[BaseException], None],
        ending: Callable[[bool], None],
        vanishing: Callable[[int], None],
    ) -> None:
        self._failed, self._ending = failed, ending
        self._previous_hook = sys.excepthook
        sys.excepthook = self._excepthook
        # Python shows an uncaught SystemExit to no hook.
        self._last_exit: SystemExit | None = None
        sys.exit = self._noting(sys.exit)
        os._exit = _announcing(os._exit, vanishing)
        atexit.register(self._at_exit)
        self._watch_child()
        # A multiprocessing child forgets the finalizers that it inherits.
        multiprocessing.util.register_after_fork(self, ExitWatch._watch_child)
        if sys.version_info >= (3, 12):
            self._monitor_bootstrap()

    def _excepthook(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if _is_uncaught(error):
            self._failed(error)
        self._previous_hook(kind, error, traceback)

    def _noting(self, previous: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
        @functools.wraps(previous)
        def noting(*code: object) -> NoReturn:
            try:
                previous(*code)
            except SystemExit as error:
                if threading.current_thread() is threading.main_thread():
                    self._last_exit = error
                raise

        return noting

    def _at_exit(self) -> None:
        # typer, rich and others replace the excepthook and do not call the old one.
        error = getattr(sys, "last_value", None)
        if isinstance(error, BaseException) and _is_uncaught(error):
            self._failed(error)
        error, self._last_exit = self._last_exit, None
        if error is not None and _unwound_every_frame(error):
            self._failed(error)
        self._ending(True)

    def _watch_child(self) -> None:
        """A multiprocessing child calls neither the excepthook nor, if forked, `atexit`."""
        multiprocessing.util.Finalize(None, self._child_ends, exitpriority=-1000)

    def _child_ends(self) -> None:
        if multiprocessing.parent_process() is not None:
            if (error := sys.exception()) is not None:
                self._failed(error)
            self._ending(False)

    def _monitor_bootstrap(self) -> None:
        """Newer Pythons run finalizers only after the child's exception is handled and gone."""
        monitoring: Any = getattr(sys, "monitoring")  # noqa: B009 - mypy checks for Python 3.11
        code = vars(multiprocessing.process.BaseProcess)["_bootstrap"].__code__
        for tool in (4, 3):  # The ids that are not set aside for debuggers and the like.
            if monitoring.get_tool(tool) is None:
                monitoring.use_tool_id(tool, "torchkeel.debuginfo")
                monitoring.register_callback(tool, monitoring.events.LINE, self._in_bootstrap)
                monitoring.set_local_events(tool, code, monitoring.events.LINE)
                return

    def _in_bootstrap(self, code: object, line: int) -> None:
        error = sys.exception()
        # A child forked inside an `except` block sees that block's exception, too.
        if error and error.__traceback__ and error.__traceback__.tb_frame.f_code is code:
            self._failed(error)


def _announcing(previous: Callable[..., NoReturn], announce: Callable[[int], None]) -> Any:
    @functools.wraps(previous)
    def announcing(status: int) -> NoReturn:
        if isinstance(status, int):
            announce(status)
        previous(status)

    announcing.__module__, announcing.__qualname__ = os.__name__, "_exit"  # For pickle.
    return announcing


def _is_uncaught(error: BaseException) -> bool:
    """Whether it ends the program. A prompt goes on, and pytest keeps errors that it caught."""
    traceback = error.__traceback__
    if traceback is None or hasattr(sys, "ps1"):
        return False
    outermost = traceback.tb_frame
    return outermost.f_back is None and outermost.f_globals.get("__name__") in ("__main__", "runpy")


def _unwound_every_frame(error: SystemExit) -> bool:
    """Whether none of the functions that led to `sys.exit` has since returned.

    If so, it completes the traceback, which Python extends only as far as the last handler.
    """
    traceback = error.__traceback__
    frame: FrameType | None = traceback and traceback.tb_frame
    while traceback is not None and frame is not None:
        if dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
            return False
        if (frame := frame.f_back) is not None:
            traceback = TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno or 0)
    error.__traceback__ = traceback
    return True


def write_exit_code(path: Path, offset: int) -> None:
    """Have `exit` write its code there, after Python has gone. It needs glibc.

    Only so does `raise SystemExit(1)` show. `on_exit` calls `fputc(code, stream)`, and `exit` then
    flushes the stream.
    """
    with contextlib.suppress(AttributeError, OSError):
        libc = ctypes.CDLL(None)
        on_exit, libc.fopen.restype = libc.on_exit, ctypes.c_void_p
        stream = ctypes.c_void_p(libc.fopen(os.fsencode(path), b"r+e"))
        if stream and libc.fseek(stream, ctypes.c_long(offset), os.SEEK_SET) == 0:
            on_exit(libc.fputc, stream)
