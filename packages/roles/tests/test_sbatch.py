"""What reaches sbatch. Its stand-ins run the script; integration_tests has the real Slurm."""

import json
import os
import sys
from pathlib import Path

import pytest
from torchx import specs
from torchx.runner import get_runner

from packages.roles.tests.helper import AWKWARD, command, ddp, job, request, single, write_tree
from torchkeel.roles import OverrideError, apply, run

SBATCH = """#!/bin/bash
for word; do case $word in --chdir=*) cd "${word#*=}";; esac; done
env | grep ^SBATCH_ > sbatch-variables
SLURM_JOB_ID=7 bash "${@: -1}" > slurm-7.out 2>&1
echo 7
"""
SRUN = """#!/bin/bash
echo "$@" > srun-arguments
while [[ $1 == --* ]]; do shift; done
exec "$@"
"""
ALLOWED = "*.metadata.allow_visible_secrets=true"
PROBE = "import json, os, sys; json.dump([sys.argv[2:], dict(os.environ)], open(sys.argv[1], 'w'))"


@pytest.fixture
def stand_ins():
    write_tree(Path.home(), {"sbatch": SBATCH, "srun": SRUN})
    for name in ("sbatch", "srun"):
        (Path.home() / name).chmod(0o755)


def directives(app, *layers, **cfg):
    script = request(apply(app, *layers), "slurm", **cfg).materialize()
    return [line.split()[1:] for line in script.splitlines() if line.startswith("#SBATCH --")]


@pytest.mark.parametrize("plain_runner", [False, True])
def test_a_secret_reaches_the_job_and_no_file_or_line_of_slurms(stand_ins, tmp_path, plain_runner):
    env = {f"TOKEN_{n}": f"s3cr3t{text}" for n, text in enumerate(AWKWARD)}
    env["URL"] = "https://me:s3cr3t@host/${app_id}?a=1,2"
    layer = {
        "main": {"env": env, "args+": ["--token", "s3cr3t $x"], "slurm.export": "A_KEY=s3cr3t"}
    }
    app = apply(single(sys.executable, "-c", PROBE, str(tmp_path / "seen")), layer, ALLOWED)
    before = dict(os.environ)
    get_runner().run(app, "slurm") if plain_runner else run(
        app, scheduler="slurm", cfg={"job_dir": "j"}
    )
    args, seen = json.loads((tmp_path / "seen").read_text())
    env |= {"URL": env["URL"].replace("${app_id}", "7"), "A_KEY": "s3cr3t"}
    assert args == ["--token", "s3cr3t $x"]
    assert {name: value for name, value in seen.items() if "s3cr3t" in value} == env
    files = [path for top in (Path.cwd(), Path.home()) for path in top.rglob("*") if path.is_file()]
    assert {"slurm-7.out", "srun-arguments"} <= {path.name for path in files}
    assert [path for path in files if b"s3cr3t" in path.read_bytes()] == []
    assert dict(os.environ) == before


def test_torchxs_own_copy_into_job_dir_is_private(stand_ins, tmp_path):
    write_tree(Path.cwd(), {"deploy.pem": "key"})
    command("run", "-s", "slurm", "-cfg", f"job_dir={tmp_path}/job", "utils.echo")
    assert (tmp_path / "job/deploy.pem").stat().st_mode & 0o077 == 0


def test_set_up_lines_run_before_the_command_and_a_failed_one_stops_it(stand_ins, tmp_path):
    app = single(sys.executable, "-c", PROBE, str(tmp_path / "seen"))
    run(app, "*.slurm.setup=false && true", scheduler="slurm")
    assert not (tmp_path / "seen").exists()
    lines = ["*.slurm.setup=load() {\n export A=$1\n}", "*.slurm.setup+=load 'x y'  # a comment"]
    run(app, *lines, scheduler="slurm")
    assert json.loads((tmp_path / "seen").read_text())[1]["A"] == "x y"


def test_an_exported_variable_only_fills_in_what_the_job_does_not_say(stand_ins, monkeypatch):
    names = "PARTITION TIMELIMIT MEM_PER_CPU ARRAY_INX WAIT JOB_NAME GPUS NO_REQUEUE ACCOUNT"
    for name in names.split():
        monkeypatch.setenv(f"SBATCH_{name}", "1")
    app = single("true", resource=specs.Resource(1, 2, 100))
    run(app, "*.slurm.time=5", scheduler="slurm", cfg={"partition": "gpu"})
    assert Path("sbatch-variables").read_text() == "SBATCH_ACCOUNT=1\n"
    app.roles += single("true").roles
    app.roles[1].name = "side"
    main, side = directives(app, "main.slurm.partition=gpu")
    monkeypatch.setenv("SBATCH_COMMENT", "which sbatch does not read")
    assert "comment" not in str(directives(app))
    assert ("--partition=gpu" in main, "--partition=1" in side) == (True, True)


