"""The package's one error and one warning."""


class StateError(ValueError):
    """A state was refused: it is damaged, or resuming it could lose or repeat samples."""

    def __init__(self, problem: str, remedy: str | None = None, place: str | None = None) -> None:
        super().__init__(problem, remedy, place)
        self.problem = problem
        self.remedy = remedy
        self.place = place
        """The file or rank, where one is to blame."""

    def __str__(self) -> str:
        head = f"{self.place}: " if self.place else ""
        return head + self.problem + (f"; {self.remedy}" if self.remedy else "")


class RepeatWarning(UserWarning):
    """`allow_repeats` was used: some samples will be trained on twice."""
