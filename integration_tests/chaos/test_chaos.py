"""A short run of the soak's job, and proof that its oracle notices what it looks for."""

import copy

import pytest

from integration_tests.chaos import driver, oracle


def lose_a_sample(history):
    oracle.steps_that_count(history)[0]["samples"].pop()


def repeat_samples(history):
    oracle.steps_that_count(history)[0]["samples"] *= 2


def miss_an_update(history):
    history.of("done")[0]["weights"][5] -= 1


def blame_another_rank(history):
    suspect = next(each for event in history.events for each in event.get("suspects", ()))
    suspect["rank"] = int(not suspect["rank"])


def name_nobody(history):
    history.events.clear()


def crash_an_agent(history):
    history.notes.append({"kind": "exit", "node": driver.STORE_HOST, "code": 1})


def leave_a_process(history):
    history.notes.append({"kind": "left", "pid": 1})


@pytest.mark.timeout(900)
def test_a_job_that_is_killed_in_a_save_and_resized_trains_on_every_sample_once(tmp_path):
    faults = [("kill", "save"), ("preempt node", "training")]
    driver.run(tmp_path / "job", driver.Shape(("fsdp", "rpc"), 1, 2), faults, seed=0)
    history = oracle.History.read(tmp_path / "job")
    verdict = oracle.check(history)
    assert verdict.problems == []
    assert verdict.faults["kill", "save", True] == 1
    assert {note["world"] for note in history.of("resumed")} == {1, 2}

    for falsify, total in [
        (lose_a_sample, "samples lost"),
        (repeat_samples, "samples repeated"),
        (miss_an_update, "wrong weights"),
        (blame_another_rank, "innocent ranks named"),
        (name_nobody, "faulty ranks not named"),
        (crash_an_agent, "agents failed"),
        (leave_a_process, "processes left"),
    ]:
        falsify(false := copy.deepcopy(history))
        assert oracle.check(false).totals[total], total
