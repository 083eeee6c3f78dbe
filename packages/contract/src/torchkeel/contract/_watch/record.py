"""What a rank sends to rank 0. It is plain data, and parameters go by name."""

from dataclasses import dataclass, field
from typing import Any

from torchkeel.contract._agree.describe import Structure
from torchkeel.contract._report import Notes


@dataclass(slots=True)
class Local:
    """What the rank could tell by itself. A name is at fault only if no rank clears it."""

    steps: int = 0
    notes: Notes = field(default_factory=Notes)
    starved: dict[str, str] = field(default_factory=dict)
    """Got no gradient: why that is doubtful, or "" if it is not."""
    received: list[str] = field(default_factory=list)
    still: dict[str, str] = field(default_factory=dict)
    """16-bit and did not move, likewise."""
    moving: list[str] = field(default_factory=list)
    unsynchronized: bool = False


@dataclass(slots=True)
class Record:
    local: Local = field(default_factory=Local)
    structures: dict[str, Structure] = field(default_factory=dict)
    """By model."""
    model_groups: dict[str, list[str]] = field(default_factory=dict)
    inputs: dict[str, list[Any]] = field(default_factory=dict)
    """By group, a `Batch` for each step."""
    weights: dict[str, tuple[list[str], dict[str, int], dict[str, int]]] = field(
        default_factory=dict
    )
    """The groups, weights and gradients of each `History`."""
    computed: dict[str, dict[str, tuple[int, float, float]]] = field(default_factory=dict)
    """Likewise, where it has any."""

    def to_parts(self) -> list[object]:
        """Cut where ranks are likely to be equal, since equal parts are stored once."""
        local = {name: getattr(self.local, name) for name in Local.__slots__}
        local["notes"] = [getattr(self.local.notes, name) for name in Notes.__slots__]
        return [local, self.structures, self.model_groups, self.inputs, self.weights, self.computed]

    @classmethod
    def from_parts(cls, parts: list[Any]) -> "Record":
        local, *rest = parts
        return cls(Local(**{**local, "notes": Notes(*local["notes"])}), *rest)
