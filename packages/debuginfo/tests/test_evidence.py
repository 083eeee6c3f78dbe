"""What a record shows of a process, and that keeping it does the process no harm."""

import ctypes
import functools
import multiprocessing
import os
import pickle
import threading
import time
import types
from pathlib import Path

import pytest
import torch

from packages.debuginfo.tests.helper import command, group, python, status, suspects, wait_until
from torchkeel import debuginfo
from torchkeel.debuginfo import _machine, _stacks, record, scope
from torchkeel.debuginfo._record import collectives, file
from torchkeel.debuginfo._record.activity import Activity
from torchkeel.debuginfo._status import records

DATA = Path(__file__).with_name("data")
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def only(folder):
    (process,) = status(folder)["processes"]
    return process


def optimizer():
    return torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)


def test_the_step_is_the_count_of_optimizer_steps_also_with_two_optimizers(tmp_path):
    both = optimizer(), optimizer()
    with record(tmp_path):
        for _ in range(3):
            for each in both:
                each.step()
        assert only(tmp_path)["scopes"] == {"step": 3}


def test_a_job_with_a_step_scope_is_not_shown_at_another_step_between_two(tmp_path):
    with record(tmp_path):
        with scope(step=1000):
            optimizer().step()
        assert (only(tmp_path)["scopes"], only(tmp_path)["steps"]) == ({}, 1)


def test_a_compiled_optimizer_is_seen_to_step_and_is_compiled_once(tmp_path):
    class Decay(torch.optim.Optimizer):
        def step(self):
            weights.mul_(0.9)

    graphs, weights = [], torch.ones(1)
    stepper = Decay([weights], {})
    step = torch.compile(lambda: stepper.step(), backend=lambda g, _: graphs.append(g) or g)
    with record(tmp_path):
        step()
        wait_until(lambda: only(tmp_path)["steps"] == 1, "a heartbeat")
        step()
        wait_until(lambda: only(tmp_path)["steps"] == 2, "a heartbeat")
    assert len(graphs) == 1


def test_each_forward_call_and_each_batch_shows_without_a_hook():
    activity, model = Activity(), torch.nn.Identity()
    batches = iter(torch.utils.data.DataLoader(range(1000)))
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    compiled(torch.ones(1))
    work = [lambda: model(1), lambda: next(batches), lambda: compiled(torch.ones(1)), lambda: None]
    for _ in range(20):
        for call in work:
            call()
    activity.sample([], False, False)
    for call, kind in zip(
        work, ["running the model", "loading data", "running the model", None], strict=True
    ):
        for _ in range(50):
            activity.kind = None
            call()
            activity.sample([], False, False)
            assert activity.kind == kind


def test_a_thread_with_scopes_does_not_hide_that_the_main_one_is_stuck(tmp_path):
    verdicts = []

    def look():
        while not verdicts or (verdicts[-1] != "stalled" and len(verdicts) < 100):
            with scope(task="metrics"):
                verdicts.append(status(tmp_path, "--stalled-after=1")["verdict"])
            time.sleep(0.1)

    thread = threading.Thread(target=look)
    with record(tmp_path), scope(phase="load"):
        thread.start()
        while thread.is_alive():
            time.sleep(0.05)
    assert verdicts[-1] == "stalled"


def hold_the_gil(folder):
    with record(folder):
        ctypes.PyDLL(None).sleep(600)


def test_the_line_that_holds_the_gil_is_asked_for_without_disturbing_it(tmp_path):
    child = multiprocessing.get_context("fork").Process(target=hold_the_gil, args=(tmp_path,))
    child.start()
    try:
        wait_until(lambda: status(tmp_path, "--stalled-after=0")["suspects"], "the silence")
        (suspect,) = status(tmp_path, "--stalled-after=0")["suspects"]
        assert (suspect["cause"], suspect["line"]) == (
            "gil",
            hold_the_gil.__code__.co_firstlineno + 2,
        )
        assert child.is_alive()
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("end", [int, lambda: os.kill(os.getpid(), 15), lambda: 1 / 0])
def test_the_records_of_children_stay_bounded_however_they_end(tmp_path, end):
    with record(tmp_path):
        for _ in range(25):
            child = multiprocessing.get_context("fork").Process(target=end)
            child.start()
            child.join()
        assert len(list(tmp_path.iterdir())) == 17
        assert status(tmp_path, "--stalled-after=600")["verdict"] == "healthy"


