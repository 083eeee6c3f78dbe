"""Real ranks get stuck in ways that the fault campaign does not cover, and `status` says how."""

import contextlib
import ctypes
import faulthandler
import functools
import json
import os
import signal
import socket
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from integration_tests.harness import is_running, run_command, start_ranks, wait_until
from packages.debuginfo.tests.helper import command, status, suspects
from torchkeel.debuginfo import bind, current, record, scope

QUICK = "--stalled-after=0.5"
STEPS, BAD_STEP = 5, 3


def fall_asleep():
    time.sleep(600)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def get_killed():
    signal.raise_signal(signal.SIGKILL)


def skip():
    return True


def ddp(rank, trouble, group=None):
    model = DistributedDataParallel(torch.nn.Linear(4, 4).to(rank.device), process_group=group)

    def step():
        loss = model(torch.ones(2, 4, device=rank.device)).sum()
        trouble()
        loss.backward()

    return step


def set_timeout(seconds, group):
    setter = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    setter(timedelta(seconds=seconds), group)


def impatient_ddp(rank, trouble, seconds=4):
    group = dist.new_group()
    step = ddp(rank, lambda: (shorten(), trouble()), group)

    def shorten():
        if current().get("step") == BAD_STEP:
            set_timeout(seconds, group)

    return step


def all_reduce(rank, trouble):
    return lambda: trouble() or dist.all_reduce(torch.ones(1, device=rank.device))


def polled(rank, trouble):
    def step():
        trouble()
        work = dist.all_reduce(torch.ones(1), async_op=True)
        while not work.is_completed():
            time.sleep(0.01)

    return step


def in_a_thread(rank, trouble):
    def step():
        thread = threading.Thread(target=bind(all_reduce(rank, trouble)))
        thread.start()
        thread.join()

    return step


def mesh(rank, trouble):
    grid = init_device_mesh(rank.device.type, (2, 2), mesh_dim_names=("dp", "tp"))

    def step():
        if not trouble():
            dist.all_reduce(torch.ones(1, device=rank.device), group=grid.get_group("tp"))
        dist.all_reduce(torch.ones(1, device=rank.device), group=grid.get_group("dp"))

    return step


def logged(layout):
    """Read a number after each step. NCCL's calls only queue work, so this is where a GPU waits."""

    def with_logging(rank, trouble):
        step = layout(rank, trouble)
        return lambda: (step(), torch.ones(1, device=rank.device).item())

    return with_logging


def dtensor_mesh(rank, trouble):
    grid = init_device_mesh("cpu", (2, 2))

    def step():
        trouble()
        partial = DTensor.from_local(torch.ones(1), grid, [Partial(), Partial()])
        (partial.redistribute(grid, [Replicate(), Replicate()]).to_local() + 1).item()

    return step


def pipeline(rank, trouble, send=dist.send, recv=dist.recv):
    x, index = torch.ones(1, device=rank.device), rank.index
    first, last = index == 0, index == rank.world_size - 1

    def step():
        first or recv(x, index - 1)
        trouble()
        last or (send(x, index + 1), recv(x, index + 1))
        first or send(x, index - 1)

    return step


def async_pipeline(rank, trouble):
    return pipeline(
        rank,
        trouble,
        lambda x, to: dist.isend(x, to).wait(),
        lambda x, of: dist.irecv(x, of).wait(),
    )


def torch_pipeline(rank, trouble):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    layer = torch.nn.Linear(4, 4)
    layer.register_forward_hook(lambda *_: trouble())
    stage = PipelineStage(layer, rank.index, rank.world_size, rank.device)
    schedule = ScheduleGPipe(stage, 3, loss_fn=torch.nn.functional.mse_loss)
    inputs = [torch.ones(3, 4)] if rank.index == 0 else []
    return lambda: schedule.step(*inputs, target=torch.ones(3, 4))


