"""A sample of the fault campaign. `nox -s faults` runs all of it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from integration_tests.debuginfo.campaign import trial
from integration_tests.debuginfo.campaign.faults import KINDS
from integration_tests.harness import Ranks

SAMPLES = {
    "gloo": [
        ("worker_sleeps", "ddp"),
        ("holds_the_gil_in_backward", "pipeline"),
        ("is_stopped_in_data", "mesh"),
        ("segfaults", "ddp"),
        ("sleeps_beside_a_thread_that_works", "ddp"),
        ("saves_with_the_gil_held", "ddp"),
        ("raises_behind_a_barrier", "ddp"),
        ("logs_and_retries", "pipeline"),
        ("lists_other_ranks_for_a_group", "ddp"),
        ("saves_many_small_files", "ddp"),
        ("evaluates", "pipeline"),
        ("skips_batches", "ddp"),
    ],
    "queued": [
        ("sleeps_in_backward", "fsdp"),
        ("sleeps_in_data", "pipeline"),
        ("sleeps_while_launches_hold_the_gil", "ddp"),
        ("skips_a_collective", "mesh"),
        ("exits_cleanly", "ddp"),
        ("is_killed_in_data", "ddp"),
        ("loads_a_slow_batch", "ddp"),
        ("evaluates_in_a_child", "pipeline"),
        ("sleeps_after_a_handled_error", "ddp"),
    ],
}
ON_A_CARD = [
    ("sleeps_in_data", "ddp"),
    ("sleeps_in_backward", "fsdp"),
    ("sleeps_in_forward", "mesh"),
    ("sleeps_in_data", "pipeline"),
    ("holds_the_gil_in_data", "ddp"),
    ("raises_behind_a_barrier", "ddp"),
    ("sleeps_past_the_timeout", "ddp"),
    ("saves_one_large_file", "ddp"),
]


@pytest.mark.parametrize("backend", SAMPLES)
def test_status_is_right_about_a_sample_of_faults_and_healthy_jobs(backend):
    cases = [trial.draw(kind, layout, backend) for kind, layout in SAMPLES[backend]]
    with ThreadPoolExecutor(6) as pool:  # They mostly sleep.
        results = list(pool.map(trial.run, cases))
    assert [result for result in results if result.score != "right"] == []
    healthy = [result for result in results if KINDS[result.case.kind].cause is None]
    assert {result.report.verdict for result in healthy} == {"busy"}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nccl"])
@pytest.mark.parametrize(("kind", "layout"), ON_A_CARD)
def test_status_is_right_on_nccl(backend, kind, layout):
    case = trial.draw(kind, layout, backend, reads_loss=True, steps=10)
    with Ranks("cuda" if backend == "nccl" else "cpu").gpus(case.world_size) as gpus:
        result = trial.run(case, gpus, stalled_after=5)
    assert result.score == "right", result.report
