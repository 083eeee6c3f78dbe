"""Kill and stop ranks at seeded moments, resize, and end with an uninterrupted run's weights."""

import contextlib
import os
import random
import signal
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader, DistributedSampler

from integration_tests import chaos_job
from integration_tests.harness import is_running, start_command, torchrun, wait_until

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.timeout(1500),
]


def uninterrupted(steps):
    """One process, stock parts."""
    model, samples = chaos_job.build(steps)
    optimizer, sampler = chaos_job.make_optimizer(model), DistributedSampler(samples, 1, 0)
    for epoch in range(chaos_job.EPOCHS):
        sampler.set_epoch(epoch)
        for _, rows in DataLoader(samples, chaos_job.GLOBAL_BATCH, sampler=sampler):
            chaos_job.train_step(model, optimizer, rows)
    return model.state_dict()


def progress(folder, rank):
    with contextlib.suppress(FileNotFoundError):
        pid, step, phase = (folder / f"progress-{rank}").read_text().split()
        return int(pid), int(step), phase
    return 0, 0, ""


def strike(job, folder, rank, step, phase, stop):
    """Hit the rank once it is at that step and phase. Return all processes of the job."""

    def due():
        assert job.process.poll() is None, job.stderr
        _, at, doing = progress(folder, rank)
        return at >= step and doing == phase

    wait_until(due, f"step {step}", 240)
    pid = progress(folder, rank)[0]
    os.kill(pid, signal.SIGSTOP)
    processes = psutil.Process(job.process.pid).children(recursive=True)
    if stop:
        # As a scheduler ends a job that hangs: SIGTERM to the launcher, then SIGKILL.
        job.process.terminate()
        others = [int(p.read_text().split()[0]) for p in folder.glob("progress-*")]
        wait_until(lambda: not any(is_running(p) for p in others if p != pid), "the other ranks")
    os.kill(pid, signal.SIGKILL)
    return processes


def segments(processes):
    """Shared memory named after a process of the job, but for Intel OpenMP's own marker."""
    pids = {str(process.pid) for process in processes}
    return [path for path in Path("/dev/shm").glob("[!_]*") if pids & set(path.name.split("_"))]


@pytest.mark.parametrize(
    ("kind", "resizes"),
    [
        ("fsdp", 2),
        pytest.param("ddp", 10, marks=pytest.mark.soak),
        pytest.param("fsdp", 10, marks=pytest.mark.soak),
    ],
)
def test_a_job_that_is_killed_and_resized_trains_as_if_it_were_not(tmp_path, kind, resizes):
    rng, steps, world = random.Random(f"{kind} {resizes}"), 30 * (resizes + 1), 0
    for attempt in range(resizes + 1):
        world = rng.choice([size for size in (1, 2, 3, 4)[: resizes + 1] if size != world])
        for stale in tmp_path.glob("progress-*"):
            stale.unlink()
        env = {"ATTEMPT": f"{attempt:02}", "TORCHKEEL_RPC_KEY": "k" * 32}
        with start_command(
            torchrun(world, chaos_job.__file__, tmp_path, kind, steps), env=env
        ) as job:
            if attempt == resizes:
                job.wait(240)
                break
            step, phase = 25 * attempt + rng.randint(5, 25), ("save", "train")[attempt % 2]
            processes = strike(job, tmp_path, rng.randrange(world), step, phase, attempt % 3 == 1)
            assert job.wait(check=False).returncode
            wait_until(lambda left=processes: not any(is_running(p.pid) for p in left), "orphans")
            assert segments(processes) == []

    expected = uninterrupted(steps)
    final = {
        "weights": {name: torch.zeros_like(tensor) for name, tensor in expected.items()},
        "counts": torch.zeros(chaos_job.EPOCHS, steps // chaos_job.EPOCHS * chaos_job.GLOBAL_BATCH),
    }
    dcp.load(final, checkpoint_id=max(tmp_path.glob("step-*/.metadata")).parent)
    assert final["counts"].unique().tolist() == [1]
    torch.testing.assert_close(final["weights"], expected, atol=1e-4, rtol=1e-3)
