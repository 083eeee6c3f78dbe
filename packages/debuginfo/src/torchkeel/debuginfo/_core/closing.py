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


def began_in_a_coroutine(error: GeneratorExit) -> bool:
    """Unlike a generator, a coroutine is not handed from task to task."""
    flags = 0
    for origin, _ in traceback.walk_tb(error.__traceback__):
        flags = origin.f_code.co_flags
    return bool(flags & inspect.CO_COROUTINE)
