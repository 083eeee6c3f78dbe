"""Typed keys, and a stack discipline for hooks."""

import contextlib
import sys
import types
import typing
from typing import Any, Generic, TypeVar, overload

from torch.compiler import is_dynamo_compiling

from torchkeel.debuginfo._core import closing, observers, scope_stack, torch_tls
from torchkeel.debuginfo._core import values as encoding
from torchkeel.debuginfo._core.frame import Frame
from torchkeel.debuginfo._core.inference import InferenceContext
from torchkeel.debuginfo._core.scopes import Scope, scope, top_for_reading
from torchkeel.debuginfo._core.secrets import secret_names
from torchkeel.debuginfo._errors import BadInputError, NoValueError, WrongTypeError
from torchkeel.debuginfo._torch import backward_id, never_compiled

T = TypeVar("T")
D = TypeVar("D")
_NO_DEFAULT: Any = object()
_PUSHED, _PUSHED_BY_THE_ABANDONED = object(), object()
_types: dict[str, object] = {}


class Key(Generic[T]):
    """A name whose values have a type. Declaring one changes nothing until it is used.

    Keys of one name are the same key, so two libraries can share one without importing each other.
    Declaring that name again with another type is an error.

    Code can read the values of a secret key, in every process that they reach. They show as
    `<secret>` in records, logs, notes, traces and spans, even inside other values. A name that has
    been declared secret stays secret.

    Examples:
        >>> TENANT = debuginfo.Key("tenant", str)
        >>> with TENANT.scope("acme"):
        ...     TENANT.get()
        'acme'
        >>> TENANT.get("nobody")
        'nobody'
    """

    __slots__ = ("_name", "_type")

    def __init__(self, name: str, type: type[T], *, secret: bool = False) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise BadInputError(f"Key: the name should be printable text, found {name!r}")
        classes = _classes(name, type)
        if (first := _types.setdefault(name, type)) != type:
            raise WrongTypeError(
                f"key {name!r}: it is declared as {_spell(first)}, found a second declaration as "
                f"{_spell(type)}; use that type, or another name"
            )
        encoding.declare(name, classes)
        if secret:
            observers.make_secret(name)
        self._name, self._type = name, type

    @property
    def name(self) -> str:
        """The name under which `scope`, `current` and C++ know the value."""
        return self._name

    @property
    def secret(self) -> bool:
        """Whether its values are kept out of all that is written."""
        return self._name in secret_names

    @overload
    def get(self) -> T: ...
    @overload
    def get(self, default: D) -> T | D: ...
    @never_compiled
    def get(self, default: Any = _NO_DEFAULT) -> Any:
        """Return the innermost value, or else the default. Without either, raise `LookupError`.

        Under `torch.export` or another tracer it raises, as the value would become a constant.
        """
        value = top_for_reading(self._name).values.get(self._name, _NO_DEFAULT)
        if value is not _NO_DEFAULT:
            # It may come from another process, or from before the key was declared.
            encoding.check(self._name, value)
            return value
        if default is _NO_DEFAULT:
            raise NoValueError(
                f"key {self._name!r}: expected a value, found none here; open a scope, pass a "
                "default, or carry the values to this thread with bind() or install()"
            )
        return default

    @never_compiled
    def scope(self, value: T) -> Scope:
        """Give the key a value, in a `with` block or a decorated function."""
        return scope(**{self._name: value})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and other._name == self._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        return f"Key({self._name!r}, {_spell(self._type)}{', secret=True' * self.secret})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _declare, (self._name, self._type, self.secret)


def _declare(name: str, kind: type[T], secret: bool) -> Key[T]:
    return Key(name, kind, secret=secret)


def _spell(kind: object) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind)


