import pytest

from integration_tests.harness import Ranks


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request):
    """Runs a test's ranks on CPU with gloo, and again on GPUs with NCCL."""
    return Ranks(request.param)
