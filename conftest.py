import pytest
from hypothesis import HealthCheck, settings

# Seeded, and never judged by the clock. `--hypothesis-profile=thorough` searches anew and longer.
_untimed = {"deadline": None, "database": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("thorough", derandomize=False, max_examples=2000, **_untimed)
settings.register_profile("seeded", derandomize=True, max_examples=50, **_untimed)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU, found none")
