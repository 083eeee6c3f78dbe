import sys

import pytest


@pytest.fixture(autouse=True)
def _accelerate_forgets_this_process():
    """Ranks that a later test forks would inherit its belief that there is only one process."""
    yield
    if module := sys.modules.get("accelerate.state"):
        module.AcceleratorState._reset_state(reset_partial_state=True)
