"""Check, copy and compare the plain data that states are made of."""

import contextlib
import gc
import hashlib
import reprlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NoReturn, TypeVar

from torchkeel.state._errors import StateError

T = TypeVar("T")
MAX_DEPTH = 100
MAX_COUNT = 2**63 - 1
MAX_RANKS = 2**20
MAX_WORKERS = 1024


@dataclass(frozen=True, slots=True)
class Fields:
    """A mapping from a checkpoint. Errors give the place and the path to the field."""

    data: Mapping[Any, Any]
    place: str | None
    path: str = ""

    def refuse(self, key: object, expected: str) -> NoReturn:
        found = f"found {brief(self.data[key])}" if key in self.data else "but it is missing"
        raise StateError(
            f"{self.path}{key} should be {expected}, {found}", "save the state again", self.place
        )

    def any(self, key: str) -> Any:
        if key not in self.data:
            self.refuse(key, "present")
        return self.data[key]

    def typed(self, key: str, kind: type[T]) -> T:
        value = self.data.get(key)
        if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            self.refuse(key, f"{'an' if kind is int else 'a'} {kind.__name__}")
        return value

    def count(self, key: str, least: int = 0, most: int = MAX_COUNT) -> int:
        value = self.typed(key, int)
        if not least <= value <= most:
            self.refuse(key, f"at least {least}" if value < least else f"at most {most}")
        return value

    def optional_count(self, key: str, least: int = 0) -> int | None:
        return None if self.data.get(key) is None else self.count(key, least)

    def child(self, key: str) -> "Fields":
        return Fields(self.typed(key, dict), self.place, f"{self.path}{key}.")

    def check_version(self, name: str, newest: int) -> None:
        if (version := self.count("version", 1)) > newest:
            raise StateError(
                f"the {name} state has format version {version}, newer than {newest}",
                "upgrade torchkeel-state",
                self.place,
            )


def checked(name: str, value: object, least: int | None = 1, most: int = MAX_COUNT) -> int:
    """An argument that must be an integer in a range."""
    low = -MAX_COUNT if least is None else least
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= most:
        bounds = "" if least is None else f" from {least}"
        bounds += "" if most == MAX_COUNT else f" to {most}"
        raise StateError(f"`{name}` should be an int{bounds}, found {brief(value)}")
    return int(value)


def optional(name: str, value: object, least: int = 1, most: int = MAX_COUNT) -> int | None:
    return None if value is None else checked(name, value, least, most)


def copied(value: T, place: str | None = None) -> T:
    """Copy dicts and lists. Other values are shared, so that `==` holds despite tensors."""
    done: dict[int, Any] = {}

    def copy(item: Any, depth: int) -> Any:
        kind = type(item)
        if kind is not dict and kind is not list:
            return item
        if depth > MAX_DEPTH:
            raise StateError(
                f"the state nests deeper than {MAX_DEPTH} levels, or contains itself",
                "save plain, shallow data",
                place,
            )
        if id(item) not in done:
            done[id(item)] = (
                {key: copy(child, depth + 1) for key, child in item.items()}
                if kind is dict
                else [copy(child, depth + 1) for child in item]
            )
        return done[id(item)]

    result: T = copy(value, 0)
    return result


def same(a: Any, b: Any) -> bool:
    """Equality that also looks into tensors and arrays."""
    if a is b:
        return True
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple | deque) and isinstance(b, list | tuple | deque):
        return len(a) == len(b) and all(map(same, a, b))
    if type(a) is not type(b):
        return False
    if hasattr(a, "shape") and hasattr(a, "all"):
        return bool(a.shape == b.shape and ((a == b) | ((a != a) & (b != b))).all())
    compares: Any = type(a).__eq__
    if compares is object.__eq__ and hasattr(a, "__dict__") and not callable(a):
        return same(vars(a), vars(b))
    try:
        return bool(a == b or (a != a and b != b))
    except (RuntimeError, ValueError):  # A record that holds tensors.
        return False


def derived_seed(*parts: int | str) -> int:
    """62 well-mixed bits. Stored formats depend on these values, so they never change."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 2


@contextlib.contextmanager
def collector_paused(pause: bool = True) -> Iterator[None]:
    pause = pause and gc.isenabled()
    try:
        if pause:
            gc.disable()
        yield
    finally:
        if pause:
            gc.enable()


def brief(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge int"
    return reprlib.repr(value)


def spans(numbers: Iterable[int], most: int = 8) -> str:
    """`0-2, 5` for 0, 1, 2, 5."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs[:most])
    return text + (", ..." if len(runs) > most else "")
