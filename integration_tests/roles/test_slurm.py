import json
import sys

import pytest
from torchx.specs import AppState

from integration_tests.harness import run_command
from integration_tests.roles.ddp_job import ENV, check_ranks, write_code
from integration_tests.roles.slurm_cluster import NODES
from packages.roles.tests.helper import AWKWARD, ddp, read_tree, single, write_tree
from torchkeel.roles import OverrideError, gc, package, run, wait

pytestmark = pytest.mark.slurm


def job_id(handle):
    return handle.rpartition("/")[2]


def test_a_queued_ddp_job_runs_as_overridden_from_the_code_at_submission(slurm, tmp_path):
    code = write_code(tmp_path / "code")
    comment = """two words, "quoted" it's #1 a\\b $(x)"""
    handle = run(
        ddp("--own", script="train.py", j="1x2"),
        {"train": {"num_replicas": 3, "nproc_per_node": 1, "env": lambda: ENV}},
        {"train.args+": [*AWKWARD, "${local_rank}"]},
        {"train.slurm": {"hold": True, "comment": comment, "time": "20"}},
        package(code),
        scheduler="slurm",
        cfg={"job_dir": "code/job"},
    )
    queued = slurm.run("squeue", "--noheader", "--format=%T %l %k", f"--jobs={job_id(handle)}")
    assert queued.splitlines() == [f"PENDING 20:00 {comment}"] * 3
    (code / "settings.py").write_text("VERSION = 'edited'")
    assert gc(max_bytes=0, keep=0).removed
    slurm.run("scontrol", "release", job_id(handle))
    assert wait(handle, timeout=240).state == AppState.SUCCEEDED
    ranks = check_ranks(code / "job", 3)
    assert {seen["env"]["SLURMD_NODENAME"] for seen in ranks} == set(NODES)


def test_each_role_gets_its_own_values_without_a_shell_or_a_job_dir(slurm, tmp_path):
    probe = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    app = single(sys.executable, "-c", probe)
    app.roles += single(sys.executable, "-c", probe).roles
    app.roles[1].name = "side"
    layers = [
        {"main": {"args+": AWKWARD, "env": ENV}},
        "main.env.WHO=a",
        "main.env.OWN=1",
        "side.env.WHO=b",
    ]
    handle = run(app, *layers, "side.env.ID=${app_id},${replica_id}", scheduler="slurm")
    assert wait(handle, timeout=240).state == AppState.SUCCEEDED
    (args, main), (_, side) = (
        json.loads((tmp_path / f"slurm-{job_id(handle)}-{role}-0.out").read_text())
        for role in ("main", "side")
    )
    assert (args, {name: main[name] for name in ENV}) == (AWKWARD, ENV)
    assert (main["WHO"], side["WHO"], side["ID"]) == ("a", "b", f"{job_id(handle)},0")
    assert not {"V0", "OWN"} & side.keys()


@pytest.mark.parametrize(("status", "code"), [(0, 0), (3, 1)])
def test_the_command_streams_both_logs_and_exits_with_the_result(slurm, tmp_path, status, code):
    write_tree(tmp_path / "code", {"go.sh": f"echo out $A; echo err >&2; exit {status}"})
    options = ["-s", "slurm", "--wait", "--package", "code", "--set", "sh.env.A=0,1"]
    options += ["--set", "sh.num_replicas=2", "utils.sh", "sh", "go.sh"]
    argv = [sys.executable, "-m", "torchkeel.roles", "run", *options]
    done = run_command(argv, cwd=tmp_path, check=False)
    assert done.returncode == code, done.stderr
    assert " out 0,1\n" in done.stderr
    assert " err\n" in done.stderr


def test_a_job_that_sbatch_refuses_leaves_no_folder(slurm, tmp_path):
    code = package(write_code(tmp_path / "code"))
    with pytest.raises(OverrideError, match="slurm did not take the job"):
        run(single("true"), "*.slurm.partition=none", code, scheduler="slurm")
    assert not any((tmp_path / "store-jobs").iterdir())


def test_waiting_for_a_cancelled_job_ends(slurm):
    handle = run(single("true"), "*.slurm.hold=true", scheduler="slurm")
    slurm.run("scancel", job_id(handle))
    assert wait(handle, timeout=120).state == AppState.CANCELLED


@pytest.mark.parametrize("export", ["ALL", "NONE"])
def test_a_secret_reaches_its_role_alone_and_no_file_or_listing(slurm, tmp_path, export):
    secret = "made-up, 'secret' $x"
    probe = "import os, sys; wanted = bytes.fromhex(sys.argv[1]).decode(); "
    probe += "print([name for name, value in os.environ.items() if value == wanted])"
    app = single(sys.executable, "-c", probe, secret.encode().hex())
    app.roles += single(*[sys.executable, *app.roles[0].args]).roles
    app.roles[1].name = "side"
    layers = [{"side.env.HF_TOKEN": secret}, "*.slurm.hold=true", f"*.slurm.export={export}"]
    handle = run(app, *layers, scheduler="slurm", cfg={"job_dir": "job"})
    assert "made-up" not in slurm.run("scontrol", "show", "job", job_id(handle))
    slurm.run("scontrol", "release", job_id(handle))
    assert wait(handle, timeout=240).state == AppState.SUCCEEDED
    files = read_tree(tmp_path)
    seen = [files[f"job/slurm-{job_id(handle)}-{role}-0.out"] for role in ("main", "side")]
    assert seen == ["[]\n", "['HF_TOKEN']\n"]
    assert [name for name, text in files.items() if "made-up" in text] == []


def test_the_job_gets_what_was_asked_whatever_is_exported(slurm, tmp_path, monkeypatch):
    exported = {"PARTITION": "none", "TIMELIMIT": "1", "ARRAY_INX": "0-3", "MEM_PER_CPU": "9"}
    for name, value in exported.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    monkeypatch.setenv("A", "exported")
    code = write_tree(tmp_path / "code", {"modules.sh": 'module() { export LOADED="$2"; }'})
    flags = {"time": 30, "job-name": "llama ft", "mem": 100, "partition": "main"}
    flags["setup"] = [". ./modules.sh", "module load cuda/12"]
    app = single("sh", "-c", "echo $A $LOADED $SLURM_NTASKS", num_replicas=2)
    handle = run(
        app, {"main": {"slurm": flags, "env.A": "asked"}}, package(code), scheduler="slurm"
    )
    assert wait(handle, timeout=240).state == AppState.SUCCEEDED
    listed = slurm.run(
        "squeue", "-h", "--states=all", "--format=%j %l %m %D", f"-j{job_id(handle)}"
    )
    assert sorted(listed.splitlines()) == [f"llama ft-{n} 30:00 100M 1" for n in range(2)]
    assert (tmp_path / f"slurm-{job_id(handle)}-main-1.out").read_text() == "asked cuda/12 2\n"
