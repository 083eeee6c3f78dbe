"""Cases that real ranks cannot show here: NCCL, thousands of ranks, other clocks, many attempts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packages.debuginfo.tests.helper import (
    command,
    group,
    process,
    status,
    suspects,
    wait,
    write_view,
)
from torchkeel.debuginfo._status.helpers import Helpers
from torchkeel.debuginfo._status.model import from_json, to_json
from torchkeel.debuginfo._status.waiting import Waits

ALL_REDUCE = wait("collective", "all_reduce", "0")


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    file = tmp_path_factory.mktemp("views") / "view.json"
    return lambda *processes: status(write_view(file, processes))


def mesh(rows, columns, stuck, backend):
    """Each step is a collective along the row, then one along the column."""
    for rank in range(rows * columns):
        row, column = divmod(rank, columns)
        held_in_row = row == stuck // columns
        groups = [
            group(
                6 - (rank == stuck),
                f"{row * columns}-{(row + 1) * columns - 1}",
                f"r{row}",
                backend,
            ),
            group(
                6 - held_in_row, f"{column}-{rows * columns - 1}/{columns}", f"c{column}", backend
            ),
        ]
        waiting = wait("collective", "all_reduce", f"r{row}" if held_in_row else f"c{column}")
        if backend == "nccl":  # The call has returned, and the rank blocks somewhere later.
            waiting = wait("possible", "item()") if rank % 2 == stuck % 2 else None
        yield process(rank, rows * columns, groups=groups, wait=None if rank == stuck else waiting)


@given(st.integers(2, 5), st.integers(2, 5), st.integers(0), st.sampled_from(["gloo", "nccl"]))
def test_on_any_mesh_only_the_stuck_rank_is_named(judge, rows, columns, stuck, backend):
    stuck %= rows * columns
    assert suspects(judge(*mesh(rows, columns, stuck, backend))) == [stuck]


@given(st.sets(st.integers(0, 8), min_size=1), st.sampled_from(["gloo", "nccl"]))
def test_a_partial_view_never_names_the_innocent_or_says_healthy(judge, seen, backend):
    view = judge(*[p for p in mesh(3, 3, 4, backend) if p["rank"] in seen])
    assert set(suspects(view)) <= {4}
    assert view["verdict"] == "stalled"
    assert view["missing_ranks"] == sorted(set(range(9)) - seen)


def test_thousands_of_ranks_fit_a_screen(tmp_path):
    file = write_view(tmp_path / "view.json", list(mesh(64, 64, 1234, "gloo")))
    table = command("status", file).stdout
    assert "suspect: rank 1234" in table
    assert len(table.splitlines()) < 20


def test_thousands_of_ranks_that_a_watchdog_aborted_are_judged_in_one_pass(judge, monkeypatch):
    passes, original = [], Waits.awaited
    monkeypatch.setattr(Waits, "awaited", lambda *args: passes.append(1) or original(*args))
    ranks = [
        {**p, "state": "killed" if p["wait"] else "terminated"} for p in mesh(32, 32, 77, "gloo")
    ]
    assert suspects(judge(*ranks)) == [77]
    assert len(passes) <= 2


def lost(rank, world_size, size):
    """It lost a connection in its ninth collective."""
    waiting, groups = wait("collective", "all_reduce", "0", size=size), [group(9, "0-3")]
    return process(rank, world_size, state="failed", cause="peer_lost", wait=waiting, groups=groups)


@pytest.mark.parametrize(
    ("sizes", "named"), [((4, 4, 400), [3]), ((4, 4, 4), [0]), ((4, 400, 400), [])], ids=str
)
def test_an_abort_is_laid_on_the_minority_only_where_sizes_differ(judge, sizes, named):
    survivors = [lost(rank, 4, size) for rank, size in enumerate(sizes, 1)]
    view = judge(process(0, 4, state="killed", changed=1000), *survivors)
    assert (view["verdict"], suspects(view)) == ("failed", named)


def test_nccl_ranks_that_queued_a_whole_step_and_read_its_loss_wait_for_the_one_behind(judge):
    def rank(index):
        count, row = 4 - (index == 3), index // 2
        groups = [
            group(1, "0-3", backend="nccl"),
            group(count, f"{2 * row},{2 * row + 1}", f"r{row}", "nccl"),
            group(count, f"{index % 2},{index % 2 + 2}", f"c{index % 2}", "nccl"),
        ]
        waiting = None if index == 3 else wait("possible", "item()")
        return process(index, 4, groups=groups, wait=waiting)

    (suspect,) = judge(*map(rank, range(4)))["suspects"]
    assert suspect["rank"] == 3
    assert "for it in item()" in suspect["reason"]


def test_ranks_that_nccls_watchdog_aborted_are_innocent(judge):
    aborted = {"state": "killed", "wait": wait("possible", "item()")}
    view = judge(
        process(0, groups=[group(9, backend="nccl")], **aborted),
        process(1, groups=[group(8, backend="nccl")], state="terminated"),
        process(2, groups=[group(9, backend="nccl")], **aborted),
    )
    assert (view["verdict"], suspects(view)) == ("failed", [1])


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_paused_pipeline_accuses_nobody(judge, backend):
    counts = [6, 11, 6]
    view = judge(*[process(r, groups=[group(n, backend=backend)]) for r, n in enumerate(counts)])
    assert (view["verdict"], suspects(view)) == ("stalled", [])


def test_ranks_that_all_wait_alike_accuse_nobody(judge):
    view = judge(*[process(r, groups=[group(9)], wait=ALL_REDUCE) for r in range(3)])
    assert (view["verdict"], suspects(view), view["exit_code"]) == ("stalled", [], 1)


def test_two_ranks_in_two_collectives_decide_nothing(judge):
    waits = [ALL_REDUCE, wait("collective", "barrier", "0")]
    view = judge(*[process(r, 2, groups=[group(9, "0,1")], wait=waits[r]) for r in range(2)])
    assert suspects(view) == []


def test_ranks_in_backward_are_not_blamed_for_one_that_skipped_it(judge):
    waits = [wait("possible", "backward")] * 2 + [wait("collective", "barrier", "0")]
    assert suspects(judge(*[process(r, groups=[group(9)], wait=waits[r]) for r in range(3)])) == [2]


def test_a_job_killed_all_at_once_accuses_nobody(judge):
    view = judge(*[process(r, state="killed", changed=1000) for r in range(3)])
    assert (view["verdict"], suspects(view)) == ("failed", [])


def test_kills_that_follow_an_exception_are_the_launchers(judge):
    error = {"state": "failed", "cause": "own", "error": "E", "ended": 970, "heartbeat": 970}
    view = judge(process(0, state="killed"), process(1, **error), process(2, state="terminated"))
    assert suspects(view) == [1]


def test_ranks_that_obeyed_sigterm_sooner_than_another_are_not_silent(judge):
    times = {"heartbeat": 970, "changed": 970}
    prompt = [process(rank, state="terminated", **times) for rank in (1, 2)]
    view = judge(process(0, state="terminated", ended=970.3), *prompt)
    assert (view["verdict"], suspects(view)) == ("terminated", [])


def test_an_idle_process_that_was_terminated_is_no_suspect(judge):
    assert suspects(judge(process(0, 1, state="terminated"))) == []


def test_a_child_that_inherited_a_late_rank_variable_does_not_replace_its_parent(judge):
    parent = process(0, 1, changed=1000)
    view = judge(parent, process(0, 1, started=5, parent=parent["id"], state="killed"))
    assert (view["verdict"], view["earlier_records"]) == ("healthy", 0)


def test_the_earliest_of_several_exceptions_is_named(judge):
    failed = [
        process(r, state="failed", cause="own", error="E", ended=999 - r % 2) for r in range(3)
    ]
    assert suspects(judge(*failed)) == [1]


def test_views_from_clocks_that_differ_are_judged_by_ages(judge):
    def shifted(rank, by, quiet):
        return process(rank, heartbeat=by, observed=by, changed=by - quiet)

    assert (
        judge(shifted(0, 1e3, 60), shifted(1, 1e6, 1), shifted(2, 5e6, 60))["verdict"] == "healthy"
    )


def attempt(start, ranks, size=3, state="killed"):
    end = start + 50 if state == "killed" else 1000
    times = {"started": start, "heartbeat": end, "changed": end}
    return [process(rank, size, state=state, **times) for rank in ranks]


@pytest.mark.parametrize(
    ("records", "missing", "earlier"),
    [
        (attempt(0, [0, 1, 2]) + attempt(100, [0, 1, 2], state="running"), [], 3),
        (attempt(0, range(4), 4) + attempt(100, [0, 1], 2, "running"), [], 4),
        (attempt(0, [0, 1, 2]) + attempt(100, [1], state="running"), [0, 2], 3),
        (
            attempt(0, [0, 1, 2]) + attempt(100, [0, 1, 2]) + attempt(200, [0], 3, "running"),
            [1, 2],
            6,
        ),
        (attempt(0, [1]) + attempt(100, [0, 1, 2], state="running"), [], 1),
        (
            attempt(0, [1]) + attempt(1, [0, 2], 3, "running") + attempt(100, [1], 3, "running"),
            [],
            1,
        ),
        (attempt(0, [None], None) + attempt(100, [None], None, "running"), [], 1),
    ],
)
def test_earlier_attempts_are_left_out(judge, records, missing, earlier):
    view = judge(*records)
    assert (suspects(view), view["missing_ranks"], view["earlier_records"]) == (
        [],
        missing,
        earlier,
    )
    assert view["verdict"] == ("partial" if missing else "healthy")


junk = (
    st.none()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | st.lists(st.integers(), max_size=1)
)


@given(st.data(), junk)
def test_a_damaged_view_never_crashes_the_command(tmp_path_factory, data, value):
    ranks = list(mesh(2, 2, 3, "gloo"))
    part = data.draw(st.sampled_from([ranks[0], ranks[0]["groups"][0], ranks[0]["wait"]]))
    part[data.draw(st.sampled_from(sorted(part)))] = value
    file = write_view(tmp_path_factory.mktemp("damaged") / "view.json", ranks)
    assert command("status", file).exit_code in (0, 1)


def test_the_parents_of_mp_spawn_under_srun_are_no_ranks_however_late_a_node_starts(judge):
    parents = [process(node, 3, id=f"p{node}", started=40 * node) for node in range(3)]
    children = [
        process(
            rank,
            4,
            parent=f"p{rank // 2}",
            started=10 + 40 * (rank // 2),
            groups=[group(9 - (rank == 1), "0-3")],
            wait=None if rank == 1 else ALL_REDUCE,
        )
        for rank in range(4)
    ]
    view = judge(*parents, *children)
    assert (suspects(view), view["missing_ranks"], view["other_attempts"]) == ([1], [], [])


def queued(rank, sequence, started, **changes):
    pending = {**ALL_REDUCE, "sequence": sequence, "started": started, "elements": 8}
    facts = {"groups": [group(9 + rank, backend="nccl")], "unfinished_collective": True}
    return process(rank, **facts, pending=[pending], **changes)


@pytest.mark.parametrize(("started", "named"), [((1, 0, 1), [1]), ((0, 0, 0), []), ((0, 0, 1), [])])
def test_a_hung_kernel_is_named_only_where_nccl_says_whose_device_is_behind(judge, started, named):
    assert suspects(judge(*[queued(r, 7, bool(each)) for r, each in enumerate(started)])) == named


def test_ranks_that_move_on_their_own_do_not_hide_a_hang_of_others(judge):
    hung = [
        process(0, 4, groups=[group(9, "0,1", "a")], wait=wait("collective", "all_reduce", "a"))
    ]
    hung += [process(1, 4, groups=[group(8, "0,1", "a")])]
    moving = [process(r, 4, groups=[group(99, "2,3", "b")], changed=1000) for r in (2, 3)]
    assert suspects(judge(*hung, *moving)) == [1]


def test_a_rank_that_polls_for_a_file_which_another_writes_is_not_named(judge):
    writer = process(0, groups=[group(8)], activity="writing files", active=999)
    view = judge(
        writer, process(1, groups=[group(8)]), process(2, groups=[group(9)], wait=ALL_REDUCE)
    )
    assert (view["verdict"], view["suspects"], view["exit_code"]) == ("busy", [], 0)
    assert "rank 2 has waited 60 s for rank 0; rank 0 is writing files" in view["summary"]


def test_a_child_with_a_group_of_its_own_does_not_take_the_place_of_the_job(judge):
    ranks = [process(rank, groups=[group(9)], changed=1000) for rank in range(3)]
    engine = process(0, 1, started=5, parent=ranks[0]["id"], groups=[group(1, "0")])
    view = judge(*ranks, engine)
    assert (view["verdict"], view["other_attempts"]) == ("healthy", [])


@given(st.data())
def test_a_gloo_job_is_no_certain_deadlock_while_a_live_rank_is_in_no_call(judge, data):
    calls = st.sampled_from([ALL_REDUCE, wait("collective", "barrier", "0")])
    ranks = []
    for rank in range(3):
        call = data.draw(calls)
        facts = {"groups": [group(data.draw(st.integers(8, 9)), open=data.draw(st.booleans()))]}
        facts["pending"] = [{**call, "sequence": 9}] * data.draw(st.booleans())
        facts["doing"] = data.draw(st.sampled_from([None, "exit", "sleep"]))
        ranks.append(process(rank, wait=call if rank else None, **facts))
    assert not judge(*ranks)["deadlock"]


@pytest.mark.parametrize("work", [{"changed": 1000}, {"activity": "writing files", "active": 1000}])
def test_ranks_whose_launches_hold_the_gil_while_another_works_are_not_named(judge, work):
    facts = {"groups": [group(9, backend="nccl")], "unfinished_collective": False}
    silent = [process(rank, heartbeat=940, scopes={"step": 9}, **facts) for rank in (1, 2)]
    view = judge(process(0, scopes={"step": 5}, **facts, **work), *silent)
    assert (view["suspects"], view["exit_code"]) == ([], 0)


@pytest.mark.parametrize("state", ["running", "finished"])
@pytest.mark.parametrize(
    ("parent", "verdict"),
    [
        ({"doing": "child", "awaited_child": 1000}, "busy"),
        ({"doing": "sleep", "awaited_child": 999}, "busy"),
        ({"doing": "sleep", "awaited_child": 950}, "stalled"),
        ({"doing": "sleep"}, "stalled"),
    ],
)
def test_a_child_s_work_counts_for_as_long_as_its_parent_waited(judge, parent, verdict, state):
    rank = process(0, groups=[group(8)], **parent)
    child = process(0, id="child", parent=rank["id"], helper=True, state=state, active=999)
    others = [process(each, groups=[group(9)], wait=ALL_REDUCE) for each in (1, 2)]
    assert judge(rank, child, *others)["verdict"] == verdict


@pytest.mark.parametrize("doing", ["child", "loader"])
def test_a_child_s_work_does_not_hide_that_its_parent_is_frozen(judge, doing):
    rank = process(0, groups=[group(8)], doing=doing, heartbeat=950)
    child = process(0, id="child", parent=rank["id"], helper=True, active=999)
    others = [process(each, groups=[group(9)], wait=ALL_REDUCE) for each in (1, 2)]
    as_a_launcher_sends_it = Helpers([from_json(child)]).credit(from_json(rank))
    assert suspects(judge(to_json(as_a_launcher_sends_it), child, *others)) == [0]


@pytest.mark.parametrize(("ended", "named"), [(999.7, []), (990, [0])])
def test_a_rank_has_left_early_only_if_the_others_still_wait_a_moment_later(judge, ended, named):
    gone = process(0, state="finished", heartbeat=ended, groups=[group(9, open=False)])
    others = [process(each, groups=[group(9)], wait=ALL_REDUCE) for each in (1, 2)]
    view = judge(gone, *others)
    assert (suspects(view), view["deadlock"]) == (named, bool(named))


@pytest.mark.parametrize(("sees_crashes", "cause"), [(True, "killed"), (False, "died")])
def test_a_death_is_called_a_kill_only_if_a_crash_would_have_shown(judge, sees_crashes, cause):
    dead = process(0, state="killed", changed=1000, sees_crashes=sees_crashes)
    view = judge(dead, process(1, changed=1000), process(2, changed=1000))
    assert [(s["rank"], s["cause"]) for s in view["suspects"]] == [(0, cause)]


def test_different_errors_on_two_hosts_are_both_given(judge):
    def failed(rank, host, error, ended):
        return process(rank, state="failed", cause="own", host=host, error=error, ended=ended)

    view = judge(failed(0, "a", "KeyError", 970), failed(1, "b", "OSError", 980), process(2))
    (suspect,) = view["suspects"]
    assert suspect["reason"].endswith(
        "KeyError; if the hosts' clocks differ, rank 1 may have been first: OSError"
    )


def test_a_waiting_rank_whose_clock_is_behind_is_not_taken_for_silent(judge):
    waits = {"groups": [group(9)], "wait": ALL_REDUCE}
    behind = {"heartbeat": 900, "changed": 840, "observed": 900, "host": "late"}
    view = judge(
        process(0, state="failed", cause="timeout", ended=999, **waits),
        process(1, **behind, **waits),
        process(2, groups=[group(8)]),
    )
    assert suspects(view) == [2]
