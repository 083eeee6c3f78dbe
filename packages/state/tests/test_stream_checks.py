"""A stream that could lose rows silently gives the right ones, or is refused."""

import os
import random
import weakref
from functools import partial
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.distributed import get_rank, get_world_size
from torch.utils.data import get_worker_info

from packages.state.tests.datasets import (
    Counting,
    Forgetful,
    GloballyShuffled,
    Noisy,
    Stateless,
    Unrepeatable,
)
from packages.state.tests.jobs import advance, all_rows
from packages.state.tests.test_streams import elastic, resumed, stock
from torchkeel.state import ElasticStream, StateError, for_dcp
from torchkeel.state._streams import reader


def from_environment(*_):
    return Counting(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


@pytest.mark.parametrize("start", [stock, elastic])
def test_a_dataset_that_finds_its_own_rank_is_shown_the_old_one(start, monkeypatch):
    def run(start, world, steps, states=None):
        for rank in range(world):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(world))
            loaders = start(from_environment, world)[rank : rank + 1]
            yield advance(resumed(loaders, states) if states else loaders, steps)
            assert os.environ["WORLD_SIZE"] == str(world)

    head = list(run(start, 2, 4))
    tail = list(run(elastic, 3, None, [state for _, [state] in head]))
    assert sorted(all_rows(batches for [batches], _ in head + tail)) == list(range(120))


def test_it_is_shown_a_group_even_where_none_is_left():
    def make(*_):
        return Counting(get_rank(), get_world_size()) if dist.is_initialized() else Counting(0, 1)

    head, states = advance(stock(Counting, 2), 4)
    tail, _ = advance(resumed(elastic(make, 1), states), None)
    assert sorted(all_rows(head + tail)) == list(range(120))
    assert not dist.is_initialized()


@pytest.mark.parametrize(("start", "message"), [(stock, "begins like"), (elastic, "other rows")])
def test_a_dataset_that_keeps_its_new_rank_is_refused(start, message):
    _, states = advance(start(Counting, 2), 4)
    with pytest.raises(StateError, match=message):
        advance(resumed(elastic(lambda *_: Counting(0, 3), 3), states), 1)


class SplitLater(Stateless):
    first, step = 0, 1

    def part(self):
        return range(self.first, 120, self.step)


def split(worker):
    info = get_worker_info()
    info.dataset.first, info.dataset.step = worker, info.num_workers


def test_a_worker_init_fn_runs_for_each_stream_or_is_refused():
    with pytest.raises(StateError, match=r"ElasticStream\(..., worker_init_fn="):
        advance(elastic(SplitLater, 1, 1, worker_init_fn=split), 1)
    head, states = advance(stock(SplitLater, 1, 2, worker_init_fn=split), 5)
    with pytest.raises(StateError, match="begins like"):
        advance(resumed(elastic(SplitLater, 1), states), 1)
    loaders = elastic(SplitLater, 3, stream={"worker_init_fn": split})
    assert sorted(all_rows(head + advance(resumed(loaders, states), None)[0])) == list(range(120))


class Plain:
    def __init__(self, index):
        self.index = index


class Slotted:
    __slots__ = ("index",)

    def __init__(self, index):
        self.index = index


class Opaque:
    __slots__ = ("get",)

    def __init__(self, index):
        self.get = lambda: index

    index = property(lambda self: self.get())


@pytest.mark.parametrize("kind", [Plain, Slotted, Opaque])
def test_an_incomplete_state_is_noticed_in_rows_of_any_class(kind):
    class Wrapping(Forgetful):
        def __iter__(self):
            return map(kind, super().__iter__())

    head, states = advance(elastic(Wrapping, 2), 9)
    tail, _ = advance(resumed(elastic(Wrapping, 3), states), None)
    assert sorted(row.index for row in all_rows(head + tail)) == list(range(120))


def test_a_stock_state_that_leaves_out_a_buffer_is_replayed():
    head, states = advance(stock(Forgetful, 2), 6)
    tail, _ = advance(resumed(elastic(Forgetful, 3), states), None)
    assert sorted(all_rows(head + tail)) == list(range(120))
    states[0]["dataset_state"]["at"] += 1
    with pytest.raises(StateError, match="does not lead to that state"):
        advance(resumed(elastic(Forgetful, 2), states), 1)


