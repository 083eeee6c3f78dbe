import os
import signal

import pytest


@pytest.fixture(autouse=True)
def _private_machine(tmp_path_factory, monkeypatch):
    """No test sees the user's store, .torchxconfig or Slurm, or keeps TorchX's signal handlers."""
    home = tmp_path_factory.mktemp("home")
    # TorchX's dry run asks `sinfo` for the partition's memory, and the nightly's for its version.
    (home / "sinfo").write_text('#!/bin/sh\n[ "$1" = --version ] && echo slurm 22.05.8\n')
    (home / "sinfo").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TORCHKEEL_ROLES_STORE", str(home / "store"))
    for name in (
        "TORCHKEEL_ROLES_JOBS",
        "TORCHKEEL_ROLES_RECORDS",
        "TORCHXCONFIG",
        "XDG_CONFIG_HOME",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)
