"""States that torchdata 0.8, 0.9 and 0.10 wrote; see older/write.py."""

from pathlib import Path

import pytest
import torch

from packages.state.tests.jobs import rows
from packages.state.tests.older.write import build
from torchkeel.state import StateError, parse, repair, reshard, resume

CASES = {
    f"{path.stem}-{case['name']}": case
    for path in sorted(Path(__file__).with_name("older").glob("*.pt"))
    for case in torch.load(path, weights_only=True)
}


def test_there_are_files_of_three_releases():
    assert len({name.split("-")[1] for name in CASES}) == 3


@pytest.mark.parametrize("name", CASES)
def test_an_older_state_goes_on_where_it_was(name):
    case = CASES[name]
    assert parse(case["state"]).to_dict() == case["state"]
    kind, _, _, steps = case["name"].split("-")
    resume(loader := build(kind, 0), [case["state"]])
    if steps == "0" and kind in ("shuffle", "generator"):
        assert sorted(rows(loader)) == sorted(case["rest"])
    else:
        assert rows(loader) == case["rest"]


def test_stock_restarts_such_a_state_unless_it_is_repaired():
    case = CASES["torchdata-0.10.1-distributed-0-0-2"]
    for state, left in ((case["state"], 24), (repair(case["state"]), 16)):
        (loader := build("distributed", 0)).load_state_dict(state)
        assert len(rows(loader)) == left


@pytest.mark.parametrize("name", [name for name in CASES if name.endswith("-2")])
def test_offline_an_older_state_goes_on_where_it_was_or_is_refused(name):
    case = CASES[name]
    kind, workers, epoch, _ = case["name"].split("-")
    if kind in ("shuffle", "generator") and (workers, epoch) == ("0", "0"):
        with pytest.raises(StateError, match=r"given a generator; call resume\("):
            repair(case["state"])
    else:
        (loader := build(kind, 0)).load_state_dict(*reshard([case["state"]], num_workers=0))
        assert rows(loader) == case["rest"]
