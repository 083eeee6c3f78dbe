"""Exceptions on their way to another worker or thread.

An exception is taken apart and built anew without calling its constructor, whose signature is
unknown. Each `raise` gets a new copy: a stored one would keep the raiser's frames, and the tensors
and RRefs in them, in a cycle through torch's future that the collector cannot see.

torch's RPC turns most remote exceptions into a `RuntimeError`, and programs catch that. So ours are
raised as a subclass of both their own class and `RuntimeError`.
"""

from __future__ import annotations

import functools
import pickle
import traceback
import types
from typing import Any

from torchkeel.rpc._core.clock import log
from torchkeel.rpc._core.pickling import dumps_plainly, loads_plainly
from torchkeel.rpc._errors import RpcError
from torchkeel.rpc._interrupts import Suppress, from_signal_handler

_MAX_TRACEBACK = 200_000
_REMOTE_CLASS = "__remote_class__"
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
# `obj` of an AttributeError is the whole object that lacked the attribute.
_NOT_FIELDS = {(AttributeError, "obj"), (OSError, "characters_written")}


class _Explained(str):
    """An exception's text. It equals the original, and prints with where it was raised."""

    origin = ""

    def __str__(self) -> str:
        return f"{str.__str__(self)}\n\n{self.origin}".lstrip("\n")

    def __repr__(self) -> str:
        return f"{str.__repr__(self)}\n\n{self.origin}"


def _plain(value: Any) -> Any:
    return str.__str__(value) if isinstance(value, _Explained) else value


def _state(error: BaseException) -> dict[str, Any]:
    """Attributes, with those in slots and in C structs, such as `errno`."""
    state = dict(vars(error))
    for kind in type(error).__mro__[:-2]:
        for name, member in vars(kind).items():
            wanted = isinstance(member, _FIELDS) and (kind, name) not in _NOT_FIELDS
            if wanted and not name.startswith("__") and getattr(error, name, None) is not None:
                state[name] = getattr(error, name)
    return state


def _build(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    error = None
    for base in kind.__mro__[:-1]:
        with Suppress(Exception):
            error = base.__new__(kind, *args)
            break
    if error is None:
        raise TypeError(f"cannot make a {kind.__name__}")
    object.__setattr__(error, "args", args)
    for name, value in state.items():
        with Suppress(AttributeError, TypeError):
            object.__setattr__(error, name, list(value) if name == "__notes__" else value)
    return error


@functools.lru_cache(maxsize=256)
def _torch_keeps(kind: Any) -> bool:
    """Whether torch's call raises this class, and no `RuntimeError` in its place."""
    if issubclass(kind, ValueError | TypeError):
        with Suppress(Exception):
            kind("it must be possible to make one from a text")
            return True
    return False


@functools.lru_cache(maxsize=256)
def _also_runtime_error(kind: type[BaseException]) -> type[BaseException]:
    if issubclass(kind, RuntimeError):
        return kind
    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        _REMOTE_CLASS: kind,
        "__reduce_ex__": lambda self, _: (_build_runtime_error, (kind, self.args, _state(self))),
    }
    for bases in ((kind, RuntimeError), (RuntimeError, kind)):  # The second is for `Exception`.
        with Suppress(Exception):
            return type(kind.__name__, bases, members)
    return kind  # It forbids subclasses.


def _build_runtime_error(kind: Any, args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    return _build(_also_runtime_error(kind), args, state)


def as_runtime_error(error: Exception) -> BaseException:
    """A copy that is a `RuntimeError` too, and stays one on other workers."""
    if isinstance(error, StopIteration | StopAsyncIteration):
        return RuntimeError(f"the function raised {error!r}")
    copy: BaseException = _build_runtime_error(type(error), error.args, _state(error))
    return copy.with_traceback(error.__traceback__)


def _class_of(error: BaseException) -> type[BaseException]:
    return vars(type(error)).get(_REMOTE_CLASS, type(error))  # type: ignore[no-any-return]


def _explain(error: BaseException, origin: str) -> None:
    """Put the origin in `str(error)` if its text comes from its arguments, or else in a note."""

    def explained(text: str) -> _Explained:
        result = _Explained(text)
        result.origin = origin
        return result

    args = error.args
    with Suppress(Exception):
        if isinstance(error, OSError) and isinstance(error.strerror, str):
            error.strerror = explained(error.strerror)
        elif isinstance(error, ImportError | SyntaxError) and isinstance(error.msg, str):
            error.msg = explained(error.msg)
        elif not args or isinstance(args[-1], str):
            error.args = (*args[:-1], explained(args[-1] if args else ""))
        if origin in str(error):
            return
    object.__setattr__(error, "args", args)
    vars(error).setdefault("__notes__", []).append(origin)


def _told(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error))


