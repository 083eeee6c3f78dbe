import os
import signal
import sys
from pathlib import Path

import pytest

from integration_tests.roles.slurm_cluster import SlurmMissing, slurm_cluster
from packages.roles.tests.helper import hide_slurm


@pytest.fixture(autouse=True)
def _private_machine(request, tmp_path, tmp_path_factory, monkeypatch):
    """Jobs find this environment's torchrun and stay on loopback; TorchX's signal handlers go."""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if not request.node.get_closest_marker("slurm"):  # the test cluster's jobs need the real srun
        hide_slurm(tmp_path_factory.mktemp("bin"), monkeypatch)
    monkeypatch.setenv("TORCHKEEL_ROLES_STORE", str(tmp_path / "store"))
    monkeypatch.delenv("TORCHKEEL_ROLES_RECORDS", raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture(scope="session")
def _cluster():
    try:
        with slurm_cluster() as cluster:
            yield cluster
    except SlurmMissing as error:
        pytest.fail(str(error), pytrace=False)


@pytest.fixture
def slurm(_cluster, _private_machine, monkeypatch):
    """A running cluster, with its commands on PATH."""
    monkeypatch.setenv("PATH", _cluster.path)
    yield _cluster
    _cluster.run("scancel", "--partition=main")
