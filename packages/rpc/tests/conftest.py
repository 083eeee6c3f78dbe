import pytest

from torchkeel.rpc import testing


@pytest.fixture(autouse=True)
def _a_key_that_is_not_in_the_home_folder(monkeypatch):
    monkeypatch.setenv("TORCHKEEL_RPC_KEY", "a key for tests, long enough to need no stretching")


@pytest.fixture
def cluster():
    with testing.Cluster(3) as running:
        yield running
