"""What the rules of a verdict produce, and how they name ranks, groups and operations."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchkeel.debuginfo import _stacks
from torchkeel.debuginfo._layout import spell_ranks
from torchkeel.debuginfo._status.model import Group, Process, Wait

_PLURALS = {"Half": "halves", "BFloat16": "bfloat16 values"}


@dataclass(frozen=True, slots=True)
class Suspect:
    """A rank that holds the job up, or made it fail."""

    process: Process = field(repr=False)
    cause: str
    """`own-code`, `loader-worker`, `left-early`, `exception`, `mismatch`, `crashed`, `killed`,
    `died`, `stopped` or `gil`."""
    reason: str
    site: str | None = field(default=None, repr=False)
    """The frame to blame, if it is not in the process's stack."""

    @property
    def rank(self) -> int | None:
        return self.process.rank

    @property
    def frame(self) -> str | None:
        # A main thread that has left the work to another has no frame of the user's.
        stacks = (*self.process.other_stacks.values(), self.process.stack)
        return self.site or _stacks.user_frame([frame for stack in stacks for frame in stack])

    @property
    def file(self) -> str | None:
        """With `line`, the place in the user's own code."""
        return _stacks.file_and_line(self.frame)[0]

    @property
    def line(self) -> int | None:
        return _stacks.file_and_line(self.frame)[1]

    def to_json(self) -> dict[str, Any]:
        found = {name: getattr(self, name) for name in ("rank", "cause", "file", "line", "reason")}
        return {**found, "host": self.process.host, "id": self.process.id}


@dataclass(frozen=True, slots=True)
class Finding:
    """A rule has matched. With no suspects, `doubt` gives the explanations that are left."""

    suspects: Sequence[Suspect] = ()
    doubt: str = ""


def name_ranks(ranks: Iterable[int | None]) -> str:
    unique = {rank for rank in ranks if rank is not None}
    return f"rank{'s' * (len(unique) > 1)} {spell_ranks(unique)}"


def subject(ranks: Iterable[int | None], singular: str, plural: str) -> str:
    unique = set(ranks)
    return f"{name_ranks(unique)} {plural if len(unique) > 1 else singular}"


def who(processes: Iterable[Process]) -> str:
    first, *_ = processes = list(processes)
    ranks = [process.rank for process in processes if process.rank is not None]
    return name_ranks(ranks) if ranks else f"process {first.pid}"


def name_group(group: Group) -> str:
    if group.description == "default_pg":
        return "the default group"
    name = group.name if group.description in ("", "undefined") else group.description
    return f"group {name[:24]} ({group.members})"


def site_of(process: Process, wait: Wait) -> str | None:
    return wait.site or _stacks.user_frame(process.stack)


def name_operation(process: Process, wait: Wait, with_unit: bool = True) -> str:
    """`all_reduce of 1,000 floats at train.py:41`."""
    text = wait.operation
    if wait.elements is not None:
        unit = _PLURALS.get(wait.dtype or "", f"{(wait.dtype or 'value').lower()}s")
        unit = unit.removesuffix("s") if wait.elements == 1 and unit != "halves" else unit
        text += f" of {wait.elements:,}" + (f" {unit}" if with_unit else "")
    elif wait.size is not None:
        text += f" of {wait.size:,} bytes"
    place = _stacks.short_place(site_of(process, wait))
    return f"{text} at {place}" if place else text
