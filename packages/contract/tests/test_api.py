import pickle

import pytest

import torchkeel.contract
from torchkeel.contract import ContractError, testing


def test_the_public_names_are_these():
    assert torchkeel.contract.__all__ == [
        "ContractError",
        "Effect",
        "Finding",
        "Report",
        "Snapshot",
        "Watch",
        "applied",
        "assert_ranks_agree",
        "audit",
        "canonical_state_dict",
        "checkpoint",
        "contract",
        "fully_shard",
        "is_fully_sharded",
        "load_canonical_state_dict",
        "replicate",
        "snapshot",
        "watch",
    ]
    assert testing.__all__ == ["check_transform"]


@pytest.mark.parametrize("ignore", [None, [["untied"]]])
def test_what_is_no_code_cannot_be_ignored(ignore):
    with pytest.raises(ContractError, match="unknown code"):
        torchkeel.contract.Report((), ()).raise_if_any(ignore=ignore)


def test_the_error_survives_pickle():
    error = pickle.loads(pickle.dumps(ContractError("message", ["a", "b"])))
    assert isinstance(error, RuntimeError)
    assert (str(error), error.names) == ("message", ("a", "b"))
