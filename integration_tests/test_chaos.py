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


def saves(folder, attempt="*"):
    """The steps of the complete checkpoints."""
    return {int(p.parent.name.split("-")[1]) for p in folder.glob(f"step-*-{attempt}/.metadata")}


def shared_files(processes):
    """What the processes have mapped or open in /dev/shm, but for Intel OpenMP's own marker."""
    paths = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, AttributeError):  # macOS shows no maps.
            paths |= {Path(each.path) for each in (*process.memory_maps(), *process.open_files())}
    return {path for path in paths if path.match("/dev/shm/[!_]*")}


def strike(job, folder, rank, step, phase, stop):
    """Hit the rank at that step and phase, or later. Return the job's processes and segments."""

    def due():
        _, at, doing = progress(folder, rank)
        return at >= step and doing == phase and (phase != "save" or at not in saves(folder))

    def caught():
        assert job.process.poll() is None, job.stderr
        if not due():
            return False
        process = psutil.Process(progress(folder, rank)[0])
        process.suspend()
        if due():  # It may have moved on before the signal came.
            return True
        process.resume()
        return False

    wait_until(caught, f"step {step}", 240)
    pid = progress(folder, rank)[0]
    processes = psutil.Process(job.process.pid).children(recursive=True)
    segments = shared_files(processes)
    if stop:
        # As a scheduler ends a job that hangs: SIGTERM to the launcher, then SIGKILL.
        job.process.terminate()
        others = [int(p.read_text().split()[0]) for p in folder.glob("progress-*")]
        wait_until(lambda: not any(is_running(p) for p in others if p != pid), "the other ranks")
    os.kill(pid, signal.SIGKILL)
    return processes, segments


def assert_nothing_is_left(processes, segments):
    wait_until(lambda: not any(is_running(process.pid) for process in processes), "orphans")
    pids = {str(process.pid) for process in processes}
    named = {path for path in Path("/dev/shm").glob("[!_]*") if pids & set(path.name.split("_"))}
    assert [path for path in segments | named if path.exists()] == []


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
        name, before = f"{attempt:02}", saves(tmp_path)
        command = torchrun(world, chaos_job.__file__, tmp_path, kind, steps)
        with start_command(command, env={"ATTEMPT": name}) as job:
            if attempt == resizes:
                job.wait(240)
            else:
                step, phase = 25 * attempt + rng.randint(5, 25), ("save", "train")[attempt % 2]
                hit = strike(job, tmp_path, rng.randrange(world), step, phase, attempt % 3 == 1)
                assert job.wait(check=False).returncode
                assert_nothing_is_left(*hit)
        # A job that began anew each time would also end with the right weights.
        assert before or attempt == 0
        assert not before & saves(tmp_path, name)

    expected = uninterrupted(steps)
    final = {
        "weights": {name: torch.zeros_like(tensor) for name, tensor in expected.items()},
        "counts": torch.zeros(chaos_job.EPOCHS, steps // chaos_job.EPOCHS * chaos_job.GLOBAL_BATCH),
    }
    dcp.load(final, checkpoint_id=max(tmp_path.glob("step-*/.metadata")).parent)
    assert final["counts"].unique().tolist() == [1]
    torch.testing.assert_close(final["weights"], expected, atol=1e-4, rtol=1e-3)
