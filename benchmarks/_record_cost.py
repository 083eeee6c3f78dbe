"""What the record and four scopes add to a training step, on any device."""

import statistics
import threading
import time
from pathlib import Path

import torch
from torch import nn

from benchmarks.measure import in_turns
from integration_tests.harness import Rank
from torchkeel import debuginfo

STEP_SECONDS = 0.05


class Training:
    """DDP on a perceptron, with a batch that makes a step last about 50 ms."""

    def __init__(self, device: torch.device) -> None:
        self.width = 4096 if device.type == "cuda" else 256
        layers = [m for _ in range(8) for m in (nn.Linear(self.width, self.width), nn.GELU())]
        self.model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)
        self.working = 0.0
        """The processor time that this thread has spent inside the phases."""
        rows = 256
        for _ in range(4):
            self.batch = torch.randn(rows, self.width, device=device)
            seconds = statistics.median(self.timed(self.plain)[1] for _ in range(3))
            rows = max(1, round(rows * min(8, STEP_SECONDS / seconds)))

    def timed(self, step, number: int = 0) -> tuple[float, float]:
        """The processor time between the step's phases, and the time that it takes."""
        self.working, began, used = 0.0, time.perf_counter(), time.thread_time()
        step(number)
        between = time.thread_time() - used - self.working
        self.loss.item()  # It waits for the device.
        return between, time.perf_counter() - began

    def work(self, phase) -> None:
        began = time.thread_time()
        phase()
        self.working += time.thread_time() - began

    def forward(self) -> None:
        self.loss = self.model(self.batch).square().mean()

    def backward(self) -> None:
        self.loss.backward()

    def plain(self, number: int) -> None:
        self.work(self.forward)
        self.work(self.backward)
        self.work(self.optimizer.step)
        self.work(self.optimizer.zero_grad)

    def scoped(self, number: int) -> None:
        with debuginfo.scope(step=number):
            with debuginfo.scope(phase="forward"):
                self.work(self.forward)
            with debuginfo.scope(phase="backward"):
                self.work(self.backward)
            with debuginfo.scope(phase="optimizer"):
                self.work(self.optimizer.step)
                self.work(self.optimizer.zero_grad)


def cpu_share(training: Training, folder: Path, steps: int) -> float:
    """Percent of 50 ms: the scopes, the record's hooks, and its threads."""
    # A model and an optimizer that do no work, so that what differs is the cost of hooks.
    model = nn.Sequential(*(nn.Identity() for _ in training.model.modules()))
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))])

    def run(step) -> float:
        costs = []
        for number in range(steps):
            between = training.timed(step, number)[0]
            began = time.thread_time()
            model(None)
            optimizer.step()
            costs.append(between + time.thread_time() - began)
        return statistics.median(costs)

    plain, before = run(training.plain), _threads()
    with debuginfo.record(folder):
        training.timed(training.scoped)
        start, used = time.perf_counter(), _threads()
        extra = run(training.scoped) - plain
        background = sum(t - used.get(n, 0) for n, t in _threads().items() if n not in before)
        return 100 * (extra / STEP_SECONDS + background / (time.perf_counter() - start))


def _threads() -> dict[int, float]:
    """The processor time of each of Python's threads."""
    return {
        thread.native_id: time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
        for thread in threading.enumerate()
        if not isinstance(thread, threading._DummyThread)
    }


def cpu_shares(rank: Rank, rounds: int, steps: int) -> list[float]:
    training = Training(rank.device)
    return [cpu_share(training, rank.directory / "records", steps) for _ in range(rounds)]


def shares_and_steps(rank: Rank, rounds: int, steps: int) -> tuple[list[float], dict]:
    """Also the milliseconds of whole steps, with the record and without."""
    training, folder = Training(rank.device), rank.directory / "records"

    def milliseconds(step) -> float:
        return 1e3 * statistics.fmean(training.timed(step, n)[1] for n in range(steps))

    def recorded() -> float:
        with debuginfo.record(folder):
            return milliseconds(training.scoped)

    shares = [cpu_share(training, folder, steps) for _ in range(rounds)]
    turns = {"torchkeel": recorded, "no record": lambda: milliseconds(training.plain)}
    return shares, in_turns(turns, rounds, collect=False)
