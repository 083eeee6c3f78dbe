"""The package's one error and one warning."""

import errno
from collections.abc import Callable


def printable(text: str, keep: str = "") -> str:
    """The text with everything that could steer a terminal spelt out."""
    return "".join(
        c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text
    )


def spelt_call(function: str, *args: str, **given: object) -> Callable[..., str]:
    """A function that spells this call with more arguments, for an error to show."""

    def spell(**added: object) -> str:
        passed = {name: v for name, v in given.items() if v is not None and v is not False}
        named = [f"{name}={value!r}".replace("'", '"') for name, value in (passed | added).items()]
        return f"`{function}({', '.join([*args, *named])})`"

    return spell


class StateError(ValueError):
    """A state was refused: it is damaged, or resuming it could lose or repeat samples."""

    def __init__(self, problem: str, remedy: str | None = None, place: str | None = None) -> None:
        super().__init__(problem, remedy, place)
        self.problem = problem
        self.remedy = remedy
        self.place = place
        """The file or rank, where one is to blame."""

    def __str__(self) -> str:
        head = printable(f"{self.place}: ") if self.place else ""
        # A loader raises its worker's error again, with the whole traceback as the problem.
        return head + printable(self.problem + (f"; {self.remedy}" if self.remedy else ""), "\n")


class RepeatWarning(UserWarning):
    """`allow_repeats` was used: some samples will be trained on twice."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch reports a failed allocation or mapping as a RuntimeError."""
    if isinstance(error, RuntimeError):
        return "allocate memory" in str(error) or "bad_alloc" in str(error)
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


def out_of_memory(work: str, place: object = None) -> StateError:
    return StateError(
        f"there is not enough memory to {work}",
        "free some, or raise the process's limit",
        None if place is None else str(place),
    )
