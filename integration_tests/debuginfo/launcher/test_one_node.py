"""`torchkeel-run` on one node, with real workers."""

import json
import os
import signal
import sys

import pytest

from integration_tests.debuginfo.campaign import job, trial
from integration_tests.debuginfo.campaign.faults import KINDS
from integration_tests.debuginfo.launcher.helper import (
    ALONE,
    COMMAND,
    SCRIPT,
    events,
    free_port,
    kinds,
    line_of,
    named,
    results,
    run,
    start,
)
from integration_tests.harness import (
    Ranks,
    gpu_environment,
    is_running,
    run_command,
    start_command,
    wait_until,
)
from packages.debuginfo.tests.helper import command, status

TWO = "--nproc-per-node=2"
HANG = ["rank=1", "fault=time.sleep(3600)"]
faults = pytest.mark.faults


def test_a_frozen_rank_is_named_and_the_job_restarts_on_a_clean_static_store(tmp_path):
    records = tmp_path / "records"
    static = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = ["rank=1", "fault=signal.raise_signal(signal.SIGSTOP)", "handles_sigterm=1"]
    done = run(tmp_path, TWO, *static, "--max-restarts=1", "--stall-timeout=3", script=script)
    assert done.returncode == 0, done.stderr
    assert results(tmp_path) == [{"attempt": 1, "world_size": 2, "stale": False}] * 2
    assert kinds(records) == ["start", "stall", "restart", "start", "finish"]
    assert [event["attempt"] for event in events(records)] == [0, 0, 0, 1, 1]
    assert named(records, "stall") == [[(1, "stopped")]]
    assert done.stderr.index("suspect: rank 1") < done.stderr.index("restarting the workers")

    account = json.loads(command("report", records, "--json").stdout)
    assert [incident["outcome"] for incident in account["incidents"]] == ["restarted"]
    assert account["seconds"]["hung"] >= 3
    assert min(account["seconds"]["starting"], account["seconds"]["restarting"]) > 0
    assert "rank 1 on" in command("report", records).stdout
    assert "in attempt 0, the job is held up by rank 1" in status(records)["summary"]
    assert status(records, "--attempt=0")["suspects"][0]["cause"] == "stopped"


def test_after_a_crash_the_first_error_is_the_last_line(tmp_path):
    done = run(tmp_path, TWO, *ALONE, script=["rank=1", "fault=fail()"])
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].endswith("ValueError: unreadable shard")
    assert f"{SCRIPT}:{line_of('unreadable shard')}" in done.stderr
    assert "ChildFailedError" not in done.stderr
    assert kinds(tmp_path / "records") == ["start", "failure", "give_up"]
    assert named(tmp_path / "records", "failure") == [[(1, "exception")]]


def test_a_script_sees_what_it_would_under_torchrun(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'mine'")
    (tmp_path / "look.py").write_text(
        "import sys, sitecustomize\n"
        "print(sys.argv, sys.path, sitecustomize.MARK, 'torch' in sys.modules)"
    )
    options = {"env": {"PYTHONPATH": str(tmp_path), "PET_NPROC_PER_NODE": "1"}, "cwd": tmp_path}
    arguments = [*ALONE, "-m", "look", "--records", "--o", "-h"]
    ours = run_command([*COMMAND, *arguments], **options)
    assert (
        ours.stdout
        == run_command([sys.executable, "-m", "look", *arguments[-3:]], **options).stdout
    )
    assert "the records are in" in ours.stderr
    assert ours.stderr.count("warning:") == 1
    assert "no worker keeps a record" in ours.stderr


@pytest.mark.parametrize(
    "number",
    [
        signal.SIGKILL,
        *(pytest.param(n, marks=faults) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)),
    ],
)
def test_no_process_outlives_the_agent(tmp_path, number):
    worker = tmp_path / "worker.sh"
    worker.write_text(f"setsid sleep 3600 & echo $! $$ >> {tmp_path}/pids; kill -STOP $$; wait")
    argv = [*COMMAND, TWO, *ALONE, f"--records={tmp_path}", "--no-python", "sh", worker]
    with start_command(argv) as agent:
        file = tmp_path / "pids"
        wait_until(lambda: file.exists() and len(file.read_text().split()) == 4, "the workers", 120)
        os.kill(agent.process.pid, number)
        assert agent.wait(check=False).returncode == (-number if number == signal.SIGKILL else 1)
        wait_until(
            lambda: not any(is_running(int(p)) for p in file.read_text().split()), "their end"
        )


@faults
def test_a_signal_from_outside_leaves_the_workers_time_to_save(tmp_path):
    with start(
        tmp_path, TWO, *ALONE, script=["handles_sigterm=1", "steps=100000", "until=stop"]
    ) as agent:
        wait_until(
            lambda: (status(tmp_path / "records")["processes"] or [{}])[0].get("steps"),
            "a step",
            200,
        )
        agent.process.terminate()
        wait_until(lambda: len(list(tmp_path.glob("sigterm-*"))) == 2, "the signal")
        with pytest.raises(TimeoutError):
            agent.wait(6)
        (tmp_path / "stop").touch()
        assert agent.wait(check=False).returncode == 1
    assert len(results(tmp_path)) == 2
    assert events(tmp_path / "records")[-1]["signal"] == "SIGTERM"


@faults
def test_a_certain_deadlock_ends_a_job_that_has_no_restart(tmp_path):
    done = run(tmp_path, "--nproc-per-node=3", *ALONE, script=["rank=2", "fault=dist.barrier()"])
    assert done.returncode == 1
    assert named(tmp_path / "records", "stall") == [[(2, "mismatch")]]
    assert kinds(tmp_path / "records")[-1] == "give_up"


