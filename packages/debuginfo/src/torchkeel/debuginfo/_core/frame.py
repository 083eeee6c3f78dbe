"""The records that the scope stack is made of."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from torchkeel.debuginfo._core.secrets import secret_names, spellings, texts_in, with_escapes
from torchkeel.debuginfo._core.values import Shown, shown
from torchkeel.debuginfo._torch import never_compiled

NOBODY = -1
"""The runner of a frame that is not open, so that who inherits it does not take it for its own."""
Line = tuple[object, bytes, int, frozenset[str], Any]
"""The record's cache: the version for which it holds, the text, its checksum, the secrets that are
hidden in it, and what was kept of a text that was too long. A named tuple would cost too much."""


class Entry:
    """The values of one scope, checked and encoded."""

    __slots__ = ("_encoded", "_plain", "_quoted", "_values")

    _values: dict[str, object]
    _encoded: bytes
    _plain: bool  # Whether the encoding is fit for the record as it is.
    _quoted: frozenset[str]  # Secrets of other scopes that these values quote. Usually unset.


class Frame:
    """One entry of a scope. Its values never change, unless they are inherited."""

    __slots__ = (
        *("entry", "link", "parent", "depth", "since", "merged"),
        *("owner", "outer", "hidden", "thread", "runner", "valid"),
        *("on_exit", "line"),
    )
    expires: ClassVar[bool] = False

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
    on_exit: Any  # Called when it is left, if a thread or process has inherited its values.
    line: Line | None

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
        if len(unmerged) > 1:
            values = dict(values)
            for frame in unmerged[:0:-1]:
                values |= frame.own
        if unmerged[-1].expires:
            return values | self.own
        if len(unmerged) > 1:  # For its next child. A copy at each level would be quadratic.
            unmerged[1].merged = values
        self.merged = values = values | self.entry._values
        return values

    def ancestry(self) -> Iterator["Frame"]:
        """This frame, and then those whose values it sees, innermost first."""
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent

    def own_secrets(self) -> frozenset[str]:
        own = self.own
        found = [spellings(own[name]) for name in secret_names.intersection(own)]
        return frozenset(getattr(self.entry, "_quoted", ())).union(*found)

    def secrets(self) -> frozenset[str]:
        """The spellings of all secrets here, including those that an inner scope shadows."""
        if not secret_names:
            return frozenset()
        return frozenset().union(*(frame.own_secrets() for frame in self.ancestry()))

    def quoted_secrets(self, values: Mapping[str, object]) -> frozenset[str]:
        """Those of `secrets()` that a copy of these values must go on hiding."""
        return quoted(self.secrets(), values)

    @never_compiled
    def shown(self) -> dict[str, Shown]:
        """All that is visible here, as it may be written."""
        return shown(self.values, self.secrets())


def quoted(secrets: frozenset[str], values: Mapping[str, object]) -> frozenset[str]:
    """The secrets that would show if these values were written."""
    if not secrets:
        return secrets
    texts = [text for n, v in values.items() if n not in secret_names for text in texts_in(v)]
    bare = shown(values, ())
    found = {secret for secret in secrets if any(secret in text for text in texts)}
    if shown(values, secrets) != bare:
        found |= {secret for secret in secrets if shown(values, [secret]) != bare}
    return frozenset(with_escapes(found))
