import json
from math import inf, nan

import pytest

from benchmarks import report
from benchmarks.__main__ import main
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


def row(ours, theirs=None, **fields):
    samples = {"torchkeel": ours} | ({"torch": theirs} if theirs else {})
    return {"work": "work", "unit": "s", "samples": samples, "peer": theirs and "torch"} | fields


def results(*rows, **packages):
    return json.dumps({"machine": "m", "figures": {"rpc": rows, **packages}})


@pytest.fixture
def compare(tmp_path, capsys):
    def run(old, new, *options):
        (tmp_path / "old").write_text(old)
        (tmp_path / "new").write_text(new)
        try:
            code = main([*options, "--compare", str(tmp_path / "old"), str(tmp_path / "new")])
        except SystemExit as stop:
            code = stop.code
        return code, "".join(capsys.readouterr())

    return run


RATE = {"unit": "rows/s", "higher_is_better": True}


@pytest.mark.parametrize(
    ("old", "new", "code", "message"),
    [
        (row([1], [4]), row([2], [8]), 0, "No regression"),
        (row([1], [4]), row([2], [4]), 1, "rpc: work: 4x became 2x"),
        (row([4], [1], **RATE), row([2], [1], **RATE), 1, "4x became 2x"),
        (row([4], **RATE), row([0], **RATE), 1, "4 rows/s became 0 rows/s"),
        (row([4], **RATE), row([8], **RATE), 0, "4 rows/s became 8 rows/s"),
        (row([4]), row([4.5]), 0, "No regression"),
        (row([4]), row([0]), 0, "4 s became 0 s"),
        (row([0]), row([1]), 1, "0 s became 1 s"),
        (row([-1]), row([1]), 1, "-1 s became 1 s"),
        (row([4]), row([4], work="other"), 1, "work: no longer measured"),
        (row([4]), row([1], unit="min"), 1, "cannot compare"),
        (row([4]), row([1], higher_is_better=True), 1, "cannot compare"),
        (row([1], [4]), row([1]), 1, "cannot compare"),
    ],
)
def test_a_regression_is_a_worse_figure_and_not_a_slower_machine(compare, old, new, code, message):
    found, output = compare(results(old), results(new))
    assert (found, message in output) == (code, True), output


@pytest.mark.parametrize(
    "text",
    [
        *(results(row(bad)) for bad in ([nan], [1, inf], [], ["1"], [True], [None], 1, "1")),
        *(results(row(*pair)) for pair in (([0], [1]), ([1], [0]), ([1], [-1]), ([1, 1], [1]))),
        results(row([1], peer="torchkeel")),
        results(row([1], higher_is_better="false")),
        results(row([1]), row([9])),
        results(row([1]))[:-9],
        results(row([1])).replace('"rpc"', '"rpc": [], "rpc"'),
        *(results(), results(1), "", "[]", "{}", '{"figures": []}'),
    ],
)
def test_a_file_that_cannot_be_judged_is_refused_by_name(compare, text):
    good = results(row([1]))
    for name, pair in (("old", (text, good)), ("new", (good, text))):
        code, output = compare(*pair)
        assert (code, f"{name} is not a results.json" in output) == (2, True), output


def test_a_missing_package_fails_unless_others_are_named(compare):
    both, one = results(row([1]), state=[row([1])]), results(row([1]))
    assert [compare(both, one, *names)[0] for names in ([], ["rpc"], ["state"])] == [1, 0, 1]
    assert compare(one, both, "state")[0] == 2


@pytest.mark.parametrize("tolerance", ["nan", "-1", "20"])
def test_a_tolerance_that_nothing_could_exceed_is_refused(compare, tolerance):
    assert compare(results(row([1])), results(row([1])), f"--tolerance={tolerance}")[0] == 2


def test_results_with_sorted_keys_still_say_which_side_is_ours(tmp_path):
    written = {"rpc": [Figure("work", "s", {"torchkeel": [1], "torch": [4]})]}
    report.write(written, tmp_path)
    path = tmp_path / "results.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert report.read(path)[1]["rpc"][0].ours == [1]
