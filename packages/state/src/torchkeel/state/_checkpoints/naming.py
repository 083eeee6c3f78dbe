"""Which part of a file's name, or of a key, is the rank."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

_NAMED = [
    re.compile(rf"(?i){word}[_\-=. ]?(\d{{1,9}})(?!\d)")
    for word in (r"(?<![a-z])dp[_-]?rank", r"(?<!mp_)(?<!tp_)(?<!pp_)rank")
]
_NUMBER = re.compile(r"(?<!\d)(\d{1,9})(?!\d)")
# Accelerate numbers the files of its several loaders, not of its ranks.
_ACCELERATE = re.compile(r"(^|/)dl_state_dict(_\d+)?\.bin$")


@dataclass(frozen=True, slots=True)
class Pattern:
    """A name with a hole for the rank, or without one if `after` is None."""

    before: str
    after: str | None = None

    def name(self, rank: int, width: int = 0) -> str:
        return self.before if self.after is None else f"{self.before}{rank:0{width}}{self.after}"

    def __str__(self) -> str:
        return self.before if self.after is None else f"{self.before}*{self.after}"


def is_accelerates(name: str) -> bool:
    return _ACCELERATE.search(name) is not None


def _cut(name: str, match: re.Match[str]) -> tuple[Pattern, str]:
    return Pattern(name[: match.start(1)], name[match.end(1) :]), match[1]


def named_rank(name: str) -> tuple[Pattern, str] | None:
    """The pattern and digits of a name that says `rank`."""
    for expression in _NAMED:
        if matches := list(expression.finditer(name)):
            return _cut(name, matches[-1])
    return None


def by_pattern(names: Iterable[str]) -> dict[Pattern, list[tuple[str, str]]]:
    """Names and their digits. Without the word `rank`, it is the one number that differs."""
    groups: dict[Pattern, list[tuple[str, str]]] = defaultdict(list)
    alike = defaultdict(list)
    for name in names:
        if named := named_rank(name):
            groups[named[0]].append((name, named[1]))
        else:
            alike[name if is_accelerates(name) else _NUMBER.sub("\0", name)].append(name)
    for similar in alike.values():
        numbers = [list(_NUMBER.finditer(name)) for name in similar]
        columns = [c for c in zip(*numbers, strict=True) if len({match[1] for match in c}) > 1]
        for index, name in enumerate(similar):
            one = len(columns) == 1
            pattern, digits = _cut(name, columns[0][index]) if one else (Pattern(name), "")
            groups[pattern].append((name, digits))
    return groups


def width(digits: Iterable[str]) -> int:
    """The zero padding that the old names had."""
    return max((len(each) for each in digits if each.startswith("0")), default=0)
