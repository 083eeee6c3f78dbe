"""Find and end the processes that a run started, wherever they went."""

import contextlib
import os
import signal
import sys
import time
import uuid
from collections.abc import Callable, Collection
from pathlib import Path

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_MARK = "TORCHKEEL_TEST_RUN_"


def new_mark() -> str:
    """The name of an environment variable that only this run's descendants have."""
    return _MARK + uuid.uuid4().hex


def environment(mark: str) -> dict[str, str]:
    """The caller's present environment, held to loopback and to one torch thread."""
    return {
        **os.environ,
        "GLOO_SOCKET_IFNAME": _LOOPBACK,
        "NCCL_SOCKET_IFNAME": _LOOPBACK,
        "TP_SOCKET_IFNAME": _LOOPBACK,
        "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",
        "OMP_NUM_THREADS": "1",
        mark: "1",
    }


if sys.platform == "linux":  # Without psutil, which a machine lent for its GPU may lack.

    def _read(pid: int, name: str) -> bytes:
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/{name}").read_bytes()
        return b""

    def _pids() -> list[int]:
        return [int(path.name) for path in Path("/proc").iterdir() if path.name.isdecimal()]

    def _is_marked(pid: int, mark: str) -> bool:
        return f"{mark}=".encode() in _read(pid, "environ")

    def is_running(pid: int) -> bool:
        """Whether the process exists and is no zombie."""
        return _read(pid, "stat").rpartition(b") ")[2][:1] not in (b"", b"Z", b"X")

else:
    import psutil
    from psutil import pids as _pids

    def _is_marked(pid: int, mark: str) -> bool:
        with contextlib.suppress(psutil.Error):
            return mark in psutil.Process(pid).environ()
        return False

    def is_running(pid: int) -> bool:
        """Whether the process exists and is no zombie."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False


def wait_until(condition: Callable[[], object], what: str, timeout: float = 60) -> None:
    """Poll until `condition()` is true, or raise a TimeoutError that names `what`."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.01)


def end_all(sessions: Collection[int], mark: str) -> None:
    """Kill the members of these sessions, and marked programs that left them, as torchrun's do."""

    def ours(pid: int) -> bool:
        with contextlib.suppress(OSError):
            return is_running(pid) and (os.getsid(pid) in sessions or _is_marked(pid, mark))
        return False

    def none_left() -> bool:
        left = list(filter(ours, _pids()))
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not left

    wait_until(none_left, "the run's processes to die")
