"""Start ranks, collect what they return, and clean up."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from integration_tests.harness import _processes, _rank
from integration_tests.harness._rank import Rank

# Forking from a process that has imported these takes 0.1 s; spawning takes 3.5 s.
multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "pytest", _rank.__name__])


class RankError(AssertionError):
    """A rank raised or died."""


class RankTimeoutError(RankError):
    """Ranks were still running at the deadline. The message holds their stacks."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """How one rank ended."""

    value: Any
    error: str | None
    """A traceback or the cause of death; None if the body returned."""
    exit_code: int


class Job:
    """Running ranks. All waits share one deadline."""

    def __init__(self, ranks: Sequence[Rank], processes: Sequence[Any], timeout: float) -> None:
        self._ranks = ranks
        self._processes = processes
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self.directory = ranks[0].directory
        self.pids: list[int] = [process.pid for process in processes]

    def send_signal(self, rank: int, number: int = signal.SIGKILL) -> None:
        if self._processes[rank].is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pids[rank], number)

    def output(self, rank: int) -> str:
        """What the rank has printed so far."""
        file = self._ranks[rank].file("output")
        return file.read_text(errors="replace") if file.exists() else ""

    def outcomes(self, ranks: Iterable[int] | None = None) -> list[Outcome]:
        """Wait for these ranks (by default all), however they end."""
        ranks = list(range(len(self.pids)) if ranks is None else ranks)
        ended = dict(self._as_they_end(ranks))
        return [ended[rank] for rank in ranks]

    def results(self, ranks: Iterable[int] | None = None) -> list[Any]:
        """What these ranks (by default all) returned. Raises as soon as one of them fails."""
        ranks = list(range(len(self.pids)) if ranks is None else ranks)
        for _, outcome in self._as_they_end(ranks):
            if outcome.error is not None:
                # A rank's death makes its peers fail too, so show all that have ended.
                ended = {r: self._outcome(r) for r in ranks if not self._processes[r].is_alive()}
                raise RankError(
                    "\n".join(f"rank {r} {o.error}" for r, o in ended.items() if o.error)
                )
        return [self._outcome(rank).value for rank in ranks]

    def _as_they_end(self, ranks: Iterable[int]) -> Iterator[tuple[int, Outcome]]:
        running = set(ranks)
        while running:
            if time.monotonic() > self._deadline:
                raise RankTimeoutError(self._stacks(sorted(running)))
            # Poll too: the children of a spawned rank keep its sentinel open.
            multiprocessing.connection.wait([self._processes[r].sentinel for r in running], 0.1)
            for rank in [r for r in sorted(running) if not self._processes[r].is_alive()]:
                running.remove(rank)
                yield rank, self._outcome(rank)

    def _outcome(self, rank: int) -> Outcome:
        code = self._processes[rank].exitcode
        file = self._ranks[rank].file("result")
        value, error = pickle.loads(file.read_bytes()) if file.exists() else (None, None)
        if error is not None:
            error = f"raised:\n{error}"
        elif code < 0:
            error = f"was killed by {signal.Signals(-code).name}\n{self.output(rank)}"
        elif code or not file.exists():
            error = f"exited with code {code}\n{self.output(rank)}"
        return Outcome(value, error, code)

    def _stacks(self, ranks: Sequence[int]) -> str:
        before = {rank: len(self.output(rank)) for rank in ranks}
        for rank in ranks:
            self.send_signal(rank, _rank.DUMP_STACKS)
            self.send_signal(rank, signal.SIGCONT)

        def stacks() -> list[str]:
            return [self.output(rank)[before[rank] :] for rank in ranks]

        with contextlib.suppress(TimeoutError):
            _processes.wait_until(
                lambda: all("in _bootstrap\n" in s for s in stacks()), "stacks", 5
            )
        return f"ranks {list(ranks)} were still running after {self._timeout} s\n" + "\n".join(
            f"rank {rank}:\n{stack}" for rank, stack in zip(ranks, stacks(), strict=True)
        )


def gpu_environment(gpus: Sequence[int], rank: int) -> dict[str, str]:
    """The variables that put a rank on `gpus[rank]`, which it then knows as `cuda:LOCAL_RANK`.

    Set them before the rank first uses CUDA. With no GPUs there are none.
    """
    if not gpus:
        return {}
    cards = list(dict.fromkeys(gpus))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[card].strip() if visible else str(card) for card in cards]
    env = {"CUDA_VISIBLE_DEVICES": ",".join(names), "LOCAL_RANK": str(cards.index(gpus[rank]))}
    if len(cards) < len(gpus):
        # NCCL refuses two ranks on one card of one host. Ranks that claim to be different hosts
        # pass that check, and talk over loopback.
        env |= {
            "NCCL_HOSTID": f"torchkeel-test-rank-{rank}",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
            "NCCL_NET": "Socket",
            "NCCL_NVLS_ENABLE": "0",
            "NCCL_MNNVL_ENABLE": "0",
        }
    return env


@contextlib.contextmanager
def start_ranks(
    body: Callable[..., Any],
    world_size: int,
    *args: Any,
    timeout: float = 120,
    env: Mapping[str, str] | None = None,
    process_group: bool = True,
    start_method: str | None = None,
    gpus: Sequence[int] = (),
) -> Iterator[Job]:
    """Start `body(rank, *args)` on each rank. Leaving the block ends all that the ranks started.

    Ranks get the caller's environment and warning filters, `env`, RANK, LOCAL_RANK and WORLD_SIZE,
    and a default process group unless `process_group` is false. The body may be a closure.
    `gpus` gives each rank's card. The ranks see those cards alone, and may share one.
    """
    context = multiprocessing.get_context(start_method or ("spawn" if gpus else "forkserver"))
    mark = _processes.new_mark()
    shared = {**_processes.environment(mark), "WORLD_SIZE": str(world_size), **(env or {})}
    devices = [torch.device("cpu")] * world_size
    placed = [gpu_environment(gpus, index) for index in range(world_size)]
    if gpus:
        devices = [torch.device("cuda", int(own["LOCAL_RANK"])) for own in placed]
    processes = []
    with tempfile.TemporaryDirectory(prefix="ranks-") as name:
        ranks = [Rank(index, world_size, devices[index], Path(name)) for index in range(world_size)]
        Path(name, "body").write_bytes(cloudpickle.dumps((body, args, warnings.filters)))
        try:
            for rank in ranks:
                own = {"RANK": str(rank.index), "LOCAL_RANK": str(rank.index), **shared}
                own |= placed[rank.index]
                process = context.Process(target=_rank.main, args=(rank, own, process_group))
                process.start()
                processes.append(process)
            yield Job(ranks, processes, timeout)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
            _processes.end_all({process.pid for process in processes}, mark)
            for rank, process in zip(ranks, processes, strict=False):
                process.join()
                process.close()
                if rank.file("output").exists():
                    for line in rank.file("output").read_text(errors="replace").splitlines():
                        print(f"[rank {rank.index}] {line}", file=sys.stderr)


def run_ranks(body: Callable[..., Any], world_size: int, *args: Any, **options: Any) -> list[Any]:
    """Return what `body(rank, *args)` returned on each rank. Options are those of `start_ranks`."""
    with start_ranks(body, world_size, *args, **options) as job:
        return job.results()
