import pytest

from integration_tests.harness import Ranks


@pytest.fixture(autouse=True)
def _a_key_that_is_not_in_the_home_folder(monkeypatch):
    monkeypatch.setenv("TORCHKEEL_RPC_KEY", "a key for tests, long enough to need no stretching")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request):
    """Runs a test's ranks on CPU with gloo, and again on GPUs with NCCL."""
    return Ranks(request.param)