@pytest.mark.parametrize(("code", "verdict"), [(0, "finished"), (3, "failed")])
def test_os_exit_is_not_taken_for_a_kill(tmp_path, code, verdict):
    def end():
        record(tmp_path)
        pickle.loads(pickle.dumps(os._exit))(code)

    child = multiprocessing.get_context("fork").Process(target=end)
    child.start()
    child.join()
    assert (child.exitcode, status(tmp_path)["verdict"]) == (code, verdict)


@pytest.fixture
def server(monkeypatch):
    """Takes the folder for a network's, whose server answers only while this is set."""
    answers = threading.Event()
    monkeypatch.setattr(file, "_SAFE_TO_MAP", ())

    def slow(call, *args):
        assert threading.current_thread() is not threading.main_thread()
        answers.wait(60)
        return call(*args)

    for name in ("write", "pwrite", "fsync"):
        monkeypatch.setattr(os, name, functools.partial(slow, getattr(os, name)))
    return answers


def test_on_a_network_the_job_goes_on_while_the_server_hangs_or_the_file_is_gone(tmp_path, server):
    with record(tmp_path):
        with scope(step=1):
            optimizer().step()
            server.set()
            wait_until(
                lambda: [p["scopes"] for p in status(tmp_path)["processes"]] == [{"step": 1}],
                "a copy",
            )
        (path,) = tmp_path.iterdir()
        assert str(path) not in Path("/proc/self/maps").read_text()
        os.truncate(
            path, 0
        )  # A mapping would now be a SIGBUS, as it is once a server has deleted it.
        path.unlink()
        with scope(step=2):
            time.sleep(0.6)


def test_on_a_network_the_end_is_recorded(tmp_path, server):
    server.set()
    with pytest.raises(ValueError, match="bad"), record(tmp_path):
        raise ValueError("bad batch")
    assert only(tmp_path)["error"] == "ValueError: bad batch"


def test_status_in_python_does_not_record_its_caller(tmp_path):
    with record(tmp_path):
        pass
    script = "import sys; from torchkeel import debuginfo; print(debuginfo.status(sys.argv[1]))"
    done = python(script, tmp_path, TORCHKEEL_DEBUGINFO_DIR=str(tmp_path))
    assert (done.returncode, done.stdout[:8]) == (0, "finished"), done.stderr
    assert len(list(tmp_path.iterdir())) == 1


def test_status_in_python_gives_what_the_command_does_and_spares_a_record_that_was_asked_for(
    tmp_path,
):
    with pytest.raises(debuginfo.DebugInfoError, match="found none"):
        debuginfo.status(tmp_path)
    with record(tmp_path):
        assert debuginfo.status(tmp_path).verdict == status(tmp_path)["verdict"] == "healthy"


@pytest.mark.parametrize("name", ["released-hang", "released-hang.json"])
def test_a_hang_that_the_first_release_recorded_gets_the_same_verdict(name):
    view = status(DATA / name, "--stalled-after=2")
    assert (view["verdict"], suspects(view), view["problems"]) == ("stalled", [1], [])
    assert [process["scopes"] for process in view["processes"]] == [{"step": 3}] * 3
    assert (view["suspects"][0]["cause"], view["suspects"][0]["file"]) == ("own-code", "train.py")


