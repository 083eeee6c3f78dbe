import copy
import warnings
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from packages.state.tests.datasets import Counting, Stateless
from packages.state.tests.jobs import Job, advance, all_rows, as_is, reshard_told, rows, saved
from torchkeel.state import (
    RepeatWarning,
    StateError,
    get_worker_states,
    parse,
    repair,
    reshard,
    resume,
    verify,
)


def go_on(old, new, states, offline):
    """The new job's loaders, and how many samples it was announced to repeat."""

    def attempt(allow_repeats):
        facts = {"old_batch_size": old.batch or 1, "allow_repeats": allow_repeats}
        if not offline:
            return new.resumed(states, **facts)
        shape = {"world_size": new.world, "num_workers": new.workers, "batch_size": new.batch}
        facts |= {"dataset_size": old.size, "sampler_drop_last": old.sampler_drop_last}
        return new.loaded(reshard_told(states, **shape, **facts))

    try:
        return attempt(False), 0
    except StateError as error:
        refusal = str(error)
    assert "allow_repeats" in refusal
    with pytest.warns(RepeatWarning) as caught:
        loaders = attempt(True)
    repeats = int(str(caught.pop(RepeatWarning).message).split()[0])
    assert 0 < repeats < new.world * (new.batch if new.torch_batcher else 1)
    return loaders, repeats


def check_chain(data, workers):
    """Through any chain, what was read is a prefix of the epoch's order, with nothing twice."""
    draw = data.draw
    sampler = draw(st.sampled_from(["distributed", "stateful", "elastic", "shuffle", "sequential"]))
    alone = sampler in ("shuffle", "sequential")
    unbatched = draw(st.integers(0, 5)) == 0
    torch_batcher = not unbatched and sampler != "shuffle" and draw(st.integers(0, 4)) == 0
    job = Job(
        size=draw(st.integers(6, 90)),
        sampler=sampler,
        torch_batcher=torch_batcher,
        sampler_drop_last=not alone and draw(st.booleans()),
        drop_last=not unbatched and draw(st.booleans()),
        epoch=draw(st.integers(0, 2)),
    )

    def reshaped():
        return job.but(
            world=1 if alone else draw(st.integers(1, 5 if workers == [0] else 3)),
            workers=draw(st.sampled_from(workers)),
            batch=None if unbatched else draw(st.integers(1, 6)),
            every=draw(st.sampled_from([1, 1, 2, 3, None])),
        )

    job = reshaped()
    loaders, seen, allowed, widest = job.loaders(), Counter(), 0, job.world
    for _ in range(draw(st.integers(1, 3))):
        iterators = [iter(loader) for loader in loaders]
        left = min(len(rest) for rest in remaining(job, loaders))
        for _ in range(draw(st.sampled_from([left, *range(left + 1)]))):
            seen.update(rows(next(iterator) for iterator in iterators))
        states = [saved(loader.state_dict()) for loader in loaders]
        old, job = job, reshaped()
        loaders, repeats = go_on(old, job, states, offline=draw(st.booleans()))
        allowed, widest = allowed + repeats, max(widest, job.world)
    rest, _ = advance(loaders, None)
    assert len({len(batches) for batches in rest}) == 1
    seen.update(all_rows(rest))

    padding = 0 if job.sampler_drop_last else widest - 1
    assert seen.total() - len(seen) <= allowed + padding
    tail = (widest - 1) * job.sampler_drop_last + job.drop_last * job.world * ((job.batch or 1) - 1)
    assert job.size - len(seen) <= tail
    if sampler != "shuffle":
        whole = job.but(world=1, workers=0, drop_last=False)
        order = all_rows(whole.run()[0])
        assert set(order[: max(0, job.size - tail - job.drop_last * job.world)]) <= set(seen)


def remaining(job, loaders):
    """What each loader has left, asked of a copy."""
    for rank, loader in enumerate(loaders):
        twin = job.loader(rank)
        twin.load_state_dict(repair(saved(loader.state_dict())))
        yield list(twin)


@settings(max_examples=max(150, settings.default.max_examples))
@given(st.data())
def test_chains_of_resizes_lose_and_repeat_nothing(data):
    check_chain(data, [0])


