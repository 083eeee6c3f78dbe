"""Unusual samplers, values and arguments give the right result, or a refusal that names them."""

import collections
import datetime
import os
import pickle
import random
import subprocess
import sys
import threading
import zipfile
from importlib.metadata import version
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from packages.state.tests.datasets import Counting, Forgetful
from packages.state.tests.jobs import Job, advance, all_rows, as_is, reshard_told, rows
from packages.state.tests.test_streams import elastic, resumed, stock
from torchkeel.state import (
    ElasticSampler,
    ElasticStream,
    RepeatWarning,
    StateError,
    _pickles,
    load,
    reshard,
    resume,
    save,
    verify,
)
from torchkeel.state._attach import generators
from torchkeel.state._streams.fingerprint import BLANK, fingerprint

DATA = range(100)
SIZES = {"dataset_size": 100, "batch_size": 5}


@pytest.mark.parametrize(
    ("old", "new"),
    [("elastic", "distributed"), ("stateful", "distributed"), ("elastic", "stateful")],
)
def test_the_sampler_may_change_to_another_with_the_same_order(old, new):
    head, states = Job(sampler=old).run(2)
    tail, _ = advance(Job(sampler=new, world=2).resumed(states), None)
    assert sorted(all_rows(head + tail)) == list(DATA)


def test_ranks_that_each_shuffle_by_themselves_move_to_another_batch_size():
    job = Job(sampler="shuffle", world=2)
    head, states = job.run(2)
    tail, _ = advance(job.but(batch=7).loaded(reshard(states, batch_size=7)), None)
    assert [rows(a + b) for a, b in zip(head, tail, strict=True)] == list(map(rows, job.run()[0]))
    with pytest.raises(StateError, match="their number cannot change"):
        reshard(states, world_size=3)
    with pytest.raises(StateError, match="verify one at a time"):
        verify(states, states, **SIZES)


class Pairs:
    """A batch sampler with a state."""

    at = 0

    def __iter__(self):
        while self.at < 20:
            self.at += 2
            yield [self.at - 2, self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def in_pairs(**options):
    return StatefulDataLoader(DATA, batch_sampler=Pairs(), collate_fn=as_is, **options)


def test_a_custom_batch_sampler_goes_on_from_its_own_state():
    head, states = advance([in_pairs()], 3)
    assert all_rows(head) + rows(*resumed([in_pairs()], states)) == list(range(20))
    with pytest.raises(StateError, match="keep the batch size"):
        reshard(states, batch_size=3)


def test_between_snapshots_it_needs_workers_or_repeats():
    head, states = advance([in_pairs(num_workers=1, snapshot_every_n_steps=2)], 3)
    assert all_rows(head) + rows(*resumed([in_pairs(num_workers=2)], states)) == list(range(20))
    with pytest.raises(StateError, match="`allow_repeats`"):
        resume(in_pairs(), states)
    with pytest.warns(RepeatWarning, match="1 batches"):
        resume(loader := in_pairs(), states, allow_repeats=True)
    assert rows(loader) == list(range(4, 20))


def test_a_batch_sampler_that_is_given_as_the_sampler_is_understood():
    def loader(rank, world):
        batches = BatchSampler(DistributedSampler(DATA, world, rank), 5, drop_last=False)
        return StatefulDataLoader(np.arange(100), None, sampler=batches, collate_fn=list)

    head, states = advance([loader(rank, 4) for rank in range(4)], 2)
    tail, _ = advance(resumed([loader(0, 1)], states, old_batch_size=5), None)
    assert sorted(all_rows(head + tail)) == list(DATA)


def states(**options):
    return Job(**options).states(2)


def stream_states(start=elastic, world=1):
    return advance(start(Counting, world), 15)[1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: resume(Job().loader(0), states(), sampler="x"), 'should be "repeatable"'),
        (lambda: resume(*stock(Counting, 1), stream_states()), "wrap the dataset in one again"),
        (lambda: resume(*stock(Counting, 1), stream_states(stock, 2)), "neither its rank nor"),
        (lambda: resume(Job().loader(0), "folder"), "`load` reads one from files"),
        (lambda: reshard(states(), sampler="x"), 'should be "distributed"'),
        (lambda: reshard(states(), sampler_drop_last="x"), "should be a bool"),
        (lambda: reshard(states(sampler="stateful", batch=None), batch_size=2), "batch_size=None"),
        (lambda: verify(states(), states(), **SIZES, world_size=3), "there are 4 new states"),
        (lambda: verify(states(), states()[0], **SIZES), "pass `world_size`"),
        (lambda: verify(stream_states(), stream_states(), **SIZES), "needs its code"),
        (lambda: verify(states(), states(), dataset_size=8, batch_size=5), "its sampler has 2"),
        (
            lambda: verify(states(), reshard_told(states(), dataset_size=104), **SIZES),
            "the state records 104",
        ),
        (lambda: save(states()[0], "unused"), r"pass \[state\]"),
        (lambda: ElasticSampler(iter(DATA), num_replicas=1, rank=0), "use ElasticStream"),
        (lambda: ElasticStream(DATA, rank=0, world_size=1), "should be a function"),
        (lambda: list(ElasticStream(lambda *_: 3, rank=0, world_size=1)), "return an iterable"),
        (
            lambda: list(*resumed(elastic(lambda *_: DATA, 1), stream_states())),
            "has no load_state_dict",
        ),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(StateError, match=message):
        call()


@pytest.mark.parametrize(
    "make",
    [
        lambda n: collections.deque([n]),
        lambda n: {n, "a"},
        lambda n: np.array([{"a": n}]),
        lambda n: datetime.date(2000, 1, n),
        lambda n: bytearray([n]),
        lambda n: bytes([n]),
    ],
)
def test_a_fingerprint_tells_rows_of_any_kind_apart(make):
    assert BLANK != fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))


