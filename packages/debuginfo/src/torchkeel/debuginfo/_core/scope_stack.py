"""The stack of scopes, and the two places that hold it.

Neither reaches everywhere. A ContextVar follows asyncio tasks, but not torch's own threads, and C++
cannot read it without the GIL. torch's thread-local state (TLS) reaches both, but is shared by all
the tasks of a thread. So frames in a ContextVar are the truth, and the TLS holds a copy of the top
one. Python reads that only where the ContextVar is empty and another thread wrote it.

Between the phases of a training step the processor's caches are cold, and entering and leaving cost
what they touch: each call, and each new object. So they do only what a crash or C++ could not wait
for, and the values of nested scopes are merged when somebody reads them.
"""

import asyncio
import sys
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from threading import get_ident
from time import time
from types import FrameType, TracebackType
from typing import Any, TypeVar

from torchkeel.debuginfo import _torch
from torchkeel.debuginfo._core import closing, observers, switching, torch_tls
from torchkeel.debuginfo._core import values as encoding
from torchkeel.debuginfo._core.frame import NOBODY, Entry, Frame
from torchkeel.debuginfo._core.notes import add_note
from torchkeel.debuginfo._core.torch_tls import TLS_KEY
from torchkeel.debuginfo._torch import (
    backward_id,
    never_compiled,
    tls_get,
    tls_has,
    tls_remove,
    tls_set,
)

F = TypeVar("F", bound=Frame)
_DEEP = 64
_IN_A_LOOP = False
"""In place of what a frame hides, where other tasks may run before it is left."""
_running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
_current_task = asyncio.current_task


_top: ContextVar[Frame | None] = ContextVar("torchkeel.debuginfo", default=None)
_get = _top.get
_new_context = Context().copy
_follow_switches = switching.follower(_top)
_modules = sys.modules
entered_last: Callable[[], Frame | None] = _get
"""The top of this context's own stack, never a borrowed frame."""


@never_compiled
def _set_in_3_11(frame: Frame | None) -> None:
    """It collects garbage inside `set`, where a finalizer's scope would free the map in use."""
    _new_context()  # Freed at once, for the next line to reuse without collecting.
    _keeps_the_map = copy_context()
    _top.set(frame)


_set: Callable[[Frame | None], object] = _top.set
if sys.version_info < (3, 12):
    _set = _set_in_3_11


@never_compiled
def top() -> Frame | None:
    """The frame whose values are visible here."""
    frame = _get()
    if frame is not None and frame.valid is not None:
        frame = _first_valid(frame)
    return borrowed() if frame is None else frame


def _first_valid(frame: Frame | None) -> Frame | None:
    while frame is not None and frame.valid is not None and not frame.valid(frame):
        frame = frame.outer
    return frame


def borrowed() -> Frame | None:
    """On one of torch's threads, the frame of the thread that it works for."""
    frame: Frame | None = None
    if backward_id() != -1 and (context := _torch.context_of_backward()) is not None:
        frame = context.get(_top)  # Right even where a loop keeps the TLS empty.
    if frame is None and tls_has(TLS_KEY) and (shown := tls_get(TLS_KEY)):
        frame = shown[2]
    return frame if frame is not None and frame.thread != get_ident() else None


@never_compiled
def exit_block(
    owner: object,
    kind: type[BaseException] | None,
    error: BaseException | None,
    traceback: TracebackType | None,
) -> None:
    """End a `with` block. Leaving the top frame needs no more stack than entering it did."""
    frame = _get()
    if frame is None or frame.owner is not owner:
        if not _is_closed_elsewhere(owner, error):
            _leave_block(owner, error, sys._getframe(1))
        return
    if error is not None:
        if kind is GeneratorExit and _is_closed_elsewhere(owner, error):
            return
        try:  # noqa: SIM105 - `suppress` needs room on the stack too
            _add_note(error, frame)
        except RecursionError:  # Leave all the same: an outer scope has room for the note.
            pass
    _set(frame.outer)
    hidden = frame.hidden
    if hidden is _IN_A_LOOP:
        _withdraw(frame)
        return
    if frame.thread != get_ident():  # A generator that moved, with its context, between threads.
        torch_tls.restore(None)
    elif hidden is None:
        # Freeing an object in the TLS when its thread ends needs the GIL, and can deadlock.
        tls_remove(TLS_KEY)
    else:
        tls_set(TLS_KEY, hidden)
    if (left := observers.left) is not None:
        left(frame)
    frame.runner = NOBODY
    if frame.on_exit is not None:
        frame.on_exit()


