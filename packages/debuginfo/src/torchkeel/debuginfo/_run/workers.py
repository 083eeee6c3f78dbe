"""Have workers recorded, stop them quickly, and see that none outlives its agent."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from torchkeel.debuginfo import _startup

_HERE = Path(__file__).parent
_GRACE = 2.0


@contextlib.contextmanager
def recorded(folder: Path, launch: str) -> Iterator[None]:
    """Processes that start meanwhile keep a record. torch copies our environment to them."""
    paths = filter(None, [str(_HERE / "site"), os.environ.get("PYTHONPATH")])
    changes = {
        "PYTHONPATH": os.pathsep.join(paths),
        _startup.DIRECTORY_VARIABLE: str(folder),
        _startup.LAUNCH_VARIABLE: launch,
        _startup.PARENT_VARIABLE: "",
        "TORCHKEEL_DEBUGINFO_AGENT": str(os.getpid()),
    }
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)


def send(pids: Iterable[int], number: int) -> None:
    """To each worker's process group, which its loader workers are in."""
    for pid in pids:
        with contextlib.suppress(OSError):
            os.killpg(pid, number)


def stop(pids: Mapping[int, int], exit_codes: Callable[[], Mapping[int, int | None]]) -> None:
    """torch would wait 30 s for a worker that is frozen, or that handles SIGTERM in Python."""
    for numbers in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
        for number in numbers:
            send(pids.values(), number)
            for rank, code in exit_codes().items():
                # The workers of --run-path lead no group.
                with contextlib.suppress(OSError):
                    if code is None and os.getpgid(pids[rank]) != pids[rank]:
                        os.kill(pids[rank], number)
        deadline = time.monotonic() + _GRACE
        while None in exit_codes().values() and time.monotonic() < deadline:
            time.sleep(0.02)


class Reaper:
    """Each worker leads its own session, so nothing that ends the agent would reach it."""

    def __init__(self, agent: str) -> None:
        mark = f"{_startup.LAUNCH_VARIABLE}={agent}-"
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", _HERE / "reaper.py", mark],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def guard(self, pids: Iterable[int]) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.write(" ".join(map(str, pids)).encode() + b"\n")

    def close(self, spare: bool) -> None:
        """With `spare`, what a finished job left running on purpose lives on, as under torchrun."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(b"spare\n" if spare else None, timeout=10)
