import pytest

from benchmarks import report
from benchmarks.measure import Figure, timed


def figure(ours, **options):
    return Figure("work", "s", {"ours": [ours] * 3, "peer": [10] * 3}, **options)


def test_contenders_must_agree():
    with pytest.raises(AssertionError, match="wrong gave another result"):
        timed({"right": lambda: 1, "wrong": lambda: 2})


def test_a_missed_target_is_printed_as_missed(capsys):
    report.show("name", [figure(4, peer="peer", target=3), figure(2, target=3)])
    rows = [line for line in capsys.readouterr().out.splitlines() if "work" in line]
    assert ["MISSED" in row for row in rows] == [True, False]


def test_a_regression_is_a_worse_ratio_and_not_a_slower_machine(tmp_path):
    def against_peer(ours, peer):
        return {"name": [Figure("work", "s", {"ours": [ours], "peer": [peer]}, "peer")]}

    report.write(against_peer(1, 4), tmp_path)
    old = report.read(tmp_path / "results.json")
    assert list(report.regressions(old, against_peer(2, 8), 0.2)) == []
    assert list(report.regressions(old, against_peer(2, 4), 0.2)) == ["name: work: 4x became 2x"]
    assert list(report.regressions(old, {"name": []}, 0.2)) == ["name: work: no longer measured"]
