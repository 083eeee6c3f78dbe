"""The top frame, as torch's threads and C++ see it: in torch's thread-local state (TLS).

All the tasks of a thread share it, and another request's value is worse than none. So in an
event loop that does not refresh it for each task (see `install`), it is left empty.
"""

from typing import Any

from torchkeel.debuginfo._core.frame import Frame
from torchkeel.debuginfo._torch import never_compiled, tls_get, tls_has, tls_remove, tls_set

TLS_KEY = "tk.debuginfo.1"
"""Operators compiled against the header read `(bytes, (bytes, ...) | None, ...)` under it.

Inherited values end that chain with a list instead of None: see `inheritance`.
The third item is the frame. In the step of a loop that entered it, a fourth is what it covers.
"""
refreshed_loops: tuple[type, ...] = ()
"""The kind of event loop that `install` has patched, or nothing."""


def saved() -> Any:
    return tls_get(TLS_KEY) if tls_has(TLS_KEY) else None


def restore(held: object) -> None:
    if held is not None:
        tls_set(TLS_KEY, held)
    elif tls_has(TLS_KEY):
        tls_remove(TLS_KEY)


def show(frame: Frame | None) -> None:
    restore(frame and (*frame.link, frame))


def leads_to(frame: Frame | None) -> bool:
    """Whether the TLS shows this frame, or one entered inside it."""
    held = saved()
    shown = held and held[2]
    while shown is not None and shown is not frame:
        shown = shown.outer
    return shown is frame


@never_compiled
def enter_in_loop(frame: Frame, loop: object) -> None:
    if isinstance(loop, refreshed_loops):
        encoded, below = frame.link
        covered = tls_get(TLS_KEY) if tls_has(TLS_KEY) else None
        tls_set(TLS_KEY, (encoded, below, frame, covered))
    elif tls_has(TLS_KEY):
        tls_remove(TLS_KEY)


@never_compiled
def leave_in_loop(frame: Frame) -> None:
    if not tls_has(TLS_KEY) or (held := tls_get(TLS_KEY)) is None:
        return
    if held[2] is not frame:
        tls_remove(TLS_KEY)
    elif len(held) == 3:
        show(frame.outer)
    elif (covered := held[3]) is None:
        tls_remove(TLS_KEY)
    else:  # Not `outer`: under `Context.run`, that is the frame of another request.
        tls_set(TLS_KEY, covered)


def end_step(before: Any) -> None:
    """Put back what a step found, unless a task left it there in the step that called `install`."""
    restore(before if refreshed_loops and before is not None and len(before) == 3 else None)
