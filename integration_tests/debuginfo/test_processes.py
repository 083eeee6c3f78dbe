"""The record under real launchers, and in each way that a process can start and end."""

import contextlib
import json
import multiprocessing
import os
import platform
import pty
import resource
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch.distributed as dist
import torch.multiprocessing

from integration_tests.harness import (
    run_command,
    run_ranks,
    start_command,
    start_ranks,
    torchrun,
    wait_until,
)
from packages.debuginfo.tests.helper import status, suspects
from torchkeel.debuginfo import record, scope

HANG = Path(__file__).parents[2] / "docs/examples/debuginfo/hang.py"
COMMAND = [sys.executable, "-m", "torchkeel.debuginfo"]
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def test_one_variable_and_one_import_name_the_rank_also_after_torchrun_stopped_all(tmp_path):
    env = {"TORCHKEEL_DEBUGINFO_DIR": str(tmp_path)}
    with start_command(torchrun(2, HANG), env=env) as job:

        def asleep():
            time.sleep(0.2)
            view = status(tmp_path, "--stalled-after=3")
            return suspects(view) == [1] and "load_batch" in view["processes"][1]["stack"][-1]

        wait_until(asleep, "the hang", 200)
        job.process.terminate()
        job.wait(check=False)
    done = run_command(
        [*COMMAND, "status", tmp_path, "--json", "--stalled-after=2"], env=env, check=False
    )
    view = json.loads(done.stdout)
    assert (done.returncode, suspects(view)) == (1, [1])
    assert view["processes"][1]["state"] == "terminated"
    assert len(list(tmp_path.iterdir())) == 2, "the command recorded itself"


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endings")
    return folder, run_command([sys.executable, Path(__file__).with_name("endings.py"), folder])


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("exception_under_another_hook", "ZeroDivisionError: division by zero"),
        ("exit_with_a_code", "SystemExit: 3"),
        ("exit_with_a_message", "SystemExit: no data"),
        ("exit_in_a_handler", "KeyError: 'batch'"),
    ],
)
def test_a_program_that_fails_shows_why_and_where(endings, ending, error):
    view = status(endings[0] / ending)
    (process,) = view["processes"]
    assert (view["verdict"], process["error"], process["scopes"]) == ("failed", error, {"step": 3})
    assert process["stack"][-1].endswith(f"in {ending}")
    assert error in view["suspects"][0]["reason"]


def test_an_uncaught_exception_prints_its_scopes(endings):
    assert "division by zero\ndebuginfo: step=3\n" in endings[1].stderr


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc tells the exit code")
def test_a_raised_system_exit_is_not_called_finished(endings):
    view = status(endings[0] / "raise_system_exit")
    assert view["verdict"] == "failed"
    assert "SystemExit: 4" in view["suspects"][0]["reason"]


@pytest.mark.parametrize("ending", ["exit_with_zero", "exit_that_is_caught"])
def test_a_clean_exit_is_finished(endings, ending):
    assert status(endings[0] / ending)["verdict"] == "finished"


def child(index, rendezvous, ending):
    dist.init_process_group("gloo", init_method=rendezvous, rank=index, world_size=2)
    dist.barrier()
    with scope(step=3):
        if index == 1 and ending != "return":
            wait_until(both_are_known, "the ranks")  # A heartbeat has to see each one join.
            if ending == "exception":
                raise ValueError("bad batch")
            signal.raise_signal(signal.SIGKILL)
        dist.barrier()


def both_are_known():
    return {0, 1} <= {process["rank"] for process in status(os.environ["FOLDER"])["processes"]}


@pytest.mark.parametrize(
    ("ending", "words"), [("return", None), ("exception", "bad batch"), ("kill", "without warning")]
)
def test_multiprocessing_children_record_their_ends_and_learn_their_ranks(tmp_path, ending, words):
    def launcher(rank):
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        with record(tmp_path):
            arguments = (rank.init_method(), ending)
            torch.multiprocessing.start_processes(child, arguments, 2, start_method="fork")

    with start_ranks(launcher, 1, process_group=False, env={"FOLDER": str(tmp_path)}) as job:
        job.outcomes()
    view = status(tmp_path)
    assert [process["rank"] for process in view["processes"]] == [0, 1, None]
    assert suspects(view) == ([1] if words else [])
    assert words in view["suspects"][0]["reason"] if words else view["verdict"] == "finished"


