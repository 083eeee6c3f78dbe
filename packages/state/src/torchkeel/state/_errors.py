"""The package's one error and one warning."""


def printable(text: str, keep: str = "") -> str:
    """The text with everything that could steer a terminal spelt out."""
    return "".join(
        c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text
    )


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
