"""Scripts of third-party trainers run unchanged under `torchkeel-run`, and recover from a hang."""

import pytest

from integration_tests.debuginfo.launcher.helper import ALONE, COMMAND, SCRIPT, events
from integration_tests.harness import run_command

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(600)]
TRAINER = SCRIPT.with_name("trainer_script.py")
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [("transformers", "own-code"), ("accelerate", "loader-worker"), ("lightning", "loader-worker")],
)
def test_a_hang_in_the_dataset_is_named_and_the_job_finishes(tmp_path, name, cause):
    options = [
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--stall-timeout=8",
        f"--records={tmp_path}/r",
    ]
    run_command([*COMMAND, *ALONE, *options, TRAINER, name, tmp_path], env=QUIET, timeout=580)
    found = events(tmp_path / "r")
    ends = [at for at, event in enumerate(found) if event["event"] in ("restart", "finish")]
    assert [found[at]["event"] for at in ends] == ["restart", "finish"]
    (suspect,) = found[ends[0] - 1]["suspects"]
    assert (suspect["rank"], suspect["cause"], suspect["file"]) == (1, cause, str(TRAINER))
    assert "time.sleep" in TRAINER.read_text().splitlines()[suspect["line"] - 1]
