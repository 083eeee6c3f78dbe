import os
import signal
import subprocess
import sys
import time
from pathlib import Path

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


def test_a_runner_with_too_few_cards_cannot_pass(capsys):
    assert gpus.main(torch.cuda.device_count() + 1, []) == 1
    assert "GPUs are asked for" in capsys.readouterr().out