def test_a_dataset_that_holds_a_lock_and_many_rows_can_be_tried_out():
    def make(*place):
        dataset = Counting(*place)
        dataset.lock, dataset.index = threading.Lock(), list(range(2000))
        return dataset

    head, saved = advance(stock(make, 1), 3)
    assert all_rows(head) + rows(*resumed(stock(make, 1), saved)) == list(range(120))


def test_a_dataset_that_fails_on_its_own_state_is_replayed(caplog):
    class Fails(Forgetful):
        def load_state_dict(self, state):
            raise IndexError

    head, saved = advance(elastic(Fails, 1), 20)
    tail, _ = advance(resumed(elastic(Fails, 2), saved), None)
    assert sorted(all_rows(head + tail)) == list(range(120))
    assert "failed on its own state" in caplog.text


def test_every_kind_of_generator_that_a_dataset_owns_is_found_and_restored():
    def draw():
        return [*(each.random() for each in dice), torch.rand((), generator=dataset.own).item()]

    dice = [random.Random(), np.random.default_rng(), np.random.RandomState()]
    dataset = SimpleNamespace(own=torch.Generator(), inner={"dice": dice}, module=random)
    found = generators.owned_by(dataset)
    assert len(found) == 4
    before, expected = list(map(generators.state_of, found)), draw()
    generators.restore(found, before[1:])  # Another dataset's are left alone.
    assert draw() != expected
    generators.restore(found, before)
    assert draw() == expected


def test_buffered_rows_may_be_only_of_the_classes_that_the_stream_gives():
    raw = pickle.dumps([SimpleNamespace(id=1)])
    assert _pickles.loads_like(raw, [SimpleNamespace(id=2)]) == [SimpleNamespace(id=1)]
    assert _pickles.loads_like(pickle.dumps([1]), []) == [1]
    with pytest.raises(_pickles.ForbiddenError, match="SimpleNamespace"):
        _pickles.loads_like(raw, [{"id": 2}])


def test_a_repacked_archive_and_torchs_older_file_format_are_read(tmp_path):
    [state] = states(world=1)
    torch.save(state, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.save(state, tmp_path / "new.pt")
    with (
        zipfile.ZipFile(tmp_path / "new.pt") as source,
        zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in source.namelist():
            packed.writestr(name, source.read(name))
    assert load(tmp_path / "old.pt") == load(tmp_path / "packed.pt") == [state]


def test_the_files_of_named_folders_are_ranks(tmp_path):
    for rank, state in enumerate(saved := states(world=2)):
        (tmp_path / f"rank_{rank}").mkdir()
        with (tmp_path / f"rank_{rank}/loader.pkl").open("wb") as file:
            pickle.dump(state, file)
    assert load(tmp_path / "rank_0", tmp_path / "rank_1") == saved


def test_the_command_prints_its_version_and_exits_with_141_on_a_closed_pipe():
    command = [sys.executable, "-m", "torchkeel.state", "--version"]
    printed = subprocess.check_output(command, text=True, timeout=60)
    assert printed.split() == ["torchkeel-state", version("torchkeel-state")]
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed:
        assert subprocess.run(command, stdout=closed, timeout=60).returncode == 141
