"""Run one function on several ranks, under a deadline, and leave no process behind.

def body(rank, scale):
    value = torch.tensor([rank.index * scale], device=rank.device)
    dist.all_reduce(value)
    return value.item()

def test_sum(ranks):  # the fixture runs the test on CPU with gloo and on GPUs with NCCL
    assert ranks.run(body, 2, 10) == [10, 10]

`run_ranks` does the same without the fixture, on CPU. `start_ranks` hands over the running job,
for tests that kill or stop ranks. `run_command` and `torchrun` run programs.
"""

from integration_tests.harness._command import Command, run_command, start_command, torchrun
from integration_tests.harness._devices import Ranks, lease_gpus
from integration_tests.harness._job import (
    Job,
    Outcome,
    RankError,
    RankTimeoutError,
    gpu_environment,
    run_ranks,
    start_ranks,
)
from integration_tests.harness._processes import is_running, wait_until
from integration_tests.harness._rank import Rank

__all__ = [
    "Command",
    "Job",
    "Outcome",
    "Rank",
    "RankError",
    "RankTimeoutError",
    "Ranks",
    "gpu_environment",
    "is_running",
    "lease_gpus",
    "run_command",
    "run_ranks",
    "start_command",
    "start_ranks",
    "torchrun",
    "wait_until",
]