@never_compiled
def enter(
    entry: Entry, owner: object = None, parent: Frame | None = None, sync: bool = False
) -> None:
    """Put the values on top of the present ones, or on top of `parent` in their place.

    `sync` promises that no other task can run before the frame is left.
    """
    frame = Frame()
    frame.thread = frame.runner = thread = get_ident()
    outer = _get()
    if outer is not None and outer.valid is not None:
        outer = _first_valid(outer)

    loop = _running_loop()
    if ("greenlet" in _modules or "trio" in _modules) and loop is None:
        _follow_switches()
    if loop is not None:
        frame.hidden = torch_tls.saved() if sync else _IN_A_LOOP
        if (task := _current_task(loop)) is not None:
            frame.runner = id(task)
    elif outer is not None and outer.runner == thread:
        try:
            frame.hidden = tls_get(TLS_KEY)
        except RuntimeError:  # There nearly always is one here, so do not ask first.
            frame.hidden = None
    else:
        frame.hidden = tls_get(TLS_KEY) if tls_has(TLS_KEY) else None

    if parent is None:
        parent = outer
        if outer is None and (frame.hidden is not None or backward_id() != -1):
            parent = borrowed()
    if parent is None:
        frame.depth, below = 0, None
    else:
        if parent.depth >= _DEEP:
            parent, outer = _shortened(parent, outer, frame.runner)
        frame.depth, below = parent.depth + 1, parent.link
    frame.entry = entry
    frame.link = (entry._encoded, below)
    frame.parent = parent
    frame.since = time()
    frame.owner = entry if owner is None else owner
    frame.outer = outer
    frame.merged = frame.valid = frame.on_exit = frame.line = None

    try:
        _set(frame)
        if loop is None or sync:
            tls_set(TLS_KEY, (entry._encoded, below, frame))
        else:
            torch_tls.enter_in_loop(frame, loop)
        if (entered := observers.entered) is not None:
            entered(frame)
    except BaseException:  # Ctrl-C, or the end of the stack. No `with` will leave the frame.
        _set(outer)
        _withdraw(frame)
        raise


def _withdraw(frame: Frame) -> None:
    """The rest of leaving, for a frame in an event loop or one whose entry failed."""
    if frame.hidden is _IN_A_LOOP:
        torch_tls.leave_in_loop(frame)
    else:
        torch_tls.restore(frame.hidden)
    if (left := observers.left) is not None:
        left(frame)
    frame.runner = NOBODY
    if frame.on_exit is not None:
        frame.on_exit()


def detached(
    own: dict[str, object],
    quoted: frozenset[str] = frozenset(),
    kind: type[F] = Frame,  # type: ignore[assignment]
) -> F:
    """A frame that nobody has entered, to be the parent of others."""
    frame, entry = kind(), Entry()
    entry._values, entry._quoted, entry._encoded = own, quoted, encoding.encode(own)
    entry._plain = not (own or quoted)
    frame.entry, frame.merged, frame.link = entry, own, (entry._encoded, None)
    frame.depth, frame.since = 0, time()
    frame.parent = frame.owner = frame.outer = frame.hidden = None
    frame.valid = frame.on_exit = frame.line = None
    frame.thread = frame.runner = NOBODY
    return frame


def replace_all(root: Frame | None) -> None:
    """In a forked child that will never leave its parent's scopes. No observer is told."""
    _never_left.append(_get())  # Their values' finalizers are the parent's business.
    _set(root)
    torch_tls.show(root)


_never_left: list[Frame | None] = []
NOTHING: Frame = detached({})
_NO_VALUES = detached({}, kind=Frame).entry


def _leave_block(owner: object, error: BaseException | None, caller: FrameType) -> None:
    # Any scopes above those of a block that was suspended are its caller's, who is still in them.
    suspended = isinstance(error, GeneratorExit) or closing.is_generator(caller)
    callers = above(owner) if suspended else None
    leave(owner, error)
    enter_again(callers or [])


