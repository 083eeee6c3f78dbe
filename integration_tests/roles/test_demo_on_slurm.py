"""The demo's job, which uses all five packages, across the nodes of the real Slurm."""

import json
from pathlib import Path

import pytest
from torchx.specs import AppState

from packages.roles.tests.helper import ddp
from torchkeel.roles import package, run, wait

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


@pytest.mark.slurm
@pytest.mark.timeout(900)
def test_the_demos_job_resumes_on_fewer_nodes(slurm, tmp_path):
    def train(name, nodes, *args):
        out = tmp_path / name
        values = {"num_replicas": nodes, "args+": [f"--out={out}", *args]}
        layers = {"train": values}, f"train.env.TORCHKEEL_RPC_KEY={'k' * 32}", package(EXAMPLES)
        handle = run(ddp(script="train.py", j="1x1"), *layers, scheduler="slurm")
        assert wait(handle, timeout=400).state == AppState.SUCCEEDED
        return [
            json.loads(line) for log in out.glob("*.jsonl") for line in log.read_text().splitlines()
        ]

    head = [entry for entry in train("first", 3) if entry["step"] <= 40]
    tail = train("second", 2, f"--resume={tmp_path / 'first/step-0040'}", "--workers=0")
    assert sorted(index for entry in head + tail for index in entry["samples"]) == list(range(2400))
    evaluations = [entry["held_out"] for entry in tail if "held_out" in entry]
    assert [(e["worker"], e["step"]) for e in evaluations] == [
        ("evaluator", s) for s in (60, 80, 100)
    ]
