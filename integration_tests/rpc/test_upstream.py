"""torch's own tests of its RPC, from the installed wheel, after `patch_torch()`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
LISTS = {
    kind: (HERE / f"upstream_{kind}.txt").read_text().splitlines() for kind in ("rpc", "autograd")
}
# docs/rpc-migration.md gives the reason for each.
DIFFERENT = {
    "test_backward_unused_send_function",
    "test_custom_exception_throw_during_reconstruction",
    "test_local_value_not_on_owner",
    "test_post_hooks",
    "test_py_raise_in_user_func",
    "test_use_rref_after_shutdown",
    "test_wrong_types",
}


@pytest.fixture(scope="module")
def runner():
    env = {**os.environ, "TORCHKEEL_RPC_KEY": "k" * 32, "GLOO_SOCKET_IFNAME": "lo"}
    argv = [sys.executable, HERE / "upstream_runner.py"]
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, text=True, env=env) as process:
        yield process


def case(line):
    name = line.split()[-1]
    known = pytest.mark.xfail(reason="a documented difference", strict=True)
    return pytest.param(line, id=name, marks=[known] if name in DIFFERENT else [])


@pytest.mark.upstream
@pytest.mark.parametrize("line", [case(line) for lines in LISTS.values() for line in lines])
def test_torch(line, runner):
    print(line, file=runner.stdin, flush=True)
    output = json.loads(runner.stdout.readline())
    if output is not None:
        pytest.fail(output, pytrace=False)


def test_the_docs_list_every_difference():
    page = (HERE.parents[1] / "docs/rpc-migration.md").read_text()
    names = {line.split()[-1] for lines in LISTS.values() for line in lines}
    assert {name for name in names if f"`{name}`" in page} == DIFFERENT
