import pytest
from hypothesis import HealthCheck, settings

# Seeded, and never judged by the clock. `--hypothesis-profile=thorough` searches anew and longer.
_untimed = {"deadline": None, "database": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("thorough", derandomize=False, max_examples=2000, **_untimed)
settings.register_profile("seeded", derandomize=True, max_examples=50, **_untimed)
settings.load_profile("seeded")

# A `matrix` test runs once for each value of the axes that it takes: those of `--world-size N` and
# so on, or else these. No start method means the quickest: forkserver for ranks, fork for loaders.
AXES = {"world_size": (int, 2), "rpc_backend": (str, "socket"), "start_method": (str, None)}


def pytest_addoption(parser):
    for axis, (kind, _) in AXES.items():
        option = f"--{axis.replace('_', '-')}"
        parser.addoption(option, type=kind, action="append", help="an axis of the matrix")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("matrix"):
        for axis, (_, default) in AXES.items():
            if axis in metafunc.fixturenames:
                metafunc.parametrize(axis, metafunc.config.getoption(axis) or [default])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU, found none")
