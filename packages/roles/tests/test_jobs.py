"""Records, and the commands that read them. integration_tests asks from other processes."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from torchx import specs
from torchx.runner import Runner
from torchx.schedulers.api import DescribeAppResponse
from torchx.schedulers.kubernetes_scheduler import KubernetesScheduler

from packages.roles.tests.helper import AWKWARD, KUBERNETES, command, ddp, single, write_tree
from torchkeel.roles import OverrideError, gc, package, run, wait
from torchkeel.roles._cli import jobs as commands

RECORDS = "store-records"


@pytest.fixture
def code(tmp_path):
    return write_tree(tmp_path / "code", {"go.sh": 'echo "old $A $HF_TOKEN" "$@"; echo err >&2'})


def launch(*options):
    return json.loads(command("run", "--json", "-s", "local_cwd", *options).stdout)["id"]


def jobs():
    return json.loads(command("ls", "--json").stdout)["jobs"]


def test_a_job_is_recorded_and_runs_again_as_it_was_with_more_on_top(code, monkeypatch):
    subprocess.run(
        "git init -q; git -c user.name=t -c user.email=t@example.com commit -qm x --allow-empty",
        shell=True,
        cwd=code,
        check=True,
    )
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=code, text=True).strip()
    Path("o.yaml").write_text("sh:\n  env: {A: $$1}")
    first = launch(
        "--package", code, "-f", "o.yaml", "--set", "sh.args+=x", "utils.sh", "sh", "go.sh"
    )
    shown = json.loads(command("show", first[:6], "--json").stdout)
    assert [(o["field"], o["value"], o["source"]) for o in shown["overrides"]] == [
        ("env.A", "$$1", "o.yaml, line 2"),
        ("args", ["x"], "--set 1"),
    ]
    assert (shown["format"], shown["git_commit"], shown["scheduler"]) == (1, commit, "local_cwd")
    assert shown["handle"] in command("show", first).stdout
    Path("o.yaml").unlink()
    shutil.rmtree(code)
    monkeypatch.chdir("/")
    command("rerun", first, "--set", "sh.args+=y", "--set", "sh.num_replicas=2")
    new, old = jobs()
    assert (old["id"], old["state"], new["state"]) == (first, "SUCCEEDED", "SUCCEEDED")
    assert new["digest"] == old["digest"] == shown["digest"]
    assert command("logs", first).stdout == "old $$1  x\nerr\n"
    assert "sh/1 old $$1  x y\n" in command("logs", new["id"], "--follow").stdout
    assert command("cancel", first).stdout == f"{first} SUCCEEDED\n"
    gc(max_bytes=0, keep=0)
    assert f"the code of job {first} is gone" in command("rerun", first, code=2).stderr


def test_secrets_are_not_stored_and_are_asked_for_again(code, monkeypatch):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    sets = ["env.HF_TOKEN=s3cr3t", "args+=--password", "args+=s3cr3t$"]
    first = launch("--package", code, *(f"--set=sh.{s}" for s in sets), "utils.sh", "sh", "go.sh")
    folder = Path.home() / RECORDS / first
    assert "s3cr3t" not in (folder / "job.json").read_text()
    assert folder.stat().st_mode & 0o077 == 0
    error = command("rerun", first, code=2).stderr
    assert (
        "sh.env.HF_TOKEN as $HF_TOKEN, sh.args (--password) as $TORCHKEEL_ROLES_SECRET_1" in error
    )
    monkeypatch.setenv("TORCHKEEL_ROLES_SECRET_1", "b")
    assert "old  a --password b\n" in command("rerun", first, "--set=sh.env.HF_TOKEN=a").stderr
    monkeypatch.setattr(commands, "_ask", lambda place, _: "a$$" if "env" in place else "c")
    assert "old  a$$ --password c z\n" in command("rerun", first, "--set=sh.args+=z").stderr


def test_a_rerun_takes_only_the_secret_of_a_url_from_todays_environment(code, monkeypatch):
    first = launch("--package", code, "--set=sh.env.A=s3://old?sig=a", "utils.sh", "sh", "go.sh")
    monkeypatch.setenv("A", "s3://new?sig=b")
    assert "the whole of s3://old?sig=<hidden>" in command("rerun", first, code=2).stderr
    monkeypatch.setenv("A", "s3://old?sig=b")
    assert "old s3://old?sig=b" in command("rerun", first).stderr


def test_a_job_without_a_package_runs_again_only_while_its_code_is_unchanged(code, monkeypatch):
    monkeypatch.chdir(code)
    first = launch("utils.sh", "sh", "go.sh")
    assert "was not packaged" in command("rerun", first).stderr
    (code / "go.sh").write_text("echo new")
    assert "go.sh has changed since" in command("rerun", first, code=2).stderr


def test_a_job_from_python_is_listed_and_cancelled_and_its_waiter_is_told():
    handle = run(single("sleep", "600"))
    assert [(job["handle"], job["state"]) for job in jobs()] == [(handle, "RUNNING")]
    command("cancel", handle)
    assert wait(handle, timeout=120).state.name == jobs()[0]["state"] == "CANCELLED"


def test_a_role_that_cannot_be_stored_whole_is_not_run_again():
    class Own(specs.Role):
        def pre_proc(self, scheduler, dryrun_info):
            return dryrun_info

    wait(run(specs.AppDef("job", [Own("a", "", entrypoint="true")])), timeout=120)
    assert "pre_proc of its own" in command("rerun", jobs()[0]["id"], code=2).stderr


def test_a_record_of_format_1_opens_and_a_bad_one_hides_no_other():
    stored = json.loads((Path(__file__).parent / "data/job-1.json").read_text())
    files = {"aa1": stored, "aa2": stored | {"format": 2}, "b": stored | {"app": 1}, "c": []}
    write_tree(Path.home() / RECORDS, {f"{k}/job.json": json.dumps(v) for k, v in files.items()})
    write_tree(Path.home() / RECORDS, {"aa1/state": "FAILED"})
    assert [job["state"] for job in jobs()] == ["FAILED"]
    request = command("rerun", "aa1", "--dryrun", "--set=train.env.HF_TOKEN=x").stdout
    assert all(text in request for text in ("--nnodes 2", "--qos=high", "module load cuda"))
    for name, message in (("aa", "2 jobs"), ("aa2", "format 1, found 2"), ("b", "cannot be read")):
        assert message in command("show", name, code=2).stderr


class Cluster(KubernetesScheduler):
    """The real scheduler, less the steps that need a daemon and a cluster."""

    def build_workspace_and_update_role(self, role, workspace, cfg):
        role.image = f"built:{os.urandom(4).hex()}"

    def caching_build_workspace_and_update_role(self, role, cfg, build_cache):
        self.build_workspace_and_update_role(role, None, cfg)

    def schedule(self, dryrun_info):
        self.pods.append(dryrun_info.request.resource["spec"]["tasks"][0]["template"].spec)
        return f"default:job{len(self.pods)}"

    def describe(self, app_id):
        return DescribeAppResponse(app_id, state=specs.AppState.RUNNING)

    def log_iter(self, app_id, role_name, k=0, *_, **__):
        return [f"{app_id} {role_name} {k}\n"]

    def _cancel_existing(self, app_id):
        self.cancelled = app_id


def test_on_kubernetes_the_commands_ask_torchx_and_a_rerun_has_the_same_pod(code, monkeypatch):
    cluster = Cluster("torchx")
    cluster.pods = []
    runner = Runner("torchx", {"kubernetes": lambda *_, **__: cluster})
    monkeypatch.setattr("torchx.runner.api.get_runner", lambda: runner)
    volume = {"name": "k", "secret": {"secretName": "k", "defaultMode": 0o400}}
    values = {"pod.volumes+": volume, "args+": AWKWARD, "env.A": "$(B)", "retry_policy": "REPLICA"}
    values["mounts"] = ["type=volume,src=a,dst=/a,readonly", "type=device,src=/dev/b"]
    write_tree(code, {"t.py": ""})
    run(ddp(script="t.py"), {"t": values}, package(code), scheduler="kubernetes", cfg=KUBERNETES)
    (job,) = jobs()
    assert (job["state"], command("logs", job["id"]).stdout) == ("RUNNING", "default:job1 t 0\n")
    command("cancel", job["id"])
    command("rerun", job["id"])
    assert cluster.cancelled == "default:job1"
    assert [(each["state"], each["digest"]) for each in jobs()] == [
        (state, job["digest"]) for state in ("RUNNING", "CANCELLED")
    ]
    for spec in cluster.pods:  # the nightly's name for the image that it was given
        spec.containers[0].env = [v for v in spec.containers[0].env if v.name != "TORCHX_IMAGE"]
    first, second = (json.dumps(spec.to_dict()) for spec in cluster.pods)
    ids = [spec.containers[0].command[2].split("--rdzv_id ")[1].split()[0] for spec in cluster.pods]
    assert first.replace(*(each.strip("'") for each in ids)) == second


@pytest.mark.parametrize("edited", ["ds.json", "from_env.ini", "conf/model.yaml"])
def test_a_rerun_without_a_package_notices_edited_settings_but_not_output(
    code, edited, monkeypatch
):
    monkeypatch.chdir(write_tree(code, dict.fromkeys(("ds.json", "from_env.ini"), "1")))
    write_tree(code, {"conf/model.yaml": "1", "go.sh": "echo 1 > scores.json"})
    write_tree(code, {".vscode/settings.json": "1"})
    subprocess.run("git init -q; git add -f conf .vscode", shell=True, check=True)
    words = ["sh", "go.sh", "--deepspeed=ds.json", "--output_file", "scores.json"]
    first = launch("--set=sh.env.SETTINGS=from_env.ini", "utils.sh", *words)
    (code / ".vscode/settings.json").write_text("2")
    command("rerun", first)
    (code / edited).write_text("2")
    assert f"{edited} has changed since" in command("rerun", first, code=2).stderr


def answer(**programs):
    """Stand-ins for Slurm's commands, in the folder that is first on PATH."""
    write_tree(Path.home(), {name: f"#!/bin/sh\n{text}\n" for name, text in programs.items()})


