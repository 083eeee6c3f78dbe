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
        # What they did while it was seen waiting counts, but not what they have done since.
        waits = process.doing in ("loader", "child")
        awaited = process.heartbeat if waits else process.awaited_child or 0
        active = min(awaited, max(max(helper.changed, helper.active or 0) for helper in helpers))
        if not waits and not process.groups and not process.steps:
            changed = min(process.heartbeat, max(helper.changed for helper in helpers))
            process = dataclasses.replace(process, changed=max(process.changed, changed))
        if active <= max(process.changed, process.active or 0):
            return process
        activity = "loading data" if process.doing == "loader" else "waiting for a busy child"
        return dataclasses.replace(process, active=active, activity=activity)
