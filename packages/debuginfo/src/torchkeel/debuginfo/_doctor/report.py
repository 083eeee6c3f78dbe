"""Run the trials, and show what came of them."""

import contextlib
import dataclasses
import faulthandler
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from rich import box
from rich.table import Table
from rich.text import Text

from torchkeel.debuginfo._doctor import paths
from torchkeel.debuginfo._propagation.install import install
from torchkeel.debuginfo._startup import DIRECTORY_VARIABLE
from torchkeel.debuginfo._text import cut, printable

_STYLES = {"ok": "green", "failed": "red", "unchecked": "yellow"}


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    path: str
    needs_install: bool
    result: str
    detail: str


def examine() -> list[Result]:
    """It changes the process for good, so only the command calls it."""
    os.environ.pop(DIRECTORY_VARIABLE, None)  # Its workers are not part of anybody's job.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with contextlib.suppress(paths.UncheckedError):
        paths.prepare_device()
    # A deadlock inside torch ends the command with the stacks, not with an endless wait.
    faulthandler.dump_traceback_later(4 * paths.PATIENCE, exit=True, file=2)
    try:
        with warnings.catch_warnings(action="ignore"), _stdout_to_stderr():
            return [_try(name, *trial) for name, trial in paths.PATHS.items()]
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def _stdout_to_stderr() -> Any:
    """Some builds of gloo print from C++, which would spoil the JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _try(path: str, trial: Callable[[], object], needs_install: bool) -> Result:
    try:
        with install() if needs_install else contextlib.nullcontext():
            seen = trial()
        result, detail = "ok", ""
        if seen != paths.VALUE:
            result, detail = "failed", f"expected the caller's value, found {seen!r}"
    except paths.UncheckedError as error:
        result, detail = "unchecked", f"could not check: {error}"
    except Exception as error:
        result, detail = "failed", cut(f"{type(error).__name__}: {error}", 300)
    return Result(path, needs_install, result, detail)


def is_finding(results: Sequence[Result]) -> bool:
    return any(result.result != "ok" for result in results)


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def to_json(results: Sequence[Result]) -> dict[str, Any]:
    return {
        "ok": not is_finding(results),
        "torch": str(torch.__version__),
        "device": _device(),
        "paths": [dataclasses.asdict(result) for result in results],
    }


def render(results: Sequence[Result]) -> Table:
    title = f"torch {torch.__version__}, on {_device()}"
    table = Table("path", "needs", "result", title=title, box=box.SIMPLE_HEAD, show_edge=False)
    for result in results:
        outcome = Text(printable(result.detail or result.result), _STYLES[result.result])
        table.add_row(result.path, "install()" if result.needs_install else "", outcome)
    return table
