import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed import _composable, fsdp

import torchkeel.contract
from torchkeel.contract import _typed

CASES = Path(__file__).with_name("typing_cases.py")
LINES = CASES.read_text().splitlines()
WRONG = {number for number, line in enumerate(LINES, 1) if line.endswith("  # wrong")}


def run(*argv, cwd):
    done = subprocess.run([sys.executable, "-m", *argv], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


def mypy_errors(folder, cache):
    # The root's settings are for our source; this is a user's project.
    options = ["--strict", "--disallow-any-decorated", "--output=json", f"--cache-dir={cache}"]
    output = run("mypy", "--config-file=", *options, "cases.py", cwd=folder)
    found = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {error["line"]: error["message"] for error in found if error["severity"] == "error"}


def pyright_errors(folder, cache):
    output = run("pyright", "--outputjson", "--pythonpath", sys.executable, "cases.py", cwd=folder)
    found = json.loads(output[output.index("{") :])["generalDiagnostics"]
    return {
        e["range"]["start"]["line"] + 1: e["message"] for e in found if e["severity"] == "error"
    }


# mypy takes a quarter of a minute to read torch, so pyright alone is in the default suite.
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "errors",
    [pytest.param(mypy_errors, marks=pytest.mark.trainers), pyright_errors],
    ids=["mypy", "pyright"],
)
def test_exactly_the_wrong_calls_are_type_errors(errors, tmp_path, request):
    (tmp_path / "cases.py").write_text(CASES.read_text())
    cache = getattr(request.config, "cache", None)
    found = errors(tmp_path, cache.mkdir("contract-mypy") if cache else tmp_path / "cache")
    assert {LINES[n - 1]: message for n, message in found.items() if n not in WRONG} == {}
    assert [LINES[n - 1] for n in sorted(WRONG - found.keys())] == []


def names(function, skip=0):
    return list(inspect.signature(function).parameters)[skip:]


def test_the_typed_transforms_are_torchs_own():
    assert torchkeel.contract.fully_shard is fsdp.fully_shard
    assert torchkeel.contract.replicate is _composable.replicate
    assert torchkeel.contract.checkpoint is _composable.checkpoint


def assert_covers(ours, theirs):
    """The types are those of torch 2.16. An older torch lacks some keywords."""
    assert set(theirs) <= set(ours)
    if torch.__version__ >= (2, 13):
        assert set(ours) - set(theirs) <= {"lazy_bucket_allocation"}


def test_the_typed_parameters_match_the_installed_torchs():
    assert_covers(names(_typed.FullyShard.__call__, 1), names(fsdp.fully_shard))
    ddp = names(torch.nn.parallel.DistributedDataParallel)
    assert_covers(names(_typed.Replicate.__call__, 1), [*ddp, "ignored_modules", "device_id"])
    source = inspect.getsource(_composable.checkpoint)
    popped = [part.split('"')[1] for part in source.split("kwargs.pop(")[1:]]
    assert_covers(names(_typed.Checkpoint.__call__, 1), ["module", *popped])
