"""Find and end the processes that a run started, wherever they went."""

import contextlib
import os
import signal
import sys
import time
import uuid
from collections.abc import Callable, Collection

import psutil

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


def is_running(pid: int) -> bool:
    """Whether the process exists and is no zombie."""
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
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

    def ours(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error, OSError):
            pid = process.pid
            return is_running(pid) and (os.getsid(pid) in sessions or mark in process.environ())
        return False

    def none_left() -> bool:
        left = [process for process in psutil.process_iter() if ours(process)]
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        return not left

    wait_until(none_left, "the run's processes to die")
