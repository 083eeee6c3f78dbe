import copy
import dataclasses
import pickle

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import torchkeel.state
from packages.state.tests.datasets import Counting, OwnIterator, Stateless
from packages.state.tests.jobs import Job, advance, as_is, rows
from torchkeel.state import StateError, get_worker_states, parse, reshard, set_worker_states

SAMPLERS = ["sequential", "shuffle", "distributed", "stateful", "elastic"]


def test_the_public_names():
    assert sorted(torchkeel.state.__all__) == [
        *("ElasticSampler", "ElasticStream", "LoaderState", "RepeatWarning", "Resumed"),
        *(
            "SamplerState",
            "StateError",
            "Verification",
            "WorkerState",
            "attach",
            "end_together",
            "for_dcp",
        ),
        *("get_worker_states", "load", "parse", "repair", "reshard", "resume", "save"),
        *("set_worker_states", "verify"),
    ]
    assert all(getattr(torchkeel.state, name).__doc__ for name in torchkeel.state.__all__)


def with_unknown_keys(value, depth=0):
    if not isinstance(value, dict) or "worker_0" in value:
        return value
    return {**{k: with_unknown_keys(v, depth + 1) for k, v in value.items()}, "future": [depth]}


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch", [None, 4])
def test_every_map_style_shape_round_trips(sampler, workers, batch):
    [state] = Job(world=1, sampler=sampler, workers=workers, batch=batch, every=2).states(3)
    view = parse(state)
    assert (view.num_workers, view.batches_yielded, view.finished) == (workers, 3, False)
    assert view.to_dict() == state
    extended = with_unknown_keys(state)
    assert parse(extended).to_dict() == extended


@pytest.mark.parametrize("dataset", [Counting, OwnIterator, Stateless])
@pytest.mark.parametrize("workers", [0, 2])
def test_every_iterable_shape_round_trips(dataset, workers):
    loader = StatefulDataLoader(dataset(0, 1, 20), batch_size=3, num_workers=workers)
    _, [state] = advance([loader], None)
    view = parse(state)
    assert view.iterable
    assert view.finished
    assert view.to_dict() == state


def test_the_view_is_frozen_and_apart_from_its_input():
    [state] = Job(world=1).states(2)
    before, view = copy.deepcopy(state), parse(state)
    with pytest.raises(dataclasses.FrozenInstanceError):
        view.finished = True
    state["_sampler_iter_state"]["samples_yielded"] = 99
    view.to_dict()["_sampler_iter_state"].clear()
    assert view.to_dict() == before


def test_unknown_keys_survive_a_change_of_layout():
    states = [with_unknown_keys(state) for state in Job(sampler="stateful").states(2)]
    [there] = reshard(states, world_size=1, sampler="distributed", num_workers=2)
    [back] = reshard([there], num_workers=0)
    assert there["future"] == back["future"] == [0]
    assert back["_sampler_iter_state"]["sampler_state"] == {"yielded": 40, "future": [2]}


def paths(value, path=()):
    for key, child in value.items():
        yield (*path, key)
        if isinstance(child, dict):
            yield from paths(child, (*path, key))


@pytest.mark.parametrize("sampler", ["stateful", "shuffle", "elastic"])
@pytest.mark.parametrize("workers", [0, 1])
def test_no_damaged_field_gives_another_error(sampler, workers):
    [state] = Job(world=1, sampler=sampler, workers=workers).states(2)
    refused = 0
    for path in paths(state):
        for junk in ("7", -5, 2.5, None, True, [], {}, 10**30, torch.zeros(2), ...):
            damaged = holder = copy.deepcopy(state)
            for key in path[:-1]:
                holder = holder[key]
            holder[path[-1]] = junk
            if junk is ...:
                del holder[path[-1]]
            try:
                reshard([damaged], num_workers=2, old_batch_size=5)
            except StateError:
                refused += 1
    assert refused > 50


def test_an_error_gives_place_field_value_and_remedy():
    states = Job().states(2)
    states[2]["_sampler_iter_state"]["samples_yielded"] = "7"
    with pytest.raises(StateError) as caught:
        reshard(states, world_size=2)
    expected = "rank 2: _sampler_iter_state.samples_yielded should be an int, found '7'; save the"
    assert str(pickle.loads(pickle.dumps(caught.value))).startswith(expected)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"root": {}, "num_yielded": 3}, "torchdata.nodes"),
        ({}, "expected a Stateful"),
        (3, "found 3"),
    ],
)
def test_other_things_are_refused_by_name(value, message):
    with pytest.raises(StateError, match=message):
        parse(value)


def test_a_state_that_contains_itself_is_refused():
    [state] = Job(world=1).states(1)
    state["dataset_state"] = state
    with pytest.raises(StateError, match="contains itself"):
        parse(state)


def stream(dataset, workers):
    return StatefulDataLoader(
        dataset(0, 1, 12), batch_size=1, num_workers=workers, collate_fn=as_is
    )


@pytest.mark.parametrize("dataset", [Counting, OwnIterator])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stock_loader_takes_states_for_other_workers(dataset, workers):
    _, [state] = advance([stream(dataset, workers)], 4)
    before = copy.deepcopy(state)
    assert get_worker_states(state) == ({0: {"at": 2}, 1: {"at": 2}} if workers else {0: {"at": 4}})
    edited = set_worker_states(state, {0: {"at": 2}, 1: {"at": 1}, 2: {"at": 1}}, last_yielded=0)
    loader = stream(dataset, 3)
    loader.load_state_dict(edited)
    assert rows(loader) == list(range(4, 12))
    assert state == before


def test_one_entry_keeps_a_loader_without_workers_so():
    _, [state] = advance([stream(Counting, 0)], 4)
    loader = stream(Counting, 0)
    loader.load_state_dict(set_worker_states(state, {0: {"at": 10}}))
    assert rows(loader) == [10, 11]


def test_setting_what_was_read_changes_nothing():
    _, [state] = advance([stream(Counting, 2)], 3)
    assert set_worker_states(state, get_worker_states(state)) == state


@pytest.mark.parametrize(
    ("states", "last", "message"),
    [
        ({}, None, "ids 0 to n-1"),
        ({0: 1, 2: 1}, None, "ids 0 to n-1"),
        ([1], None, "ids 0 to n-1"),
        ({0: 1, 1: 1}, 2, "last_yielded"),
        ({0: None, 1: 1}, None, "would skip"),
    ],
)
def test_bad_worker_states_are_refused(states, last, message):
    _, [state] = advance([stream(Counting, 0)], 2)
    with pytest.raises(StateError, match=message):
        set_worker_states(state, states, last_yielded=last)
