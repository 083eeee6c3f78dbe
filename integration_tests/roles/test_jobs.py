"""A day's work with the command, each call from a process of its own, as from another terminal."""

import json
import signal
import sys

import pytest

from integration_tests.harness import run_command, start_command, wait_until
from integration_tests.harness._processes import is_running
from packages.roles.tests.helper import DDP, command, write_tree

ROLES = [sys.executable, "-m", "torchkeel.roles"]
TRAIN = """
import os, pathlib, sys, time
import lib
print(lib.AGE, "rank", os.environ["RANK"], "of", os.environ["WORLD_SIZE"], sys.argv[1], flush=True)
pathlib.Path(os.environ["PIDS"], os.environ["RANK"]).write_text(str(os.getpid()))
time.sleep(float(sys.argv[1]))
"""


def roles(*args, **options):
    return run_command([*ROLES, *args], **options).stdout


def jobs():
    return json.loads(roles("ls", "--json"))["jobs"]


def pids(folder, count):
    def found():
        return [int(text) for path in folder.iterdir() if (text := path.read_text())]

    wait_until(lambda: len(found()) == count, "all ranks to start", 240)
    return found()


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("scheduler", "nodes"),
    [
        pytest.param("local_cwd", 2, marks=pytest.mark.soak),
        pytest.param("slurm", 3, marks=pytest.mark.slurm),
    ],
)
def test_a_job_is_listed_followed_cancelled_and_rerun_after_an_edit(
    request, tmp_path, scheduler, nodes
):
    if scheduler == "slurm":
        request.getfixturevalue("slurm")
    code = write_tree(tmp_path / "code", {"train.py": TRAIN, "src/lib.py": "AGE = 'old'"})
    (tmp_path / "pids").mkdir()
    options = ["-s", scheduler, "--package", code, "--set", f"train.env.PIDS={tmp_path}/pids"]
    options += ["--set", f"train.num_replicas={nodes}", DDP, "-j", "1x1", "--script", "train.py"]
    argv = [*ROLES, "run", "--wait", *options, "--", "600"]
    with start_command(argv, cwd=code, env={"PYTHONPATH": str(code / "src")}) as launcher:
        ranks = pids(tmp_path / "pids", nodes)
        (job,) = jobs()
        assert job["state"] == "RUNNING"
        with start_command([*ROLES, "logs", job["id"][:5], "--follow"]) as follower:
            wait_until(lambda: follower.stdout.count(f"of {nodes} 600") == nodes, "the logs")
            roles("cancel", job["id"])
            assert "CANCELLED" in follower.wait().stderr
        assert launcher.wait(check=False).returncode == 1
        assert scheduler == "slurm" or not any(map(is_running, ranks))
    write_tree(code, {"src/lib.py": "AGE = 'edited'", "train.py": "raise SystemExit(1)"})
    roles("rerun", job["id"], "--set", "train.args=[0]", "--wait")
    again, first = jobs()
    assert (again["state"], first["state"]) == ("SUCCEEDED", "CANCELLED")
    assert again["digest"] == first["digest"]
    logs = roles("logs", again["id"])
    assert all(f"old rank {rank} of {nodes} 0" in logs for rank in range(nodes))


@pytest.mark.parametrize(
    ("number", "code"),
    [pytest.param(signal.SIGHUP, 129, marks=pytest.mark.soak), (signal.SIGKILL, -9)],
)
def test_no_rank_outlives_its_launcher(tmp_path, number, code):
    # A rank in a session of its own, as under torchrun.
    rank = "import os, time; os.setsid(); print(os.getpid(), file=open('pids/0', 'w'), flush=True)"
    script = f'{sys.executable} -c "{rank}; time.sleep(600)" & wait'
    (tmp_path / "pids").mkdir()
    argv = ["env", "--default-signal=HUP", *ROLES, "run", "-s", "local_cwd", "utils.sh", "--"]
    with start_command([*argv, "sh", "-c", script], cwd=tmp_path) as launcher:
        (pid,) = pids(tmp_path / "pids", 1)
        launcher.process.send_signal(number)
        assert launcher.process.wait(120) == code
        wait_until(lambda: not is_running(pid), "the rank to end")
    assert json.loads(command("ls", "--json").stdout)["jobs"][0]["state"] == "CANCELLED"


@pytest.mark.soak
def test_two_local_jobs_of_two_nodes_run_side_by_side_under_another_launcher(tmp_path):
    write_tree(tmp_path, {"train.py": TRAIN, "lib.py": "AGE = 1", "a/.keep": "", "b/.keep": ""})

    def start(name, seconds):
        sets = [f"env.PIDS={tmp_path}/{name}", "num_replicas=2", "launcher=torchkeel-run"]
        argv = [*ROLES, "run", "-s", "local_cwd", *(f"--set=train.{each}" for each in sets)]
        return start_command(
            [*argv, DDP, "-j", "1x1", "--script", "train.py", seconds], cwd=tmp_path
        )

    with start("a", "600") as slow, start("b", "0") as quick:
        assert quick.wait().stderr.count("of 2 0") == 2
        ranks = pids(tmp_path / "a", 2)
        assert slow.process.poll() is None
        assert all(map(is_running, ranks))
