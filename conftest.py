import pytest
from hypothesis import HealthCheck, settings

# Seeded, and never judged by the clock. `--hypothesis-profile=thorough` searches anew and longer.
_untimed = {"deadline": None, "database": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("thorough", derandomize=False, max_examples=2000, **_untimed)
settings.register_profile("seeded", derandomize=True, max_examples=50, **_untimed)
settings.load_profile("seeded")

# A `matrix` test runs once for each value of the axes that it takes: those of `--world-size N` and
# so on, or else these. No start method means the quickest: forkserver for ranks, fork for loaders.
AXES = {
    "world_size": (2, [1, 2, 3, 4, 6, 12]),  # These divide the global batch.
    "rpc_backend": ("socket", ["socket", "process_group"]),  # inproc does not leave its process.
    "start_method": (None, ["fork", "forkserver", "spawn"]),
}


def pytest_addoption(parser):
    for axis, (_, choices) in AXES.items():
        parser.addoption(
            f"--{axis.replace('_', '-')}",
            type=type(choices[0]),
            choices=choices,
            action="append",
            help="an axis of the matrix",
        )


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("matrix"):
        for axis, (default, _) in AXES.items():
            if axis in metafunc.fixturenames:
                metafunc.parametrize(axis, metafunc.config.getoption(axis) or [default])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.get_closest_marker("rehearsed"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU, found none")