@pytest.mark.parametrize("make", [Forgetful, Unrepeatable, GloballyShuffled])
def test_without_an_elastic_stream_such_a_dataset_is_refused(make):
    with pytest.raises(StateError, match="wrap it in ElasticStream"):
        resumed(stock(make, 1), advance(stock(make, 1), 6)[1])


@pytest.mark.parametrize("make", [Counting, Stateless])
def test_and_a_sound_one_is_not(make):
    head, states = advance(stock(make, 1), 6)
    assert all_rows(head + advance(resumed(stock(make, 1), states), None)[0]) == list(range(120))


def test_a_dataset_that_cannot_repeat_itself_is_refused_in_the_first_run():
    with pytest.raises(StateError, match="could never be resumed; seed"):
        advance(elastic(Unrepeatable, 1), 1)


@pytest.mark.parametrize("steps", [1, 9])
def test_one_whose_state_holds_its_random_order_is_not(steps):
    class SavesOrder(Counting):
        def __init__(self, *place):
            self.order = random.Random().sample(range(120), 120)

        def part(self):
            return self.order

        def state_dict(self):
            return dict(vars(self))

        def load_state_dict(self, state):
            vars(self).update(state)

    head, states = advance(elastic(SavesOrder, 1), steps)
    tail, _ = advance(resumed(elastic(SavesOrder, 2), states), None)
    assert sorted(all_rows(head + tail)) == list(range(120))


def test_the_read_ahead_is_bounded_in_bytes(monkeypatch):
    class Images(Counting):
        def __iter__(self):
            for index in super().__iter__():
                alive[index] = image = torch.full((1000,), index)
                most.append(len(alive))
                yield image

    def read(loaders, steps):
        return [int(batch[0][0]) for _, batch in zip(range(steps), loaders[0], strict=False)]

    monkeypatch.setattr(reader, "_MAX_BYTES", 100_000)
    monkeypatch.setattr(reader, "_WINDOW_SECONDS", 10**9)
    alive, most, make = weakref.WeakValueDictionary(), [], partial(Images, size=400)
    head = read(old := elastic(make, 1, batch=1), 300)
    state, old = old[0].state_dict(), None
    assert head + read(resumed(elastic(make, 1, batch=1), [state]), 400) == list(range(400))
    assert max(most) < 50