def test_a_slurm_job_is_asked_for_and_cancelled_only_on_its_own_cluster(monkeypatch):
    answer(sbatch="echo 7", squeue="echo 7+0 RUNNING", scancel="touch cancelled")
    answer(scontrol="echo ClusterName = $SLURM_CONF")
    monkeypatch.setenv("SLURM_CONF", "east")
    handle = run(single("true"), scheduler="slurm")
    monkeypatch.setenv("SLURM_CONF", "west")
    assert jobs()[0]["state"] == "UNKNOWN"
    assert "cluster east, but this terminal uses west" in command("cancel", handle, code=2).stderr
    assert not Path("cancelled").exists()
    monkeypatch.setenv("SLURM_CONF", "east")
    assert "RUNNING" in command("ls").stdout
    assert "has no logs" in command("logs", handle).stderr
    assert "CANCELLED" in command("cancel", handle).stdout
    assert Path("cancelled").exists()


def test_a_cluster_that_does_not_tell_its_name_is_asked_once_and_not_trusted(monkeypatch):
    answer(sbatch="echo 7", squeue="echo 7+0 RUNNING", scontrol="echo ClusterName = east")
    handle = run(single("true"), scheduler="slurm")
    answer(scontrol="echo >> asked; exit 1", scancel="touch cancelled")
    Path("slurm-7.out").write_text("*** JOB 7 ON n1 CANCELLED AT noon DUE TO PREEMPTION ***\n")
    monkeypatch.setenv("SLURM_CONF", "down")
    assert [jobs()[0]["state"] for _ in range(4)] == ["UNKNOWN"] * 4
    assert "cannot tell which cluster" in command("cancel", handle, code=2).stderr
    assert (Path("asked").read_text(), Path("cancelled").exists()) == ("\n", False)


