"""What the command says before it starts a script."""

import sys
from importlib.metadata import version

import pytest

from torchkeel.contract._cli import main


def command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["torchkeel-contract", *arguments])
    with pytest.raises(SystemExit) as end:
        main()
    return end.value.code


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing\n.py"], r"missing\n.py: expected a Python script"),
        (["--json", "train.py", "train.py"], "--json: expected a file for the report"),
        (["--steps", "0", "train.py"], "steps to be 1 or more"),
        (["--ignore", "untied,tied", "train.py"], "unknown code 'tied'"),
    ],
)
def test_bad_input_exits_with_2_and_runs_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("print('ran')")
    assert command(monkeypatch, "run", *arguments) == 2
    printed = capsys.readouterr()
    assert (printed.out, message in printed.err) == ("", True)


def test_it_tells_its_version(monkeypatch, capsys):
    assert command(monkeypatch, "--version") == 0
    assert capsys.readouterr().out.split() == ["torchkeel-contract", version("torchkeel-contract")]
