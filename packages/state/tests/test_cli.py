import inspect
import json
import os
import signal

import pytest
import torch
from typer.main import get_command
from typer.testing import CliRunner

from packages.state.tests.datasets import Counting
from packages.state.tests.jobs import Job, advance, all_rows, reshard_told
from packages.state.tests.test_files import names, write
from packages.state.tests.test_streams import elastic
from torchkeel.state import load, parse, reshard
from torchkeel.state._cli import commands, display

TOLD = ("--old-world-size", 4, "--sampler", "distributed")


def run(*args, code=0):
    result = CliRunner().invoke(commands.app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture
def old(tmp_path):
    return write(tmp_path / "old", "dataloader_rank_{}.pt", Job().states(2))


def test_each_parameter_of_reshard_is_an_option():
    options = inspect.signature(commands.reshard).parameters
    assert set(inspect.signature(reshard).parameters) - set(options) == {"states"}


def test_inspect_shows_progress_and_assumptions(tmp_path):
    write(tmp_path, "rank_{}.pt", Job(world=2, workers=2).states(3))
    [loader] = json.loads(run("inspect", tmp_path, "--json").stdout)["loaders"]
    assert (loader["world_size"], loader["samples_consumed"]) == (2, 30)
    assert [worker["batches"] for worker in loader["ranks"][1]["workers"]] == [2, 1]
    text = run("inspect", tmp_path).stdout
    assert all(part in text for part in ("0-1", "0: 2 batches", "assumed: the sampler is"))


def test_inspect_shows_streams_and_problems(tmp_path):
    write(tmp_path / "a", "rank_{}.pt", advance(elastic(Counting, 2), 2)[1])
    assert "stream 1.0 at 6" in run("inspect", tmp_path / "a").stdout
    write(tmp_path / "b", "rank_{}.pt", [Job().states(1)[0], Job().states(2)[0]])
    assert "different steps" in run("inspect", tmp_path / "b").stdout


@pytest.mark.parametrize("rank", [0, 3])
def test_one_ranks_file_can_be_inspected_but_not_resharded(old, tmp_path, rank):
    file = old / f"dataloader_rank_{rank}.pt"
    [loader] = json.loads(run("inspect", file, "--json").stdout)["loaders"]
    assert (loader["world_size"], loader["ranks"][0]["rank"]) == (None, rank)
    assert "left out" in run("reshard", file, "--out", tmp_path / "new", code=2).stderr


def test_an_output_without_a_name_is_refused(old):
    assert "already exists" in run("reshard", old, *TOLD, "--out", old.anchor, code=2).stderr


def test_text_from_a_file_stays_text(tmp_path):
    [state] = Job(world=1).states(1)
    torch.save({"[red]\x1b[2J": {**state, "dataset_state": "[/bold]"}}, tmp_path / "a.pt")
    text = run("inspect", tmp_path).stdout
    assert "[red]\\x1b[2J" in text
    assert "[/bold]" in text


def test_reshard_then_verify(old, tmp_path):
    new, facts = tmp_path / "new", ("--dataset-size", 100, "--batch-size", 10)
    assert "4 ranks to 2" in run("reshard", old, "--out", new, "--world-size", 2, *TOLD).stdout
    assert names(new) == ["dataloader_rank_0.pt", "dataloader_rank_1.pt"]
    assert len(all_rows(advance(Job(world=2).loaded(load(new)), None)[0])) == 60
    assert run("verify", old, new, *facts, *TOLD[:2]).stdout.endswith("\nexact\n")
    write(tmp_path / "plain", "rank_{}.pt", load(old)[:2])
    found = json.loads(
        run("verify", old, tmp_path / "plain", *facts, *TOLD, "--json", code=1).stdout
    )
    assert (found["ok"], found["lost"], found["repeated"]) == (False, 0, 20)


def test_a_refusal_names_the_option_and_writes_nothing(old, tmp_path):
    command = ("reshard", old, "--out", tmp_path / "new", "--world-size", 3, *TOLD)
    assert "pass --dataset-size and --batch-size" in run(*command, code=2).stderr
    assert "4 by the number of states" in run(*command, "--old-world-size", 8, code=2).stderr
    assert list(tmp_path.iterdir()) == [old]
    assert "warning: 1 samples will be repeated" in run(*command, "--allow-repeats").stderr


def test_sigterm_leaves_no_partial_output(old, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    run("reshard", old, "--out", tmp_path / "new", *TOLD, code=128 + signal.SIGTERM)
    assert list(tmp_path.iterdir()) == [old]


def test_repair_says_what_it_mended(tmp_path):
    job = Job(world=2, sampler="stateful")
    old = write(tmp_path / "old", "rank_{}.pt", job.states(None))
    assert "next epoch empty" in run("repair", old, "--out", tmp_path / "new").stdout
    assert len(all_rows(advance(job.loaded(load(tmp_path / "new")), None)[0])) == 100
    assert "nothing to mend" in run("repair", tmp_path / "new", "--out", tmp_path / "3").stdout


def test_every_loader_is_moved_or_none(tmp_path):
    values = [{"train": a, "val": b} for a, b in zip(Job().states(2), Job().states(1), strict=True)]
    old = write(tmp_path / "old", "rank_{}.pt", values)
    command = ("reshard", old, "--world-size", 2, *TOLD, "--out")
    refused = run(*command, tmp_path / "one", "--key", "train", code=2)
    assert "'rank_*.pt:val' would be left behind" in refused.stderr
    assert "which of the 2" in run(*command, tmp_path / "one", "--dataset-size", 100, code=2).stderr
    assert not (tmp_path / "one").exists()
    run(*command, tmp_path / "both")
    sizes = ("--key", "val", "--dataset-size", 100, "--key", "train", "--dataset-size", 104)
    run(*command, tmp_path / "sized", *sizes)
    for key, size in (("train", 104), ("val", 100)):
        assert load(tmp_path / "both", key=key) == reshard_told(load(old, key=key), world_size=2)
        assert parse(load(tmp_path / "sized", key=key)[0]).facts.size == size


def test_a_refusal_shows_the_corrected_command(old, tmp_path):
    text = run("reshard", old, "--out", tmp_path / "new", "--world-size", 2, code=2).stderr
    assert "reshard PATH --out DIR --world-size 2 --sampler distributed --old-world-size 4" in text
    facts = ("--dataset-size", 100, "--batch-size", 5, "--old-world-size", 4)
    text = run("verify", old, old, *facts, code=1).stdout
    assert "exact" not in text
    assert "--old-world-size 4 --sampler distributed" in text


def test_only_options_are_spelt_as_options():
    group = get_command(commands.app)
    names = {p.name for each in group.commands.values() for p in each.params} - {"json", "link"}
    for name in names - {"paths", "old", "new", "out"}:
        assert display.plain(f"`{name}`") == "--" + name.replace("_", "-")
    assert display.plain("`load` and `num_ranks`") == "`load` and `num_ranks`"
