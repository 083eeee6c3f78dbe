import json
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from integration_tests.harness import run_command
from torchkeel import rpc
from torchkeel.rpc import _cli, _registry
from torchkeel.rpc._backends.inproc import InprocBackend

DOCS = Path(__file__).parents[2] / "docs"


def not_passed(stdout):
    checks = json.loads(stdout)["checks"]
    assert len(checks) > 10
    return [(check["outcome"], check["detail"]) for check in checks if check["outcome"] != "passed"]


@pytest.mark.parametrize(
    ("name", "skipped"),
    [
        ("socket", []),
        ("process_group", ["the backend does not declare adds_peers"]),
        ("inproc", ["a thread cannot be stopped"]),
    ],
)
def test_a_built_in_backend_conforms(name, skipped, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    done = CliRunner().invoke(_cli.app, ["check", name, "--json"])
    assert not_passed(done.stdout) == [("skipped", reason) for reason in skipped]
    assert done.exit_code == 0


def test_a_refused_option_is_bad_input_and_no_finding():
    done = CliRunner().invoke(_cli.app, ["check", "socket", "--option", "wait=spin"])
    assert (done.exit_code, done.stdout) == (2, "")
    assert "found 'spin'" in done.stderr


def test_the_backend_of_the_docs_installs_and_conforms(tmp_path):
    source = DOCS / "examples/rpc/pipes"
    assert (source / "rpc_pipes.py").read_text() in (DOCS / "rpc-backends.md").read_text()
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    run_command([sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path, source])
    argv = [sys.executable, "-m", "torchkeel.rpc", "check", "pipes", "--json"]
    assert not_passed(run_command(argv, env={"PYTHONPATH": str(tmp_path)}).stdout) == []


class Careless(InprocBackend):
    """It blanks large buffers, and delivers some calls twice."""

    survives_lost_peer = adds_peers = False

    def send(self, peer, message):
        super().send(peer, [message[0], *(bytes(len(part)) for part in message[1:])])
        if b"add" in bytes(message[0]):
            super().send(peer, message)


def test_the_suite_catches_a_faulty_backend(monkeypatch):
    monkeypatch.setattr(_registry, "_registered", {"careless": Careless})
    failed = [r.claim for r in rpc.testing.check_backend("careless") if r.outcome == "failed"]
    assert "messages of any size and number of parts arrive intact" in failed
    assert "concurrent calls each run once and get their own answer" in failed