def _is_closed_elsewhere(owner: object, error: BaseException | None) -> bool:
    """The collector closes an abandoned task in any other, which may have inherited its frame."""
    if not isinstance(error, GeneratorExit):
        return False
    frame = _get()
    while frame is not None and frame.owner is not owner:
        frame = frame.outer
    if frame is None or not closing.began_at_an_await(error):
        return False
    # If both tasks are in one scope object, even the running task's own frame has that owner.
    return frame.runner != runner() or (closing.is_at_its_with(error) and closing.is_abandoned())


def runner() -> int:
    """The id of the running task, or else of the thread."""
    task = None if (loop := _running_loop()) is None else _current_task(loop)
    return get_ident() if task is None else id(task)


def _shortened(parent: Frame, outer: Frame | None, runner: int) -> tuple[Frame, Frame | None]:
    """Work that hands itself on for ever must not keep all its ancestors alive."""
    if parent is outer and outer.runner == runner and parent.depth < 2 * _DEEP:
        return parent, outer  # It is still open here, so wait for the next hand-over.
    frames = list(parent.ancestry())
    root = frames.pop() if frames[-1].expires else None
    own = {name: value for frame in reversed(frames) for name, value in frame.own.items()}
    flat: Frame = detached(own, parent.quoted_secrets(own))
    if root is not None:
        flat.parent, flat.link, flat.merged = root, (flat.link[0], root.link), None
    # The more there was to copy, the later the next copy, so that nesting costs linear time.
    flat.since, flat.depth = parent.since, -len(own)
    return flat, flat if outer is not None and outer.runner != runner else outer


def adopt(owner: object, frame: Frame | None, sync: bool = True) -> None:
    """Make `frame`'s values, and only those, visible until `leave(owner)`."""
    if frame is not None and frame.entry is _NO_VALUES:
        frame = frame.parent
    enter(_NO_VALUES, owner, frame or NOTHING, sync)


def keep_top_while(valid: Callable[[Frame], bool]) -> None:
    """For a frame, just entered, that an exception may leave behind."""
    if (frame := _get()) is not None:
        frame.valid = valid


@never_compiled
def leave(owner: object, error: BaseException | None = None) -> None:
    """Leave the owner's innermost frame, and any that were left open above it."""
    if type(error) is GeneratorExit and _is_closed_elsewhere(owner, error):
        return
    frame = _get()
    if error is not None and frame is not None:
        _add_note(error, frame)
    if frame is not None and frame.owner is owner:
        exit_block(owner, None, None, None)
        if frame.entry is _NO_VALUES:  # Work that inherited it must not keep what it covered.
            frame.outer = frame.hidden = None
    elif (inner := above(owner)) is not None:
        for frame in inner:
            exit_block(frame.owner, None, None, None)
        leave(owner)


def above(owner: object) -> list[Frame] | None:
    """The frames above the owner's, innermost first. None if it has no frame in this context."""
    inner = []
    frame = _get()
    while frame is not None and frame.owner is not owner:
        inner.append(frame)
        frame = frame.outer
    return None if frame is None else inner


def beneath(frame: Frame) -> Frame | None:
    """What the frame's runner is in once it has left it.

    Under a callback or `Context.run` that is not `outer`, which came with the context.
    """
    if (outer := frame.outer) is not None and outer.runner == frame.runner:
        return outer
    hidden: Any = frame.hidden
    for found in (hidden[2] if hidden else None, outer):
        while found is not None and found.runner != frame.runner:
            found = found.outer
        if found is not None:
            return found
    return None


def enter_again(inner: list[Frame]) -> None:
    """Put frames that `above` returned, and that have been left, on the present values."""
    for frame in reversed(inner):
        enter(frame.entry, frame.owner)


@never_compiled
def _add_note(error: BaseException, frame: Frame) -> None:
    if (note := add_note(error, frame)) is not None:
        for observer in observers.present:
            observer.unwound(frame, note)


def in_context(context: Context) -> Frame | None:
    return context.get(_top)
