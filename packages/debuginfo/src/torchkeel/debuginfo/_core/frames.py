"""The stack of values, and the two carriers that hold it.

No one carrier reaches everywhere. A ContextVar follows asyncio tasks, but not torch's own threads,
and C++ cannot read it without the GIL. torch's thread-local stash reaches both, but is shared by
all the tasks of a thread. So frames in a ContextVar are the truth, and the stash mirrors the top
one. Python reads the stash only where the ContextVar is empty and another thread wrote it.

Another request's value is worse than none: in an event loop that does not refresh the mirror for
each task (see `install`), the mirror is left empty.
"""

import asyncio
import contextlib
import inspect
import sys
from collections.abc import Callable
from contextvars import Context, ContextVar
from threading import get_ident
from time import time
from types import FrameType, TracebackType
from typing import Any, Protocol

from torchkeel.debuginfo import _torch
from torchkeel.debuginfo._core import values as encoding
from torchkeel.debuginfo._text import pairs, without_markup
from torchkeel.debuginfo._torch import backward_id, get_stashed, has_stashed, never_compiled, stash

STASH_KEY = "tk.debuginfo.1"
"""Operators compiled against the header read `(bytes, (bytes, ...) | None, ...)` under it."""
NOTE_PREFIX = "debuginfo: "
_DEEP = 64
_running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop


class Frame:
    """One entry of a scope. Its values never change."""

    __slots__ = (
        *("values", "own", "plain", "link", "parent", "depth", "since"),
        *("owner", "outer", "hidden", "thread", "runner", "sync", "valid"),
        *("line", "block", "secrets", "__weakref__"),
    )

    values: dict[str, object]  # All that is visible here.
    own: dict[str, object]  # What this frame added,
    plain: bool  # and whether its encoding is fit for the record as it is.
    link: tuple[bytes, Any]  # That encoding, and the parent's link.
    parent: "Frame | None"  # Where the other values come from.
    depth: int
    since: float

    owner: object  # Who may leave the frame.
    outer: "Frame | None"  # What the ContextVar held before,
    hidden: object  # and the stash.
    thread: int
    runner: int  # The id of the task, or else of the thread.
    sync: bool  # No other task can run before the frame is left.
    valid: Callable[[], bool] | None  # For a frame that an exception may leave behind.

    line: bytes  # The record's cache:
    block: bytes  # the same with its checksum,
    secrets: int  # made while so many names were secret.


class Observer(Protocol):
    def entered(self, frame: Frame) -> None: ...
    def left(self, frame: Frame) -> None: ...
    def unwound(self, frame: Frame, note: str) -> None: ...
    def secrets_grew(self) -> None: ...


_top: ContextVar[Frame | None] = ContextVar("torchkeel.debuginfo", default=None)
_get, _set = _top.get, _top.set
entered_last: Callable[[], Frame | None] = _get
"""The top of this context's own stack, never a borrowed frame."""
observers: tuple[Observer, ...] = ()
loops_refresh = False


def observe(observer: Observer) -> None:
    global observers
    observers += (observer,)


def ignore(observer: Observer) -> None:
    global observers
    observers = tuple(o for o in observers if o is not observer)


def make_secret(name: str) -> None:
    if name not in encoding.secret_names:
        encoding.secret_names.add(name)
        for observer in observers:
            observer.secrets_grew()


@never_compiled
def top() -> Frame | None:
    """The frame whose values are visible here."""
    frame = _get()
    if frame is not None and frame.valid is not None:
        frame = _first_valid(frame)
    return borrowed() if frame is None else frame


def _first_valid(frame: Frame | None) -> Frame | None:
    while frame is not None and frame.valid is not None and not frame.valid():
        frame = frame.outer
    return frame


def borrowed() -> Frame | None:
    """On one of torch's threads, the frame of the thread that it works for."""
    frame: Frame | None = None
    if backward_id() != -1 and (context := _torch.context_of_backward()) is not None:
        frame = context.get(_top)  # Right even where a loop keeps the mirror empty.
    if frame is None and has_stashed(STASH_KEY) and (mirror := get_stashed(STASH_KEY)):
        frame = mirror[2]
    return frame if frame is not None and frame.thread != get_ident() else None


