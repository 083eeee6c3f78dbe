import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from packages.state.tests import datasets
from packages.state.tests.datasets import Counting, Noisy, Stateless
from packages.state.tests.jobs import advance, all_rows, as_is, rows, saved
from torchkeel.state import ElasticStream, RepeatWarning, StateError, reshard, resume
from torchkeel.state._streams import reader
from torchkeel.state._streams.fingerprint import fingerprint


def stock(make, world, workers=0, batch=3, **options):
    options |= {"num_workers": workers, "collate_fn": as_is}
    return [StatefulDataLoader(make(rank, world), batch, **options) for rank in range(world)]


def elastic(make, world, workers=0, batch=3, *, stream=None, **options):
    def wrapped(rank, world):
        return ElasticStream(make, rank=rank, world_size=world, **(stream or {}))

    return stock(wrapped, world, workers, batch, **options)


def resumed(loaders, states, **options):
    for loader in loaders:
        resume(loader, states, **options)
    return loaders


def check_chain(data, workers):
    draw = data.draw
    kind = draw(
        st.sampled_from(["Counting", "OwnIterator", "Stateless", "Packing", "Noisy", "Forgetful"])
    )
    make = partial(
        getattr(datasets, kind), size=draw(st.integers(0, 200)), skew=draw(st.integers(0, 25))
    )
    batches = st.none() | st.integers(1, 5)
    worlds = st.integers(1, 6 if workers == [0] else 3)
    shape = draw(worlds), draw(st.sampled_from(workers)), draw(batches)
    if kind not in ("Noisy", "Forgetful") and draw(st.booleans()):
        start, stream = partial(stock, make, *shape), {}
    else:
        stream = {"streams": draw(st.none() | st.integers(1, 5)), "balance": draw(st.booleans())}
        start = partial(elastic, make, *shape, stream=stream)
    expected = Counter(all_rows(advance(start(), None)[0]))
    loaders, seen, own = start(), Counter(), bool(stream)
    for _ in range(draw(st.integers(1, 4))):
        head, states = advance(loaders, draw(st.integers(0, 12)))
        seen.update(all_rows(head))
        if all(state["_iterator_finished"] for state in states):
            break
        shape = draw(worlds), draw(st.sampled_from(workers)), draw(batches)
        if own and draw(st.booleans()):
            states = reshard(states, world_size=draw(worlds), num_workers=draw(st.integers(0, 3)))
        stream, own = stream | {"balance": draw(st.booleans())}, True
        loaders = resumed(elastic(make, *shape, stream=stream), states)
    else:
        seen.update(all_rows(advance(loaders, None)[0]))
    assert seen == expected


@settings(max_examples=max(60, settings.default.max_examples))
@given(st.data())
def test_chains_of_resizes_lose_and_repeat_nothing(data):
    check_chain(data, [0])


