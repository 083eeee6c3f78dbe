"""A scope with one int is entered and left 5,000 times a round, inside another scope, in turns with
structlog's `bound_contextvars` and OpenTelemetry's baggage. An asyncio task runs under `install()`.

Steps of the demo's model with a step scope and three phase scopes alternate with plain ones. Steps
vary by more than scopes cost, so the time between the phases is compared, with caches as cold as
the work leaves them, and the heartbeat thread's processor time is added. The row on four ranks is
the demo's step, with its loader and gloo's all-reduce, but no log or checkpoint. Its ranks share
the cores, so it counts each one's processor time, without its loader's worker, and takes the
dearest. On one rank, with no loader, DDP takes the whole batch of 24, or else the 6 that each of
four ranks gets, which is a shorter step than any in the demo.

The rows without the extension are those of an install with no C compiler. They have no target;
steps as short as the demo's cost over 1% there.

`status` is the whole command in a new interpreter, on 4,096 records of ranks on a 64 by 64 mesh,
with stacks 30 frames deep. It is one core's work, a third of it imports, and meets its second only
on a core where structlog's entry takes about 6,000 ns or less.
"""

import asyncio
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from unittest import mock

import structlog
import torch
import torch.distributed as dist
from opentelemetry import baggage, context
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.measure import Figure, in_turns
from integration_tests.harness import Rank, run_command, run_ranks
from torchkeel import debuginfo
from torchkeel.debuginfo import _layout

ENTRIES, SIDE, STUCK = 5_000, 64, 1234
ROOT = Path(__file__).parents[1]
Clock = Callable[[], float]


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        yield from scope_figures(Path(name, "scopes"))
        yield from asyncio.run(task_figures(Path(name, "tasks")))
        yield step_figure(Path(name, "steps"), batch=24, pairs=30)
        yield step_figure(Path(name, "steps"), batch=6, pairs=80)
        yield demo_figure(Path(name, "demo"))
        yield from figures_without_the_extension(Path(name, "python"))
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


def scope_figures(folder: Path, where: str = "") -> Iterator[Figure]:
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
        yield Figure(f"Enter and leave a scope{where}{work}", "ns", samples, "structlog", target)


async def task_figures(folder: Path) -> list[Figure]:
    with debuginfo.install():
        return list(scope_figures(folder, " in a task"))


def demo() -> ModuleType:
    path = ROOT / "docs" / "examples" / "train.py"
    spec = importlib.util.spec_from_file_location("train", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def extra_time(batches: Iterator[torch.Tensor], scope: Callable, clock: Clock) -> Callable:
    """Returns a function that runs pairs of steps: what scopes add to one, and what one takes."""
    model = torch.nn.parallel.DistributedDataParallel(demo().LanguageModel())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    losses, working = [], []

    def work(phase: Callable[[], object]) -> None:
        began = clock()
        phase()
        working.append(clock() - began)

    def forward() -> None:
        losses.append(model(next(batches)))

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

    def measure(pairs: int) -> tuple[float, float]:
        between, steps = {plain: [], scoped: []}, []
        for step in range(pairs):
            for run in (plain, scoped) if step % 2 else (scoped, plain):
                working.clear()
                began = clock()
                run(step)
                between[run].append(clock() - began - sum(working))
                steps.append(sum(working))
        extra = statistics.median(between[scoped]) - statistics.median(between[plain])
        return extra, statistics.median(steps)

    for step in range(20):
        scoped(step)
    return measure


@contextlib.contextmanager
def recording(folder: Path) -> Iterator[Clock]:
    """Yields the clock of the heartbeat thread's processor time."""
    others = set(threading.enumerate())
    with debuginfo.record(folder):
        (thread,) = set(threading.enumerate()) - others
        yield functools.partial(time.clock_gettime, time.pthread_getcpuclockid(thread.ident))


@contextlib.contextmanager
def one_rank(batch: int) -> Iterator[Iterator[torch.Tensor]]:
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        stack.enter_context(mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        yield itertools.repeat(torch.randint(256, (batch, 64)))


def step_figure(folder: Path, batch: int, pairs: int) -> Figure:
    def share() -> float:
        beats, start = heartbeat(), time.perf_counter()
        extra, step = measure(pairs)
        return 100 * (extra / step + (heartbeat() - beats) / (time.perf_counter() - start))

    with one_rank(batch) as batches, recording(folder) as heartbeat:
        measure = extra_time(batches, debuginfo.scope, time.perf_counter)
        samples = in_turns({"torchkeel": share}, rounds=7)
    title = f"Step and phase scopes with the record, in the demo's step on {batch} samples"
    return Figure(title, "%", samples, target=1)


def demo_rank(rank: Rank, folder: Path, pairs: int) -> list[float]:
    def share() -> float:
        beats, start = heartbeat(), time.process_time()
        extra, _ = measure(pairs)
        beats = heartbeat() - beats
        return 100 * (extra * 2 * pairs + beats) / (time.process_time() - start - beats)

    warnings.filterwarnings("ignore", ".*set_vital.*")
    text = demo().Text()
    sampler = DistributedSampler(text, rank.world_size, rank.index)
    loader = StatefulDataLoader(text, 6, sampler=sampler, num_workers=1, persistent_workers=True)
    batches = (rows for _ in itertools.count() for _, rows in loader)
    with recording(folder) as heartbeat:
        measure = extra_time(batches, debuginfo.scope, time.thread_time)
        return in_turns({"torchkeel": share})["torchkeel"]


def demo_figure(folder: Path) -> Figure:
    rounds = zip(*run_ranks(demo_rank, 4, folder, 25, timeout=300), strict=True)
    title = "Step and phase scopes with the record, in the demo's step on four ranks"
    return Figure(title, "%", {"torchkeel": list(map(max, rounds))}, target=1)


def print_in_python(folder: str) -> None:
    figures = [*scope_figures(Path(folder)), step_figure(Path(folder), batch=6, pairs=40)]
    print(json.dumps([dataclasses.asdict(figure) for figure in figures]))


def figures_without_the_extension(folder: Path) -> Iterator[Figure]:
    script = (
        "import sys; sys.modules['torchkeel.debuginfo._speedups'] = None;"
        "from benchmarks.debuginfo import print_in_python; print_in_python(sys.argv[1])"
    )
    done = run_command([sys.executable, "-c", script, folder], cwd=ROOT, timeout=300)
    for each in json.loads(done.stdout.splitlines()[-1]):
        yield Figure(**each | {"work": f"{each['work']}, without the extension", "target": None})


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