def detached(own: dict[str, object]) -> Frame:
    """A frame that nobody has entered, to be the parent of others."""
    frame = Frame()
    frame.values = frame.own = own
    frame.plain, frame.parent, frame.depth = False, None, 0
    frame.link = (encoding.encode(own), None)
    frame.since = time()
    frame.owner = frame.outer = frame.hidden = frame.valid = None
    frame.thread = frame.runner = frame.secrets = -1
    frame.sync = False
    return frame


NOTHING = detached({})
NO_VALUES: dict[str, object] = {}


@never_compiled
def enter(
    owner: object,
    own: dict[str, object],
    encoded: bytes,
    plain: bool,
    parent: Frame | None = None,
    sync: bool = False,
) -> Frame:
    """Put `own` on top of the present values, or on top of `parent` in their place."""
    outer = _get()
    if outer is not None and outer.valid is not None:
        outer = _first_valid(outer)
    if parent is None:
        parent = outer or borrowed()

    frame = Frame()
    frame.thread = frame.runner = get_ident()
    loop = _running_loop()
    if loop is not None and (task := asyncio.current_task(loop)) is not None:
        frame.runner = id(task)
    if parent is None:
        frame.values = own
        frame.depth = 0
        below = None
    else:
        if parent.depth >= _DEEP:
            parent, outer = _shortened(parent, outer, frame.runner)
        frame.values = parent.values | own
        frame.depth = parent.depth + 1
        below = parent.link
    frame.link = (encoded, below)
    frame.own = own
    frame.plain = plain
    frame.parent = parent
    frame.since = time()
    frame.owner = owner
    frame.outer = outer
    frame.valid = None
    frame.secrets = -1

    _set(frame)
    if loop is None or sync:
        frame.sync = True
        frame.hidden = get_stashed(STASH_KEY) if has_stashed(STASH_KEY) else None
        stash(STASH_KEY, (encoded, below, frame))
    else:
        frame.sync, frame.hidden = False, None
        mirror(frame if _refreshes(loop) else None)
    for observer in observers:
        observer.entered(frame)
    return frame


class Entry:
    """Values, checked and encoded, that a `with` enters and leaves.

    These two methods are the hot path. They spell out `enter` and `leave_top` for the usual case,
    a scope inside another of its thread with no event loop, and hand all others over.
    """

    __slots__ = ("_encoded", "_plain", "_values")

    _values: dict[str, object]
    _encoded: bytes
    _plain: bool

    @never_compiled
    def __enter__(self) -> None:
        outer, thread = _get(), get_ident()
        if (
            outer is None
            or outer.runner != thread
            or outer.valid is not None
            or outer.depth >= _DEEP
            or _running_loop() is not None
        ):
            enter(self, self._values, self._encoded, self._plain)
            return
        frame = Frame()
        try:
            frame.hidden = get_stashed(STASH_KEY)
        except RuntimeError:  # There nearly always is a mirror here, so do not ask first.
            frame.hidden = None
        frame.thread = frame.runner = thread
        frame.parent = frame.outer = outer
        frame.values = outer.values | self._values
        frame.own = self._values
        frame.plain = self._plain
        frame.link = (self._encoded, outer.link)
        frame.depth = outer.depth + 1
        frame.since = time()
        frame.owner = self
        frame.valid = None
        frame.sync = True
        frame.secrets = -1
        _set(frame)
        stash(STASH_KEY, (self._encoded, outer.link, frame))
        if observers:
            for observer in observers:
                observer.entered(frame)

    @never_compiled
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        frame = _get()
        if frame is None or frame.owner is not self or error is not None:
            _leave_block(self, error, sys._getframe(1))
        elif frame.hidden is None or frame.thread != get_ident():
            leave_top(frame)
        else:
            _set(frame.outer)
            stash(STASH_KEY, frame.hidden)
            if observers:
                for observer in observers:
                    observer.left(frame)


def _leave_block(owner: object, error: BaseException | None, caller: FrameType) -> None:
    # Any scopes above a generator's are those of its caller, which is still in them.
    callers = above(owner) if _is_generator(caller) else None
    leave(owner, error)
    enter_again(callers or [])


