"""Run generators so that their scopes are open only while they run.

A generator shares its caller's context, so a scope that is open at a `yield` would leak to the
caller. These wrappers take its frames off the stack at each `yield` and put them back on resuming.
"""

from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from torchkeel.debuginfo._core import scope_stack
from torchkeel.debuginfo._core.frame import Frame


class _Suspended:
    def __init__(self, enter: Callable[[object], object]) -> None:
        self._enter = enter
        self._inner: list[Frame] = []

    def __enter__(self) -> None:
        self._enter(self)
        scope_stack.enter_again(self._inner)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._inner = scope_stack.above(self) or []
        scope_stack.leave(self, error)


def generator(
    inner: Generator[Any, Any, Any], enter: Callable[[object], object]
) -> Generator[Any, Any, Any]:
    """`yield from inner`, calling `enter(owner)` before each step."""
    running = _Suspended(enter)
    resume: Callable[[Any], Any] = inner.send
    argument: Any = None
    while True:
        try:
            with running:
                item = resume(argument)
        except StopIteration as stop:
            return stop.value
        try:
            resume, argument = inner.send, (yield item)
        except GeneratorExit:
            with running:
                inner.close()
            raise
        except BaseException as error:
            resume, argument = inner.throw, error


def async_generator(
    function: Callable[..., AsyncGenerator[Any, Any]], enter: Callable[[object], object]
) -> Callable[..., AsyncGenerator[Any, Any]]:
    """The same for an asynchronous generator function, which has no `yield from`."""

    async def stepped(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        running = _Suspended(enter)
        resume: Callable[[Any], Any] = inner.asend
        argument: Any = None
        while True:
            try:
                with running:
                    item = await resume(argument)
            except StopAsyncIteration:
                return
            try:
                resume, argument = inner.asend, (yield item)
            except GeneratorExit:
                with running:
                    await inner.aclose()
                raise
            except BaseException as error:
                resume, argument = inner.athrow, error

    return stepped
