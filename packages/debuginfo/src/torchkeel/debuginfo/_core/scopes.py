"""Scopes by name, and the view of all values."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, TracebackType
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from torchkeel.debuginfo._core import frames, stepping
from torchkeel.debuginfo._core import values as encoding
from torchkeel.debuginfo._core.frames import enter, entered_last, leave, leave_top
from torchkeel.debuginfo._core.values import (
    INT_MAX,
    INT_MIN,
    LONGEST_SHOWN,
    check_and_encode,
    int_templates,
    str_templates,
)
from torchkeel.debuginfo._errors import WrongTypeError
from torchkeel.debuginfo._torch import never_compiled

F = TypeVar("F", bound=Callable[..., Any])


class Scope:
    """What `scope` and `Key.scope` return: a context manager and a decorator.

    One scope may be entered many times, by many threads at once.
    """

    __slots__ = ("_encoded", "_plain", "_values")

    _values: dict[str, object]
    _encoded: bytes
    _plain: bool

    @never_compiled
    def __enter__(self) -> None:
        enter(self, self._values, self._encoded, self._plain)

    @never_compiled
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        frame = entered_last()
        if frame is not None and frame.owner is self and error is None:
            leave_top(frame)
        elif frame is not None and frame.owner is not self and _is_generator(sys._getframe(1)):
            # The scopes above are those of the generator's caller, which is still in them.
            callers = frames.above(self) or []
            leave(self, error)
            frames.enter_again(callers)
        else:
            leave(self, error)

    def _enter_for(self, owner: object) -> frames.Frame:
        return enter(owner, self._values, self._encoded, self._plain)

    def __call__(self, function: F) -> F:
        """Run each call of a function, coroutine or generator in this scope."""
        if not callable(function) or isinstance(function, type | classmethod | staticmethod):
            raise WrongTypeError(
                f"scope: expected a function to decorate, found {type(function).__name__}; "
                "put the scope directly above the def"
            )
        wrapper: Callable[..., Any]
        if inspect.isasyncgenfunction(function):
            wrapper = stepping.async_generator(function, self._enter_for)
        elif inspect.isgeneratorfunction(function):

            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return (yield from stepping.generator(function(*args, **kwargs), self._enter_for))

        elif inspect.iscoroutinefunction(function):

            async def wrapper(*args: Any, **kwargs: Any) -> Any:
                with self:
                    return await function(*args, **kwargs)

        else:

            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling():
                    return function(*args, **kwargs)
                with self:
                    return function(*args, **kwargs)

        copied = ("__dict__",) if inspect.isfunction(function) else ()
        return cast(F, functools.update_wrapper(wrapper, function, updated=copied))


def _is_generator(caller: FrameType) -> bool:
    """Whether it is a generator that others resume, and not one under `@contextmanager`."""
    if not caller.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        return False
    return caller.f_back is None or caller.f_back.f_globals is not vars(contextlib)


@never_compiled
def scope(**values: object) -> Scope:
    """Make values visible by name, in a `with` block or a decorated function.

    A name that a `Key` declares must get a value of that key's type. An exception that leaves the
    scope gets a note with the values. Inside code that `torch.compile` traces a scope does nothing,
    so that the graph stays whole.
    """
    if is_dynamo_compiling():
        # A graph break inside any other context manager drops the whole function to eager.
        return contextlib.nullcontext()  # type: ignore[return-value]
    made = Scope()
    made._values = values
    made._plain = True
    encoded = b""
    for name in values:  # Ints and short text are usual, and a call would cost as much as this.
        value = values[name]
        if type(value) is int and name in int_templates and INT_MIN <= value <= INT_MAX:
            encoded += int_templates[name] % value
        elif (
            type(value) is str
            and name in str_templates
            and len(value) <= LONGEST_SHOWN
            and value.isprintable()
        ):
            encoded += str_templates[name] % value.encode()
        else:
            encoded, made._plain = check_and_encode(values), False
            break
    made._encoded = encoded
    return made


class _Values(Mapping[str, object]):
    """Read-only, and safe to print."""

    __slots__ = ("_values",)

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> object:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        secret = encoding.secret_names
        return repr({n: encoding.SECRET if n in secret else v for n, v in self._values.items()})


@never_compiled
def current() -> Mapping[str, object]:
    """The innermost value of each name, as a read-only snapshot.

    It holds secret values too, though its `repr` hides them. To write values, use `export`.
    """
    return _Values((frames.top() or frames.NOTHING).values)
