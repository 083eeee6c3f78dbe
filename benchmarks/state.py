"""Resharding is timed on the states of real loaders with 8 workers, and its memory is the peak that
`tracemalloc` sees. A resume is timed from building the loader to its first batch, at 90% of an
epoch. Steady rates use batches of 32 rows, each a JSON line of 128 token ids decoded into a tensor,
or else bare integers, the worst case for any overhead; the two loaders take eight turns a round.
The 5 GB checkpoint is one `torch.save` file, resharded by the command, whose peak of anonymous
memory is sampled from outside and includes importing torch. Grain is compared with its default read
options, and also with its prefetching turned off. A consumer that shares a stream reads rows that
others deliver, which bounds the three rows with sharing at 2/3, 1/2 and 1/4. `balance=False` avoids
that cost, and [the guide](state-streams.md#streams) says what it gives up.

`attach` is timed on one process, with a model of two weights. The stream is 20 JSON files of
100-word rows, shuffled with a buffer of 1,000 and then tokenized row by row with a byte-level BPE.
A resume is timed from `train(resume_from_checkpoint=...)` to the first forward pass, in a process
that has imported the trainer. Stock is run once, in a second process at the same time. What
`attach` adds to a step is the difference of the mean CPU times over 256 steps of 8 rows, whose
tokens are cached for both sides. `load` reads the files of 400 ranks, each with 1,200 tensors,
beside 400 times the `torch.load` of one.
"""

import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.data import Dataset, DistributedSampler, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from benchmarks import _state_trainers
from benchmarks.measure import Figure, in_turns, timed
from torchkeel.state import (
    ElasticSampler,
    ElasticStream,
    load,
    reshard,
    resume,
    set_worker_states,
    verify,
)

BATCH = 32


LINE = json.dumps(list(range(1000, 1127)))[1:]


def row(index: int) -> torch.Tensor:
    return torch.tensor(json.loads(f"[{index}, {LINE}"))


class Rows(Dataset):
    def __len__(self) -> int:
        return 200_000

    def __getitem__(self, index: int) -> torch.Tensor:
        return row(index)


class StatelessRows(IterableDataset):
    at = 0

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size

    def __iter__(self) -> Iterator[torch.Tensor]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        while True:
            self.at += 1
            yield row((self.at * self.world_size + self.rank) * workers + worker)


class StreamedRows(StatelessRows):
    def state_dict(self) -> dict[str, int]:
        return {"at": self.at}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.at = state["at"]


class Integers(StreamedRows):
    def __iter__(self) -> Iterator[int]:
        while True:
            self.at += 1
            yield self.at


def peak_megabytes(work: Callable[[], object]) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def state_after(steps: int, loader: StatefulDataLoader) -> dict[str, Any]:
    for _ in islice(loader, steps):
        pass
    return loader.state_dict()


def stock_state() -> dict[str, Any]:
    sampler = StatefulDistributedSampler(range(10**4), 1, 0)
    state = state_after(3, StatefulDataLoader(range(10**4), BATCH, sampler=sampler))
    return set_worker_states(state, dict.fromkeys(range(8)))


