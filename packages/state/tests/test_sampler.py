import copy
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from packages.state.tests.jobs import Job, advance, all_rows, as_is, rows
from torchkeel.state import ElasticSampler, StateError, resume


def indexed(size, seed=0, epoch=0):
    sampler = ElasticSampler(range(size), num_replicas=1, rank=0, seed=seed, order="indexed")
    sampler.set_epoch(epoch)
    return sampler


def loader(size=100, world=2, rank=0, workers=0, **options):
    sampler = ElasticSampler(range(size), num_replicas=world, rank=rank, **options)
    return StatefulDataLoader(
        range(size), 5, sampler=sampler, num_workers=workers, collate_fn=as_is
    )


def state_in_epoch(epoch, steps=2, **options):
    (old := loader(**options)).sampler.set_epoch(epoch)
    return advance([old], steps)[1][0]


@given(st.integers(0, 9000), st.integers(1, 7), st.booleans(), st.booleans(), st.integers(-3, 9))
def test_the_torch_order_is_distributed_samplers(size, world, shuffle, drop_last, seed):
    options = {"num_replicas": world, "rank": size % world, "shuffle": shuffle, "seed": seed}
    pair = [
        k(range(size), **options, drop_last=drop_last) for k in (ElasticSampler, DistributedSampler)
    ]
    for sampler in pair:
        sampler.set_epoch(3)
    assert (list(pair[0]), len(pair[0])) == (list(pair[1]), len(pair[1]))


@given(st.integers(1, 9000) | st.sampled_from([64, 65, 4096, 4097]), st.integers(0, 99))
def test_the_indexed_order_is_a_permutation(size, seed):
    assert sorted(indexed(size, seed)) == list(range(size))


@pytest.mark.parametrize("size", [5000, 2**14, 2**14 + 1, 10**9])
def test_the_indexed_order_is_well_mixed(size):
    count = min(size, 20_000)
    order, other_epoch, other_seed = (
        np.fromiter(islice(s, count), float)
        for s in (indexed(size), indexed(size, epoch=1), indexed(size, seed=1))
    )
    neighbours = [np.roll(order, lag) for lag in (1, 2, 8, 128)]
    for other in (np.arange(count), other_epoch, other_seed, *neighbours):
        assert abs(np.corrcoef(order, other)[0, 1]) < 4 / count**0.5
    # Each of 8 ranks sees each tenth of the dataset equally often: chi-square with 63 degrees.
    cells = np.bincount((np.arange(count) % 8 * 10 + order * 10 // size).astype(int))
    assert ((cells - count / 80) ** 2 / (count / 80)).sum() < 120


def test_every_order_of_a_tiny_dataset_is_about_as_likely():
    counts = Counter(tuple(indexed(3, seed)) for seed in range(120))
    assert len(counts) == 6
    assert max(counts.values()) < 36


def test_the_indexed_order_never_changes():
    assert list(islice(indexed(10**9, seed=5, epoch=2), 3)) == [840297168, 835039275, 990051999]


def test_a_huge_dataset_resumes_in_constant_memory():
    size = 10**12
    state = state_in_epoch(0, size=size, order="indexed")
    state["_sampler_iter_state"]["sampler_iter_state"]["position"] = size - 7
    tracemalloc.start()
    resume(new := loader(size, world=1, order="indexed"), state)
    assert len(set(rows(new))) == 7
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


@pytest.mark.parametrize("sampler", ["elastic", "indexed"])
@pytest.mark.parametrize("stock_load", [False, True])
def test_any_one_ranks_state_resumes_any_shape(sampler, stock_load):
    head, states = Job(size=103, sampler=sampler).run(2)
    new = Job(size=103, sampler=sampler, world=3, batch=1)
    tail, _ = advance(new.loaded([states[3]] * 3) if stock_load else new.resumed(states[3]), None)
    assert sorted(all_rows(head + tail)) == list(range(103))


def test_it_adopts_a_stock_checkpoint_under_the_callers_epoch():
    head, states = Job(sampler="stateful", epoch=4).run(2)
    loaders = Job(sampler="elastic", world=3).loaders()
    assert [resume(each, states).epoch for each in loaders] == [None] * 3
    for each in loaders:
        each.sampler.set_epoch(4)
    assert sorted(all_rows(head + advance(loaders, None)[0])) == list(range(100))
    with pytest.raises(StateError, match=r"order"):
        Job(sampler="indexed").resumed(states)


@pytest.mark.parametrize(
    "change", [{"size": 101}, {"seed": 1}, {"order": "indexed"}, {"shuffle": False}]
)
def test_another_order_is_never_silent(change):
    state, [name] = state_in_epoch(0), change
    with pytest.raises(StateError, match=f"sampler's {name} is"):
        resume(loader(**change), state)
    (stock := loader(**change)).load_state_dict(state)
    with pytest.raises(StateError, match=f"sampler's {name} is"):
        iter(stock)


def test_resume_restores_the_epoch_and_holds_it_until_iteration_starts():
    (whole := loader()).sampler.set_epoch(3)
    found = resume(new := loader(), state_in_epoch(3))
    assert (found.epoch, new.sampler.epoch, found.samples_consumed) == (3, 3, 20)
    with pytest.raises(StateError, match=r"epoch 3, but set_epoch\(0\)"):
        new.sampler.set_epoch(0)
    new.sampler.set_epoch(3)
    assert rows(new) == rows(whole)[10:]
    for each in (new, whole):
        each.sampler.set_epoch(4)
    assert rows(new) == rows(whole)


def test_a_finished_state_resumes_in_the_next_epoch_even_if_saved_again():
    assert resume(new := loader(), state_in_epoch(3, None)).epoch == 4
    assert resume(loader(), new.state_dict()).epoch == 4
    assert len(rows(new)) == 50


def test_a_stock_load_takes_a_forgotten_epoch_and_refuses_another():
    (whole := loader()).sampler.set_epoch(3)
    (forgot := loader()).load_state_dict(state_in_epoch(3))
    assert rows(forgot) == rows(whole)[10:]
    (wrong := loader()).load_state_dict(state_in_epoch(3))
    wrong.sampler.set_epoch(0)
    with pytest.raises(StateError, match="epoch 3"):
        iter(wrong)


@pytest.mark.parametrize("steps", [10, None])
def test_a_stock_load_at_the_end_goes_on_with_the_next_epoch(steps):
    (new := loader()).load_state_dict(state_in_epoch(3, steps))
    new.sampler.set_epoch(4)
    assert len(rows(new)) == 50


def test_an_epoch_set_after_prefetching_began_is_not_ignored():
    (started := loader(workers=1)).state_dict()
    started.sampler.set_epoch(1)
    with pytest.raises(StateError, match="before the loader's state_dict"):
        rows(started)


def test_it_can_be_copied_in_mid_epoch():
    sampler = indexed(10)
    next(iter(sampler))
    assert list(copy.deepcopy(sampler)) == list(sampler)


def test_a_newer_format_says_so():
    state = state_in_epoch(0)
    state["_sampler_iter_state"]["sampler_iter_state"]["version"] = 2
    with pytest.raises(StateError, match="version 2, newer than 1; upgrade"):
        resume(loader(), state)


@pytest.mark.parametrize("bad", [{"rank": 2}, {"world": 0}, {"order": "x"}, {"seed": 0.5}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(StateError, match="should be"):
        loader(**bad)
