"""Count what a process's children do as its own progress, where it depends on them."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence

from torchkeel.debuginfo._status.model import Process


class Helpers:
    def __init__(self, everyone: Iterable[Process]) -> None:
        self._by_parent: dict[str | None, list[Process]] = defaultdict(list)
        for process in everyone:
            if process.helper:
                self._by_parent[process.parent].append(process)

    def of(self, process: Process) -> Sequence[Process]:
        return self._by_parent.get(process.id, ())

    def credit(self, process: Process) -> Process:
        """The process, with its helpers' progress. They share a host, and so a clock."""
        helpers = self.of(process)
        if not helpers or process.is_over:
            return process
        active = max(max(helper.changed, helper.active or 0) for helper in helpers)
        if process.doing not in ("loader", "child"):
            # What they did while it waited still counts, but not what they have done since.
            active = min(active, process.awaited_child or 0)
            if not process.groups and not process.steps:
                changed = max(each.changed for each in (process, *helpers))
                process = dataclasses.replace(process, changed=changed)
        if active <= max(process.changed, process.active or 0):
            return process
        activity = "loading data" if process.doing == "loader" else "waiting for a busy child"
        return dataclasses.replace(process, active=active, activity=activity)
