"""The package's error, and the wording that its messages share."""

import contextlib
import difflib
import logging
import re
from collections.abc import Iterable, Iterator

log = logging.getLogger("torchkeel.roles")

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class OverrideError(Exception):
    """An override, a lazy value, a snapshot or a submission failed. Nothing was submitted.

    Attributes:
        role: The role's name, where the fault lies in one.
        field: The dotted path within that role.
        source: The layer that gave the value, such as `prod.yaml, line 3`.
    """

    def __init__(
        self,
        message: str,
        *,
        role: str | None = None,
        field: str | None = None,
        source: str | None = None,
    ) -> None:
        place = ".".join(part for part in (role, field) if part)
        super().__init__(printable(": ".join(part for part in (source, place, message) if part)))
        self.role = role
        self.field = field
        self.source = source


class Invalid(Exception):
    """A fault whose role, field and source a caller further up knows, and adds."""

    line: int | None = None  # where a file places the fault more exactly than its field's key


def printable(text: str) -> str:
    """The text with everything that could steer a terminal spelt out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> list[str]:
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower()[:200], by_lower, cutoff=cutoff)
    return [by_lower[match] for match in close]


def suggest(name: str, known: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest names, or else all of them."""
    names = list(known)
    if close := nearest(name, names):
        return f"did you mean {' or '.join(map(repr, close))}?"
    return f"choose from {', '.join(sorted(names))}" if names else "there are none"


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """TorchX and its schedulers raise all kinds of errors; callers catch one."""
    try:
        yield
    except OverrideError:
        raise
    except Exception as error:
        if hasattr(error, "sigval"):  # how TorchX's local scheduler reports Ctrl-C
            raise
        raise OverrideError(f"{what}: {type(error).__name__}: {error}") from error