def test_a_job_name_keeps_the_replicas_number_that_torchx_reads():
    found = directives(ddp(script="t.py", j="2x1"), "t.slurm.job-name=llama-ft")
    names = [word for words in found for word in words if "job-name" in word]
    assert names == ["--job-name=llama-ft-0", "--job-name=llama-ft-1"]


def test_a_secret_stays_one_where_it_is_repeated_without_its_name(stand_ins, tmp_path):
    sets = ["env.HF_TOKEN=s3cr3t-0", "env.HUB=s3cr3t-0", "args+=--hub=s3cr3t-0"]
    words = [*(f"--set=sh.{each}" for each in sets), "utils.sh", "echo"]
    for shown in (["diff"], ["run", "-s", "slurm", "--dryrun"]):
        assert "s3cr3t" not in command(*shown, *words).output
    app = single(sys.executable, "-c", PROBE, str(tmp_path / "seen"))
    run(app, *(f"main.{each}" for each in sets), ALLOWED, scheduler="slurm", cfg={"job_dir": "j"})
    args, seen = json.loads((tmp_path / "seen").read_text())
    assert (args, seen["HUB"]) == (["--hub=s3cr3t-0"], "s3cr3t-0")
    files = [path for top in (Path.cwd(), Path.home()) for path in top.rglob("*") if path.is_file()]
    assert [path for path in files if b"s3cr3t" in path.read_bytes()] == []


@pytest.mark.parametrize(
    "value",
    [
        "env.HF_TOKEN:s3cr3t",
        "mounts+=type=volume,src=a,dst=/b,password=s3cr3t",
        "resource.gpu=https://me:s3cr3t@host",
    ],
)
def test_an_error_does_not_repeat_a_secret(value):
    output = command("run", "--dryrun", f"--set=sh.{value}", "utils.sh", "true", code=2).output
    assert "<hidden>" in output
    assert "s3cr3t" not in output


def test_two_roles_cannot_ask_for_one_node():
    assert len(directives(job(), "trainer.slurm.nodelist=n1", "reader.slurm.nodelist=n2")) == 2
    with pytest.raises(OverrideError, match=r"reader\.slurm\.nodelist: names another role's node"):
        directives(job(), "*.slurm.nodelist=n1")


def test_a_flag_displaces_torchxs_own_way_to_ask_for_the_same():
    layers = ["t.slurm.gres=gpu:a100:2", "t.slurm.cpus-per-gpu=4", "t.slurm.nodes=1"]
    (found,) = directives(ddp(script="t.py", gpu=2), *layers)
    assert [word for word in found if "pu" in word] == ["--gres=gpu:a100:2", "--cpus-per-gpu=4"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"nodes": 4}, "unconnected copies.*num_replicas"),
        ({"ntasks-per-node": 8}, "nproc_per_node"),
        ({"--ntasks-per-no": 8}, "did you mean 'ntasks-per-node'"),
        ({"nodelist": "n[1-2]"}, "every replica would take all"),
        ({"nodelist": "n1"}, "one node for 2 replicas"),
        ({"array": "0-3"}, "rerun --set"),
        ({"output": "x.log"}, "job_dir"),
        ({"chdir": "/x"}, "job_dir"),
        ({"wait": True}, "run --wait"),
        ({"signal": "B:USR1@60"}, "leave B: out"),
        ({"qos": True}, "expected a value"),
        ({"gres": "gpu:4"}, "4 GPUs, but resource.gpu is 2"),
        ({"gres": "gpu:2", "gpus": 2}, "cannot be combined with --gpus"),
        ({"mem": "1G", "mem-per-cpu": "1G"}, "cannot be combined"),
        ({"exclusive": True, "oversubscribe": True}, "cannot be combined"),
        ({"no-requeue": True}, "max_retries"),
        ({"cpus-per-task": 3}, "contradicts resource.cpu=4"),
        ({"time": "1:00:00", "time-min": 61}, "longer than"),
        ({"mail-user": "a"}, "nothing without --mail-type"),
        ({"comment": "token=abc"}, "holds a secret"),
        ({"--api-token": "abc"}, "holds a secret"),
    ],
)
def test_a_flag_that_cannot_hold_is_refused_with_the_remedy(values, message):
    app = ddp(script="t.py", j="2x2", gpu=2, max_retries=1)
    with pytest.raises(OverrideError, match=rf"t\.slurm\..*{message}"):
        directives(app, "t.resource.cpu=4", {"t.slurm": values})
