"""The records that the scope stack is made of."""

from collections.abc import Callable
from typing import Any

from torchkeel.debuginfo._torch import never_compiled

NOBODY = -1
"""The runner of a frame that is not open, so that who inherits it does not take it for its own."""


class Entry:
    """The values of one scope, checked and encoded."""

    __slots__ = ("_encoded", "_plain", "_values")

    _values: dict[str, object]
    _encoded: bytes
    _plain: bool  # Whether the encoding is fit for the record as it is.


class Frame:
    """One entry of a scope. Its values never change."""

    __slots__ = (
        *("entry", "link", "parent", "depth", "since", "merged"),
        *("owner", "outer", "hidden", "thread", "runner", "valid"),
        *("line", "checksum", "secrets_version"),
    )

    entry: Entry  # What this frame added.
    link: tuple[bytes, Any]  # Its encoding, and the parent's link.
    parent: "Frame | None"  # Where the other values come from.
    depth: int
    since: float
    merged: dict[str, object] | None  # The cache of `values`.

    owner: object  # Who may leave the frame.
    outer: "Frame | None"  # What the ContextVar held before,
    hidden: object  # and torch's thread-local state.
    thread: int
    runner: int  # The id of the task, or else of the thread.
    valid: "Callable[[Frame], bool] | None"  # For a frame that an exception may leave behind.

    line: bytes  # The record's cache,
    checksum: int  # with its checksum,
    secrets_version: object  # and what says whether it still holds.

    @property
    def own(self) -> dict[str, object]:
        """The values that this frame added."""
        return self.entry._values

    @property
    @never_compiled
    def values(self) -> dict[str, object]:
        """All that is visible here."""
        if (values := self.merged) is not None:
            return values
        # Not by recursion: the note on a RecursionError is made with no room on the stack.
        unmerged = []
        frame: Frame | None = self
        while frame is not None and (values := frame.merged) is None:
            unmerged.append(frame)
            frame = frame.parent
        values = values or {}
        for frame in reversed(unmerged):
            values = frame.merged = values | frame.entry._values
        return values