def test_a_full_dev_shm_matters_only_to_workers(monkeypatch):
    def full(tensor):
        raise RuntimeError("No space left on device")

    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    assert list(ElasticStream(Counting, rank=0, world_size=1)) == list(range(120))
    with pytest.raises(StateError, match="/dev/shm"):
        advance(elastic(Counting, 1, 1), 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_without_a_state_can_be_resumed_again_and_again(workers):
    first, states = advance(stock(Stateless, 1, workers), 3)
    second, states = advance(loaders := resumed(stock(Stateless, 1, workers), states), 3)
    item = for_dcp(loaders[0], rank=0, world_size=1).state_dict()
    for_dcp(loader := stock(Stateless, 1, workers)[0], rank=0, world_size=1).load_state_dict(item)
    third, states = advance([loader], 3)
    rest, _ = advance(resumed(elastic(Stateless, 2), states), None)
    assert sorted(all_rows(first + second + third + rest)) == list(range(120))


def test_one_that_has_become_too_short_is_refused_at_every_try():
    [loader] = resumed(stock(partial(Stateless, size=6), 1), advance(stock(Stateless, 1), 3)[1])
    for _ in range(2):
        with pytest.raises(StateError, match="after 3 batches, but the dataset gives only 2"):
            iter(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_plain_load_of_a_state_without_a_position_is_refused(workers):
    [loader], [state] = elastic(Stateless, 1, workers), advance(stock(Stateless, 1, workers), 3)[1]
    loader.load_state_dict(state)
    with pytest.raises(StateError, match=r"restore it with resume\(loader, states\)"):
        iter(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subclass_refuses_it_too(workers):
    class Logged(ElasticStream):
        def __iter__(self):
            return super().__iter__()

    [loader] = stock(lambda *_: Logged(Stateless, rank=0, world_size=1), 1, workers)
    loader.load_state_dict(advance(stock(Stateless, 1, workers), 3)[1][0])
    with pytest.raises(StateError, match=r"restore it with resume\(loader, states\)"):
        iter(loader)


class Strided:
    """Splits what `rows()` gives among the ranks."""

    def __init__(self, rows, rank, world):
        self.rows, self.rank, self.world = rows, rank, world

    def __iter__(self):
        return islice(self.rows(), self.rank, None, self.world)


def through_a_buffer():
    buffer = list(range(50))
    for row in range(50, 2000):
        yield buffer.pop(random.randrange(50))
        buffer.append(row)


@pytest.mark.parametrize("rows", [lambda: random.sample(range(120), 120), through_a_buffer])
def test_a_global_shuffle_before_the_split_by_rank_is_refused(rows):
    with pytest.raises(StateError, match=r"before it splits.*random\.Random\(epoch\)"):
        advance(elastic(partial(Strided, rows), 3), 1)


@pytest.mark.parametrize(
    "make",
    [GloballyShuffled, Noisy, partial(Strided, lambda: ((n, random.random()) for n in range(120)))],
)
def test_a_shuffle_after_the_split_and_random_content_are_not(make):
    found = all_rows(advance(elastic(make, 3), None)[0])
    assert sorted(row if type(row) is int else row[0] for row in found) == list(range(120))


@pytest.mark.parametrize("kind", [GloballyShuffled, Noisy])
@pytest.mark.parametrize("rank", [0, 5])
def test_no_build_is_larger_than_a_ranks_own_part(kind, rank):
    def make(rank, world):
        worlds.add(world)
        return kind(rank, world)

    worlds = set()
    assert list(ElasticStream(make, rank=rank, world_size=8))
    assert worlds == ({8} if rank else {8, 16})


class Files:
    """Each of its files has 12 rows."""

    def __init__(self, count, shuffles, rank, world):
        self.count, self.shuffles, self.rank, self.world = count, shuffles, rank, world

    def __iter__(self):
        def maybe(when, items):
            return random.sample(items, len(items)) if self.shuffles == when else items

        for file in maybe("after", maybe("before", range(self.count))[self.rank :: self.world]):
            yield from maybe("within", range(12 * file, 12 * file + 12))


@pytest.mark.parametrize("count", [3, 30])
def test_a_global_shuffle_of_files_is_refused_only_before_their_split(count, monkeypatch):
    monkeypatch.setattr("torchkeel.state._streams.trials._SEARCH_SECONDS", float("inf"))
    with pytest.raises(StateError, match="before it splits"):
        advance(elastic(partial(Files, count, "before"), 3), 1)
    for when in ("after", "within"):
        found = all_rows(advance(elastic(partial(Files, count, when), 3), None)[0])
        assert sorted(found) == list(range(12 * count))


class ShuffledWhenBuilt(Counting):
    def __init__(self, *place, seed=None):
        if seed is not None:
            random.seed(seed)
        self.order = random.sample(range(120), 120)

    def part(self):
        return self.order


def test_a_stock_dataset_that_was_built_from_the_global_generators_needs_their_seed():
    head, states = advance(stock(seeded := partial(ShuffledWhenBuilt, seed=1), 1), 5)
    with pytest.raises(StateError, match="seed them inside make_dataset"):
        advance(resumed(elastic(ShuffledWhenBuilt, 2), states), 1)
    tail, _ = advance(resumed(elastic(seeded, 2), states), None)
    assert sorted(all_rows(head + tail)) == list(range(120))


def test_unless_its_state_holds_what_it_drew():
    class SavesOrder(ShuffledWhenBuilt):
        def state_dict(self):
            return dict(vars(self))

        def load_state_dict(self, state):
            vars(self).update(state)

    head, states = advance(stock(SavesOrder, 1), 5)
    tail, _ = advance(resumed(elastic(SavesOrder, 2), states), None)
    assert sorted(all_rows(head + tail)) == list(range(120))
