"""Tell who ends a `with` block: generators and coroutines may be closed from anywhere."""

import asyncio
import contextlib
import dis
import functools
import gc
import inspect
import traceback
from types import CodeType, FrameType, TracebackType


def is_generator(caller: FrameType) -> bool:
    """Whether it is a generator that others resume, and not one under `@contextmanager`."""
    if not caller.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        return False
    return caller.f_back is None or caller.f_back.f_globals is not vars(contextlib)


def began_at_an_await(error: GeneratorExit) -> bool:
    """Code that stands at an `await` belongs to one task. At a `yield` it may be handed on."""
    if (origin := _origin(error)) is None:
        return False
    code = origin.tb_frame.f_code
    # From Python 3.13, closing a coroutine closes the asynchronous generator that it waits for.
    if code.co_flags & inspect.CO_ASYNC_GENERATOR:
        return _awaits(code, origin.tb_lasti)
    return bool(code.co_flags & inspect.CO_COROUTINE)


def is_at_its_with(error: GeneratorExit) -> bool:
    """Whether it is leaving a block around its `await`, and not one that its clean-up entered."""
    origin = _origin(error)
    return origin is not None and (origin.tb_frame.f_lineno or 0) <= origin.tb_lineno


def is_abandoned() -> bool:
    """Whether the collector or a closing loop is what closes a coroutine, and not its caller."""
    closing_a_loop = asyncio.BaseEventLoop.close.__code__
    if any(frame.f_code is closing_a_loop for frame, _ in traceback.walk_stack(None)):
        return True
    before = gc.get_stats()
    gc.collect(0)  # It does nothing while a collection is under way.
    return gc.get_stats() == before


def _origin(error: GeneratorExit) -> TracebackType | None:
    origin = error.__traceback__
    while origin is not None and origin.tb_next is not None:
        origin = origin.tb_next
    return origin


@functools.lru_cache(maxsize=256)
def _awaits(code: CodeType, offset: int) -> bool:
    """An `await` compiles to SEND, YIELD_VALUE and RESUME. A `yield` has no SEND."""
    return "SEND" in [i.opname for i in dis.get_instructions(code) if i.offset <= offset][-3:]
