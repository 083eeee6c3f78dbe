"""The default backend, with authentication and deadlines on, in turns with torch's TensorPipe.

Each round starts fresh processes on loopback, with one torch thread each, and takes the median of
many calls; TensorPipe has its default options. The raw socket is one byte there and back on a Unix
socket, with blocking reads; it shows what the host itself takes to wake a peer. Asynchronous calls
go in bursts of 1,000. The parameter server holds a 32-64-10 perceptron; the two-stage model has
four layers 512 wide, and four micro-batches of 32. Both must reach TensorPipe's losses. For the
world sizes, each worker calls its neighbour ten times. The flood is 600 asynchronous calls, each
with a new tensor, to a function that sleeps for 20 ms; its memory is the rise in the peak resident
size of both workers together.
"""

import statistics
from collections.abc import Iterator

import torch

from benchmarks import _rpc_work as work
from benchmarks._rpc_work import GLOO, OURS, SLEEPING, TCP, TLS, TORCH
from benchmarks.measure import Figure, in_turns
from integration_tests.harness import run_ranks

ROUNDS = 5
RAW = "raw socket"


def run(body, world_size, *args):
    env = {"TORCHKEEL_RPC_KEY": "a key for benchmarks, long enough to need no stretching"}
    return run_ranks(body, world_size, *args, process_group=False, env=env, timeout=300)


def calls(rounds: int = ROUNDS) -> Iterator[Figure]:
    names = (OURS, TORCH, SLEEPING, TLS, TCP, GLOO)
    contenders = {name: lambda name=name: run(work.calls, 2, name)[0] for name in names}
    contenders[RAW] = lambda: run(lambda rank: work.raw_socket(), 1)[0]
    found = in_turns(contenders, rounds)

    def figure(title, key, unit, target=None, ours=OURS):
        scale = 1e-3 if unit == "ms" else 1
        shown = [ours, TORCH, *([RAW] if ours == OURS and key in found[RAW][0] else [])]
        rows = {name: [each[key] * scale for each in found[name]] for name in shown}
        return Figure(title, unit, rows, TORCH, target, higher_is_better=key == "async")

    works = (
        ("Empty synchronous call", "empty", "µs", 7),
        ("Asynchronous calls", "async", "calls/s", 7),
        ("Echo of a 4 KB tensor", "4 KB", "µs", 6),
        ("Echo of a 1 MB tensor", "1 MB", "µs", 4),
        ("Echo of a 64 MB tensor", "64 MB", "ms", 5),
    )
    yield from (figure(*each) for each in works)
    yield figure("Empty synchronous call, 99th percentile", "p99", "µs")
    for name in names[2:]:
        for title, key, unit, _ in works:
            if key in ("empty", "1 MB", "64 MB"):
                yield figure(f"{title}, {name.partition(', ')[2]}", key, unit, ours=name)


def against_tensorpipe(body, rounds):
    return in_turns({name: lambda n=name: run(body, 2, n)[0] for name in (OURS, TORCH)}, rounds)


def payloads(rounds: int = ROUNDS) -> Iterator[Figure]:
    found = against_tensorpipe(work.payloads, rounds)
    for what in found[OURS][0]:
        rows = {name: [each[what] for each in results] for name, results in found.items()}
        target = 2 if work.STATE_DICTS.get(what) in (16, 30) else 1
        yield Figure(f"Echo of {what}", "ms", rows, TORCH, target)


def flood(rounds: int = 2) -> Iterator[Figure]:
    found = against_tensorpipe(work.flood, rounds)
    rates, peaks = ({n: [each[i] for each in rs] for n, rs in found.items()} for i in (0, 1))
    yield Figure("Flood of 1 MB calls", "calls/s", rates, TORCH, higher_is_better=True)
    yield Figure("Flood of 1 MB calls, peak memory", "MB", peaks, TORCH)


def crowd(rounds: int = 2) -> Iterator[Figure]:
    contenders = {name: lambda name=name: sum(run(work.crowd, 5, name)) for name in (OURS, TORCH)}
    title = "16 callers in 4 processes on one server"
    yield Figure(title, "calls/s", in_turns(contenders, rounds), TORCH, higher_is_better=True)


def training(rounds: int = ROUNDS) -> Iterator[Figure]:
    for title, two_stages, target in (
        ("Parameter-server step", False, 3),
        ("Two-stage model step", True, 1),
    ):
        curves = {OURS: [], TORCH: []}

        def step_time(name, two_stages=two_stages, curves=curves):
            milliseconds, losses = run(work.train, 2 + two_stages, name, two_stages)[0]
            curves[name].append(torch.tensor(losses))
            return milliseconds

        contenders = {name: lambda name=name: step_time(name) for name in (OURS, TORCH)}
        samples = in_turns(contenders, rounds)
        # With micro-batches in flight, TensorPipe's own losses stray in an occasional run.
        expected = torch.stack(curves[TORCH]).median(dim=0).values
        for losses in curves[OURS]:
            torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-4)
        yield Figure(title, "ms", samples, TORCH, target)


def footprint() -> Iterator[Figure]:
    idle = {name: run(work.idle, 2, name) for name in (OURS, TORCH)}
    yield Figure("CPU use of an idle worker", "% of a core", idle, target=0.1)
    for world_size in (8, 40):
        columns = zip(*run(work.ring, world_size), strict=True)
        rows = (("CPU time to start", "ms"), ("Threads", "threads"), ("Descriptors", "descriptors"))
        for (title, unit), values in zip(rows, columns, strict=True):
            samples = {OURS: [statistics.median(values)]}
            yield Figure(f"{title} per worker, of {world_size} workers", unit, samples)


def figures() -> Iterator[Figure]:
    yield from calls()
    yield from payloads()
    yield from flood()
    yield from crowd()
    yield from training()
    yield from footprint()
