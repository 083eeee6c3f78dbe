"""The fields of entries and frames: slots, or the structs of the extension where that was built.

The extension's entries bring their own `__enter__`, `__exit__` and `_make`.
"""

import importlib
import inspect
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from torchkeel.debuginfo._core.frames import Entry, Frame


def _extension() -> Any:
    if not inspect.isbuiltin(threading.get_ident):  # gevent's tells greenlets apart, and C cannot.
        return None
    try:
        module = importlib.import_module("torchkeel.debuginfo._speedups")
    except ImportError:
        return None
    return module if module.claim() else None


speedups = _extension()


class EntryFields:
    __slots__ = ("_encoded", "_plain", "_values")

    _values: dict[str, object]
    _encoded: bytes
    _plain: bool  # Whether the encoding is fit for the record as it is.

    if TYPE_CHECKING:

        @classmethod
        def _make(cls, values: dict[str, object]) -> Self | None: ...


class FrameFields:
    __slots__ = (
        *("entry", "link", "parent", "depth", "since", "merged"),
        *("owner", "outer", "hidden", "thread", "runner", "valid"),
        *("line", "checksum", "era"),
    )

    entry: "Entry"  # What this frame added.
    link: tuple[bytes, Any]  # Its encoding, and the parent's link.
    parent: "Frame | None"  # Where the other values come from.
    depth: int
    since: float
    merged: dict[str, object] | None  # The cache of `values`.

    owner: object  # Who may leave the frame.
    outer: "Frame | None"  # What the ContextVar held before,
    hidden: object  # and the stash.
    thread: int
    runner: int  # The id of the task, or else of the thread.
    valid: "Callable[[Frame], bool] | None"  # For a frame that an exception may leave behind.

    line: bytes  # The record's cache,
    checksum: int  # with its checksum,
    era: object  # and what says whether it still holds.


if speedups is not None and not TYPE_CHECKING:
    EntryFields, FrameFields = speedups.EntryFields, speedups.FrameFields
