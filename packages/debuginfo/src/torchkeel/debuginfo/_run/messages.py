"""What agents tell one another. Each is plain data, which travels as JSON."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Node:
    """An agent, in one attempt. Ranks are dealt anew each time, and hosts may share a name."""

    agent: str
    host: str
    first_rank: int
    size: int
    hosts_store: bool

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.size)


@dataclass(slots=True)
class History:
    """What the job has learnt. Every node keeps a copy, since any may judge the next attempt."""

    job: str
    attempt: int = 0
    restarts: int = 0
    false_starts: int = 0
    """Attempts in a row that failed before their first step."""
    longest_pause: float = 0.0
    patience: dict[str, int] = field(default_factory=dict)
    """For each frame at which workers were stopped, the factor on the next timeout there."""
    faults: dict[str, int] = field(default_factory=dict)
    """How often each agent held the culprit."""


@dataclass(frozen=True, slots=True)
class Notice:
    """Lines for the log, and an event for the account if `event` is set."""

    key: str
    lines: list[str]
    event: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Decision:
    """How an attempt ends."""

    action: str
    """`restart`, `give_up` or `finish`."""
    hung: bool = False
    evicted: str | None = None
    present: int = 1
    """How many nodes have not vanished."""
    last_words: list[str] = field(default_factory=list)
    gently: bool = False
    """Nothing has failed, so the workers get torchrun's time to save on SIGTERM."""


@dataclass(frozen=True, slots=True)
class Bulletin:
    """The judge's latest word."""

    history: History
    notices: list[Notice]
    stepped: bool = False
    pause: float = 0.0
    """For how many seconds the job has been stalled or busy."""
    decision: Decision | None = None

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "Bulletin":
        notices = [Notice(**notice) for notice in raw["notices"]]
        decision = Decision(**raw["decision"]) if raw["decision"] else None
        return cls(History(**raw["history"]), notices, raw["stepped"], raw["pause"], decision)