@pytest.mark.timeout(6 * settings.default.max_examples)
@settings(max_examples=settings.default.max_examples // 6)
@given(st.data())
def test_chains_of_resizes_with_workers_lose_and_repeat_nothing(data):
    check_chain(data, [1, 0, 2])


@pytest.mark.parametrize("sampler", ["distributed", "stateful", "elastic"])
@pytest.mark.parametrize(("world", "batch"), [(2, 12), (3, 8), (8, 3), (1, 24)])
def test_with_the_global_batch_held_every_step_has_the_same_samples(sampler, world, batch):
    old = Job(size=240, batch=6, sampler=sampler)
    new = old.but(world=world, batch=batch)
    states = old.states(4)
    before = copy.deepcopy(states)

    def steps(batches_by_rank):
        return [sorted(rows(step)) for step in zip(*batches_by_rank, strict=True)]

    expected = steps(old.run()[0])[4:]
    assert steps(advance(new.loaded(reshard_told(states, world_size=world)), None)[0]) == expected
    assert steps(advance(new.resumed(states), None)[0]) == expected
    assert states == before


def test_resume_reports_what_it_found():
    found = resume(Job(world=2).loader(1), Job().states(2))
    assert (found.epoch, found.samples_consumed, found.repeated) == (None, 40, 0)
    assert found.old_world_size == 4


@pytest.mark.parametrize("sampler", ["distributed", "stateful", "elastic"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_finished_epoch_gives_a_whole_next_one(sampler, workers):
    old = Job(size=22, world=2, sampler=sampler, workers=workers)
    new = old.but(world=3, workers=1 - workers, epoch=1)
    states, expected = old.states(None), new.but(workers=0).run()[0]
    offline = reshard_told(states, world_size=3, num_workers=new.workers)
    assert advance(new.loaded(offline), None)[0] == expected
    assert advance(new.resumed(states), None)[0] == expected


@pytest.mark.parametrize(("workers", "new_workers"), [(0, 0), (0, 1), (1, 0)])
def test_a_finished_shuffle_does_not_replay_its_order(workers, new_workers):
    old = Job(world=1, sampler="shuffle", workers=workers)
    first, states = old.run()
    new = old.but(workers=new_workers, batch=7)
    second = all_rows(advance(new.resumed(states), None)[0])
    assert sorted(second) == list(range(100))
    assert second != all_rows(first)


def test_the_next_epoch_after_a_resume_is_whole():
    new = Job(world=2, sampler="stateful")
    loaders = new.resumed(Job(sampler="stateful").states(2))
    assert [len(all_rows(advance(loaders, None)[0])) for _ in range(2)] == [60, 100]


@pytest.mark.parametrize(
    ("job", "steps", "change", "option"),
    [
        (Job(), 2, {"world_size": 3}, "`dataset_size` and `batch_size`"),
        (Job(world=1, workers=1, every=4), 6, {"num_workers": 0}, "old_batch_size"),
        (Job(torch_batcher=True), 2, {"batch_size": 10}, "old_batch_size"),
        (Job(torch_batcher=True), 2, {"world_size": 3}, "allow_repeats"),
        (Job(size=102), 5, {"world_size": 2, "dataset_size": 102}, "sampler_drop_last"),
        (Job(), 4, {"dataset_size": 50}, "check `dataset_size`"),
        (Job(world=1, sampler="shuffle"), 2, {"world_size": 2}, "shuffle=True"),
        (Job(), 2, {"old_world_size": 8}, "4 by the number of states"),
        (Job(), 2, {"world_size": 0}, "`world_size` should be an int from 1"),
        (Job(), 2, {"world_size": 10**9}, "`world_size` should be an int from 1"),
        (Job(), 2, {"num_workers": "2"}, "`num_workers` should be an int"),
    ],
)
def test_a_refusal_names_what_would_settle_it(job, steps, change, option):
    with pytest.raises(StateError, match=option):
        reshard_told(job.states(steps), **change)


def test_no_fact_is_asked_for_that_the_answer_does_not_need():
    between_snapshots = Job(world=1, workers=1, every=4)
    head, states = between_snapshots.run(6)
    tail, _ = advance(
        between_snapshots.but(workers=2).loaded(reshard_told(states, num_workers=2)), None
    )
    assert sorted(all_rows(head + tail)) == list(range(100))

    in_batches = Job(torch_batcher=True)
    head, states = in_batches.run(2)
    tail, _ = advance(in_batches.but(world=2).loaded(reshard_told(states, world_size=2)), None)
    assert sorted(all_rows(head + tail)) == list(range(100))


def test_ranks_at_different_steps_are_named():
    states = Job().states(2)
    states[2] = Job().states(3)[2]
    with pytest.raises(StateError, match=r"different steps \(rank 0-1, 3: step 2, rank 2: step 3"):
        reshard_told(states, num_workers=2)


def test_ranks_that_are_no_prefix_are_refused():
    states = [*Job().states(2)[:3], Job(batch=7).states(2)[3]]
    with pytest.raises(StateError, match="unequal shares"):
        reshard_told(states, world_size=2)


def test_a_ranks_own_state_alone_is_refused_until_the_count_is_given():
    head, states = Job().run(2)
    with pytest.raises(StateError, match="old_world_size"):
        resume(Job(world=2).loader(0), states[0])
    with pytest.raises(StateError, match="list"):
        reshard_told(states[0], world_size=2)
    tail, _ = advance(Job(world=2).resumed(states[0], old_world_size=4), None)
    assert sorted(all_rows(head + tail)) == list(range(100))


def test_a_ranks_own_state_is_refused_by_a_single_process_too():
    with pytest.raises(StateError, match="old_world_size"):
        resume(Job(sampler="sequential").loader(0), Job().states(2)[0])
    alone = Job(sampler="shuffle", world=1)
    assert resume(alone.loader(0), alone.states(2)[0]).samples_consumed == 10


def test_a_refused_state_leaves_the_loader_as_it_was():
    loader = Job().loader(0)
    with pytest.raises(StateError, match="old_world_size"):
        resume(loader, Job().states(None)[0])
    assert loader.next_iter_state is None


def test_one_state_cannot_speak_for_ranks_at_different_offsets():
    uneven = Job(world=3, batch=4, size=110)
    _, states = advance(uneven.resumed(Job(size=110).states(2)), 1)
    with pytest.raises(StateError, match="different offsets"):
        resume(uneven.loader(0), states[0], old_world_size=3)


def test_the_mark_of_different_offsets_ends_with_the_epoch():
    loaders = Job(world=3, batch=4, size=110).resumed(Job(size=110).states(2))
    advance(loaders, None)
    assert not any(parse(state).uneven for state in advance(loaders, 1)[1])


class Contiguous(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank * len(self), (self.rank + 1) * len(self)))


def test_a_sampler_with_an_order_of_its_own_keeps_its_ranks_but_not_its_batches():
    def loaders(world, batch):
        samplers = [Contiguous(range(40), world, rank) for rank in range(world)]
        return [StatefulDataLoader(range(40), batch, sampler=s, collate_fn=as_is) for s in samplers]

    head, states = advance(loaders(2, 4), 2)
    with pytest.raises(StateError, match="Contiguous may use another order"):
        resume(loaders(4, 4)[0], states)
    new = loaders(2, 3)
    assert [resume(each, states, sampler="repeatable").samples_consumed for each in new] == [16, 16]
    assert sorted(all_rows(head + advance(new, None)[0])) == list(range(40))


class Countdown:
    """A stateful sampler that we know nothing of."""

    left = 30

    def __iter__(self):
        while self.left:
            self.left -= 1
            yield self.left

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


def test_a_custom_stateful_sampler_moves_to_other_workers():
    def loader(workers, batch):
        options = {"sampler": Countdown(), "num_workers": workers, "collate_fn": as_is}
        return StatefulDataLoader(range(30), batch, **options)

    head, states = advance([loader(0, 4)], 3)
    resume(new := loader(2, 5), states)
    assert rows(head[0]) + rows(new) == list(range(29, -1, -1))
    with pytest.raises(StateError, match="custom stateful sampler"):
        reshard_told(states, world_size=2)


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (lambda d: StatefulDataLoader(d, 5, sampler=RandomSampler(d)), "cannot be drawn again"),
        (lambda d: StatefulDataLoader(d, 5, num_workers=1, in_order=False), "in_order=False"),
        (lambda d: StatefulDataLoader(d, 5, shuffle=True), "the loader has shuffle=True"),
        (lambda d: StatefulDataLoader(d[:8], 5), "at least 10 samples"),
        (lambda d: StatefulDataLoader(Stateless(0, 1), 5), "the loader has an iterable"),
        (lambda d: DataLoader(d, 5), "expected a StatefulDataLoader"),
    ],
)
def test_a_loader_that_cannot_go_on_is_refused(loader, message):
    with pytest.raises(StateError, match=message):
        resume(loader(range(100)), Job(world=1, sampler="sequential").states(2))


