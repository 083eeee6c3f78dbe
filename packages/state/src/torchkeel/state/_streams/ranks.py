"""Show a stream its old rank, where it asks the environment or `torch.distributed` for it."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from torchkeel.state import _upstream
from torchkeel.state._upstream import replaced

_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)


def _in_environment(names: tuple[str, str]) -> tuple[int, ...] | None:
    values = [os.environ.get(name, "") for name in names]
    return tuple(map(int, values)) if all(value.isdecimal() for value in values) else None


def global_place() -> tuple[int, ...]:
    """The rank and world size that a dataset would find by itself."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return next(filter(None, map(_in_environment, _VARIABLES)), (0, 1))


class PretendedRank:
    """`torch.distributed` answers differently only to the threads that read the stream."""

    def __init__(self, rank: int, world_size: int, invent_group: bool) -> None:
        real = global_place()
        shown = [names for names in _VARIABLES if _in_environment(names) == real]
        values = str(rank), str(world_size)
        self._variables = {
            name: value
            for names in (_VARIABLES[0], *shown)
            for name, value in zip(names, values, strict=True)
        }
        self._group = SimpleNamespace(rank=lambda: rank, size=lambda: world_size)
        self._invent_group = invent_group and world_size > 1 and not dist.is_initialized()
        self._threads: set[threading.Thread] = set()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        others = set(threading.enumerate()) - self._threads - {threading.current_thread()}
        module, name, callers = _upstream.default_group_lookup()
        real = getattr(module, name)

        def default_group() -> Any:
            asks_place = sys._getframe(1).f_code.co_name in callers
            if asks_place and threading.current_thread() not in others:
                return self._group
            return real()

        before = {name: os.environ.get(name) for name in self._variables}
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(module, name, default_group))
            if self._invent_group:
                initialized = lambda: threading.current_thread() not in others  # noqa: E731
                stack.enter_context(replaced(dist, "is_initialized", initialized))
            os.environ.update(self._variables)
            try:
                yield
            finally:
                self._threads = set(threading.enumerate()) - others
                for variable, value in before.items():
                    if value is None:
                        os.environ.pop(variable, None)
                    else:
                        os.environ[variable] = value
