"""The demo's job, which uses all five packages, across the nodes of the real Slurm."""

import json
from pathlib import Path

import pytest
from torchx.specs import AppState

from integration_tests.debuginfo.launcher.helper import events
from packages.roles.tests.helper import ddp
from torchkeel.roles import package, run, wait

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


@pytest.mark.slurm
@pytest.mark.timeout(900)
def test_the_demos_job_hangs_on_three_nodes_and_resumes_on_two(slurm, tmp_path):
    out = tmp_path / "run"

    def train(nodes, *args):
        env = {"PET_STALL_TIMEOUT": "10", "PET_ON_STALL": "exit", "PET_RECORDS": str(tmp_path)}
        values = {
            "launcher": "torchkeel-run",
            "num_replicas": nodes,
            "args+": [f"--out={out}", "--replica=${replica_id}", *args],
            "env": {**env, "TORCHKEEL_RPC_KEY": "k" * 32},
        }
        app = ddp(script="train.py", j="1x1")
        return wait(run(app, {"train": values}, package(EXAMPLES), scheduler="slurm"), timeout=400)

    def samples(pattern, last_step):
        lines = [line for log in out.glob(pattern) for line in log.read_text().splitlines()]
        return [i for step, _, batch in map(json.loads, lines) if step <= last_step for i in batch]

    assert train(3, "--faulty-replica=1").state == AppState.FAILED
    [[suspect]] = (event["suspects"] for event in events(tmp_path) if event["event"] == "stall")
    assert "stops answering" in (EXAMPLES / "train.py").read_text().split("\n")[suspect["line"] - 1]
    assert train(2).state == AppState.SUCCEEDED
    assert sorted(samples("*-of-3.jsonl", 20) + samples("*-of-2.jsonl", 100)) == list(range(2400))
