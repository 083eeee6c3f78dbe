"""What goes wrong on the culprit, and what only takes long. Each function gets the `Trainer`."""

import ctypes
import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

LAYOUTS = ("ddp", "fsdp", "mesh", "pipeline")


@dataclass(frozen=True)
class Kind:
    act: Callable
    at: str
    """`start`, `groups`, `sample`, `data`, `forward`, `backward`, `metric` or `optimizer`."""
    cause: str | None
    """None for a healthy job."""
    layouts: tuple[str, ...] = LAYOUTS
    backends: tuple[str, ...] = ("gloo", "queued", "nccl")
    everyone: bool = False
    timeout: float = 1800
    """That of the process groups."""


KINDS: dict[str, Kind] = {}


def kind(cause, *places, **options):
    def register(act):
        for at in places:
            name = act.__name__ + (f"_in_{at}" if len(places) > 1 else "")
            KINDS[name] = Kind(act, at, cause, **options)
        return act

    return register


@kind("own-code", "start", "data", "forward", "backward", "optimizer")
def sleeps(job):
    time.sleep(3600)


@kind("own-code", "data", "forward")
def spins(job):
    while True:
        sum(range(1000))
        time.sleep(0.0002)  # Leave the other cases some of the machine.


@kind("own-code", "data")
def polls_for_a_file(job):
    while not (job.folder / "never").exists():
        (job.folder / "still-here").write_text(str(time.time()))
        time.sleep(0.05)


@kind("own-code", "data")
def logs_and_retries(job):
    log = logging.Logger("retries")
    log.addHandler(logging.FileHandler(job.folder / "retries"))
    while True:
        log.warning("retrying %s", "x" * 3000)
        print("retrying")
        time.sleep(0.05)


@kind("own-code", "optimizer")
def deadlocks_on_a_lock(job):
    lock = threading.Lock()
    with lock, lock:
        pass


@kind("own-code", "data")
def reads_a_silent_socket(job):
    ours, _theirs = socket.socketpair()
    ours.recv(1)


@kind("own-code", "optimizer")
def waits_for_a_subprocess(job):
    with subprocess.Popen(["sleep", "3600"]):
        os.wait()


@kind("own-code", "data")
def sleeps_beside_a_thread_with_scopes(job):
    from torchkeel.debuginfo import scope

    def report():
        while True:
            with scope(task="metrics"):
                time.sleep(0.1)

    threading.Thread(target=report, daemon=True).start()
    time.sleep(3600)


@kind("own-code", "data")
def sleeps_beside_a_thread_that_works(job):
    def monitor():
        with (job.folder / "metrics.tfevents").open("wb", buffering=0) as file:
            while True:
                torch.nn.Identity()(file.write(bytes(2000)))
                time.sleep(0.2)

    threading.Thread(target=monitor, daemon=True).start()
    time.sleep(3600)


@kind("own-code", "data")
def reopens_a_log_and_retries(job):
    while True:
        with (job.folder / "retries").open("a") as file:
            file.write("retrying " * 50)
        time.sleep(0.02)


@kind("own-code", "data")
def sleeps_after_a_handled_error(job):
    try:
        (job.folder / "cache").read_bytes()
    except FileNotFoundError:
        time.sleep(3600)


@kind("own-code", "data", timeout=12)
def sleeps_past_the_timeout(job):
    time.sleep(3600)


@kind("own-code", "data", backends=("queued",), everyone=True)
def sleeps_while_launches_hold_the_gil(job):
    job.device_queue.launches_hold_the_gil, job.reads_loss = True, False
    if job.is_culprit:
        time.sleep(3600)


@kind("own-code", "forward", backends=("queued",), layouts=("ddp",))
def hangs_a_kernel(job):
    job.device_queue.launch(threading.Event().wait)


@kind("loader-worker", "sample")
def worker_sleeps(job):
    time.sleep(3600)


@kind("loader-worker", "sample")
def worker_holds_the_gil(job):
    ctypes.PyDLL(None).sleep(3600)


@kind("gil", "data", "backward")
def holds_the_gil(job):
    ctypes.PyDLL(None).sleep(3600)


@kind("stopped", "data", "backward")
def is_stopped(job):
    signal.raise_signal(signal.SIGSTOP)


@kind("killed", "data", "optimizer")
def is_killed(job):
    signal.raise_signal(signal.SIGKILL)


@kind("killed", "forward")
def is_terminated(job):
    signal.raise_signal(signal.SIGTERM)


@kind("crashed", "forward")
def segfaults(job):
    ctypes.string_at(0)


@kind("crashed", "optimizer")
def aborts(job):
    os.abort()


@kind("exception", "data", "backward")
def raises(job):
    raise ValueError("unreadable shard")


@kind("exception", "data")
def raises_behind_a_barrier(job):
    try:
        raise ValueError("unreadable shard")
    finally:
        dist.barrier()


