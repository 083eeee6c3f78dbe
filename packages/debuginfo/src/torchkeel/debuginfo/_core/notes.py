"""The note that an exception gets from the first scope that it leaves."""

from torchkeel.debuginfo._core.frame import Frame
from torchkeel.debuginfo._text import pairs, without_markup

_PREFIX = "debuginfo: "


def add_note(error: BaseException, frame: Frame) -> str | None:
    """The new note; None if the exception has one already, or is no failure."""
    if isinstance(error, StopIteration | StopAsyncIteration) or not frame.values:
        return None
    if not isinstance(error, Exception | KeyboardInterrupt | SystemExit) or note_of(error):
        return None
    note = _PREFIX + without_markup(pairs(frame.shown()))
    try:
        error.add_note(note)
    except (AttributeError, TypeError):  # It is frozen.
        return None
    return note


def note_of(error: BaseException) -> str | None:
    notes = getattr(error, "__notes__", None)
    for note in notes if isinstance(notes, list) else ():
        if isinstance(note, str) and note.startswith(_PREFIX):
            return note
    return None
