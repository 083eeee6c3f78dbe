"""What each release stored still resumes. The scripts in released/ wrote the files."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from packages.state.tests import datasets
from packages.state.tests.jobs import Job, advance, all_rows
from packages.state.tests.released.write_0_2 import shuffled
from packages.state.tests.test_streams import elastic, resumed
from torchkeel.state import load, parse
from torchkeel.state._attach import map_style, position, streams
from torchkeel.state._attach.feed import Feed
from torchkeel.state._lockstep import Ranks

HERE = Path(__file__).with_name("released")
CASES = torch.load(HERE / "version-1.pt", weights_only=True)
NEWER = torch.load(HERE / "0.2.0/states.pt", weights_only=True)


@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("elastic", Job(sampler="elastic", world=3, epoch=2)),
        ("indexed", Job(sampler="indexed", world=3, epoch=2)),
        ("resharded", Job(size=110, world=2)),
    ],
)
def test_a_samplers_state_goes_on_where_it_was(name, job):
    seen, states = CASES[name]["seen"], CASES[name]["states"]
    assert [parse(state).to_dict() for state in states] == states
    assert sorted(seen + all_rows(advance(job.resumed(states), None)[0])) == list(range(job.size))


@pytest.mark.parametrize("name", ["Counting", "Forgetful", "Noisy", "Stateless"])
def test_a_streams_state_goes_on_where_it_was(name):
    make = getattr(datasets, name)
    more, states = advance(resumed(elastic(make, 4, batch=1), CASES[name]["states"]), 1)
    rest, _ = advance(resumed(elastic(make, 1), states), None)
    expected = all_rows(advance(elastic(make, 2), None)[0])
    assert sorted(CASES[name]["seen"] + all_rows(more + rest)) == sorted(expected)


def test_a_distributed_checkpoint_goes_on_where_it_was():
    tail, _ = advance(Job(world=2).resumed(load(HERE / "for-dcp")), None)
    assert sorted(all_rows(tail)) == sorted(all_rows(Job(world=1).run()[0])[30:])


def test_the_record_beside_a_stock_state_restores_its_epoch_and_ranks(tmp_path):
    for rank, item in enumerate(NEWER["record"]["states"]):
        torch.save(item, tmp_path / f"rank_{rank}.pt")
    tail, _ = advance(Job(world=4).resumed(load(tmp_path)), None)
    assert sorted(NEWER["record"]["seen"] + all_rows(tail)) == list(range(100))


@pytest.mark.parametrize(
    ("name", "make"),
    [("stream", datasets.Noisy), pytest.param("buffer", shuffled, marks=pytest.mark.trainers)],
)
def test_a_streams_state_of_version_2_goes_on_where_it_was(name, make, caplog):
    rest, _ = advance(resumed(elastic(make, 3), NEWER[name]["states"]), None)
    expected = all_rows(advance(elastic(make, 1), None)[0])
    assert sorted(NEWER[name]["seen"] + all_rows(rest), key=str) == sorted(expected, key=str)
    assert "replaying" not in caplog.text


def test_what_attach_saved_goes_on_where_it_was():
    indexed, stream = (
        DataLoader(range(120), 5, shuffle=True),
        DataLoader(datasets.Counting(0, 1), 5),
    )
    dealing = map_style.Dealing(Ranks(), 5, drop_last=False)
    sources = [
        map_style.MapSource(indexed, map_style.Shuffling(indexed.sampler), dealing, False),
        streams.StreamSource(stream, streams.Layout(Ranks(), Ranks()), 5, None, check_rows=True),
    ]
    checkpoint = position.read(HERE / "0.2.0", trust=False)
    for index, source in enumerate(sources):
        (feed := Feed(source, Ranks())).restore(position.by_rank(checkpoint, index))
        rest = torch.cat(list(feed.open(0))).tolist()
        assert sorted(NEWER["attach"][index] + rest) == list(range(120))
