"""Tell who ends a `with` block: generators and coroutines may be closed from anywhere."""

import contextlib
import dis
import functools
import inspect
from types import CodeType, FrameType


def is_generator(caller: FrameType) -> bool:
    """Whether it is a generator that others resume, and not one under `@contextmanager`."""
    if not caller.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        return False
    return caller.f_back is None or caller.f_back.f_globals is not vars(contextlib)


def began_at_an_await(error: GeneratorExit) -> bool:
    """Code that stands at an `await` belongs to one task. At a `yield` it may be handed on."""
    if (origin := error.__traceback__) is None:
        return False
    while origin.tb_next is not None:
        origin = origin.tb_next
    code = origin.tb_frame.f_code
    # From Python 3.13, closing a coroutine closes the asynchronous generator that it waits for.
    if code.co_flags & inspect.CO_ASYNC_GENERATOR:
        return _awaits(code, origin.tb_lasti)
    return bool(code.co_flags & inspect.CO_COROUTINE)


@functools.lru_cache(maxsize=256)
def _awaits(code: CodeType, offset: int) -> bool:
    """An `await` compiles to SEND, YIELD_VALUE and RESUME. A `yield` has no SEND."""
    return "SEND" in [i.opname for i in dis.get_instructions(code) if i.offset <= offset][-3:]
