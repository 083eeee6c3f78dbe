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
    gpus,
    is_running,
    run_command,
    run_ranks,
    start_command,
    start_ranks,
    torchrun,
    wait_until,
)
from integration_tests.harness._devices import lease
from integration_tests.harness._job import _only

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
    assert _only([2, 3]) == ("2,3", [torch.device("cuda:0"), torch.device("cuda:1")])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a, GPU-b")
    assert _only([1, 1]) == ("GPU-b", [torch.device("cuda:0")] * 2)


def test_a_runner_with_too_few_cards_cannot_pass(capsys, tmp_path):
    (stale := tmp_path / "tests.json").touch()
    assert gpus.main(torch.cuda.device_count() + 1, [], stale) == 1
    assert "GPUs are asked for" in capsys.readouterr().out
    assert not stale.exists()


def test_the_gpu_run_names_its_card_and_excuses_only_cases_that_need_more(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (tmp_path / "test_cases.py").write_text(
        "import pytest\n"
        "pytestmark = pytest.mark.gpu\n"
        "def test_small(): pass\n"
        "def test_large(): pytest.skip('needs 2 GPUs, found 1')\n"
        "def test_hidden(): pytest.skip('needs 1 GPUs, found 0')\n"
    )
    script = """if True:
        import sys, types
        cuda = types.SimpleNamespace(device_count=lambda: 1, get_device_name=lambda _: "Card")
        sys.modules["torch"] = types.SimpleNamespace(cuda=cuda, __version__="2")
        __import__("runpy").run_path(sys.argv.pop(1), run_name="__main__")
    """
    command = [sys.executable, "-c", script, gpus.__file__, 1, "-pxdist.plugin"]
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert run_command(command, cwd=tmp_path, env=env, check=False).returncode == 1
    found = json.loads((tmp_path / "build/gpu/tests.json").read_text())
    assert found["cards"] == ["Card"]
    assert [list(found[kind]) for kind in ("passed", "not_run", "failed")] == [
        [f"test_cases.py::test_{name}"] for name in ("small", "large", "hidden")
    ]
    run_command([*command, "-n0", "-k", "not hidden"], cwd=tmp_path, env=env)