class Augmented:
    """Keeps a state in each worker."""

    calls = 0

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.calls += 1
        return index

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def test_workers_states_are_kept_or_dropped_on_request_but_never_silently():
    _, states = advance([Job(world=1, workers=2).loader(0, Augmented())], 3)
    [kept] = reshard_told(states, batch_size=10)
    assert get_worker_states(kept) == {0: {"calls": 10}, 1: {"calls": 5}}
    with pytest.raises(StateError, match="drop_worker_states"):
        reshard_told(states, num_workers=3)
    [dropped] = reshard_told(states, num_workers=3, drop_worker_states=True)
    assert get_worker_states(dropped) == dict.fromkeys(range(3))


def test_new_ranks_get_worker_seeds_of_their_own():
    states = reshard_told(Job(world=2, workers=1).states(2), world_size=4)
    assert len({parse(state).base_seed for state in states}) == 4


@pytest.mark.parametrize(
    ("dataset", "change"),
    [(Counting, {"world_size": 2}), (Counting, {"num_workers": 2}), (Stateless, {"batch_size": 8})],
)
def test_a_stock_stream_is_refused_another_shape_with_the_remedy(dataset, change):
    _, states = advance([StatefulDataLoader(dataset(0, 1), 4)], 2)
    with pytest.raises(StateError, match="ElasticStream"):
        reshard_told(states, **change)
    assert parse(reshard(states)[0]).workers == parse(states[0]).workers


