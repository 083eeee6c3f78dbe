"""What runs inside a rank's process."""

import faulthandler
import fcntl
import multiprocessing
import os
import pickle
import select
import signal
import sys
import threading
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

DUMP_STACKS = signal.SIGUSR2


@dataclass(frozen=True, slots=True)
class Rank:
    """The first argument of a test body."""

    index: int
    world_size: int
    device: torch.device
    directory: Path
    """Shared by the ranks, and removed with the job."""

    def init_method(self, name: str = "store") -> str:
        """A `file://` rendezvous of this job's own, one per name."""
        return (self.directory / f"{name}.rendezvous").as_uri()

    def file(self, kind: str) -> Path:
        return self.directory / f"rank{self.index}.{kind}"


def _die_with_parent() -> None:
    sentinel = multiprocessing.parent_process().sentinel

    def watch(timeout: float | None) -> None:
        if select.select([sentinel], [], [], timeout)[0]:
            os.killpg(0, signal.SIGKILL)

    if hasattr(fcntl, "F_SETSIG"):
        # The kernel signals the group when the pipe closes. Unlike a thread, that also ends a
        # rank that is stopped or holds the GIL.
        fcntl.fcntl(sentinel, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(sentinel, fcntl.F_SETFL, fcntl.fcntl(sentinel, fcntl.F_GETFL) | os.O_ASYNC)
        watch(0)
    else:
        threading.Thread(target=watch, args=(None,), daemon=True).start()


def _report(rank: Rank, value: object, error: str | None) -> None:
    partial = rank.file("partial")
    partial.write_bytes(cloudpickle.dumps((value, error)))
    partial.replace(rank.file("result"))


def main(rank: Rank, env: dict[str, str], process_group: bool) -> None:
    os.setsid()
    _die_with_parent()
    os.environ.clear()  # The forkserver's is that of the first test.
    os.environ.update(env)
    output = os.open(rank.file("output"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    faulthandler.register(DUMP_STACKS)
    torch.set_num_threads(1)
    # Loader workers would otherwise start a forkserver of their own, which takes seconds.
    multiprocessing.set_start_method("fork", force=True)
    on_gpu = rank.device.type == "cuda"
    try:
        body, args, filters = pickle.loads((rank.directory / "body").read_bytes())
        warnings.resetwarnings()
        warnings.filters.extend(filters)
        if on_gpu:
            torch.cuda.set_device(rank.device)
            # torch says so, and mends it, if a backward pass on card 0 begins with a product.
            warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current")
        if process_group:
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                init_method=rank.init_method("process-group"),
                rank=rank.index,
                world_size=rank.world_size,
                device_id=rank.device if on_gpu else None,  # Without it, `barrier` warns.
            )
            # gloo fails a rank that is still connecting when a quicker one has left.
            _wait_for_all_connected(rank)
        _report(rank, body(rank, *args), None)
    except BaseException:
        _report(rank, None, traceback.format_exc())
        sys.stdout.flush()
        os._exit(1)  # The failed body may have left threads that would be waited for.
    if process_group and dist.is_initialized():
        if on_gpu:
            # NCCL's teardown waits for the peers, which a test may have left in a collective.
            sys.stdout.flush()
            limit = threading.Timer(15, os._exit, [0])
            limit.daemon = True
            limit.start()
        dist.destroy_process_group()


def _wait_for_all_connected(rank: Rank) -> None:
    store = dist.distributed_c10d._get_default_store()
    store.set(f"connected/{rank.index}", "")
    store.wait([f"connected/{index}" for index in range(rank.world_size)])