def test_a_forked_child_has_its_own_record_and_leaves_its_parents_alone(tmp_path):
    def body(rank):
        def in_child():
            with scope(who="child"):
                signal.raise_signal(signal.SIGKILL)

        with record(tmp_path), scope(who="parent"):
            process = multiprocessing.Process(target=in_child)
            process.start()
            process.join()
            return status(tmp_path, "--stalled-after=100")

    (view,) = run_ranks(body, 1)
    found = [(p["scopes"]["who"], p["state"], p["helper"]) for p in view["processes"]]
    assert found == [("parent", "running", False), ("child", "killed", True)]
    assert view["verdict"] == "healthy"


def test_a_trainers_own_sigterm_handler_runs_and_sigterm_is_still_recorded(tmp_path):
    def body(rank):
        record(tmp_path)
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGKILL))
        for _ in range(2):
            before = status(tmp_path)["processes"][0]["heartbeat"]
            wait_until(lambda: status(tmp_path)["processes"][0]["heartbeat"] > before, "a beat")  # noqa: B023
        signal.raise_signal(signal.SIGTERM)

    with start_ranks(body, 1, process_group=False) as job:
        assert job.outcomes()[0].exit_code == -signal.SIGKILL
    view = status(tmp_path)
    assert (view["verdict"], view["suspects"]) == ("terminated", [])


def test_a_disk_with_no_room_warns_once_and_the_job_goes_on(tmp_path):
    def body(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
        catching = warnings.catch_warnings(record=True, action="always")
        with catching as caught, record(tmp_path), record(tmp_path), scope(step=1):
            return [str(warning.message) for warning in caught]

    ((message,),) = run_ranks(body, 1, process_group=False)
    assert "cannot keep a record" in message
    assert list(tmp_path.iterdir()) == []


def test_a_live_host_whose_clock_is_behind_is_not_silent(tmp_path):
    def body(rank):
        if rank.index == 1:
            from torchkeel.debuginfo import _machine
            from torchkeel.debuginfo._record import journal

            now = time.time
            _machine.identity = lambda namespace: "another machine"
            time.time = journal.time = lambda: now() - 3600
        with record(tmp_path):
            time.sleep(600)

    with start_ranks(body, 2, process_group=False):
        wait_until(lambda: len(list(tmp_path.glob("[!.]*"))) == 2, "the records")
        wait_until(
            lambda: status(tmp_path, "--stalled-after=600")["verdict"] == "healthy", "a beat"
        )


def test_watch_redraws_a_table_until_it_is_interrupted(tmp_path):
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    text = bytearray()

    def shows(words):
        with contextlib.suppress(BlockingIOError):
            text.extend(os.read(screen, 1 << 16))
        return words in text

    env = {**os.environ, "TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen(
        [*COMMAND, "status", tmp_path, "--watch"],
        stdout=terminal,
        env=env,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # `&` ignores it.
    ) as watch:
        try:
            wait_until(lambda: shows(b"waiting"), "the empty view")
            with record(tmp_path), scope(step=41):
                wait_until(lambda: shows(b"step=41"), "the table")
            wait_until(lambda: shows(b"every process ended cleanly"), "the end")
            watch.send_signal(signal.SIGINT)
            assert watch.wait(60) == 0
        finally:
            watch.kill()
            os.close(screen)
            os.close(terminal)


def test_doctor_finds_every_path_working(tmp_path):
    done = run_command(
        [*COMMAND, "doctor", "--json"], env={"TORCHKEEL_DEBUGINFO_DIR": str(tmp_path)}
    )
    paths = json.loads(done.stdout)["paths"]
    assert [path["result"] for path in paths] == ["ok"] * 16
    assert list(tmp_path.iterdir()) == []


def test_doctor_notices_a_path_that_is_broken():
    script = """if True:
        import torch
        torch._C._stash_obj_in_tls = lambda key, value: None
        from torchkeel.debuginfo._doctor import paths, report

        paths.PATHS = {
            n: t for n, t in paths.PATHS.items() if "operator" in n and "compile" not in n
        }
        print(*(result.result for result in report.examine()))
    """
    assert run_command([sys.executable, "-c", script]).stdout.split() == ["ok", "failed"]