def resharding() -> Iterator[Figure]:
    state = stock_state()

    def work(ranks: int, size: int) -> None:
        shape = {"world_size": ranks * 3 // 4, "num_workers": 4, "dataset_size": size}
        reshard([state] * ranks, **shape, sampler="distributed")

    cases = {
        "4,096 ranks": partial(work, 4096, 10**9),
        "1,024 ranks": partial(work, 1024, 10**9),
        "16,384 ranks": partial(work, 16384, 10**9),
        "4,096 ranks of 10^15 samples": partial(work, 4096, 10**15),
    }
    yield Figure("Reshard 4,096 ranks of 10^9 samples", "s", timed(cases, 3), target=1)
    del cases["16,384 ranks"]  # Tracing it is slow, and the others show how memory grows.
    peaks = {name: [peak_megabytes(case)] for name, case in cases.items()}
    yield Figure("The same, memory", "MB", peaks)


def at_90_percent(size: int, order: str) -> Callable[[], list[int]]:
    def loader() -> StatefulDataLoader:
        sampler = ElasticSampler(range(size), num_replicas=8, rank=0, order=order)
        return StatefulDataLoader(range(size), BATCH, sampler=sampler)

    state = loader().state_dict()
    state["_sampler_iter_state"]["sampler_iter_state"]["position"] = size * 9 // 10

    def first_batch() -> list[int]:
        resume(new := loader(), state)
        return next(iter(new)).tolist()

    return first_batch


def resuming() -> Iterator[Figure]:
    size = 10**7

    def stock_loader() -> StatefulDataLoader:
        sampler = StatefulDistributedSampler(range(size), 8, 0)
        return StatefulDataLoader(range(size), BATCH, sampler=sampler)

    state, position = stock_loader().state_dict(), size * 9 // 10 // 8
    state["_sampler_iter_state"] = {
        "samples_yielded": position,
        "sampler_state": {"yielded": position},
    }

    def stock() -> list[int]:
        (loader := stock_loader()).load_state_dict(state)
        return next(iter(loader)).tolist()

    def floor() -> list[int]:
        order = torch.randperm(size, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
        return order[position * 8 :: 8][:BATCH].tolist()

    contenders = {"ours": at_90_percent(size, "torch"), "torchdata": stock, "randperm alone": floor}
    samples = timed(contenders, 5, 1000)
    yield Figure('Resume at 90% of 10^7, order="torch"', "ms", samples, "torchdata", 1.5)

    ours = at_90_percent(10**9, "indexed")
    # The orders differ, so only the batches' sizes can be compared.
    contenders = {"ours": lambda: len(ours()), **grain_resume(10**9)}
    yield Figure(
        'Resume at 90% of 10^9, order="indexed"', "ms", timed(contenders, 9, 1000), "Grain", 1
    )
    sizes = {
        "10^9": ours,
        "10^6": at_90_percent(10**6, "indexed"),
        "10^12": at_90_percent(10**12, "indexed"),
    }
    yield Figure(
        "The same resume, memory", "MB", {n: [peak_megabytes(w)] for n, w in sizes.items()}
    )


def grain_resume(size: int) -> dict[str, Callable[[], int]]:
    import grain

    def first_batch(options: Any) -> int:
        dataset = grain.MapDataset.range(size).shuffle(0)[::8].batch(BATCH)
        batches = iter(dataset.to_iter_dataset(options))
        batches.set_state({**batches.get_state(), "next_index": len(dataset) * 9 // 10})
        return len(next(batches))

    return {
        "Grain": partial(first_batch, None),
        "Grain without prefetching": partial(first_batch, grain.ReadOptions(0, 0)),
    }


def rates(work: str, ours: Any, stock: Any, batches: int, target: float | None) -> Figure:
    """A round is eight turns of `batches` each, so that a machine's slow spells fall on both.

    A stream reads ahead in windows of a power of two. They reach their size in four turns of
    warm-up, and a round is a whole number of them, so that it reads as many rows as it counts.
    """

    def seconds_per_row(iterator: Iterator[Any]) -> float:
        start = time.perf_counter()
        count = sum(len(batch) for batch in islice(iterator, batches))
        return (time.perf_counter() - start) / count

    samples: dict[str, list[float]] = {"ours": [], "torchdata": []}
    for _ in range(7):
        iterators = {"ours": iter(ours()), "torchdata": iter(stock())}
        turns = {name: partial(seconds_per_row, each) for name, each in iterators.items()}
        gc.collect()
        for name, times in in_turns(turns, 4 + 8, collect=False).items():
            samples[name].append(1 / statistics.mean(times[4:]))
    return Figure(work, "rows/s", samples, "torchdata", target, higher_is_better=True)


def stream(workers: int, world_size: int = 1, **options: Any) -> StatefulDataLoader:
    dataset = ElasticStream(StreamedRows, rank=0, world_size=world_size, **options)
    return StatefulDataLoader(dataset, BATCH, num_workers=workers)


def steady() -> Iterator[Figure]:
    def sampled(kind: Any, workers: int) -> StatefulDataLoader:
        sampler = kind(Rows(), num_replicas=1, rank=0)
        return StatefulDataLoader(Rows(), BATCH, sampler=sampler, num_workers=workers)

    def stock_stream(workers: int) -> StatefulDataLoader:
        return StatefulDataLoader(StreamedRows(0, 1), BATCH, num_workers=workers)

    def compare(work: str, workers: int, ours: Any, stock: Any, target: float | None) -> Figure:
        batches = 32 if workers else 64
        return rates(work, partial(ours, workers), partial(stock, workers), batches, target)

    for workers, where in ((0, "no workers"), (1, "one worker")):
        ours, stock = partial(sampled, ElasticSampler), partial(sampled, StatefulDistributedSampler)
        yield compare(f"ElasticSampler, {where}", workers, ours, stock, 0.9)
        yield compare(f"ElasticStream, {where}", workers, stream, stock_stream, 0.9)
    yield rates(
        "ElasticStream, bare integers",
        lambda: StatefulDataLoader(ElasticStream(Integers, rank=0, world_size=1), BATCH),
        lambda: StatefulDataLoader(Integers(0, 1), BATCH),
        2048,
        0.9,
    )
    for work, world_size, streams, balance, target in (
        ("4 streams on one consumer", 1, 4, True, 0.9),
        ("4 streams on 3 consumers, whole (balance=False)", 3, 4, False, 0.9),
        ("4 streams on 3 consumers, which share two (the default)", 3, 4, True, 0.9),
        ("one stream shared by 2 consumers", 2, 1, True, None),
        ("one stream shared by 4 consumers", 4, 1, True, None),
    ):
        ours = partial(stream, world_size=world_size, streams=streams, balance=balance)
        yield compare(f"ElasticStream, {work}", 0, ours, stock_stream, target)


def replaying() -> Iterator[Figure]:
    def first_batch(make: Any) -> Callable[[], list[int]]:
        state = state_after(32_000 // BATCH, StatefulDataLoader(make(0, 1), BATCH))

        def work() -> list[int]:
            loader = StatefulDataLoader(ElasticStream(make, rank=0, world_size=1), BATCH)
            resume(loader, [state])
            return next(iter(loader)).tolist()

        return work

    contenders = {"ours": first_batch(StatelessRows), "with a state": first_batch(StreamedRows)}
    yield Figure("Resume a stream without a state at row 32,000", "ms", timed(contenders, 3, 1000))


def large_checkpoint() -> Iterator[Figure]:
    sampler = DistributedSampler(range(1000), 4, 0)
    state = state_after(3, StatefulDataLoader(range(1000), BATCH, sampler=sampler))
    with tempfile.TemporaryDirectory() as name:
        old, new = Path(name, "last.ckpt"), Path(name, "new")
        # Untouched pages of these tensors take no memory here either.
        torch.save(
            {
                "weights": [torch.empty(10**8, dtype=torch.uint8) for _ in range(50)],
                "loader": state,
            },
            old,
        )
        options = ["--out", new, "--old-world-size", "4", "--world-size", "2"]
        options += ["--sampler", "distributed"]
        argv = [sys.executable, "-m", "torchkeel.state", "reshard", old, *options]
        peak = 0
        with psutil.Popen(argv, stdout=subprocess.DEVNULL) as command:
            while command.poll() is None:
                memory = command.memory_info()
                peak = max(peak, memory.rss - getattr(memory, "shared", 0))
                time.sleep(0.005)
        if load(new) != reshard([state], old_world_size=4, world_size=2, sampler="distributed")[:1]:
            raise AssertionError("the command wrote another state")
    yield Figure(
        "Reshard a checkpoint with 5 GB of weights", "MB", {"ours": [peak / 1e6]}, target=500
    )


def many_ranks() -> Iterator[Figure]:
    ranks, size = 400, 10**6
    sampler = DistributedSampler(range(size), ranks, 0)
    state = state_after(3, StatefulDataLoader(range(size), BATCH, sampler=sampler))
    tensors = {str(index): torch.ones(2) for index in range(1200)}
    with tempfile.TemporaryDirectory() as name:
        torch.save({"training": tensors, "loader": state}, first := Path(name, "rank_0.pt"))
        for rank in range(1, ranks):
            Path(name, f"rank_{rank}.pt").hardlink_to(first)
        ours = timed({"ours": lambda: load(name)}, 1)
        # One file's time stands for each.
        stock = timed({"torch.load": lambda: torch.load(first)["loader"]}, 5, ranks)
    stock = {name: [statistics.median(times)] for name, times in stock.items()}
    yield Figure("Load 400 ranks' files", "s", ours | stock, "torch.load", 4)

    def check(world_size: int) -> bool:
        old = [state] * world_size
        new = reshard(old, world_size=world_size // 2, sampler="distributed")
        return verify(old, new, dataset_size=size, batch_size=BATCH * 8).ok

    cases = {f"{count:,} ranks": partial(check, count) for count in (1024, 4)}
    yield Figure("Verify 10^6 samples on 1,024 ranks", "s", timed(cases, 1))


def figures() -> Iterator[Figure]:
    for part in (resharding, resuming, steady, replaying, large_checkpoint, many_ranks):
        yield from part()
    yield from _state_trainers.figures()
