from torchx.specs import AppState

from integration_tests.roles.ddp_job import ENV, check_ranks, write_code
from packages.roles.tests.helper import AWKWARD, ddp
from torchkeel.roles import package, run, wait


def test_a_one_node_job_grows_to_two_and_runs_its_snapshot(tmp_path):
    code = write_code(tmp_path / "code")
    handle = run(
        ddp("--own", script="train.py", j="1x4"),
        {"train": {"num_replicas": 2, "nproc_per_node": 1, "max_restarts": 2, "env": ENV}},
        {"train.args+": [*AWKWARD, "${local_rank}"]},
        package(code),
    )
    (code / "settings.py").write_text("VERSION = 'edited'")
    assert wait(handle, timeout=240).state == AppState.SUCCEEDED
    (folder,) = (tmp_path / "store-jobs").iterdir()
    ranks = check_ranks(folder, 2)
    assert [seen["env"]["GROUP_RANK"] for seen in ranks] == ["0", "1"]
    assert {seen["env"]["TORCHELASTIC_MAX_RESTARTS"] for seen in ranks} == {"2"}