def train(rank, folder, layout, culprit, fault, scoped, barrier, own_crash_dumps):
    def trouble():
        if rank.index == culprit and number == BAD_STEP:
            (folder / ".in-trouble").touch()
            return fault()
        return None

    step = layout(rank, trouble)
    if not own_crash_dumps:
        faulthandler.disable()
    with record(folder / f"node{rank.index % 2}"):
        dist.barrier()
        for number in range(STEPS):
            with scope(step=number) if scoped else contextlib.nullcontext():
                step()
        if barrier:
            dist.barrier()


# These ranks have a group before their record, which on torch 2.10 is too late for it to set this.
with_flight_recorder = functools.partial(start_ranks, env={"TORCH_FR_BUFFER_SIZE": "2000"})


@pytest.fixture
def nodes(tmp_path):
    return [tmp_path / "node0", tmp_path / "node1"]


@pytest.fixture
def run(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(
            layout, size, culprit, fault, scoped=True, barrier=True, start=start_ranks, dumps=False
        ):
            job = start(train, size, tmp_path, layout, culprit, fault, scoped, barrier, dumps)
            job = stack.enter_context(job)
            if fault is not None:
                marker = tmp_path / ".in-trouble"
                wait_until(lambda: marker.exists() or not all(map(is_running, job.pids)), "it", 100)
                assert marker.exists(), job.results()
            return job

        yield start


def settled(nodes, culprit, words="", line=None):
    """Wait for the view that names the culprit alone, for that reason and on that line."""
    views = []

    def named():
        time.sleep(0.1)
        views.append(status(*nodes, QUICK))
        if suspects(views[-1]) != [culprit]:
            return False
        (suspect,) = views[-1]["suspects"]
        return words in suspect["reason"] and line in (None, suspect["line"])

    try:
        wait_until(named, "a suspect", 30)
    except TimeoutError:
        pytest.fail(command("status", *nodes, QUICK).stdout + json.dumps(views[-1], indent=1))
    assert views[-1]["exit_code"] == 1
    # On a busy machine a rank may truly be late at first, but not once the culprit has been named.
    assert suspects(status(*nodes, QUICK)) == [culprit]
    return views[-1]


@pytest.mark.parametrize(
    ("layout", "size", "culprit"),
    [(logged(ddp), 2, 1), (logged(mesh), 4, 3), (pipeline, 4, 2)],
    ids=["ddp of two", "mesh", "pipeline"],
)
def test_a_sleeping_rank_is_named_with_its_scopes_and_stack(
    ranks, run, nodes, layout, size, culprit
):
    # Under NCCL, ranks that read no result run ahead to the last barrier, and wait there.
    run(layout, size, culprit, fall_asleep, start=ranks.start)
    view = settled(nodes, culprit, "for it")
    process = view["processes"][culprit]
    assert view["verdict"] == "stalled"
    assert process["scopes"] == {"step": BAD_STEP}
    assert process["stack"][-1].endswith("in fall_asleep")
    table = command("status", *nodes, QUICK).stdout
    assert f"suspect: rank {culprit}" in table
    assert "in fall_asleep" in table


@pytest.mark.parametrize(
    ("layout", "size", "culprit"),
    [
        (polled, 3, 1),
        (in_a_thread, 2, 1),
        (dtensor_mesh, 4, 1),
        (async_pipeline, 3, 1),
        (torch_pipeline, 3, 1),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_a_sleeping_rank_is_named_in_a_program_with_no_scope(run, nodes, layout, size, culprit):
    start = with_flight_recorder if layout is polled else start_ranks
    run(layout, size, culprit, fall_asleep, scoped=False, start=start)
    settled(nodes, culprit)


@pytest.mark.parametrize(("fault", "words"), [(fall_asleep, "for it"), (hold_the_gil, "GIL")])
def test_ranks_that_timed_out_are_not_blamed_for_their_exceptions(run, nodes, fault, words):
    job = run(impatient_ddp, 3, 1, fault)
    assert all(outcome.error for outcome in job.outcomes([0, 2]))
    assert suspects(status(*nodes)) == [1]
    job.send_signal(1, signal.SIGTERM)
    job.outcomes()
    view = status(*nodes)
    assert (suspects(view), view["processes"][1]["state"]) == ([1], "terminated")
    assert words in view["suspects"][0]["reason"]
    assert view["processes"][1]["stack"][-1].endswith(fault.__name__)


def give_up():
    raise ValueError("the step failed")


def save_and_vanish():
    time.sleep(6.5)  # Longer than a wait that ended well is remembered.
    os._exit(1)


CAUGHT = {
    "exits": (0.2, lambda: sys.exit(1)),
    "raises": (0.2, give_up),
    "exits much later": (3, save_and_vanish),
}
if torch.__version__ >= "2.15":  # Its flight recorder misses a timeout that is set later.
    CAUGHT = {"exits": (4, lambda: sys.exit(1))}


@pytest.mark.parametrize(("seconds", "then"), CAUGHT.values(), ids=CAUGHT)
def test_a_rank_that_catches_a_timeout_and_then_fails_is_not_blamed(run, nodes, seconds, then):
    def layout(rank, trouble):
        step = impatient_ddp(rank, trouble, seconds)

        def careful_step():
            with contextlib.suppress(RuntimeError):
                return step()
            return then()

        return careful_step

    run(layout, 2, 1, fall_asleep, start=with_flight_recorder).outcomes([0])
    assert suspects(status(*nodes)) == [1]


def test_a_rank_that_fails_after_the_deadline_of_a_collective_that_ended_well_is_blamed(run, nodes):
    def fail_later():
        time.sleep(4.5)
        give_up()

    def layout(rank, trouble):
        group = dist.new_group()

        def step():
            if current()["step"] == BAD_STEP:
                set_timeout(4, group)
            dist.all_reduce(torch.ones(1), group=group)
            trouble()
            dist.barrier()

        return step

    run(layout, 2, 1, fail_later).outcomes()
    assert [(s["rank"], s["cause"]) for s in status(*nodes)["suspects"]] == [(1, "exception")]


def test_without_the_flight_recorder_stacks_and_counts_name_the_rank(run, nodes):
    start = functools.partial(start_ranks, env={"TORCH_FR_BUFFER_SIZE": "0"})
    run(ddp, 3, 1, fall_asleep, start=start)
    view = settled(nodes, 1, "for it")
    assert [process["pending"] for process in view["processes"]] == [[]] * 3


@pytest.mark.parametrize(
    ("layout", "size", "scoped"), [(all_reduce, 3, False), (mesh, 4, False), (mesh, 4, True)]
)
def test_a_rank_that_skipped_a_collective_and_waits_in_another_is_named(
    run, nodes, layout, size, scoped
):
    run(layout, size, 1, skip, scoped)
    settled(nodes, 1, "skipped a collective")


def test_of_two_ranks_at_different_steps_both_explanations_are_given(run, nodes):
    def layout(rank, trouble):
        groups = [dist.new_group() for _ in range(STEPS)]
        return lambda: trouble() or dist.all_reduce(torch.ones(1), group=groups[current()["step"]])

    run(layout, 2, 0, skip)
    both = "either rank 0 skipped a collective, or rank 1 made one too many"
    wait_until(lambda: both in status(*nodes, QUICK)["summary"], "the verdict")
    assert suspects(status(*nodes, QUICK)) == []


def test_a_collective_that_one_rank_adds_at_the_end_is_not_laid_on_those_that_left(run, nodes):
    def layout_with_a_last_barrier(rank, trouble):
        step = all_reduce(rank, trouble)
        return lambda: (
            step(),
            rank.index == 0 and current()["step"] == STEPS - 1 and dist.barrier(),
        )

    run(layout_with_a_last_barrier, 3, None, None, barrier=False).outcomes()
    (suspect,) = status(*nodes)["suspects"]
    assert (suspect["rank"], suspect["cause"]) == (0, "mismatch")
    assert "ranks 1,2 have exited without it" in suspect["reason"]


def test_a_rank_that_skipped_a_backward_pass_is_named(run, nodes):
    def layout(rank, trouble):
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        return lambda: trouble() or model(torch.ones(2, 4)).sum().backward()

    run(layout, 3, 2, skip, scoped=False)
    settled(nodes, 2, "skipped a collective")


def two_sizes(first, second):
    def layout(rank, trouble):
        def step():
            dist.all_reduce(torch.ones(first))
            trouble() or dist.all_reduce(torch.ones(second))

        return step

    return layout


def ddp_and_a_metric(rank, trouble):
    step = ddp(rank, lambda: None)
    return lambda: (step(), trouble() or dist.all_reduce(torch.ones(1)))


@pytest.mark.parametrize(
    ("layout", "size", "scoped"),
    [
        (two_sizes(1000, 10), 3, False),
        (two_sizes(10, 1000), 3, False),
        (two_sizes(1000, 10), 4, True),
        (ddp_and_a_metric, 3, True),
    ],
    ids=["larger", "smaller", "of four", "ddp"],
)
@pytest.mark.parametrize("dumps", [False, True], ids=["", "with its own faulthandler"])
def test_the_rank_that_gloo_aborts_for_anothers_skip_is_not_named(
    run, nodes, layout, size, scoped, dumps
):
    run(layout, size, 1, skip, scoped, dumps=dumps).outcomes()
    view = status(*nodes)
    assert "killed" in [process["state"] for process in view["processes"]]
    assert suspects(view) == [1], command("status", *nodes).stdout


def trouble_after_the_collective(rank, trouble):
    def step():
        dist.all_reduce(torch.ones(1))
        if current()["step"] == BAD_STEP and rank.index == 1:
            time.sleep(0.2)  # The other rank goes on to the next step.
        trouble()

    return step


@pytest.mark.parametrize(
    ("layout", "fault", "dumps", "named"),
    [
        (two_sizes(1000, 10), skip, False, []),
        (all_reduce, get_killed, False, [1]),
        (trouble_after_the_collective, get_killed, False, [1]),
        (two_sizes(1000, 10), skip, True, []),
        (two_sizes(1000, 10), get_killed, True, [1]),
    ],
    ids=["aborted", "killed", "killed a step behind", "aborted, no dump", "killed, no dump"],
)
def test_of_two_ranks_the_dead_one_is_named_unless_gloo_may_have_aborted_it(
    run, nodes, layout, fault, dumps, named
):
    run(layout, 2, 1, fault, dumps=dumps, start=with_flight_recorder).outcomes()
    view = status(*nodes)
    assert (view["verdict"], suspects(view)) == ("failed", named)
    assert named or "either" in view["summary"]


def test_a_mismatch_is_shown_with_its_kinds_sizes_and_lines(run, nodes):
    def histogram():
        dist.all_reduce(torch.ones(1000))

    run(all_reduce, 3, 0, histogram).outcomes()
    (suspect,) = status(*nodes)["suspects"]
    theirs, ours = (f.__code__.co_firstlineno + 1 for f in (all_reduce, histogram))
    assert (suspect["rank"], suspect["cause"], suspect["line"]) == (0, "mismatch", ours)
    file = Path(suspect["file"]).name
    assert (
        f"rank 0 was in all_reduce of 1,000 floats at {file}:{ours}; "
        f"ranks 1,2 in all_reduce of 1 at test_stuck_ranks.py:{theirs}"
    ) in suspect["reason"]


def test_a_rank_that_skipped_a_collective_and_exited_is_named(run, nodes):
    run(all_reduce, 3, 1, skip, barrier=False).outcomes()
    view = status(*nodes)
    assert suspects(view) == [1]
    assert "has exited" in view["suspects"][0]["reason"]


def test_views_of_nodes_merge_and_one_alone_is_never_healthy(run, nodes, tmp_path):
    run(mesh, 4, 3, fall_asleep)
    settled(nodes, 3, "for it")
    files = []
    for node in nodes:
        files.append(tmp_path / f"{node.name}.json")
        files[-1].write_text(command("status", node, "--json").stdout)
    assert (status(files[0])["verdict"], status(files[0])["missing_ranks"]) == ("partial", [1, 3])
    assert suspects(status(files[0], QUICK)) == []
    for sources in (files, [files[0], nodes[1]], [*files, *nodes]):
        view = status(*sources, QUICK)
        assert (suspects(view), view["missing_ranks"], len(view["processes"])) == ([3], [], 4)


def test_a_slow_rank_and_a_finished_job_accuse_nobody(run, nodes, tmp_path):
    def dawdle():
        wait_until((tmp_path / "go").exists, "the test")

    job = run(pipeline, 3, 1, dawdle)
    view = status(*nodes, "--stalled-after=100")
    assert (view["verdict"], view["suspects"], view["exit_code"]) == ("healthy", [], 0)
    (tmp_path / "go").touch()
    job.results()
    view = status(*nodes, "--stalled-after=0")
    assert (view["verdict"], view["suspects"], view["exit_code"]) == ("finished", [], 0)


def busy(rank, folder, layout, pause):
    step = layout(rank, lambda: None)
    with record(folder):
        for _ in range(3):
            step()
        (folder / f".ready{rank.index}").touch()
        while True:
            time.sleep(pause)
            step()


def wait_until_ready(folder, size):
    wait_until(lambda: len(list(folder.glob(".ready*"))) == size, "the ranks", 100)


def test_a_pipeline_that_pauses_accuses_nobody_though_its_counts_differ(tmp_path):
    with start_ranks(busy, 3, tmp_path, pipeline, 600):
        wait_until_ready(tmp_path, 3)
        wait_until(lambda: "no rank waits" in status(tmp_path, QUICK)["summary"], "the pause")
        view = status(tmp_path, "--stalled-after=0.5")
    assert [p["groups"][0]["count"] for p in view["processes"]] == [6, 12, 6]
    assert view["suspects"] == []


def test_a_stage_that_has_just_left_a_long_wait_gets_time_to_go_on(tmp_path):
    def body(rank):
        with record(tmp_path):
            dist.barrier()
            (tmp_path / f".ready{rank.index}").touch()
            if rank.index == 0:
                for _ in range(25):
                    torch.nn.Identity()(time.sleep(0.2))
            else:
                dist.recv(torch.ones(1), rank.index - 1)
                time.sleep(1 if rank.index == 1 else 0)
            if rank.index < 2:
                dist.send(torch.ones(1), rank.index + 1)
            dist.barrier()

    verdicts = set()
    with start_ranks(body, 3) as job:
        wait_until_ready(tmp_path, 3)
        while any(map(is_running, job.pids)):
            verdicts.add(status(tmp_path, "--stalled-after=4")["verdict"])
            time.sleep(0.1)
        job.results()
    assert verdicts <= {"healthy", "busy", "finished"}


def test_a_rank_that_retries_a_wait_for_ever_is_named(tmp_path):
    def body(rank):
        store = dist.distributed_c10d._get_default_store()
        with record(tmp_path):
            dist.barrier()
            store.set_timeout(timedelta(seconds=1))
            while rank.index == 1:
                with contextlib.suppress(RuntimeError):
                    store.get("never")
                time.sleep(0.6)
            dist.barrier()

    with start_ranks(body, 2):
        wait_until(lambda: suspects(status(tmp_path, "--stalled-after=4")) == [1], "a suspect", 60)


def test_a_healthy_job_accuses_nobody_even_once_it_is_terminated(tmp_path):
    with start_ranks(busy, 3, tmp_path, ddp, 0.01) as job:
        wait_until_ready(tmp_path, 3)
        assert status(tmp_path, "--stalled-after=60")["verdict"] == "healthy"
        for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):  # All at one moment.
            for index in range(3):
                job.send_signal(index, number)
        job.outcomes()
    view = status(tmp_path, "--stalled-after=60")
    assert view["suspects"] == []


def test_loader_workers_do_not_pass_for_their_rank(run, nodes):
    def layout(rank, trouble):
        loader = DataLoader(range(2), num_workers=1)
        return lambda: (list(loader), all_reduce(rank, trouble)())

    run(layout, 2, 1, fall_asleep)
    view = settled(nodes, 1, "for it")
    helpers = [(p["rank"], p["state"]) for p in view["processes"] if p["helper"]]
    assert helpers == [(0, "finished"), (1, "finished")]


def test_a_restart_in_the_same_folder_starts_with_a_clean_slate(run, nodes):
    run(ddp, 3, 2, get_killed).outcomes()
    run(ddp, 2, None, None).results()
    view = status(*nodes)
    assert (view["verdict"], view["attempt"], view["earlier_records"]) == ("finished", 1, 3)
    assert "after a restart: in attempt 0, rank 2 failed first" in view["summary"]
    earlier = status(*nodes, "--attempt=0")
    assert (earlier["verdict"], suspects(earlier), earlier["exit_code"]) == ("failed", [2], 1)
    assert status(*nodes, "--attempt=2")["exit_code"] == 2


def test_another_job_in_the_folder_does_not_hide_a_hang(run, nodes):
    run(all_reduce, 2, 1, fall_asleep)
    run(all_reduce, 2, None, None).results()
    assert settled(nodes, 1)["other_attempts"][0]["verdict"] == "finished"


def upload():
    ours, _theirs = socket.socketpair()
    ours.recv(1)


def between_two_groups(rank):
    dist.barrier()
    dist.destroy_process_group()
    rank.index == 1 and upload()
    dist.init_process_group("gloo", rank.init_method("second"), rank=rank.index, world_size=3)


def beside_an_early_collective(rank):
    group, value = dist.new_group(), torch.ones(1)
    if rank.index == 1:
        _work = dist.all_reduce(value, group=group, async_op=True)
        upload()
    dist.barrier()


def while_another_waits_for_its_key(rank):
    store = dist.distributed_c10d._get_default_store()
    rank.index == 1 and upload()
    rank.index == 0 and store.get("address")
    dist.barrier()


@pytest.mark.parametrize(
    "work", [between_two_groups, beside_an_early_collective, while_another_waits_for_its_key]
)
def test_a_rank_that_may_yet_come_is_in_its_own_code_and_no_deadlock(tmp_path, work):
    def body(rank):
        with record(tmp_path):
            dist.barrier()
            time.sleep(0.6)  # For a heartbeat.
            work(rank)

    with start_ranks(body, 3):
        view = settled([tmp_path], 1, line=upload.__code__.co_firstlineno + 2)
    (suspect,) = view["suspects"]
    assert (suspect["cause"], view["deadlock"]) == ("own-code", False)


@pytest.mark.filterwarnings("ignore:TypedStorage")  # On torch 2.10 it would fail a second write.
def test_a_distributed_checkpoint_that_fails_on_all_is_laid_on_the_rank_whose_write_failed(
    tmp_path,
):
    def body(rank):
        import torch.distributed.checkpoint as dcp

        class Writer(dcp.FileSystemWriter):
            def write_data(self, *args):
                return 1 / 0 if rank.index == 2 else super().write_data(*args)

        with record(tmp_path / "records"):
            dcp.save({"weights": torch.ones(3)}, storage_writer=Writer(tmp_path / "step"))

    with start_ranks(body, 3) as job:
        job.outcomes()
    assert suspects(status(tmp_path / "records")) == [2]


def test_the_flight_recorder_is_on_and_the_heartbeat_imports_nothing(tmp_path):
    """Its import would race with the job's. The fork server has imported too much to tell."""
    script = """if True:
        import sys, time, torch, torch.distributed as dist
        from torchkeel.debuginfo import _c10d, record
        with record(sys.argv[1]):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            dist.all_reduce(torch.ones(1))
            before = set(sys.modules)
            time.sleep(3.5)
        print(set(sys.modules) - before, len(_c10d.flight_entries("gloo")))
    """
    assert run_command([sys.executable, "-c", script, tmp_path]).stdout.endswith("set() 1\n")
