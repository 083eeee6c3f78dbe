"""What the command prints, and how it ends."""

import contextlib
import enum
import json
import logging
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from torchkeel.roles._errors import OverrideError, log, printable
from torchkeel.roles._values.secrets import hide_in_message


def say(message: str) -> None:
    print(printable(hide_in_message(message)), file=sys.stderr, flush=True)


def print_json(data: dict[str, Any]) -> None:
    print(json.dumps(data, default=str), flush=True)


def print_table(head: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in head:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(_cell(value))) for value in row))
    console = Console()
    (console if console.is_terminal else Console(width=10_000)).print(table)


def _cell(value: object) -> str:
    if isinstance(value, enum.Enum):
        return value.name
    return "-" if value is None else '""' if value == "" else str(value)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}")


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Print warnings as lines, and end on bad input with a line and exit code 2."""
    handler = _Warnings(logging.WARNING)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            yield
    except OverrideError as error:
        say(f"error: {error}")
        raise typer.Exit(2) from None
    except (KeyboardInterrupt, Exception) as error:
        # TorchX's local scheduler turns SIGINT and SIGTERM into an exception with a `sigval`.
        number = 2 if isinstance(error, KeyboardInterrupt) else getattr(error, "sigval", None)
        if number is None:
            raise
        with contextlib.suppress(OSError):  # the terminal may have closed
            say("interrupted")
        raise typer.Exit(128 + number) from None
    finally:
        log.removeHandler(handler)


class _Signalled(Exception):
    def __init__(self, sigval: int) -> None:
        super().__init__(sigval)
        self.sigval = sigval


@contextlib.contextmanager
def unwinding_on_hangup() -> Iterator[None]:
    """A closed terminal ends the command as Ctrl-C does, unless it runs under `nohup`."""

    def unwind(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # the terminal and the shell each send one
        raise _Signalled(number)

    before = signal.getsignal(signal.SIGHUP)
    if before != signal.SIG_DFL or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGHUP, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, before)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str, str], None]]:
    """A line as each lazy value starts and ends, and on a terminal a spinner in between."""
    started: dict[str, float] = {}
    console = Console(stderr=True)
    with console.status("") if console.is_terminal else contextlib.nullcontext() as spinner:

        def report(place: str, state: str) -> None:
            if state == "started":
                started[place] = time.monotonic()
                if spinner is None:
                    say(f"{place}: started")
            else:
                say(f"{place}: {state} after {time.monotonic() - started.pop(place, 0):.1f} s")
            if spinner is not None:
                spinner.update(Text(printable(f"waiting for {', '.join(started)}")))

        yield report
