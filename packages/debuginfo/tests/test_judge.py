"""What `torchkeel-run` decides, on made-up views and a made-up clock."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from packages.debuginfo.tests.helper import command, group, process, wait
from torchkeel.debuginfo import _events
from torchkeel.debuginfo._record.pace import Pace
from torchkeel.debuginfo._run import exchange
from torchkeel.debuginfo._run.judge import Judge
from torchkeel.debuginfo._run.messages import Bulletin, History, Node
from torchkeel.debuginfo._run.policy import Policy
from torchkeel.debuginfo._run.views import job_view

ALL_REDUCE, BARRIER = wait("collective", "all_reduce", "0"), wait("collective", "barrier", "0")
NODES = [Node(f"agent{rank}", "host", rank, 1, rank == 0) for rank in range(3)]
RESTARTS = Policy(max_restarts=5)


def job(quiet, steps=5, others=ALL_REDUCE, count=8, line=7, **culprit):
    """Rank 1 has not moved for `quiet` seconds."""
    shared = {"changed": 1000 - quiet, "steps": steps, "unfinished_collective": False}
    own = {**shared, "groups": [group(count)], "stack": [f"train.py:{line} in load"], **culprit}
    return [
        process(rank, **own)
        if rank == 1
        else process(rank, groups=[group(9)], wait=others, **shared)
        for rank in range(3)
    ]


class Attempt:
    def __init__(self, policy=RESTARTS, history=None, can_shrink=False):
        self.policy, self.now = policy, 0
        self.latest = Bulletin(history or History("job"), [])
        self.judge = Judge(NODES, policy, self.latest, can_shrink)
        self.notices = {}

    def look(self, processes, codes=(None,) * 3, ages=(0,) * 3, after=1):
        self.now += after
        views = [
            ({"workers": [(p["rank"], 1, code)], "processes": [p]}, age)
            for p, code, age in zip(processes, codes, ages, strict=True)
        ]
        view = job_view(NODES, views, self.policy.stalled_after, exchange.VANISHED_AFTER)
        self.latest = self.judge.consider(view, self.now, max(ages))
        self.notices |= {notice.key: notice for notice in self.latest.notices}
        return self.latest.decision

    def pause(self, longest=950, codes=(None,) * 3, **facts):
        """After how many seconds the workers are stopped, if they are."""
        for quiet in (*range(min(longest, 130)), *range(130, longest, 2)):
            if self.look(job(quiet, **facts), codes, after=1 + (quiet > 130)):
                return quiet
        return self.look(job(0, facts.get("steps", 5)))

    def events(self):
        return [notice.event for notice in self.notices.values() if notice.event]


DEADLOCK = {"wait": BARRIER, "count": 9}
LEFT = {"state": "finished", "codes": (None, 0, None), "remote": True}


@pytest.mark.parametrize(
    ("policy", "facts", "seconds"),
    [
        (RESTARTS, {}, 60),
        (RESTARTS, {"computing": True}, 100),
        (RESTARTS, {"wait": ALL_REDUCE, "count": 9}, 100),
        (RESTARTS, {"steps": 0}, 300),
        (RESTARTS, {"doing": "debugger"}, None),
        (RESTARTS, {"activity": "writing files", "active": 1000}, None),
        (RESTARTS, {"others": None}, None),
        (RESTARTS, DEADLOCK, 20),
        (Policy(), {}, None),
        (Policy(), {"wait": ALL_REDUCE, "count": 9}, None),
        (Policy(), DEADLOCK, 20),
        (Policy(), {**DEADLOCK, "steps": 0}, 20),
        (Policy(), LEFT, 20),
        (Policy(), {**LEFT, "codes": (None,) * 3}, None),
        (Policy("exit"), {}, 60),
        (Policy("report", max_restarts=5), DEADLOCK, None),
        (Policy(stall_timeout=4, max_restarts=5), {}, 4),
        (Policy(stall_timeout=4, max_restarts=5), {"steps": 0}, 300),
        (Policy(stall_timeout=900, max_restarts=5), {}, 900),
        (Policy(stall_timeout=900), DEADLOCK, 20),
    ],
    ids=str,
)
def test_workers_are_stopped_only_as_the_evidence_allows(policy, facts, seconds):
    assert Attempt(policy).pause(**facts) == seconds


def test_the_timeout_grows_with_pauses_that_ended_by_themselves():
    attempt = Attempt()
    assert (attempt.pause(longest=16), attempt.pause(longest=51), attempt.pause()) == (
        None,
        None,
        150,
    )


def test_a_restarted_job_gets_four_times_as_long_at_the_same_line_only():
    first = Attempt()
    assert first.pause() == 60
    history = json.dumps(first.latest.history.patience)
    for line, seconds in ((7, 240), (8, 60)):
        assert (
            Attempt(history=History("job", patience=json.loads(history))).pause(line=line)
            == seconds
        )


def test_a_pause_that_recurs_is_told_once_until_it_lasts_far_longer():
    attempt = Attempt(Policy())
    for _ in range(4):
        attempt.pause(longest=15)
    assert attempt.events() == ["stall"]
    attempt.pause(longest=100)
    assert attempt.events() == ["stall", "stall"]


def test_the_verdict_is_told_before_the_workers_are_stopped_even_if_it_recurs():
    attempt = Attempt(Policy(stall_timeout=20, max_restarts=1))
    attempt.pause(longest=19)
    attempt.pause()
    assert attempt.events() == ["stall", "stall", "restart"]


def fail(history, steps, ranks=(1,), can_shrink=False):
    error = {"state": "failed", "cause": "own", "error": "E", "ended": 999}
    processes = [
        process(r, steps=steps, changed=1000, **(error if r in ranks else {})) for r in range(3)
    ]
    attempt = Attempt(history=history, can_shrink=can_shrink)
    codes = [1 if rank in ranks else None for rank in range(3)]
    return attempt.look(processes, codes) or attempt.look(processes, codes)


def test_three_false_starts_in_a_row_end_the_job_and_a_step_begins_the_count_anew():
    history = History("job")
    actions = [fail(history, steps).action for steps in (0, 1, 0, 0, 0)]
    assert actions == ["restart"] * 4 + ["give_up"]


@pytest.mark.parametrize(
    ("ranks", "can_shrink", "evicted"),
    [((1,), True, "agent1"), ((1,), False, None), ((1, 2), True, None)],
)
def test_a_node_leaves_at_its_second_fault_unless_others_share_it(ranks, can_shrink, evicted):
    history = History("job")
    assert [fail(history, 5, ranks, can_shrink).evicted for _ in range(2)] == [None, evicted]


def test_a_silent_agent_is_no_reason_to_stop_a_job_that_moves():
    attempt = Attempt()
    assert [attempt.look(job(0), ages=(0, age, 0)) for age in range(0, 200, 5)] == [None] * 40


def test_a_job_that_was_suspended_is_not_stopped_as_it_resumes_and_learns_nothing_from_it():
    attempt = Attempt()
    assert [attempt.look(job(quiet), after=quiet or 1) for quiet in (0, 600, 0)] == [None] * 3
    assert (attempt.events(), attempt.pause()) == ([], 60)


def test_a_hang_is_told_at_once_though_another_line_of_its_function_paused_for_longer():
    attempt = Attempt(Policy())
    attempt.pause(longest=44)
    attempt.pause(longest=12, line=99)
    assert attempt.events() == ["stall", "stall"]


def test_nodes_that_have_finished_do_not_wait_for_ever_for_one_that_vanished():
    attempt, processes = Attempt(Policy()), job(0, others=None)
    decisions = (attempt.look(processes, (0, None, 0), (0, age, 0)) for age in range(60))
    assert next(filter(None, decisions)).action == "give_up"
    assert [s["rank"] for s in attempt.notices["failure"].facts["suspects"]] == [1]


@pytest.mark.parametrize(("policy", "seconds"), [(RESTARTS, 600), (Policy(), None)], ids=str)
def test_the_last_rank_is_stopped_if_it_runs_no_python_for_ten_minutes(policy, seconds):
    def look(quiet):
        shared = {"changed": 1000 - quiet, "heartbeat": 1000 - quiet, "steps": 5, "alive": True}
        states = enumerate(("finished", "silent", "finished"))
        return attempt.look([process(r, state=s, **shared) for r, s in states], (0, None, 0))

    attempt = Attempt(policy)
    assert next(filter(look, range(700)), None) == seconds


def test_one_nodes_failed_watch_ends_the_others_watches_and_does_not_make_it_vanish(store):
    first, second = meet(store, 2)
    second.give_up_watching("a bug")
    with pytest.raises(exchange.UnwatchedError, match="a bug"):
        first.latest()


def paces(waiting, steps):
    """`waiting(rank, step)` is the share of that step which the rank waits, and its length."""
    found = []
    for rank in range(3):
        pace, now = Pace(), 0.0
        for step in range(steps):
            share, seconds = waiting(rank, step)
            for sample in range(count := round(10 * seconds)):
                pace.add(step, now, None if sample < share * count else "train.py:7 in load")
            now += seconds
        found.append(process(rank, changed=1000, steps=steps, pace=pace.summary()))
    return found


@pytest.mark.parametrize(
    ("waiting", "named"),
    [
        (lambda rank, step: (0 if rank == 2 else 0.4, 1), [2]),
        (lambda rank, step: (0.3, 1), []),
        (lambda rank, step: ((rank > 0) * 1, 60) if step == 35 else (0.1, 1), []),
        (lambda rank, step: (0 if rank == step % 3 else 0.5, 1), []),
    ],
    ids=["slow", "equal", "one checkpoint", "by turns"],
)
def test_only_a_rank_that_is_slow_step_after_step_is_a_straggler(waiting, named):
    attempt, processes = Attempt(), paces(waiting, 40)
    assert [attempt.look(processes) for _ in range(30)] == [None] * 30
    found = [s for notice in attempt.notices.values() for s in notice.facts["suspects"]]
    assert [(s["rank"], s["line"], s["seconds_per_step"]) for s in found] == [
        (r, 7, 0.4) for r in named
    ]


def meet(store, count):
    def arrive(index):
        end = exchange.Exchange(store.clone(), index, count)
        end.meet(
            Node(f"agent{index}", "host", 8 * index, 8, not index), History("job"), lambda: None
        )
        return end

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(arrive, range(count)))


@pytest.fixture
def store():
    return dist.HashStore()


def test_another_node_judges_once_the_bulletin_stands_still(store, monkeypatch):
    first, second, third = meet(store, 3)
    assert [end.is_judge() for end in (first, second, third)] == [True, False, False]
    monkeypatch.setattr(exchange, "VANISHED_AFTER", -1)
    assert [end.is_judge() for end in (third, second, first)] == [True, False, False]


def test_512_nodes_are_judged_and_the_store_does_not_grow(store):
    ends, size = meet(store, 512), 4096
    groups = {late: [group(9 - late, f"0-{size - 1}")] for late in (False, True)}

    def view(node):
        processes = [
            process(
                r, size, steps=5, groups=groups[r == 1234], wait=None if r == 1234 else ALL_REDUCE
            )
            for r in node.ranks
        ]
        return {"workers": [(rank, 1, None) for rank in node.ranks], "processes": processes}

    judge, keys = Judge(ends[0].nodes, RESTARTS, Bulletin(History("job"), []), False), set()
    for now in (3, 6):
        for end in ends:
            end.publish_view(view(end.nodes[end.index]))
        ends[0].publish(judge.consider(job_view(ends[0].nodes, ends[0].views(), 10, 1e9), now, 0))
        keys.add(store.num_keys())
    assert len(keys) == 1
    assert {end.latest().notices[0].facts["suspects"][0]["rank"] for end in ends} == {1234}


EVENT = {"attempt": 0, "event": "stall", "summary": "\x1b[2J[red]", "spans": [["hung", 5, 9]]}


def test_agents_that_share_a_folder_write_each_event_once(tmp_path):
    for identifier in ("a 0 start", "a 0 start", "a 0 end"):
        _events.append(tmp_path, identifier, EVENT)
    assert len((tmp_path / "events.jsonl").read_text().splitlines()) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_torn_line_is_reported_and_the_rest_is_shown_as_text(tmp_path, encoding):
    line = json.dumps({"format": 1, "time": 9, **EVENT})
    (tmp_path / "events.jsonl").write_text(f"{line}\r\n{line[:20]}", encoding=encoding)
    found = json.loads(command("report", tmp_path, "--json").stdout)
    assert (len(found["incidents"]), found["seconds"]["hung"], len(found["problems"])) == (1, 4, 1)
    assert "\\x1b[2J[red]" in command("report", tmp_path).stdout


@pytest.mark.parametrize("text", [None, "", "{}", json.dumps({"format": 2})])
def test_report_refuses_what_it_cannot_read(tmp_path, text):
    if text is not None:
        (tmp_path / "events.jsonl").write_text(text)
    done = command("report", tmp_path)
    assert (done.exit_code, done.stdout, done.stderr[:7]) == (2, "", "error: ")


junk = (
    st.none()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | st.lists(st.integers(), max_size=3)
)


@given(st.sampled_from([*EVENT, "time", "format", "suspects", "job"]), junk)
def test_a_damaged_event_never_crashes_the_command(tmp_path_factory, key, value):
    folder = tmp_path_factory.mktemp("events")
    (folder / "events.jsonl").write_text(json.dumps({"format": 1, "time": 9, **EVENT, key: value}))
    assert command("report", folder).exit_code in (0, 1, 2)


@pytest.mark.parametrize(("age", "named"), [(0, []), (10, [1])])
def test_the_last_view_of_a_node_whose_workers_have_finished_grows_old(age, named):
    views = [
        ({"workers": [(p["rank"], 1, None if p["alive"] else 0)], "processes": [p]}, 0)
        for p in job(60, state="finished")
    ]
    views[1] = views[1][0], age
    report = job_view(NODES, views, 3, exchange.VANISHED_AFTER).report
    assert [suspect.rank for suspect in report.suspects] == named


def test_a_rank_that_exits_before_it_imports_torch_ends_the_wait_for_it():
    waiting = job(60, others=wait("init", "init_process_group"))
    views = [({"workers": [(p["rank"], 1, None)], "processes": [p]}, 0) for p in waiting]
    views[1] = {"workers": [(1, 1, 0)], "processes": []}, 0
    report = job_view(NODES, views, 3, exchange.VANISHED_AFTER).report
    assert [(suspect.rank, suspect.cause) for suspect in report.suspects] == [(1, "left-early")]
