"""Tell who ends a `with` block: generators and coroutines may be closed from anywhere."""

import contextlib
import inspect
import traceback
from types import FrameType


def is_generator(caller: FrameType) -> bool:
    """Whether it is a generator that others resume, and not one under `@contextmanager`."""
    if not caller.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        return False
    return caller.f_back is None or caller.f_back.f_globals is not vars(contextlib)


def is_from_elsewhere(error: GeneratorExit, inherited: bool, reused: bool) -> bool:
    """Whether the frame that a closing block finds may be that of other work, which goes on.

    The collector closes an abandoned task in the context of whatever is running. That may have
    `inherited` the task's frame, or have a frame of its own from the same, `reused` scope.
    """
    flags = 0
    for origin, _ in traceback.walk_tb(error.__traceback__):
        flags = origin.f_code.co_flags
    if flags & inspect.CO_COROUTINE:
        return inherited or reused
    return inherited and bool(flags & inspect.CO_ASYNC_GENERATOR)
