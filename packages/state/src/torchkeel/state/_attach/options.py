"""The arguments of `attach`."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Options:
    old_world_size: int | None
    old_batch_size: int | None
    check_rows: bool
    trust: bool
