"""Tie a function to the present values."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any, ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling

from torchkeel.debuginfo._core import generators, scope_stack
from torchkeel.debuginfo._core.frame import Frame
from torchkeel.debuginfo._errors import WrongTypeError
from torchkeel.debuginfo._propagation import transfer
from torchkeel.debuginfo._torch import never_compiled

P = ParamSpec("P")
R = TypeVar("R")


class Bound:
    """A call that sees one frame's values. Its result is passed on untouched."""

    def __init__(self, function: Callable[..., Any], frame: Frame | None) -> None:
        self._function = function
        self._frame = frame

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._function(*args, **kwargs)
        with transfer.Adopted(self._frame):
            return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        data = transfer.pack(self._frame or scope_stack.NOTHING)
        return _rebind, (type(self), self._function, data)

    def __repr__(self) -> str:
        return f"bind({self._function!r})"


def _rebind(kind: type[Bound], function: Callable[..., Any], data: bytes) -> Bound:
    return kind(function, transfer.unpack(data))


class _BoundThroughout(Bound):
    """Also the coroutine or generator that the call returns sees those values."""

    def __init__(self, function: Callable[..., Any], frame: Frame | None) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(function, frame)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._function(*args, **kwargs)
        if inspect.isasyncgenfunction(self._function):
            return generators.async_generator(self._function, self._enter_task)(*args, **kwargs)
        result = super().__call__(*args, **kwargs)
        if inspect.isgeneratorfunction(self._function):
            return generators.generator(result, lambda owner: scope_stack.adopt(owner, self._frame))
        return self._await(result) if isinstance(result, CoroutineType) else result

    def _enter_task(self, owner: object) -> None:
        scope_stack.adopt(owner, self._frame, sync=False)

    async def _await(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        owner = object()
        self._enter_task(owner)
        error = None
        try:
            return await coroutine
        except BaseException as caught:
            error = caught
            raise
        finally:
            scope_stack.leave(owner, error)


@never_compiled
def bind(fn: Callable[P, R]) -> Callable[P, R]:
    """Return a function that sees the present values, and only those, wherever it runs.

    That holds for the whole life of a coroutine or generator, too. The result can be pickled if
    `fn` can. A value that cannot be pickled is left out, with a warning. The pickle holds secret
    values in the clear.

    Examples:
        >>> with debuginfo.scope(request="r1"):
        ...     later = debuginfo.bind(debuginfo.current)
        >>> with debuginfo.scope(request="r2", user="bob"):
        ...     later()
        {'request': 'r1'}
    """
    if is_dynamo_compiling():
        return fn
    if not callable(fn):
        raise WrongTypeError(
            f"bind: expected a function, found {type(fn).__name__}; pass it without calling it"
        )
    frame = scope_stack.top()
    if frame is not None and any(each.expires for each in frame.ancestry()):
        frame = scope_stack.detached(frame.values, frame.secrets())  # These must not expire.
    return _BoundThroughout(fn, frame)