@faults
@pytest.mark.parametrize("options", [[], ["--on-stall=report", "--max-restarts=2"]], ids=str)
def test_a_suspicion_is_only_reported(tmp_path, options):
    script = ["rank=1", "fault=time.sleep(12)"]
    done = run(tmp_path, TWO, *ALONE, "--stall-timeout=3", *options, script=script)
    assert (done.returncode, kinds(tmp_path / "records")) == (0, ["start", "stall", "finish"])
    assert (
        json.loads(command("report", tmp_path / "records", "--json").stdout)["seconds"]["waiting"]
        > 8
    )


@faults
def test_on_stall_exit_frees_the_machine(tmp_path):
    done = run(tmp_path, TWO, *ALONE, "--stall-timeout=3", "--on-stall=exit", script=HANG)
    assert (done.returncode, kinds(tmp_path / "records")) == (1, ["start", "stall", "give_up"])


@faults
def test_three_attempts_that_fail_before_a_step_end_the_job(tmp_path):
    done = run(
        tmp_path,
        TWO,
        *ALONE,
        "--max-restarts=9",
        script=["rank=0", "at=0", "times=9", "fault=fail()"],
    )
    assert done.returncode == 1
    assert kinds(tmp_path / "records").count("start") == 3


@faults
def test_an_error_before_torch_is_imported_is_the_last_line(tmp_path):
    (tmp_path / "broken.py").write_text("import a_missing_module")
    done = run_command(
        [*COMMAND, *ALONE, f"--records={tmp_path}", tmp_path / "broken.py"], check=False
    )
    assert done.stderr.splitlines()[-1].endswith("No module named 'a_missing_module'")


@faults
def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    done = run(tmp_path, TWO, *ALONE, records="file/records")
    assert (done.returncode, done.stderr.count("warning:"), len(results(tmp_path))) == (0, 1, 2)


@faults
def test_a_straggler_is_named_with_its_line_and_cost_and_is_not_stopped(tmp_path):
    records = tmp_path / "records"
    script = ["rank=1", "at=-1", "slow=0.1", "steps=100000", "until=stop"]
    with start(tmp_path, "--nproc-per-node=3", *ALONE, "--max-restarts=1", script=script) as agent:
        wait_until(lambda: "straggler" in kinds(records), "the straggler", 200)
        (tmp_path / "stop").touch()
        agent.wait()
    (slow,) = json.loads(command("report", records, "--json").stdout)["stragglers"]
    assert (slow["rank"], slow["line"]) == (1, line_of('options.get("slow"'))
    assert slow["seconds_per_step"] == pytest.approx(0.1, rel=0.6)
    assert kinds(records) == ["start", "straggler", "finish"]


@faults
def test_equal_ranks_and_one_slow_checkpoint_name_no_straggler(tmp_path):
    script = ["rank=0", "at=200", "fault=time.sleep(8)", "steps=600", "until=never"]
    run(tmp_path, "--nproc-per-node=3", *ALONE, script=script)
    assert kinds(tmp_path / "records") == ["start", "finish"]


def recover(case, folder, *options, gpus=()):
    cards = json.dumps([gpu_environment(gpus, rank) for rank in range(case.world_size)])
    argv = [*COMMAND, f"--nproc-per-node={case.world_size}", *ALONE, f"--records={folder}/records"]
    argv += ["--max-restarts=1", *options, "-m", job.__name__, case.to_json(), folder, cards]
    done = run_command(argv, timeout=800, cwd=SCRIPT.parents[3])
    assert len(list(folder.glob("finished*"))) == case.world_size, done.stderr
    return [e for e in events(folder / "records") if e["event"] in ("stall", "failure", "restart")]


def campaign(healthy):
    """Each kind once, on the layouts and backends in turn."""
    for index, (name, kind) in enumerate(KINDS.items()):
        backends = [backend for backend in ("gloo", "queued") if backend in kind.backends]
        layout, backend = (
            kind.layouts[index % len(kind.layouts)],
            backends[index // 4 % len(backends)],
        )
        if (kind.cause is None) == healthy and name != "hangs_a_kernel":
            yield trial.draw(name, layout, backend, steps=12, slow_for=15)


@faults
@pytest.mark.timeout(900)
@pytest.mark.parametrize("case", [*campaign(healthy=False)], ids=str)
def test_a_job_recovers_from_each_fault_of_the_campaign(tmp_path, case):
    *_, incident, restart = recover(case, tmp_path, "--stall-timeout=6")
    assert restart["event"] == "restart"
    assert [(s["rank"], s["cause"]) for s in incident["suspects"]] == [
        (case.culprit, KINDS[case.kind].cause)
    ]


@faults
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "case",
    [*campaign(healthy=True), trial.draw("saves_one_large_file", "ddp", "gloo", slow_for=180)],
    ids=lambda case: f"{case}-{case.slow_for}",
)
def test_no_healthy_job_of_the_campaign_is_stopped(tmp_path, case):
    incidents = recover(case, tmp_path, "--stall-timeout=6")
    assert "restart" not in [incident["event"] for incident in incidents]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nccl"])
def test_a_hang_on_nccl_is_named_and_the_job_restarts(tmp_path, backend):
    case = trial.draw("sleeps_in_data", "ddp", backend, steps=10, reads_loss=True)
    with Ranks("cuda" if backend == "nccl" else "cpu").gpus(case.world_size) as gpus:
        *_, stall, restart = recover(case, tmp_path, "--stall-timeout=8", gpus=gpus)
    assert ([s["rank"] for s in stall["suspects"]], restart["event"]) == ([case.culprit], "restart")
