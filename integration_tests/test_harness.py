import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import filelock
import pytest
import torch
import torch.distributed as dist

from integration_tests.harness import (
    RankError,
    RankTimeoutError,
    gpu_environment,
    gpus,
    is_running,
    lease_gpus,
    run_command,
    run_ranks,
    start_command,
    start_ranks,
    torchrun,
    wait_until,
)
from integration_tests.harness._devices import NO_SHARING, lease

SLEEP = [sys.executable, "-c", "import time; time.sleep(600)"]


def sum_of_ranks(rank, scale):
    value = torch.tensor([(rank.index + 1) * scale], device=rank.device)
    dist.all_reduce(value)
    return rank.index, value.item()


def note_pids(rank, folder):
    """Start a forked child and a program in a session of its own, and write down all three."""
    program = subprocess.Popen(SLEEP, start_new_session=True)
    forked = torch.multiprocessing.Process(target=time.sleep, args=(600,))
    forked.start()
    for pid in (os.getpid(), program.pid, forked.pid):
        (folder / str(pid)).touch()
    dist.barrier()
    return program


def survivors(folder, expected):
    pids = [int(file.name) for file in folder.iterdir()]
    assert len(pids) == expected
    return [pid for pid in pids if is_running(pid)]


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_results_come_back_in_rank_order(ranks, world_size):
    total = 10 * sum(range(world_size + 1))
    assert ranks.run(sum_of_ranks, world_size, 10) == [(r, total) for r in range(world_size)]


def test_spawned_ranks_work_too():
    assert run_ranks(sum_of_ranks, 2, 1, start_method="spawn") == [(0, 3), (1, 3)]


def test_each_run_gets_the_present_environment(monkeypatch):
    for value in ("first", "second"):
        monkeypatch.setenv("INHERITED", value)
        seen = run_ranks(lambda _: (os.getenv("INHERITED"), os.getenv("X")), 1, env={"X": value})
        assert seen == [(value, value)]


def test_a_warning_in_a_rank_is_an_error():
    with pytest.raises(RankError, match="UserWarning: careful"):
        run_ranks(lambda _: __import__("warnings").warn("careful"), 1)


def test_a_rank_that_raises_gives_its_traceback_and_ends_the_rest(tmp_path):
    def body(rank):
        _program = note_pids(rank, tmp_path)
        if rank.index == 1:
            raise KeyError("the cause")
        time.sleep(600)

    with pytest.raises(RankError, match=r"(?s)rank 1 raised.*in body.*KeyError: 'the cause'"):
        run_ranks(body, 2)
    assert survivors(tmp_path, 6) == []


def test_a_rank_that_is_killed_is_named(tmp_path):
    def body(rank):
        _program = note_pids(rank, tmp_path)
        if rank.index == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)

    with pytest.raises(RankError, match="rank 0 was killed by SIGKILL"):
        run_ranks(body, 2)
    assert survivors(tmp_path, 6) == []


def test_ranks_that_hang_show_their_stacks(tmp_path):
    def stuck_here():
        time.sleep(600)

    def body(rank):
        _program = note_pids(rank, tmp_path)
        print("ready")
        stuck_here() if rank.index else dist.barrier()

    with start_ranks(body, 2, timeout=0) as job:
        wait_until(lambda: all("ready" in job.output(r) for r in range(2)), "the ranks")
        time.sleep(0.3)
        with pytest.raises(RankTimeoutError, match=r"(?s)rank 0:.*in body.*rank 1:.*stuck_here"):
            job.results()
    assert survivors(tmp_path, 6) == []


def test_outcomes_tolerate_a_killed_rank():
    with start_ranks(lambda r: time.sleep(600 * r.index), 2, process_group=False) as job:
        job.send_signal(1)
        assert [outcome.exit_code for outcome in job.outcomes()] == [0, -signal.SIGKILL]


def test_ranks_die_with_a_killed_parent_even_when_stopped():
    script = """if True:
        import signal, time
        from integration_tests.harness import start_ranks, wait_until
        with start_ranks(lambda rank: (print("up"), time.sleep(600)), 2) as job:
            wait_until(lambda: job.output(0) and job.output(1), "the ranks")
            job.send_signal(0, signal.SIGSTOP)
            print(*job.pids, flush=True)
            time.sleep(600)
    """
    with start_command([sys.executable, "-c", script], cwd=Path(__file__).parents[1]) as parent:
        wait_until(lambda: parent.stdout.endswith("\n"), "the pids", 120)
        pids = [int(pid) for pid in parent.stdout.split()]
        assert [is_running(pid) for pid in pids] == [True, True]
        parent.process.kill()
        wait_until(lambda: not any(map(is_running, pids)), "the orphans to die")


