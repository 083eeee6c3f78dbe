"""Scopes by name, and the view of all values."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from torchkeel.debuginfo._core import generators, inheritance, observers, scope_stack
from torchkeel.debuginfo._core import values as encoding
from torchkeel.debuginfo._core.frame import Entry, Frame, quoted
from torchkeel.debuginfo._core.secrets import SECRET, hide, secret_names, spellings
from torchkeel.debuginfo._core.values import (
    check_and_encode,
    encode_word,
    int_templates,
    known_words,
)
from torchkeel.debuginfo._errors import DebugInfoError, WrongTypeError
from torchkeel.debuginfo._torch import never_compiled, tracer

F = TypeVar("F", bound=Callable[..., Any])


class Scope(Entry):
    """What `scope` and `Key.scope` return: a context manager and a decorator.

    One scope may be entered many times, by many threads at once.
    """

    __slots__ = ()

    _enter = __enter__ = scope_stack.enter
    __exit__ = scope_stack.exit_block

    def __call__(self, function: F) -> F:
        """Run each call of a function, coroutine or generator in this scope."""
        if not callable(function) or isinstance(function, type | classmethod | staticmethod):
            raise WrongTypeError(
                f"scope: expected a function to decorate, found {type(function).__name__}; "
                "put the scope directly above the def"
            )
        wrapper: Callable[..., Any]
        if inspect.isasyncgenfunction(function):
            wrapper = generators.async_generator(function, self._enter)
        elif inspect.isgeneratorfunction(function):

            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return (yield from generators.generator(function(*args, **kwargs), self._enter))

        elif inspect.iscoroutinefunction(function):

            async def wrapper(*args: Any, **kwargs: Any) -> Any:
                with self._anew():
                    return await function(*args, **kwargs)

        else:

            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling():
                    return function(*args, **kwargs)
                with self:
                    return function(*args, **kwargs)

        copied = ("__dict__",) if inspect.isfunction(function) else ()
        return cast(F, functools.update_wrapper(wrapper, function, updated=copied))

    def _anew(self) -> "Scope":
        """A call that the collector closes must not take another call's frame for its own."""
        made = type(self)()
        made._values, made._encoded, made._plain = self._values, self._encoded, self._plain
        return made


class _SecretScope(Scope):
    __slots__ = ()

    @never_compiled
    def _enter(self, owner: object = None, parent: Frame | None = None, sync: bool = False) -> None:
        """An outer scope that quotes the secret hides it from now on, also after this one ends."""
        if (top := scope_stack.top()) is not None:
            found = [spellings(v) for name, v in self._values.items() if name in secret_names]
            secrets = frozenset().union(*found)
            for frame in top.ancestry():
                known: frozenset[str] = getattr(frame.entry, "_quoted", frozenset())
                if new := quoted(secrets - known, frame.own) - known:
                    frame.entry._quoted, frame.entry._plain = known | new, False
                    observers.secrets_grew()
        scope_stack.enter(self, owner, parent, sync)

    __enter__ = _enter


@never_compiled
def scope(**values: object) -> Scope:
    """Make values visible by name, in a `with` block or a decorated function.

    A name that a `Key` declares must get a value of that key's type. An exception that leaves the
    scope gets a note with the values. Inside code that `torch.compile` traces a scope does nothing,
    so that the graph stays whole.

    Examples:
        >>> x = torch.ones(1, requires_grad=True)
        >>> _ = x.register_hook(lambda grad: print(debuginfo.current()))
        >>> with debuginfo.scope(step=7, phase="backward"):
        ...     x.sum().backward()
        {'step': 7, 'phase': 'backward'}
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
        if type(value) is str and name in known_words and value in (words := known_words[name]):
            encoded += words[value]
        elif type(value) is int and name in int_templates and value.bit_length() < 64:
            encoded += int_templates[name] % value
        elif type(value) is str and (word := encode_word(name, value)):
            encoded += word
        else:
            encoded = check_and_encode(values)
            made._plain = all(map(encoding.is_plain, values.values()))
            if not secret_names.isdisjoint(values):
                made.__class__ = _SecretScope
            break
    made._encoded = encoded
    return made


class _Values(Mapping[str, object]):
    """Read-only, and safe to print."""

    __slots__ = ("_frame", "_values")

    def __init__(self, frame: Frame) -> None:
        self._frame, self._values = frame, frame.values

    def __reduce__(self) -> tuple[Any, ...]:
        return _copy, (self._values, self._frame.quoted_secrets(self._values))

    def __getitem__(self, name: str) -> object:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        text = repr({n: SECRET if n in secret_names else v for n, v in self._values.items()})
        return hide(text, self._frame.secrets())


def _copy(values: dict[str, object], secrets: frozenset[str]) -> _Values:
    return _Values(scope_stack.detached(values, secrets))


@never_compiled
def top_for_reading(reader: str) -> Frame:
    """The top frame, unless a tracer would make a constant of what is read from it."""
    frame = scope_stack.top() or scope_stack.NOTHING
    if (name := tracer()) is not None:
        raise DebugInfoError(
            f"reading {reader!r}: {name} would keep the present value in the graph for all calls; "
            "pass the value to the model as an input, or read it inside a custom operator"
        )
    return frame


@never_compiled
def current() -> Mapping[str, object]:
    """Return the innermost value of each name, as a read-only snapshot.

    It holds secret values too, though its `repr` hides them. To write values, use `export`.

    Examples:
        >>> with debuginfo.scope(epoch=1, step=7), debuginfo.scope(step=8):
        ...     debuginfo.current()
        {'epoch': 1, 'step': 8}
    """
    return _Values(top_for_reading("current()"))


inheritance.watch_forks()
