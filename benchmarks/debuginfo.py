"""A scope with one int is entered and left 5,000 times a round, inside another scope, in turns with
structlog's `bound_contextvars` and OpenTelemetry's baggage. An asyncio task runs under `install()`.
All times are processor time. The nested scopes have 2,000 distinct names.

The training step is DDP on a perceptron, with a batch that makes it last about 50 ms, in a step
scope and three phase scopes. Steps vary by more than scopes cost, so the processor time between the
phases is compared with that of plain steps, with caches as cold as the work leaves them. The
cost of any hooks on modules and optimizers, and the processor time of the record's threads, are
added.

`status` is the whole command in a new interpreter. Its 4,096 records are copies of live ones, each
written by `record` for one rank of a 64 by 64 mesh on torch's fake backend, 30 frames deep.
"""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import structlog
import torch.distributed as dist
from opentelemetry import baggage, context

from benchmarks import _record_cost
from benchmarks.measure import Figure, in_turns
from integration_tests.harness import Rank, run_ranks, wait_until
from torchkeel import debuginfo

ENTRIES, DEPTH, SIDE = 5_000, 2_000, 64


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        yield from scope_figures(Path(name, "scopes"), "", (1.6, 1))
        yield from asyncio.run(task_figures(Path(name, "tasks")))
        yield nesting_figure(Path(name, "nested"))
        yield step_figure()
        yield status_figure(Path(name, "ranks"))


def per_entry(manager: Callable, read: Callable[[], object]) -> float:
    with manager(epoch=1):
        start = time.thread_time()
        for step in range(ENTRIES):
            with manager(step=step):
                pass
        elapsed = time.thread_time() - start
        with manager(step=7):
            assert dict(read()) == {"epoch": 1, "step": 7}
    return elapsed / ENTRIES * 1e9


def per_baggage_entry() -> float:
    outer = context.attach(baggage.set_baggage("epoch", 1))
    start = time.thread_time()
    for step in range(ENTRIES):
        context.detach(context.attach(baggage.set_baggage("step", step)))
    elapsed = time.thread_time() - start
    context.detach(outer)
    return elapsed / ENTRIES * 1e9


def scope_figures(folder: Path, where: str, targets: tuple) -> Iterator[Figure]:
    def ours() -> float:
        return per_entry(debuginfo.scope, debuginfo.current)

    def recorded() -> float:
        with debuginfo.record(folder):
            return ours()

    peers = {
        "structlog": lambda: per_entry(
            structlog.contextvars.bound_contextvars, structlog.contextvars.get_contextvars
        ),
        "OpenTelemetry": per_baggage_entry,
    }
    rows = zip(("", ", with the record"), (ours, recorded), targets, strict=True)
    for work, contender, target in rows:
        samples = in_turns({"torchkeel": contender, **peers}, rounds=61, collect=False)
        yield Figure(f"Enter and leave a scope{where}{work}", "ns", samples, "structlog", target)


async def task_figures(folder: Path) -> list[Figure]:
    with debuginfo.install():
        return list(scope_figures(folder, " in a task", (1, 0.7)))


def nesting_figure(folder: Path) -> Figure:
    def per_level() -> float:
        start = time.thread_time()
        with contextlib.ExitStack() as stack:
            for level in range(DEPTH):
                stack.enter_context(debuginfo.scope(**{f"name{level}": level}))
        return (time.thread_time() - start) / DEPTH * 1e9

    with debuginfo.record(folder):
        samples = in_turns({"torchkeel": per_level})
    return Figure("Enter and leave one of 2,000 nested scopes, with the record", "ns", samples)


def step_figure() -> Figure:
    (shares,) = run_ranks(_record_cost.cpu_shares, 1, 5, 40, timeout=300)
    title = "The record and four scopes, in CPU time"
    return Figure(title, "% of 50 ms", {"torchkeel": shares}, target=1)


def write_mesh(writer: Rank, folder: Path) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    live = writer.directory / f"live{writer.index}"

    def copy_record(depth: int) -> None:
        if depth:
            return copy_record(depth - 1)
        with debuginfo.scope(step=7), debuginfo.scope(phase="backward"), debuginfo.record(live):
            wait_until(lambda: any(live.glob("[!.]*")), "the record")
            for path in live.glob("[!.]*"):
                shutil.copy(path, folder)
        return shutil.rmtree(live)

    size = SIDE * SIDE
    for rank in range(writer.index, size, writer.world_size):
        row, column = divmod(rank, SIDE)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
        for members in (range(row * SIDE, (row + 1) * SIDE), range(column, size, SIDE)):
            dist.new_group(list(members), use_local_synchronization=True)
        copy_record(20)
        dist.destroy_process_group()


def status_figure(folder: Path) -> Figure:
    def status(*options: str) -> str:
        argv = [sys.executable, "-m", "torchkeel.debuginfo", "status", folder, *options]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=60)
        assert done.returncode in (0, 1), done.stderr
        return done.stdout

    def seconds() -> float:
        start = time.perf_counter()
        status()
        return time.perf_counter() - start

    folder.mkdir()
    run_ranks(write_mesh, 2, folder, process_group=False, timeout=300)
    ranks = {process["rank"] for process in json.loads(status("--json"))["processes"]}
    assert ranks == set(range(SIDE * SIDE))
    return Figure("status on 4,096 records", "s", in_turns({"torchkeel": seconds}), target=2)