def test_a_command_leaves_no_descendant():
    script = f"import subprocess; print(subprocess.Popen({SLEEP}, start_new_session=True).pid)"
    assert not is_running(int(run_command([sys.executable, "-c", script]).stdout))


def test_a_command_has_a_deadline():
    with pytest.raises(TimeoutError, match=r"still running after 0\.1 s"):
        run_command(SLEEP, timeout=0.1)


def test_torchrun_meets_on_loopback():
    done = run_command(torchrun(2, "--no-python", "sh", "-c", "echo $RANK@$MASTER_ADDR"))
    assert sorted(done.stdout.split()) == ["0@127.0.0.1", "1@127.0.0.1"]


def test_gpu_leases_are_disjoint_and_whole(tmp_path):
    with lease(2, 3, tmp_path) as first:
        with pytest.raises(TimeoutError, match="2 free GPUs"), lease(2, 3, tmp_path, timeout=0):
            pass
        with lease(1, 3, tmp_path) as second:
            assert sorted(first + second) == [0, 1, 2]


def test_small_leases_cannot_starve_a_large_one(tmp_path):
    def is_taken(name):
        try:
            with filelock.FileLock(tmp_path / name, blocking=False):
                return False
        except filelock.Timeout:
            return True

    def take_both():
        with lease(2, 2, tmp_path, timeout=60) as both:
            got.extend(both)

    got, large = [], threading.Thread(target=take_both)
    with lease(1, 2, tmp_path):
        large.start()
        wait_until(lambda: is_taken("gpu1.lock"), "the free card to be kept")
        with pytest.raises(TimeoutError), lease(1, 2, tmp_path, timeout=0):
            pass
    large.join()
    assert got == [0, 1]


def test_ranks_see_only_their_leased_cards(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert gpu_environment([2, 3], 1) == {"CUDA_VISIBLE_DEVICES": "2,3", "LOCAL_RANK": "1"}
    assert gpu_environment([], 1) == {}


def test_ranks_that_share_a_card_claim_to_be_different_hosts(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a, GPU-b")
    both = [gpu_environment([1, 1], rank) for rank in range(2)]
    assert {(env["CUDA_VISIBLE_DEVICES"], env["LOCAL_RANK"]) for env in both} == {("GPU-b", "0")}
    assert both[0]["NCCL_HOSTID"] != both[1]["NCCL_HOSTID"]


def test_only_a_machine_with_one_card_shares_it(monkeypatch):
    monkeypatch.delenv(NO_SHARING, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with lease_gpus(4) as cards:
        assert cards == [0] * 4
    with pytest.raises(pytest.skip.Exception, match="needs 2 GPUs"):
        lease_gpus(2, share=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(pytest.skip.Exception, match="needs 4 GPUs"):
        lease_gpus(4)


def test_a_runner_with_too_few_cards_cannot_pass(capsys, tmp_path):
    (stale := tmp_path / "tests.json").touch()
    assert gpus.main([f"--gpus={torch.cuda.device_count() + 1}", f"--out={tmp_path}"]) == 1
    assert "GPUs or more" in capsys.readouterr().out
    assert not stale.exists()


CASES = """
import os, pytest
gpu = pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_passes(device): assert device == "cpu"
@gpu
def test_needs_a_card(): pytest.skip("needs 2 GPUs, found 1")
@gpu
def test_needs_a_package(): import no_such_package
@gpu
def test_hides(): pytest.skip("for no good reason")
@gpu
def test_dies(): os._exit(0)
@gpu
def test_comes_after_a_death(): pass
def test_is_not_about_cards(): assert False
"""


def test_the_gpu_run_excuses_only_cases_that_lack_a_card_or_a_package(tmp_path, monkeypatch):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (tmp_path / "test_cases.py").write_text(CASES)
    (tmp_path / "test_lacking.py").write_text("import no_such_package, pytest; pytest.mark.gpu")
    (tmp_path / "test_other.py").write_text("import no_such_package")
    (tmp_path / "test_wrong.py").write_text("1 / 0")
    monkeypatch.setattr(gpus, "MATRIX", [])
    options = ["--rehearse", "--workers=2", "--no-benchmarks", f"--out={tmp_path}"]
    assert gpus.main([*options, str(tmp_path)]) == 1
    found = json.loads((tmp_path / "tests.json").read_text())
    assert [
        [case.rpartition("test_")[2] for case in found[kind]]
        for kind in ("passed", "not_run", "failed")
    ] == [
        ["comes_after_a_death", "passes[cuda:0]"],
        ["needs_a_card", "needs_a_package", "lacking.py"],
        ["dies", "hides", "wrong.py"],
    ]


def test_the_gpu_run_ends_what_outlasts_it(tmp_path):
    assert gpus.run_all([SLEEP], {}, time.monotonic(), tmp_path / "log") == [None]