def _classes(name: str, kind: Any) -> Any:
    """What `isinstance` can check of a type: `list` of `list[int]`, each side of a union."""
    origin = typing.get_origin(kind)
    if origin in (typing.Union, types.UnionType):
        return tuple(_classes(name, member) for member in typing.get_args(kind))
    found = object if kind is Any else origin or kind
    with contextlib.suppress(TypeError):
        if isinstance(found, type):
            isinstance(None, found)  # A TypedDict or a plain Protocol refuses this.
            return found
    raise WrongTypeError(
        f"key {name!r}: the type should be a class that isinstance() accepts, found {kind!r}"
    )


INFERENCE_CONTEXT: Key[InferenceContext] = Key("inference_context", InferenceContext)
"""The request that is being served. The C++ header has a typed reader for it."""


@never_compiled
def push(key: Key[T], value: T) -> None:
    """Give a key a value until `pop`, for pairs of hooks that cannot share a `with` block.

    A scope that ends also ends what was pushed inside it.

    Examples:
        >>> LAYER = debuginfo.Key("layer", int)
        >>> debuginfo.push(LAYER, 3)
        >>> LAYER.get()
        3
        >>> debuginfo.pop(LAYER)
        3
    """
    if is_dynamo_compiling():
        return
    _require_key("push", key)
    lender = scope_stack.borrowed()
    key.scope(value)._enter(_pusher())
    outer = typing.cast(Frame, scope_stack.entered_last()).outer
    if backward_id() != -1 and (outer is None or outer.valid is not None):
        # A device thread lives on. If this backward fails before the pop, the next must not see it.
        scope_stack.keep_top_while(
            lambda top: scope_stack.borrowed() is lender or torch_tls.leads_to(top)
        )


@never_compiled
def peek(key: Key[T]) -> T:
    """Return the key's value if it was the last to be given one, or else raise `LookupError`.

    Examples:
        >>> LAYER = debuginfo.Key("layer", int)
        >>> with LAYER.scope(3):
        ...     debuginfo.peek(LAYER)
        3
    """
    return _value_on_top("peek", key, top_for_reading("peek"))


@never_compiled
def pop(key: Key[T]) -> T:
    """Undo the last `push` and return its value. Raise `LookupError` if it was of another key.

    Inside code that `torch.compile` traces, `push` and `pop` do nothing, and `pop` returns None.
    So does `pop` in the `finally` of an abandoned task, which Python runs in the middle of other
    work.

    Examples:
        >>> LAYER = debuginfo.Key("layer", int)
        >>> debuginfo.push(LAYER, 3)
        >>> debuginfo.pop(LAYER), LAYER.get(None)
        (3, None)
    """
    if is_dynamo_compiling():
        return None  # type: ignore[return-value]
    frame, pusher = scope_stack.entered_last(), _pusher()
    if pusher is not _PUSHED and (frame is None or frame.owner is not pusher):
        return None  # type: ignore[return-value]  # Its value went with its own context.
    value = _value_on_top("pop", key, frame)
    if frame is None or frame.owner is not pusher:
        raise NoValueError(
            f"pop({key.name!r}): expected a pushed value, found one from a scope; leave the scope"
        )
    scope_stack.leave(pusher)
    return value


def _pusher() -> object:
    """An abandoned task's `finally` runs in the context of another, and must not pop its values."""
    error = sys.exception()
    if type(error) is GeneratorExit and closing.began_at_an_await(error) and closing.is_abandoned():
        return _PUSHED_BY_THE_ABANDONED
    return _PUSHED


def _value_on_top(action: str, key: Key[T], frame: Frame | None) -> T:
    _require_key(action, key)
    while frame is not None and not frame.own:
        frame = frame.parent
    if frame is None or key.name not in frame.own:
        found = ", ".join(map(repr, frame.own)) if frame else "nothing"
        raise NoValueError(
            f"{action}({key.name!r}): expected that key on top, found {found}; "
            "pop in the reverse order of pushing"
        )
    return typing.cast(T, frame.own[key.name])


def _require_key(action: str, key: object) -> None:
    if not isinstance(key, Key):
        raise WrongTypeError(
            f"{action}: expected a Key, found {type(key).__name__}; pass a Key(name, type)"
        )
