"""Run one test body on CPU or on GPUs, which are leased or, if there is only one, shared."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import pytest
import torch

from integration_tests.harness._job import Job, start_ranks
from integration_tests.harness._processes import wait_until

NO_SHARING = "TORCHKEEL_TEST_NO_GPU_SHARING"
"""Set where ranks cannot share a card, so that tests of several ranks are skipped."""


@contextlib.contextmanager
def lease(count: int, total: int, directory: Path, timeout: float = 240) -> Iterator[list[int]]:
    """Hold `count` of `total` devices.

    One test at a time collects devices as they come free, so that two cannot deadlock, and small
    tests cannot starve a large one.
    """
    locks = [filelock.FileLock(directory / f"gpu{index}.lock") for index in range(total)]
    turn = filelock.FileLock(directory / "turn.lock")

    def holds(lock: filelock.BaseFileLock) -> bool:
        if not lock.is_locked:
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(blocking=False)
        return lock.is_locked

    def held() -> list[int]:
        return [index for index, lock in enumerate(locks) if lock.is_locked]

    def collect() -> bool:
        return holds(turn) and any(holds(lock) and len(held()) == count for lock in locks)

    try:
        wait_until(collect, f"{count} free GPUs", timeout)
        turn.release()
        yield held()
    finally:
        for lock in (*locks, turn):
            lock.release()


def lease_gpus(count: int, *, share: bool = True) -> contextlib.AbstractContextManager[list[int]]:
    """Each rank's card, for `start_ranks` or `gpu_environment`.

    On a machine with one card, all ranks of all tests share it, unless `share` is false. Elsewhere
    each rank has its own, and the test is skipped if there are too few.
    """
    total = torch.cuda.device_count()
    if total == 1 and (count == 1 or (share and not os.environ.get(NO_SHARING))):
        return contextlib.nullcontext([0] * count)
    if total < count:
        pytest.skip(f"needs {count} GPUs, found {total}")
    directory = Path(tempfile.gettempdir(), f"torchkeel-gpus-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    return lease(count, total, directory)


@dataclass(frozen=True, slots=True)
class Ranks:
    """`start_ranks` and `run_ranks` on one type of device. The `ranks` fixture gives each type."""

    device_type: str

    @contextlib.contextmanager
    def start(
        self, body: Callable[..., Any], world_size: int, *args: Any, **options: Any
    ) -> Iterator[Job]:
        with (
            self.gpus(world_size) as gpus,
            start_ranks(body, world_size, *args, gpus=gpus, **options) as job,
        ):
            yield job

    def run(self, body: Callable[..., Any], world_size: int, *args: Any, **options: Any) -> list:
        with self.start(body, world_size, *args, **options) as job:
            return job.results()

    def gpus(self, count: int) -> contextlib.AbstractContextManager[list[int]]:
        """Each rank's card, for ranks that a test starts by itself. On CPU there are none."""
        return contextlib.nullcontext([]) if self.device_type == "cpu" else lease_gpus(count)