@pytest.mark.timeout(6 * settings.default.max_examples)
@settings(max_examples=settings.default.max_examples // 6)
@given(st.data())
def test_chains_of_resizes_with_workers_lose_and_repeat_nothing(data):
    check_chain(data, [2, 0, 3, 1])


def test_a_slow_stream_with_an_incomplete_state_is_not_trusted_on_one_row(monkeypatch):
    monkeypatch.setattr(reader, "_MAX_WINDOW", 1)
    make = partial(datasets.Forgetful, size=30)
    for steps in range(30):
        head, states = advance(elastic(make, 1, batch=1), steps)
        tail, _ = advance(resumed(elastic(make, 1), states), None)
        assert sorted(all_rows(head + tail)) == list(range(30))


def test_a_fresh_run_gives_the_stock_loaders_batches():
    assert advance(elastic(Counting, 2, 2), None)[0] == advance(stock(Counting, 2, 2), None)[0]


@pytest.mark.parametrize("start", [stock, elastic, partial(elastic, stream={"streams": 5})])
def test_an_unchanged_job_goes_on_in_the_same_order(start):
    head, states = advance(start(Counting, 1, 2), 3)
    tail, _ = advance(resumed(elastic(Counting, 1, 2), states), None)
    assert head[0] + tail[0] == advance(start(Counting, 1, 2), None)[0][0]


@pytest.mark.parametrize("world", [3, 4, 7])
def test_no_rank_idles_on_endless_streams(world):
    endless = partial(Counting, size=10**15)
    head, states = advance(stock(endless, 2), 5)
    tail, _ = advance(resumed(elastic(endless, world, batch=2), states), 30)
    assert [len(batches) for batches in tail] == [30] * world
    assert sorted(all_rows(head + tail)) == list(range(30 + 60 * world))


@pytest.mark.parametrize(
    ("balance", "world", "workers", "counts"),
    [
        (True, 4, 0, [30] * 4),
        (False, 4, 0, [40, 40, 20, 20]),
        (False, 2, 2, [60, 60]),
        (False, 12, 0, [10] * 12),
    ],
)
def test_streams_are_dealt_whole_only_on_request_and_if_there_are_enough(
    balance, world, workers, counts
):
    stream = {"streams": 6, "balance": balance}
    fresh, _ = advance(elastic(Counting, world, workers, stream=stream), None)
    assert [len(rows(batches)) for batches in fresh] == counts

    head, states = advance(elastic(Counting, 1, batch=60, stream=stream), 1)
    loaders = elastic(Counting, world, workers, stream=stream)
    offline = reshard(states, world_size=world, num_workers=workers)
    for loader, state in zip(loaders, offline, strict=True):
        loader.load_state_dict(state)
    tail, _ = advance(loaders, None)
    assert [2 * len(rows(batches)) for batches in tail] == counts
    assert sorted(all_rows(head + tail)) == list(range(120))


def test_a_resume_evens_out_what_was_dealt_whole():
    head, states = advance(elastic(Counting, 3, stream={"streams": 4, "balance": False}), 2)
    tail, _ = advance(resumed(elastic(Counting, 3), states), None)
    # Left whole, the four streams would give 54, 24 and 24.
    assert [len(rows(batches)) for batches in tail] == [35, 32, 35]
    assert sorted(all_rows(head + tail)) == list(range(120))


@pytest.mark.parametrize("balance", [True, False])
def test_a_state_records_how_its_streams_were_dealt(balance):
    def loaders(balance):
        return elastic(Counting, 3, stream={"streams": 4, "balance": balance})

    _, finished = advance(loaders(not balance), None)
    next_epoch = loaders(balance)
    for loader, state in zip(next_epoch, reshard(finished, world_size=3), strict=True):
        loader.load_state_dict(state)
    _, states = advance(next_epoch, 2)
    tail, _ = advance(resumed(loaders(not balance), states), None)
    counts = [len(rows(batches)) for batches in tail]
    assert (max(counts) > 1.5 * min(counts)) == balance


def test_a_rank_whose_stream_ended_gets_part_of_another():
    uneven = partial(Counting, skew=110)
    head, states = advance(stock(uneven, 2), 4)
    tail, _ = advance(resumed(elastic(uneven, 2), states), None)
    assert [len(rows(batches)) for batches in tail] == [24, 24]
    assert len(set(all_rows(head + tail))) == 65


@pytest.mark.parametrize("kind", [Counting, Stateless])
@pytest.mark.parametrize("batch", [None, 4])
def test_a_worker_that_ran_out_in_a_stock_job_stays_finished(kind, batch):
    make = partial(kind, skew=55)
    head, states = advance(stock(make, 1, 3, batch), 10 if batch else 30)
    tail, _ = advance(resumed(elastic(make, 2), states), None)
    assert sorted(all_rows(head + tail)) == sorted(all_rows(advance(stock(make, 1, 3), None)[0]))


def test_a_stock_workers_random_order_is_replayed_with_its_seed():
    head, states = advance(stock(datasets.GloballyShuffled, 1, 2), 5)
    tail, _ = advance(resumed(elastic(datasets.GloballyShuffled, 3), states), None)
    assert sorted(all_rows(head + tail)) == list(range(120))


def test_a_stream_neither_reads_nor_moves_the_programs_generators():
    def draws(seed, read):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        stream, got = iter(ElasticStream(Noisy, rank=0, world_size=1, streams=2)), []
        own = []
        for _ in range(20):
            got += [next(stream)] if read else []
            own.append((random.random(), np.random.normal(), torch.rand(()).item()))
        return got, own

    assert draws(0, True)[0] == draws(1, True)[0]
    assert draws(0, True)[1] == draws(0, False)[1]
    assert get_worker_info() is None


def test_seed_epoch_and_stream_each_change_the_random_numbers():
    def noise(seed, epoch):
        stream = ElasticStream(Noisy, rank=0, world_size=1, streams=2, seed=seed)
        stream.set_epoch(epoch)
        return [value for row in stream for value in row[1:3]]

    values = noise(0, 0) + noise(1, 0) + noise(0, 1)
    assert len(set(values)) == len(values)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_persistent_workers_serve_the_restored_pass_and_then_new_epochs(method):
    head, states = advance(elastic(Noisy, 3), 4)
    options = {"persistent_workers": True, "multiprocessing_context": method}
    [loader] = resumed(elastic(Noisy, 1, 1, **options), states)
    assert sorted(all_rows(head) + rows(loader)) == sorted(
        all_rows(advance(elastic(Noisy, 3), None)[0])
    )
    [fresh] = elastic(Noisy, 1)
    for each in (loader, fresh):
        each.dataset.set_epoch(1)
    assert rows(loader) == rows(fresh)


def test_the_epoch_is_restored_and_guarded():
    old = elastic(Noisy, 2)
    for loader in old:
        loader.dataset.set_epoch(5)
    [new] = elastic(Noisy, 1)
    found = resume(new, advance(old, 2)[1])
    assert (found.epoch, found.samples_consumed, found.old_world_size) == (5, 12, 2)
    with pytest.raises(StateError, match="epoch 5"):
        new.dataset.set_epoch(0)
    assert resume(new, advance(old, None)[1]).epoch == 6
    assert len(rows(new)) == 120


def test_a_stock_load_works_at_the_same_shape_and_only_there():
    head, states = advance(elastic(Counting, 2), 4)
    same, other = elastic(Counting, 2)[1], elastic(Counting, 4)[1]
    for loader in (same, other):
        loader.load_state_dict(states[1])
    assert rows(head[1]) + rows(same) == list(range(1, 120, 2))
    with pytest.raises(StateError, match="resume"):
        iter(other)
    other.load_state_dict(advance(stock(Counting, 4), 1)[1][1])
    with pytest.raises(StateError, match="not saved by an ElasticStream"):
        iter(other)


def test_its_own_states_also_reshard_offline():
    head, states = advance(elastic(Counting, 2), 4)
    loaders = elastic(Counting, 3, 1)
    for loader, state in zip(loaders, reshard(states, world_size=3, num_workers=1), strict=True):
        loader.load_state_dict(saved(state))
    assert sorted(all_rows(head + advance(loaders, None)[0])) == list(range(120))


@pytest.mark.parametrize("start", [stock, elastic])
def test_between_snapshots_it_repeats_only_if_allowed(start):
    head, states = advance(start(Counting, 1, 1, snapshot_every_n_steps=4), 6)
    [new] = elastic(Counting, 1)
    with pytest.raises(StateError, match="allow_repeats"):
        resume(new, states)
    with pytest.warns(RepeatWarning):
        assert resume(new, states, allow_repeats=True, old_batch_size=3).repeated == 6
    assert all_rows(head)[:12] + rows(new) == list(range(120))


@pytest.mark.parametrize(
    ("start", "pick", "options", "message"),
    [
        (stock, lambda s: s[0], {}, "old_world_size"),
        (stock, lambda s: s[0], {"old_world_size": 3}, "next time, save"),
        (elastic, lambda s: s[0], {}, "rank 1-2 is missing"),
        (elastic, lambda s: s[:2], {}, "rank 2 is missing"),
        (elastic, lambda s: s[::-1], {}, "order of their ranks"),
    ],
)
def test_states_that_do_not_tell_the_position_are_refused(start, pick, options, message):
    with pytest.raises(StateError, match=message):
        resume(elastic(Counting, 1)[0], pick(advance(start(Counting, 3), 2)[1]), **options)


def test_another_seed_and_a_newer_format_are_refused():
    _, states = advance(elastic(Counting, 1), 2)
    with pytest.raises(StateError, match="seed is 1, but was 0"):
        resumed(elastic(Counting, 1, stream={"seed": 1}), states)
    states[0]["fetcher_state"]["dataset_iter_state"]["version"] = 9
    with pytest.raises(StateError, match="version 9, newer"):
        resumed(elastic(Counting, 1), states)


@pytest.mark.parametrize(
    ("start", "make", "message"),
    [
        (stock, datasets.Unrepeatable, "cannot be replayed"),
        (stock, datasets.GloballyShuffled, "cannot be replayed"),
    ],
)
def test_a_dataset_that_does_not_repeat_is_noticed(start, make, message):
    _, states = advance(start(make, 1), 5)
    with pytest.raises(StateError, match=message):
        advance(resumed(elastic(make, 1), states), 1)


def test_such_a_dataset_is_not_shared():
    with pytest.raises(StateError, match="cannot be shared"):
        advance(elastic(datasets.Unrepeatable, 2, stream={"streams": 1}), 1)


def test_random_content_in_a_fixed_order_passes_without_the_check():
    class Augmented(Counting):
        def __iter__(self):
            return ((row, np.random.default_rng().random()) for row in super().__iter__())

    head, states = advance(elastic(Augmented, 1, stream={"check_rows": False}), 5)
    tail, _ = advance(resumed(elastic(Augmented, 2, stream={"check_rows": False}), states), None)
    assert sorted(row for row, _ in all_rows(head + tail)) == list(range(120))


def test_a_dataset_with_a_sound_state_is_not_replayed():
    class Watched(Counting):
        def __iter__(self):
            starts.append(self.at)
            return super().__iter__()

    starts = []
    _, states = advance(elastic(Watched, 1), 30)
    advance(resumed(elastic(Watched, 1), states), None)
    assert starts[:-1] == [0, 0]  # The first run, and its trial.
    assert starts[-1] > 0


def test_shared_objects_are_refused():
    def reusing(*_):
        row = [0]
        for row[0] in range(99):
            yield row

    one = Counting(0, 1)
    with pytest.raises(StateError, match="same object twice"):
        list(ElasticStream(lambda *_: one, rank=0, world_size=1, streams=2))
    with pytest.raises(StateError, match="changes a row after yielding"):
        list(ElasticStream(reusing, rank=0, world_size=1))


def test_a_dataset_that_fails_on_its_own_state_is_replayed(caplog):
    class Picky(Counting):
        def load_state_dict(self, state):
            self.at = state["offset"]

    head, states = advance(elastic(Picky, 2), 4)
    tail, _ = advance(resumed(elastic(Picky, 3), states), None)
    assert sorted(all_rows(head + tail)) == list(range(120))
    assert "KeyError('offset')" in caplog.text


def test_rows_that_share_a_buffer_are_refused():
    def make(rank, world):
        buffer = np.zeros(2)
        for row in range(10**4):
            buffer[:] = row
            yield {"tokens": buffer[:1]}

    with pytest.raises(StateError, match="changes a row after yielding it"):
        list(ElasticStream(make, rank=0, world_size=1))


def test_another_global_numpy_generator_is_refused_by_name():
    default = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        with pytest.raises(StateError, match="found PCG64"):
            list(ElasticStream(Counting, rank=0, world_size=1))
    finally:
        np.random.set_bit_generator(default)


def test_fingerprints_tell_rows_apart_and_never_change():
    def row(x):
        return {"ids": torch.arange(5000) + x, "text": f"é{x}", "more": [np.full(3, x / 3), 0.5]}

    assert len({fingerprint(value) for x in range(9) for value in row(x).values()}) == 27
    assert fingerprint(row(1), 1) == fingerprint(row(1), 2) == 1003995643
