"""The package's one error, and how messages list names."""

from collections.abc import Iterable


class ContractError(RuntimeError):
    """Raised for an undeclared change, a wrong order of transforms, a finding, or bad input.

    Attributes:
        names: All the parameters, buffers, modules or keys concerned. The message shows a few.
    """

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names: tuple[str, ...] = tuple(names)


def listed(items: Iterable[str], most: int = 6) -> str:
    """The first few items, with control characters escaped."""
    items = list(items)
    shown = ", ".join(item if item.isprintable() else ascii(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"