def _portable(value: object) -> bytes:
    try:
        return dumps_plainly(value)
    except Exception:
        return dumps_plainly(f"<a {type(value).__name__} that could not be pickled>")


def _load(data: bytes) -> Any:
    try:
        return loads_plainly(data)
    except Exception as error:
        if from_signal_handler(error):
            raise
        return f"<a value that could not be unpickled: {error}>"


class _Seen:
    text = ""


class _Unseen(_Seen):
    def __del__(self) -> None:
        log.warning("%s", self.text)


class Failure:
    """An exception to raise later, any number of times."""

    __slots__ = ("_error", "_warning", "origin")

    def __init__(self, error: BaseException, origin: str = "") -> None:
        self._error = error
        self._warning: _Seen | None = None
        self.origin = origin

    def warn_if_unseen(self, work: str) -> None:
        """Log it as the failure of this work, should nobody ever look at the error."""
        self.mark_seen()
        warning = _Unseen()
        warning.text = f"{work} failed, and nobody looked: {self.origin or self._error}"
        self._warning = warning

    def mark_seen(self) -> None:
        if self._warning is not None:
            self._warning.__class__ = _Seen  # Even an idle `__del__` could swallow a Ctrl-C.

    @classmethod
    def caught(cls, error: BaseException, place: str) -> Failure:
        """Keep an exception that was just caught, with its traceback as text."""
        text = "".join(traceback.format_exception(error)).rstrip()
        if len(text) > _MAX_TRACEBACK:
            text = f"{text[: _MAX_TRACEBACK // 2]}\n[...]\n{text[-_MAX_TRACEBACK // 2 :]}"
        origin = f"raised {place}:\n{text}"
        if not isinstance(error, Exception):  # Another thread's SystemExit must not end this one.
            return cls(RpcError(f"the function raised {error!r}"), origin)
        if isinstance(error, StopIteration | StopAsyncIteration):  # It would end the caller's loop.
            return cls(as_runtime_error(error), origin)
        # The traceback holds what earlier workers added, so the rest need not.
        state = {name: _plain(value) for name, value in _state(error).items()}
        notes = [note for note in state.pop("__notes__", ()) if not note.startswith("raised ")]
        if notes:
            state["__notes__"] = notes
        try:
            return cls(_build(type(error), tuple(map(_plain, error.args)), state), origin)
        except TypeError:
            return cls(RpcError(repr(error)), origin)

    def error(self, *, exact: bool = False) -> BaseException:
        """A new copy. With `exact` it is of its own class alone, as from torch's `to_here()`."""
        self.mark_seen()
        source = self._error
        kind: Any = _class_of(source)
        if _REMOTE_CLASS in vars(type(source)) or (
            self.origin and not (exact or _torch_keeps(kind))
        ):
            kind = _also_runtime_error(kind)
        error: BaseException = _build(kind, source.args, _state(source))
        if self.origin:
            _explain(error, self.origin)
        return error

    def is_like(self, error: BaseException) -> bool:
        """Whether `error` is one of this failure's copies."""
        ours = self._error
        same = (a is b or isinstance(b, _Explained) for a, b in zip(ours.args, error.args))  # noqa: B905
        return _class_of(error) is _class_of(ours) and all(same) and self.origin in _told(error)

    @staticmethod
    def came_from_afar(error: BaseException) -> bool:
        return "raised on worker " in _told(error)

    def throw(self, _: object = None) -> None:
        raise self.error()

    def pack(self) -> bytes:
        """Piece by piece, so that one attribute that cannot travel does not lose the rest."""
        self.mark_seen()
        error, kind = self._error, _class_of(self._error)
        state = {name: _portable(value) for name, value in _state(error).items()}
        kinds = [_portable(base) for base in kind.__mro__ if issubclass(base, Exception)]
        args = [_portable(arg) for arg in error.args]
        return pickle.dumps((kinds, kind is not type(error), args, state, self.origin))

    @classmethod
    def unpack(cls, data: bytes | memoryview) -> Failure:
        """If this worker lacks the exception's class, the nearest base that it has stands in."""
        kinds, is_both, packed, state, origin = pickle.loads(data)
        kind = next(kind for kind in map(_load, kinds) if isinstance(kind, type))
        if kind is Exception and len(kinds) > 1:
            kind = RpcError
        kind = _also_runtime_error(kind) if is_both else kind
        args = tuple(map(_load, packed))
        try:
            return cls(_build(kind, args, {k: _load(v) for k, v in state.items()}), origin)
        except TypeError:
            return cls(RpcError(*args), origin)