def test_a_process_asks_for_the_name_of_its_cluster_again_after_a_failure(monkeypatch):
    answer(sbatch="echo 7", squeue="echo 7+0 COMPLETED", scontrol="echo ClusterName = east")
    handle = run(single("true"), scheduler="slurm")
    answer(scontrol="exit 1")
    monkeypatch.setenv("SLURM_CONF", "down")
    with pytest.raises(OverrideError, match="cannot tell which cluster"):
        wait(handle)
    answer(scontrol="echo ClusterName = east")
    monkeypatch.setattr(time, "monotonic", lambda clock=time.monotonic: clock() + 60)
    assert wait(handle).state.name == "SUCCEEDED"


def test_a_kubernetes_job_is_cancelled_only_on_its_own_cluster(monkeypatch):
    cluster, context = Cluster("torchx"), {"cluster": "east"}
    cluster.pods = []
    runner = Runner("torchx", {"kubernetes": lambda *_, **__: cluster})
    monkeypatch.setattr("torchx.runner.api.get_runner", lambda: runner)
    contexts = "kubernetes.config.list_kube_config_contexts"
    monkeypatch.setattr(contexts, lambda: ([], {"context": context}))
    handle = run(single("true"), scheduler="kubernetes", cfg=KUBERNETES)
    context["cluster"] = "west"
    for name in ("cancel", "logs"):
        assert "run the command on east" in command(name, handle, code=2).stderr


@pytest.mark.parametrize(
    ("text", "state"),
    [
        ("job exited with code 1\njob exited with code 0\n", "SUCCEEDED"),
        ("job exited with code 137\n", "FAILED"),
        ("*** JOB 7 CANCELLED AT 1 DUE TO JOB REQUEUE ***\njob exited with code 0\n", "SUCCEEDED"),
        ("*** JOB 7 ON n1 CANCELLED AT 2025-01-01T00:00:00 DUE TO TIME LIMIT ***\n", "FAILED"),
        ("*** JOB 7 ON n1 CANCELLED AT 2025-01-01T00:00:00 ***\n", "CANCELLED"),
    ],
)
def test_a_job_that_slurm_has_forgotten_has_the_state_that_its_log_tells(text, state):
    answer(sbatch="echo 7")
    handle = run(single("true"), scheduler="slurm")
    write_tree(Path.cwd(), {"slurm-7.out": text, "slurm-7-main-0.out": "loss 0.1\n"})
    assert wait(handle).state.name == state
    assert json.loads(command("logs", handle, "--json").stdout)["logs"] == {"main/0": ["loss 0.1"]}


def test_a_slurm_jobs_folder_is_on_the_disk_before_sbatch_runs(code, monkeypatch):
    answer(sbatch="touch submitted; echo 7")
    synced = set()

    def fsync(descriptor):
        if not Path("submitted").exists():
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    run(single("true"), package(write_tree(code, {"a/b.py": "1"})), scheduler="slurm")
    (folder,) = (Path.home() / "store-jobs").iterdir()
    paths = (folder.parent, folder, folder / "go.sh", folder / "a", folder / "a/b.py")
    assert {path.stat().st_ino for path in paths} <= synced
