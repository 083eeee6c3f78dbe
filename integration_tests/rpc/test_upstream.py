"""torch's own tests of its RPC, from the installed wheel, after `patch_torch()`."""

import importlib.util
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from integration_tests.harness import run_command

HERE = Path(__file__).parent
LISTS = {
    kind: (HERE / f"upstream_{kind}.txt").read_text().splitlines()
    for kind in ("rpc", "autograd", "remote_module")
}
# docs/rpc-migration.md gives the reason for each.
DIFFERENT = {
    "test_bad_module",
    "test_remote_module_py_pickle_not_supported",
    "test_unsupported_methods",
    "test_backward_unused_send_function",
    "test_custom_exception_throw_during_reconstruction",
    "test_local_value_not_on_owner",
    "test_post_hooks",
    "test_py_raise_in_user_func",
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


@pytest.mark.upstream
@pytest.mark.parametrize("program", ["collector", "replay_buffer"])
def test_torchrl_runs_unchanged(program):
    """It runs without a network, since torch's own store would listen on every interface."""
    if importlib.util.find_spec("torchrl") is None:
        pytest.fail("TorchRL is missing; `nox -s upstream` installs it", pytrace=False)
    if importlib.util.find_spec("ray") is not None:
        pytest.skip("TorchRL could start Ray, which is installed")
    alone = [
        "unshare",
        "--net",
        "--map-root-user",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    env = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin", "TORCHKEEL_RPC_KEY": "k" * 32}
    if subprocess.run(shlex.join([*alone, "true"]), shell=True, env=env, timeout=60).returncode:
        pytest.skip("needs the right to make a network namespace, and `ip`")
    argv = [sys.executable, "-m", "torchkeel.rpc", "run", HERE / "torchrl_programs.py", program]
    done = run_command([*alone, *argv], env=env | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=280)
    assert done.stdout.splitlines()[-1] == "done on torchkeel.rpc._api"


def test_the_docs_list_every_difference():
    page = (HERE.parents[1] / "docs/rpc-migration.md").read_text()
    names = {line.split()[-1] for lines in LISTS.values() for line in lines}
    assert {name for name in names if f"`{name}`" in page} == DIFFERENT