def load_then_save(job):
    return advance(job.loaded(job.states(2)), 0)[1], 80


def start_of_a_later_epoch(job):
    advance(loaders := job.loaders(), None)
    return advance(loaders, 0)[1], 100


def after_the_epoch(job):
    return job.states(None), 100


@pytest.mark.parametrize("batch", [5, None])
@pytest.mark.parametrize("situation", [load_then_save, start_of_a_later_epoch, after_the_epoch])
def test_repair_mends_what_stock_resumes_wrongly(situation, batch):
    job = Job(world=2, sampler="stateful", batch=batch)
    states, left = situation(job)
    left = 96 if (left, batch) == (80, None) else left
    assert len(all_rows(advance(job.loaded(states), None)[0])) != left
    assert len(all_rows(advance(job.loaded(map(repair, states)), None)[0])) == left
    assert len(all_rows(advance(job.but(world=4).resumed(states), None)[0])) == left
    assert not verify(states, states, dataset_size=100, batch_size=5).ok


def test_repair_leaves_a_sound_state_alone_and_does_not_guess():
    [state] = Job(world=1, sampler="stateful").states(3)
    assert repair(state) == state
    state["_sampler_iter_state"]["sampler_state"]["yielded"] = 7
    with pytest.raises(StateError, match="samples_yielded is 15"):
        repair(state)


def test_verify_counts_what_stock_loses_and_repeats():
    states = Job(size=1000, batch=4).states(25)
    facts = {"dataset_size": 1000, "batch_size": 4}
    shrunk, grown = verify(states, states[:2], **facts), verify(states, states * 2, **facts)
    assert (shrunk.lost, shrunk.repeated, grown.lost, grown.repeated) == (0, 200, 400, 0)
    assert verify(states, reshard_told(states, world_size=8), **facts).ok


@settings(max_examples=max(100, settings.default.max_examples))
@given(st.data())
def test_verify_agrees_with_running_the_loaders(data):
    draw = data.draw
    old = Job(
        size=draw(st.integers(8, 60)),
        world=draw(st.integers(1, 4)),
        batch=draw(st.integers(1, 5)),
        sampler=draw(st.sampled_from(["distributed", "stateful", "elastic"])),
        sampler_drop_last=draw(st.booleans()),
    )
    new = old.but(world=draw(st.integers(1, 5)), batch=draw(st.integers(1, 5)))
    new = new.but(drop_last=draw(st.booleans()))
    head, states = old.run(draw(st.integers(0, len(old.loader(0)))))
    facts = {"dataset_size": old.size, "sampler_drop_last": old.sampler_drop_last}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RepeatWarning)
        shape = {"world_size": new.world, "batch_size": new.batch}
        moved = reshard_told(states, **shape, **facts, allow_repeats=True)
    tail, _ = advance(new.loaded(moved), None)
    seen = all_rows(head + tail)
    found = verify(states, moved, **facts, batch_size=new.batch, drop_last=new.drop_last)
    assert found.lost == 0
    assert found.dropped == old.size - len(set(seen))
    unrecorded = max(len(all_rows(head)) - old.size, 0) if old.sampler == "elastic" else 0
    assert found.repeated + found.padded + unrecorded == len(seen) - len(set(seen))
    assert found.steps == tuple(map(len, tail))
    assert found.ok or caught


def test_verify_replays_a_shuffle_and_notices_another_one():
    job = Job(world=1, sampler="shuffle", workers=1, every=2)
    states = job.states(3)
    facts = {"dataset_size": 100, "batch_size": 5, "old_batch_size": 5}
    [moved] = reshard(states, num_workers=0, old_batch_size=5)
    assert verify(states, [moved], **facts).ok
    moved["_sampler_iter_state"]["sampler_iter_state"]["generator"] = torch.get_rng_state()
    assert verify(states, [moved], **facts).lost > 0
