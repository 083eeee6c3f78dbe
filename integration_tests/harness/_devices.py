"""Run one test body on CPU or on GPUs that no other test is using."""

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


@contextlib.contextmanager
def lease(count: int, total: int, directory: Path, timeout: float = 240) -> Iterator[list[int]]:
    """Hold `count` of `total` devices. Taking all or none keeps two tests from deadlocking."""
    locks = [filelock.FileLock(directory / f"gpu{index}.lock") for index in range(total)]
    held: list[int] = []

    def release() -> None:
        while held:
            locks[held.pop()].release()

    def take() -> bool:
        for index, lock in enumerate(locks):
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(blocking=False)
                held.append(index)
            if len(held) == count:
                return True
        release()
        return False

    wait_until(take, f"{count} free GPUs", timeout)
    try:
        yield list(held)
    finally:
        release()


@dataclass(frozen=True, slots=True)
class Ranks:
    """`start_ranks` and `run_ranks` on one type of device. The `ranks` fixture gives each type."""

    device_type: str

    @contextlib.contextmanager
    def start(
        self, body: Callable[..., Any], world_size: int, *args: Any, **options: Any
    ) -> Iterator[Job]:
        with (
            self._gpus(world_size) as gpus,
            start_ranks(body, world_size, *args, gpus=gpus, **options) as job,
        ):
            yield job

    def run(self, body: Callable[..., Any], world_size: int, *args: Any, **options: Any) -> list:
        with self.start(body, world_size, *args, **options) as job:
            return job.results()

    def _gpus(self, count: int) -> contextlib.AbstractContextManager[list[int]]:
        if self.device_type == "cpu":
            return contextlib.nullcontext([])
        total = torch.cuda.device_count()
        if total < count:
            pytest.skip(f"needs {count} GPUs, found {total}")
        directory = Path(tempfile.gettempdir(), f"torchkeel-gpus-{os.getuid()}")
        directory.mkdir(mode=0o700, exist_ok=True)
        return lease(count, total, directory)