@kind("exception", "forward")
def raises_behind_a_stuck_cleanup(job):
    try:
        raise ValueError("unreadable shard")
    finally:
        threading.Event().wait()


@kind("exception", "optimizer")
def exits_with_an_error(job):
    sys.exit(3)


@kind("left-early", "data")
def exits_cleanly(job):
    sys.exit(0)


@kind("left-early", "data")
def exits_at_once(job):
    os._exit(0)


@kind("left-early", "data")
def runs_out_of_data(job):
    dist.destroy_process_group()
    job.done = True


@kind("mismatch", "metric")
def skips_a_collective(job):
    job.metric = None


@kind("mismatch", "metric")
def adds_a_larger_collective(job):
    dist.all_reduce(torch.zeros(1000, device=job.device))


@kind("mismatch", "metric")
def reduces_more(job):
    job.metric = torch.zeros(4000, device=job.device)


@kind("mismatch", "metric")
def reduces_less(job):
    job.metric = torch.zeros(1, device=job.device)


@kind("mismatch", "metric")
def reduces_another_type(job):
    job.metric = job.metric.double()


@kind("mismatch", "metric")
def adds_a_barrier(job):
    dist.barrier()


@kind("mismatch", "metric")
def reduces_in_another_group(job):
    job.metric_group = job.spare_group


@kind("mismatch", "metric", backends=("gloo",))
def makes_a_group_alone(job):
    dist.new_group()


@kind("mismatch", "groups")
def lists_other_ranks_for_a_group(job):
    job.spare_ranks = [job.rank, (job.rank + 1) % job.world_size]


# Healthy jobs. The slow part lasts `job.slow_for` seconds.


def slowly(job, pause):
    end = time.monotonic() + job.slow_for
    while time.monotonic() < end:
        yield
        time.sleep(pause)


@kind(None, "optimizer")
def saves_one_large_file(job):
    with (job.folder / "weights").open("wb") as file:
        for _ in slowly(job, 0.1):
            torch.save(torch.zeros(10_000), file)


@kind(None, "optimizer")
def saves_many_small_files(job):
    for shard, _ in enumerate(slowly(job, 0.2)):
        torch.save(torch.zeros(20_000), job.folder / f"shard{shard % 50}.pt")


@kind(None, "optimizer", everyone=True)
def all_ranks_save(job):
    with (job.folder / f"weights{job.rank}").open("wb") as file:
        for _ in slowly(job, 0.1):
            torch.save(torch.zeros(10_000), file)


@kind(None, "optimizer")
def copies_in_a_subprocess(job):
    script = f"for n in $(seq {job.slow_for * 4:.0f}); do cat $0 > $1; sleep 0.25; done"
    (job.folder / "source").write_bytes(bytes(200_000))
    subprocess.run(["sh", "-c", script, job.folder / "source", job.folder / "copy"], check=True)


@kind(None, "optimizer")
def saves_with_the_gil_held(job):
    time.sleep(0.6)  # A heartbeat sees the last collective, so that is no news after the save.
    with (job.folder / "weights").open("wb") as file:
        os.set_inheritable(file.fileno(), True)
        write = f"head -c 100000 /dev/zero >&{file.fileno()}; sleep 0.25"
        script = f"bash -c 'for n in $(seq {job.slow_for * 4:.0f}); do {write}; done'"
        ctypes.PyDLL(None).system(script.encode())
    time.sleep(1)


@kind(None, "optimizer")
def evaluates_in_a_child(job):
    child = multiprocessing.get_context("fork").Process(target=evaluates, args=(job,))
    child.start()
    child.join()
    time.sleep(1)  # The child's work must go on counting once the wait for it is over.


@kind(None, "optimizer")
def evaluates(job):
    model = torch.nn.Linear(4, 4)
    for _ in slowly(job, 0.5):
        model(torch.ones(4))


@kind(None, "optimizer")
def evaluates_a_compiled_function(job):
    function = torch.compile(lambda x: x + 1, backend="eager")
    for _ in slowly(job, 0.5):
        function(torch.ones(4))


@kind(None, "data")
def skips_batches(job):
    batches = iter(torch.utils.data.DataLoader(range(10**6)))
    for _ in slowly(job, 0.5):
        next(batches)


@kind(None, "data")
def compiles(job):
    def backend(graph, inputs):
        for _ in slowly(job, 0.002):
            sum(range(200_000))
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))


@kind(None, "data")
def loads_a_slow_batch(job):
    class Samples:
        def __len__(self):
            return round(job.slow_for * 2)

        def __getitem__(self, index):
            time.sleep(0.5)
            return index

    samples = Samples()
    next(iter(torch.utils.data.DataLoader(samples, batch_size=len(samples), num_workers=1)))


@kind(None, "forward", layouts=("pipeline",))
def is_a_slow_stage(job):
    evaluates(job)
