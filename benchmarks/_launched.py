"""The script that each launcher runs. It writes what it measured to a folder."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

work, folder, rank = sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"])
if (folder / "deadlocked").exists():
    (folder / "restarted").touch()
    sys.exit(0)

import psutil  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

dist.init_process_group("gloo", timeout=timedelta(seconds=45))
weights = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weights], lr=0.01)


def step(seconds: float) -> None:
    weights.sum().backward()
    time.sleep(seconds)
    dist.all_reduce(weights.grad)
    optimizer.step()


def used() -> float:
    """By this rank but for gloo's threads, and its share of the launcher and its other children."""
    agent = psutil.Process().parent()
    others = [p for p in (agent, *agent.children()) if __file__ not in p.cmdline()[1:3]]
    return seconds_of(os.getpid()) + sum(seconds_of(p.pid) for p in others) / dist.get_world_size()


def seconds_of(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").iterdir()
    counted = [thread for thread in threads if "gloo" not in (thread / "comm").read_text()]
    return sum(int((thread / "schedstat").read_text().split()[0]) / 1e9 for thread in counted)


step(0)
(folder / "stepped").touch()
if work == "steps":
    for _ in range(20):
        step(0.05)
    before = used()
    for _ in range(200):
        step(0.05)
    (folder / f"cost{rank}").write_text(str((used() - before) / 200))
elif work == "deadlock":
    dist.barrier()
    (folder / "deadlocked").touch()
    dist.barrier() if rank == 1 else step(0)
dist.destroy_process_group()
