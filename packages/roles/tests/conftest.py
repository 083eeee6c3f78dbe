import signal

import pytest

from packages.roles.tests.helper import hide_slurm


@pytest.fixture(autouse=True)
def _private_machine(tmp_path_factory, monkeypatch):
    """No test sees the user's store, .torchxconfig or Slurm, or keeps TorchX's signal handlers."""
    home = tmp_path_factory.mktemp("home")
    hide_slurm(home, monkeypatch)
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
