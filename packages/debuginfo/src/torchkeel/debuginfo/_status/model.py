"""What is known about one process, from its record or from another node's JSON."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchkeel.debuginfo import _layout

Value = str | int | float | bool | None
STATES = frozenset({"running", "silent", "killed", "failed", "terminated", "finished"})

_members = functools.lru_cache(maxsize=1 << 14)(_layout.parse_ranks)


@dataclass(frozen=True, slots=True)
class Problem:
    """A file that could not be read, or not wholly."""

    path: str
    problem: str
    hides_a_process: bool = True


@dataclass(slots=True)
class Group:
    name: str
    description: str
    backend: str
    members: str
    count: int | None
    open: bool
    sends: bool

    @property
    def key(self) -> tuple[str, str]:
        return self.name, self.members

    @property
    def ranks(self) -> frozenset[int]:
        return _members(self.members)


@dataclass(slots=True)
class Wait:
    kind: str
    operation: str
    group: str | None
    peer: int | None
    size: int | None
    """In bytes, for a collective whose tensor has one size on all ranks."""


@dataclass(slots=True)
class Scopes:
    """The values of one thread or task, and how many seconds each has been there."""

    name: str
    values: dict[str, Value]
    ages: dict[str, float]


@dataclass(slots=True)
class Process:
    """Times are on the clock of the process's own host, and so is `observed`.

    These records are not frozen only because that would triple the cost of making thousands.
    """

    id: str
    parent: str | None
    helper: bool
    rank: int | None
    world_size: int | None
    run_id: str | None
    host: str
    pid: int
    state: str
    alive: bool | None
    """None where it cannot be told, as for a process of another host."""
    stopped: bool
    remote: bool
    """Whether its record was read on another machine than the one that wrote it."""
    started: float
    heartbeat: float
    changed: float
    observed: float
    ended: float | None
    cause: str | None
    error: str | None
    unfinished_collective: bool | None
    groups_cut: bool
    scopes: Scopes
    threads: list[Scopes]
    stack: list[str]
    other_stacks: dict[str, list[str]]
    wait: Wait | None
    groups: list[Group]

    @property
    def last_seen(self) -> float:
        return max(self.heartbeat, self.changed)

    @property
    def silence(self) -> float:
        return max(0.0, self.observed - self.last_seen)

    @property
    def is_over(self) -> bool:
        return self.state not in ("running", "silent")

    @property
    def quiet(self) -> float:
        """Seconds with no change of scope or count: until now, or until the process ended."""
        return max(0.0, (self.last_seen if self.is_over else self.observed) - self.changed)

    def group(self, name: str | None) -> Group | None:
        return next((group for group in self.groups if group.name == name), None)


_NONE = type(None)
_INT, _STR, _BOOL, _TIME = (int,), (str,), (bool,), (float, int)
_MAYBE_INT, _MAYBE_STR, _MAYBE_BOOL = (int, _NONE), (str, _NONE), (bool, _NONE)
# Each lists the leading fields of its class, in their order.
_SCALARS = {
    "id": _STR,
    "parent": _MAYBE_STR,
    "helper": _BOOL,
    "rank": _MAYBE_INT,
    "world_size": _MAYBE_INT,
    "run_id": _MAYBE_STR,
    "host": _STR,
    "pid": _INT,
    "state": _STR,
    "alive": _MAYBE_BOOL,
    "stopped": _BOOL,
    "remote": _BOOL,
    "started": _TIME,
    "heartbeat": _TIME,
    "changed": _TIME,
    "observed": _TIME,
    "ended": (*_TIME, _NONE),
    "cause": _MAYBE_STR,
    "error": _MAYBE_STR,
    "unfinished_collective": _MAYBE_BOOL,
    "groups_cut": _BOOL,
}
_GROUP = {
    "name": _STR,
    "description": _STR,
    "backend": _STR,
    "members": _STR,
    "count": _MAYBE_INT,
    "open": _BOOL,
    "sends": _BOOL,
}
_WAIT = {
    "kind": _STR,
    "operation": _STR,
    "group": _MAYBE_STR,
    "peer": _MAYBE_INT,
    "size": _MAYBE_INT,
}
MALFORMED = (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError)
"""What parsing raises for JSON of the wrong shape."""


_checked: set[tuple[object, ...]] = set()


def _fields(raw: Mapping[str, Any], kinds: Mapping[str, tuple[type, ...]]) -> list[Any]:
    """The values, in the order of `kinds`. Thousands of records have the same few shapes."""
    values = list(map(raw.get, kinds))
    if (shape := (id(kinds), *map(type, values))) not in _checked:
        for (name, allowed), value in zip(kinds.items(), values, strict=True):
            if type(value) not in allowed:
                raise ValueError(f"{name} should be {allowed[0].__name__}, found {value!r:.40}")
        _checked.add(shape)
    return values


def _lines(raw: Any) -> list[str]:
    if type(raw) is not list:
        raise ValueError(f"a stack should be a list, found {raw!r:.40}")
    return _shared("\0".join(raw)) if raw else raw  # Joining raises unless all are text.


@functools.lru_cache(maxsize=256)
def _shared(stack: str) -> list[str]:
    """Thousands of ranks stand in the same few places, and one copy of each will do."""
    return stack.split("\0")


def _scopes(name: str, raw: Mapping[str, Any]) -> Scopes:
    values, ages = raw["scopes"], raw["scope_ages"]
    for key, value in values.items():
        if type(value) in (list, dict) or not math.isfinite(ages[key]):
            raise ValueError(f"scope {key!r:.40} should have a plain value and an age")
    return Scopes(str(name), values, {key: ages[key] for key in values})


def from_json(raw: Mapping[str, Any]) -> Process:
    """Raises one of `MALFORMED`. Unknown keys are ignored, so that the format can grow."""
    fields: tuple[Any, ...] = (
        *_fields(raw, _SCALARS),
        _scopes("", raw),
        [_scopes(thread["name"], thread) for thread in raw["threads"]],
        _lines(raw["stack"]),
        {name: _lines(stack) for name, stack in raw.get("other_stacks", {}).items()},
        Wait(*_fields(raw["wait"], _WAIT)) if raw.get("wait") else None,
        [Group(*_fields(group, _GROUP)) for group in raw["groups"]],
    )
    process = Process(*fields)
    if process.state not in STATES:
        raise ValueError(f"state should be one of {sorted(STATES)}, found {process.state!r:.40}")
    for number in (process.rank, process.world_size):
        if number is not None and not 0 <= number <= _layout.MOST_RANKS:
            raise ValueError(f"a rank should be from 0 to {_layout.MOST_RANKS}, found {number}")
    times = (process.started, process.heartbeat, process.changed, process.observed)
    if not math.isfinite(sum(times) + (process.ended or 0)):
        raise ValueError("times should be finite")
    for group in process.groups:
        _members(group.members)
    return process


def to_json(process: Process) -> dict[str, Any]:
    def scopes(of: Scopes) -> dict[str, Any]:
        return {"scopes": of.values, "scope_ages": of.ages}

    return {
        **{name: getattr(process, name) for name in _SCALARS},
        **scopes(process.scopes),
        "threads": [{"name": thread.name, **scopes(thread)} for thread in process.threads],
        "stack": process.stack,
        "other_stacks": process.other_stacks,
        "wait": process.wait and {name: getattr(process.wait, name) for name in _WAIT},
        "groups": [{name: getattr(group, name) for name in _GROUP} for group in process.groups],
    }
