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
    elements: int | None = None
    dtype: str | None = None
    sequence: int | None = None
    """Its number among the group's collectives, where the flight recorder lists it."""
    site: str | None = None
    """The user's frame that began it."""
    started: bool | None = None
    """Whether the device has reached it. NCCL says so only with TORCH_NCCL_ENABLE_TIMING."""
    repeats: bool | None = None
    """Whether the rank has come to this call, from the same previous one, before."""
    members: str | None = None
    """Of a group that is being made."""


@dataclass(slots=True)
class LongWait:
    """A wait that ended in the last seconds, perhaps by a timeout, and the counts during it."""

    wait: Wait
    pending: list[Wait]
    counts: dict[str, int | None]


@dataclass(slots=True)
class Handling:
    """An exception that the main thread is handling."""

    error: str
    site: str | None
    since: float
    propagates: bool
    """Whether it will be raised on, as from a `finally`."""


@dataclass(slots=True)
class Pace:
    """The shares of recent steps that a rank spent waiting, and on its busiest lines."""

    samples: int
    steps: int
    seconds: float
    waiting: float
    lines: dict[str, float]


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
    attempt: int | None
    """As `torchkeel-run` counts them."""
    store: str | None
    steps: int | None
    counted_step: bool | None
    """Whether the scope `step` is the count of optimizer steps."""
    activity: str | None
    active: float | None
    """When it last showed that activity."""
    computing: bool | None
    doing: str | None
    """What the main thread is in, where its stack shows it: see `_record.waits.doing`."""
    awaited_child: float | None
    """When the main thread was last seen waiting for a child."""
    crash: str | None
    """The fatal signal, in faulthandler's words."""
    crashed_outside_python: bool | None
    sees_crashes: bool | None
    """Whether a crash would have been recorded."""
    exact_stack: bool | None
    """Whether a signal wrote the stack, after the last heartbeat."""
    scopes: Scopes
    threads: list[Scopes]
    stack: list[str]
    other_stacks: dict[str, list[str]]
    wait: Wait | None
    groups: list[Group]
    pending: list[Wait]
    """Its first unfinished operations, in the order in which it began them."""
    last_wait: LongWait | None
    handling: Handling | None
    pace: Pace | None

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

    @property
    def idle(self) -> float:
        """Like `quiet`, but work such as writing a file counts too."""
        return max(0.0, self.quiet - max(0.0, (self.active or 0) - self.changed))

    @property
    def queues(self) -> bool:
        """Whether its collectives return before they are done, as NCCL's do."""
        return any(group.backend != "gloo" for group in self.groups)

    @property
    def step(self) -> int | None:
        step = self.scopes.values.get("step")
        return step if type(step) is int else None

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
    "attempt": _MAYBE_INT,
    "store": _MAYBE_STR,
    "steps": _MAYBE_INT,
    "counted_step": _MAYBE_BOOL,
    "activity": _MAYBE_STR,
    "active": (*_TIME, _NONE),
    "computing": _MAYBE_BOOL,
    "doing": _MAYBE_STR,
    "awaited_child": (*_TIME, _NONE),
    "crash": _MAYBE_STR,
    "crashed_outside_python": _MAYBE_BOOL,
    "sees_crashes": _MAYBE_BOOL,
    "exact_stack": _MAYBE_BOOL,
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
    "elements": _MAYBE_INT,
    "dtype": _MAYBE_STR,
    "sequence": _MAYBE_INT,
    "site": _MAYBE_STR,
    "started": _MAYBE_BOOL,
    "repeats": _MAYBE_BOOL,
    "members": _MAYBE_STR,
}
_HANDLING = {"error": _STR, "site": _MAYBE_STR, "since": _TIME, "propagates": _BOOL}
_PACE = {"samples": _INT, "steps": _INT, "seconds": _TIME, "waiting": _TIME, "lines": (dict,)}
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


def _wait(raw: Mapping[str, Any]) -> Wait:
    wait = Wait(*_fields(raw, _WAIT))
    if wait.members:
        _members(wait.members)
    return wait


def _long_wait(raw: Mapping[str, Any]) -> LongWait:
    counts = {name: count if count is None else int(count) for name, count in raw["counts"].items()}
    return LongWait(_wait(raw["wait"]), list(map(_wait, raw["pending"])), counts)


def from_json(raw: Mapping[str, Any]) -> Process:
    """Raises one of `MALFORMED`. Unknown keys are ignored, so that the format can grow."""
    fields: tuple[Any, ...] = (
        *_fields(raw, _SCALARS),
        _scopes("", raw),
        [_scopes(thread["name"], thread) for thread in raw["threads"]],
        _lines(raw["stack"]),
        {name: _lines(stack) for name, stack in raw.get("other_stacks", {}).items()},
        _wait(raw["wait"]) if raw.get("wait") else None,
        [Group(*_fields(group, _GROUP)) for group in raw["groups"]],
        list(map(_wait, raw.get("pending", ()))),
        _long_wait(raw["last_wait"]) if raw.get("last_wait") else None,
        Handling(*_fields(raw["handling"], _HANDLING)) if raw.get("handling") else None,
        Pace(*_fields(raw["pace"], _PACE)) if raw.get("pace") else None,
    )
    process = Process(*fields)
    if process.state not in STATES:
        raise ValueError(f"state should be one of {sorted(STATES)}, found {process.state!r:.40}")
    for number in (process.rank, process.world_size):
        if number is not None and not 0 <= number <= _layout.MOST_RANKS:
            raise ValueError(f"a rank should be from 0 to {_layout.MOST_RANKS}, found {number}")
    times = (process.started, process.heartbeat, process.changed, process.observed)
    optional = (process.ended, process.active, process.awaited_child)
    if not math.isfinite(sum(times) + sum(filter(None, optional))):
        raise ValueError("times should be finite")
    for group in process.groups:
        _members(group.members)
    return process


def _plain(record: Any, names: Mapping[str, object]) -> dict[str, Any] | None:
    return None if record is None else {name: getattr(record, name) for name in names}


def to_json(process: Process) -> dict[str, Any]:
    def scopes(of: Scopes) -> dict[str, Any]:
        return {"scopes": of.values, "scope_ages": of.ages}

    last = process.last_wait
    return {
        **{name: getattr(process, name) for name in _SCALARS},
        **scopes(process.scopes),
        "threads": [{"name": thread.name, **scopes(thread)} for thread in process.threads],
        "stack": process.stack,
        "other_stacks": process.other_stacks,
        "wait": _plain(process.wait, _WAIT),
        "groups": [_plain(group, _GROUP) for group in process.groups],
        "pending": [_plain(wait, _WAIT) for wait in process.pending],
        "last_wait": last
        and {
            "wait": _plain(last.wait, _WAIT),
            "pending": [_plain(wait, _WAIT) for wait in last.pending],
            "counts": last.counts,
        },
        "handling": _plain(process.handling, _HANDLING),
        "pace": _plain(process.pace, _PACE),
    }
