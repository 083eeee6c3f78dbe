"""Ranks whose heartbeat has stopped. On NCCL that may only mean that they wait, with the GIL."""

import pytest

from packages.debuginfo.tests.helper import group, process, status, wait, write_view

SILENT = {"heartbeat": 940}
WAITING = {"wait": wait("collective", "all_reduce", "0"), "unfinished_collective": True}
FREE = {"unfinished_collective": False}


def at(step, **more):
    return {"scopes": {"step": step}, "groups": [group(9, backend="nccl")], **more}


@pytest.mark.parametrize(
    ("ranks", "named"),
    [
        ([at(5, **SILENT), at(3, **FREE), at(5, **SILENT)], [(1, "own-code")]),
        ([at(5, **WAITING), at(5, **SILENT), at(5, **WAITING)], [(1, "gil")]),
        ([at(5, **SILENT), at(3, **SILENT), at(5, **WAITING)], [(1, "gil")]),
        ([at(5, **SILENT), at(5, **SILENT), at(5, **WAITING)], []),
        ([at(5, **SILENT), at(5, **FREE), at(5, **SILENT)], []),
    ],
    ids=["a live one is behind", "one is silent", "a silent one is behind", "level", "level, live"],
)
def test_of_ranks_that_hold_the_gil_only_one_that_is_behind_is_named(tmp_path, ranks, named):
    processes = [process(rank, **facts) for rank, facts in enumerate(ranks)]
    view = status(write_view(tmp_path / "view.json", processes))
    assert view["verdict"] == "stalled"
    assert [(s["rank"], s["cause"]) for s in view["suspects"]] == named
    assert named or "either in its own code, or in a kernel launch" in view["summary"]


@pytest.mark.parametrize(
    ("alive", "words"), [(True, "every process holds the GIL"), (None, "the hosts are gone")]
)
def test_if_all_are_silent_nobody_is_named(tmp_path, alive, words):
    processes = [process(rank, alive=alive, **SILENT) for rank in range(3)]
    view = status(write_view(tmp_path / "view.json", processes))
    assert (view["verdict"], view["suspects"]) == ("stalled", [])
    assert words in view["summary"]
