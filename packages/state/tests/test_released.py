"""What 0.1.0 stored still resumes; see released/write.py."""

from pathlib import Path

import pytest
import torch

from packages.state.tests import datasets
from packages.state.tests.jobs import Job, advance, all_rows
from packages.state.tests.test_streams import elastic, resumed
from torchkeel.state import load, parse

HERE = Path(__file__).with_name("released")
CASES = torch.load(HERE / "version-1.pt", weights_only=True)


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
