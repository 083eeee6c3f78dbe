"""What a reader returns: scalars that know their spelling, and YAML's tables with their lines."""

from dataclasses import dataclass

MAX_BYTES = 1 << 20
MAX_DEPTH = 50
MAX_VALUES = 100_000
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep; flatten it"


@dataclass(frozen=True, slots=True)
class Bare:
    """An unquoted scalar. A text field takes `text`, so `1.10` and `no` stay as typed."""

    text: str
    value: object

    def __repr__(self) -> str:
        return self.text or "nothing"


EMPTY = Bare("", None)  # YAML's `key:` with nothing after it


class Malformed(Exception):
    def __init__(self, line: int | None, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class Table(dict[str, object]):
    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}

    def add(self, key: str, value: object, line: int) -> None:
        if key in self:
            raise Malformed(
                line, f"duplicate key {key!r}, first on line {self.lines[key]}; keep one of them"
            )
        self[key] = value
        self.lines[key] = line


def check_depth(depth: int, line: int | None) -> None:
    if depth > MAX_DEPTH:
        raise Malformed(line, TOO_DEEP)