def test_a_printed_stack_keeps_its_heading_and_the_users_frames(tmp_path):
    def deep(levels):
        if levels:
            return library(deep, levels - 1)
        raise ValueError("bad batch")

    code = "def call(f, n, depth=30): return call(f, n, depth - 1) if depth else f(n)"
    exec(compile(code, "/env/site-packages/torch/nn/x.py", "exec"), names := {})
    library = names["call"]
    with pytest.raises(ValueError, match="bad"), record(tmp_path):
        deep(3)
    table = command("status", tmp_path).stdout
    assert "stack, innermost last:" in table
    assert table.count(" in deep") >= 4


@pytest.mark.parametrize(
    ("stack", "file"),
    [
        (["/a/train.py", "/e/lib/python3.11/site-packages/lightning/x.py"], "/a/train.py"),
        (
            ["<frozen runpy>", "/e/site-packages/mine/t.py", "/e/site-packages/torch/x.py"],
            "/e/site-packages/mine/t.py",
        ),
        (["/home/torch/train.py", "/usr/lib/python3.12/threading.py"], "/home/torch/train.py"),
    ],
)
def test_the_users_frame_may_be_in_an_installed_package(stack, file):
    assert _stacks.user_frame([f"{each}:1 in f" for each in stack]) == f"{file}:1 in f"


def entry(name, collective, p2p=0, retired=False):
    numbers = {"collective_seq_id": collective, "p2p_seq_id": p2p, "is_p2p": bool(p2p)}
    return {"pg_id": 0, "profiling_name": f"nccl:{name}", "retired": retired, **numbers}


@pytest.mark.parametrize(
    ("entries", "queue", "unfinished"),
    [
        ([entry("recv 1<-0", 1, 1), entry("coalesced", 1, 1, retired=True)], (1, 1), []),
        ([entry("recv 1<-0", 1, 2), entry("coalesced", 1, 2)], (2, 1), ["recv 1<-0"]),
        ([entry("all_reduce", 1, retired=True), entry("recv 1<-0", 1, 1)], (1, 1), ["recv 1<-0"]),
        (
            [entry("all_reduce", 1), entry("broadcast", 2, retired=True), entry("reduce", 3)],
            (3, 2),
            ["reduce"],
        ),
        ([entry("all_reduce", 1, retired=True), entry("broadcast", 2)], (1, 1), []),
        (
            [entry("reduce", 2, retired=True), entry("send 0->1", 2, 1), entry("recv 0<-1", 2, 2)],
            (2, 2),
            ["send 0->1", "recv 0<-1"],
        ),
    ],
    ids=[
        "finished batch",
        "batch",
        "equal numbers",
        "overtaken capture",
        "capture",
        "equal by chance",
    ],
)
def test_nccl_entries_that_are_never_retired_are_not_taken_for_waits(entries, queue, unfinished):
    found = collectives._unfinished_on_nccl(entries, {0: queue})
    assert [each["profiling_name"].removeprefix("nccl:") for each in found] == unfinished


def test_more_groups_than_a_record_holds_are_cut_visibly(tmp_path, monkeypatch):
    def sample(self, still_for):
        self.groups = [group(1, "0", str(name)) for name in range(500)]

    monkeypatch.setattr(collectives.Collectives, "sample", sample)
    with record(tmp_path):
        process = only(tmp_path)
    assert process["groups_cut"]
    assert 50 < len(process["groups"]) < 500
    assert process["groups"][0]["name"] == "0"


def test_a_live_record_from_a_host_whose_clock_is_behind_is_not_called_silent(
    tmp_path, monkeypatch
):
    an_hour_ahead = types.SimpleNamespace(time=lambda: time.time() + 3600, sleep=time.sleep)
    with record(tmp_path):
        monkeypatch.setattr(records, "time", an_hour_ahead)
        monkeypatch.setattr(_machine, "identity", lambda namespace: "another host")
        view = status(tmp_path, "--stalled-after=600")
    assert (view["verdict"], view["processes"][0]["remote"]) == ("healthy", True)