def _is_generator(caller: FrameType) -> bool:
    """Whether it is a generator that others resume, and not one under `@contextmanager`."""
    if not caller.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        return False
    return caller.f_back is None or caller.f_back.f_globals is not vars(contextlib)


def _shortened(parent: Frame, outer: Frame | None, runner: int) -> tuple[Frame, Frame | None]:
    """Work that hands itself on for ever must not keep all its ancestors alive."""
    if parent is outer and outer.runner == runner and parent.depth < 2 * _DEEP:
        return parent, outer  # It is still open here, so wait for the next hand-over.
    flat = detached(parent.values)
    flat.since = parent.since
    return flat, flat if outer is not None and outer.runner != runner else outer


def adopt(owner: object, frame: Frame | None, sync: bool = True) -> Frame:
    """Make `frame`'s values, and only those, visible until `leave(owner)`."""
    if frame is not None and frame.own is NO_VALUES:
        frame = frame.parent
    return enter(owner, NO_VALUES, b"", True, frame or NOTHING, sync)


@never_compiled
def leave(owner: object, error: BaseException | None = None) -> None:
    """Leave the owner's innermost frame, and any that were left open above it."""
    frame = _get()
    if error is not None and frame is not None:
        _add_note(error, frame)
    if frame is not None and frame.owner is owner:
        leave_top(frame)
    elif (inner := above(owner)) is not None:
        for frame in inner:
            leave_top(frame)
        leave(owner)


def leave_top(frame: Frame) -> None:
    _set(frame.outer)
    if not frame.sync:
        mirror(frame.outer if _refreshes(_running_loop()) else None)
    elif frame.thread != get_ident():  # A generator that moved, with its context, between threads.
        restore_mirror(None)
    elif frame.hidden is None:
        # Freeing a stashed object when its thread ends needs the GIL, and can deadlock.
        _torch.unstash(STASH_KEY)
    else:
        stash(STASH_KEY, frame.hidden)
    for observer in observers:
        observer.left(frame)


def above(owner: object) -> list[Frame] | None:
    """The frames above the owner's, innermost first. None if it has no frame in this context."""
    inner = []
    frame = _get()
    while frame is not None and frame.owner is not owner:
        inner.append(frame)
        frame = frame.outer
    return None if frame is None else inner


def enter_again(inner: list[Frame]) -> None:
    """Put frames that `above` returned, and that have been left, on the present values."""
    for frame in reversed(inner):
        enter(frame.owner, frame.own, frame.link[0], frame.plain)


def _add_note(error: BaseException, frame: Frame) -> None:
    if isinstance(error, StopIteration | StopAsyncIteration) or not frame.values:
        return
    if not isinstance(error, Exception | KeyboardInterrupt | SystemExit) or note_of(error):
        return
    note = NOTE_PREFIX + without_markup(pairs(encoding.shown(frame.values)))
    try:
        error.add_note(note)
    except (AttributeError, TypeError):  # It is frozen.
        return
    for observer in observers:
        observer.unwound(frame, note)


def note_of(error: BaseException) -> str | None:
    notes = getattr(error, "__notes__", None)
    for note in notes if isinstance(notes, list) else ():
        if isinstance(note, str) and note.startswith(NOTE_PREFIX):
            return note
    return None


def _refreshes(loop: asyncio.AbstractEventLoop | None) -> bool:
    return loops_refresh and isinstance(loop, asyncio.BaseEventLoop)


def in_context(context: Context) -> Frame | None:
    return context.get(_top)


def saved_mirror() -> object:
    return get_stashed(STASH_KEY) if has_stashed(STASH_KEY) else None


def is_mirrored(frame: Frame | None) -> bool:
    """Whether the mirror shows this frame, or one entered inside it."""
    saved: Any = saved_mirror()
    shown = saved and saved[2]
    while shown is not None and shown is not frame:
        shown = shown.outer
    return shown is frame


def restore_mirror(saved: object) -> None:
    if saved is not None:
        stash(STASH_KEY, saved)
    elif has_stashed(STASH_KEY):
        _torch.unstash(STASH_KEY)


def mirror(frame: Frame | None) -> None:
    restore_mirror(frame and (*frame.link, frame))
