"""A scope with one int is entered and left 5,000 times a round, inside another scope, in turns with
structlog's `bound_contextvars` and OpenTelemetry's baggage. The training step is the demo's, under
DDP on one rank and one thread, with its whole batch of 24 and with the 6 that each of four ranks
gets. Steps with a step scope and three phase scopes alternate with plain ones. Steps vary by more
than scopes cost, so the clock is read around each phase's work, and the time between the phases is
compared, with caches as cold as the work leaves them. The heartbeat thread's processor time is
added. `status` is the whole command in a new interpreter, on 4,096 records of ranks on a 64 by 64
mesh, with stacks 30 frames deep.
"""

import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import structlog
import torch
import torch.distributed as dist
from opentelemetry import baggage, context

from benchmarks.measure import Figure, in_turns
from torchkeel import debuginfo
from torchkeel.debuginfo import _layout

ENTRIES, SIDE, STUCK = 5_000, 64, 1234


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        yield from scope_figures(Path(name, "scopes"))
        yield step_figure(Path(name, "steps"), batch=24, pairs=30)
        yield step_figure(Path(name, "steps"), batch=6, pairs=80)
        yield status_figure(Path(name, "ranks"))


def per_entry(manager: Callable, read: Callable[[], object]) -> float:
    with manager(epoch=1):
        start = time.perf_counter()
        for step in range(ENTRIES):
            with manager(step=step):
                pass
        elapsed = time.perf_counter() - start
        with manager(step=7):
            assert dict(read()) == {"epoch": 1, "step": 7}
    return elapsed / ENTRIES * 1e9


def per_baggage_entry() -> float:
    outer = context.attach(baggage.set_baggage("epoch", 1))
    start = time.perf_counter()
    for step in range(ENTRIES):
        context.detach(context.attach(baggage.set_baggage("step", step)))
    elapsed = time.perf_counter() - start
    context.detach(outer)
    return elapsed / ENTRIES * 1e9


def scope_figures(folder: Path) -> Iterator[Figure]:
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
    for work, contender, target in [("", ours, 1.5), (", with the record", recorded, 1.0)]:
        samples = in_turns({"torchkeel": contender, **peers}, rounds=41)
        yield Figure(f"Enter and leave a scope{work}", "ns", samples, "structlog", target)


def demo_model() -> torch.nn.Module:
    path = Path(__file__).parents[1] / "docs" / "examples" / "train.py"
    spec = importlib.util.spec_from_file_location("train", path)
    demo = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(demo)
    return demo.LanguageModel()


def step_figure(folder: Path, batch: int, pairs: int) -> Figure:
    rows, scope = torch.randint(256, (batch, 64)), debuginfo.scope

    losses, working = [], []

    def work(phase: Callable[[], object]) -> None:
        began = time.perf_counter()
        phase()
        working.append(time.perf_counter() - began)

    def forward() -> None:
        losses.append(model(rows))

    def backward() -> None:
        losses.pop().backward()

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    def plain(step: int) -> None:
        work(forward)
        work(backward)
        work(update)

    def scoped(step: int) -> None:
        with scope(step=step):
            with scope(phase="forward"):
                work(forward)
            with scope(phase="backward"):
                work(backward)
            with scope(phase="optimizer"):
                work(update)

    def share() -> float:
        between, steps = {plain: [], scoped: []}, []
        beats, start = time.clock_gettime(heartbeat_clock), time.perf_counter()
        for step in range(pairs):
            for run in (plain, scoped) if step % 2 else (scoped, plain):
                working.clear()
                began = time.perf_counter()
                run(step)
                between[run].append(time.perf_counter() - began - sum(working))
                steps.append(sum(working))
        heartbeat = (time.clock_gettime(heartbeat_clock) - beats) / (time.perf_counter() - start)
        extra = statistics.median(between[scoped]) - statistics.median(between[plain])
        return 100 * (extra / statistics.median(steps) + heartbeat)

    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        stack.enter_context(mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        model = torch.nn.parallel.DistributedDataParallel(demo_model())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        others = set(threading.enumerate())
        stack.enter_context(debuginfo.record(folder))
        (thread,) = set(threading.enumerate()) - others
        heartbeat_clock = time.pthread_getcpuclockid(thread.ident)
        for step in range(20):
            scoped(step)
        samples = in_turns({"torchkeel": share}, rounds=7)
    title = f"Step and phase scopes with the record, in the demo's step on {batch} samples"
    return Figure(title, "%", samples, target=1)


def write_mesh(folder: Path) -> None:
    """Copy one real record for each rank, with that rank's facts as its heartbeat."""
    with debuginfo.scope(step=7), debuginfo.scope(phase="backward"), debuginfo.record(folder):
        (original,) = folder.iterdir()
        data = bytearray(original.read_bytes())
    original.unlink()
    beat = _layout.read_block(bytes(data), *_layout.BEATS)
    stack = [f"/site-packages/torch/nn/modules/module.py:{n} in _call_impl" for n in range(30)]
    for rank in range(SIDE * SIDE):
        row, column = divmod(rank, SIDE)
        held = row == STUCK // SIDE
        groups = [
            ("0", f"0-{SIDE * SIDE - 1}", 1),
            (f"r{row}", f"{row * SIDE}-{(row + 1) * SIDE - 1}", 8 - (rank == STUCK)),
            (f"c{column}", f"{column}-{SIDE * SIDE - 1}/{SIDE}", 8 - held),
        ]
        common = {"description": "", "backend": "gloo", "open": True, "sends": False}
        wait = {"kind": "collective", "operation": "all_reduce", "group": groups[2 - held][0]}
        facts = json.loads(beat) | {
            "id": str(rank),
            # A copy, with a heartbeat from the future, is alive for as long as this runs.
            "inode": 0,
            "heartbeat": str(time.time() + 3600),
            "rank": rank,
            "world_size": SIDE * SIDE,
            "stack": stack,
            "wait": None if rank == STUCK else wait,
            "groups": [{"name": n, "members": m, "count": c, **common} for n, m, c in groups],
        }
        block = _layout.block(json.dumps(facts).encode())
        for offset in _layout.BEATS:
            data[offset : offset + len(block)] = block
        (folder / f"{rank}{_layout.SUFFIX}").write_bytes(data)


def status_figure(folder: Path) -> Figure:
    def seconds() -> float:
        argv = [sys.executable, "-m", "torchkeel.debuginfo", "status", folder, "--stalled-after=0"]
        start = time.perf_counter()
        done = subprocess.run(argv, capture_output=True, text=True, timeout=60)
        elapsed = time.perf_counter() - start
        assert f"held up by rank {STUCK}\n" in done.stdout, done.stdout + done.stderr
        return elapsed

    write_mesh(folder)
    return Figure("status on 4,096 records", "s", in_turns({"torchkeel": seconds}), target=1)
