"""The note that an exception gets from the first scope that it leaves, and the secrets it quotes.

An exception is printed after its scopes have ended, so its note remembers their secrets. The
exception itself is never edited, because code may depend on its arguments.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchkeel.debuginfo._core.frame import Frame
from torchkeel.debuginfo._core.secrets import SHORTEST_PART, hide, texts_in
from torchkeel.debuginfo._text import pairs, without_markup

_PREFIX = "debuginfo: "


class _NoteWithSecrets(str):
    secrets: frozenset[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # A pickled exception must not gain secrets.


def add_note(error: BaseException, frame: Frame) -> str | None:
    """The new note; None if the exception has one already, or is no failure."""
    if isinstance(error, StopIteration | StopAsyncIteration) or not frame.values:
        return None
    if not isinstance(error, Exception | KeyboardInterrupt | SystemExit) or note_of(error):
        return None
    note = _PREFIX + without_markup(pairs(frame.shown()))
    if secrets := frame.secrets():
        note = _NoteWithSecrets(note)
        note.secrets = secrets
        if any(hide(text, secrets) != text for each in _chain(error) for text in texts_in(each)):
            _hide_secrets_if_uncaught()
    try:
        error.add_note(note)
    except (AttributeError, TypeError):  # It is frozen.
        return None
    return note


def note_of(error: BaseException) -> str | None:
    notes = getattr(error, "__notes__", None)
    for note in notes if isinstance(notes, list) else ():
        if isinstance(note, str) and note.startswith(_PREFIX):
            return note
    return None


def secrets_of(error: object) -> frozenset[str]:
    """Those of the scopes in which the exception, or one in its traceback, was raised."""
    notes = map(note_of, _chain(error))
    return frozenset().union(*(n.secrets for n in notes if isinstance(n, _NoteWithSecrets)))


def _chain(error: object) -> Iterator[BaseException]:
    waiting, seen = [error], set()
    while waiting:
        if isinstance(each := waiting.pop(), BaseException) and id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting += [each.__cause__, each.__context__]
            if isinstance(each, BaseExceptionGroup):
                waiting += each.exceptions


def _hide_secrets_if_uncaught() -> None:
    if getattr(sys.excepthook, "func", None) is not _print_without_secrets:
        sys.excepthook = functools.partial(_print_without_secrets, sys.excepthook)
    if getattr(threading.excepthook, "func", None) is not _print_without_secrets:
        threading.excepthook = functools.partial(_print_without_secrets, threading.excepthook)


def _print_without_secrets(hook: Callable[..., object], *arguments: Any) -> None:
    """`sys` passes the kind, the error and the traceback. `threading` passes them as one tuple."""
    error = arguments[1] if len(arguments) > 1 else arguments[0].exc_value
    if not (secrets := secrets_of(error)) or sys.stderr is None:
        hook(*arguments)
        return
    with _printing:
        stream: Any = _Filtered(sys.stderr, secrets)
        try:
            with contextlib.redirect_stderr(stream):
                hook(*arguments)
        finally:
            stream.flush()


class _Filtered:
    """Passes each line on at once, because a hook may end with `os._exit`."""

    def __init__(self, stream: Any, secrets: frozenset[str]) -> None:
        self._stream, self._unfinished, self._lock = stream, "", threading.RLock()
        # A secret of several lines, such as a private key, may be written one line at a time.
        lines = (line.strip() for secret in secrets for line in secret.splitlines())
        self._secrets = secrets.union(line for line in lines if len(line) >= SHORTEST_PART)

    def write(self, text: str) -> int:
        with self._lock:
            lines, end, self._unfinished = (self._unfinished + text).rpartition("\n")
            self._stream.write(hide(lines + end, self._secrets))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with self._lock:
            rest, self._unfinished = self._unfinished, ""
            self._stream.write(hide(rest, self._secrets))
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


_printing = threading.RLock()
"""Two threads that redirect stderr at once could leave it redirected."""
