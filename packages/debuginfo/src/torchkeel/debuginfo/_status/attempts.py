"""Sort the records of one folder into attempts, of one job or of several.

No variable of torchrun's identifies an attempt: `TORCHELASTIC_RESTART_COUNT` is per agent, and
ignores changes of membership. But ranks of one attempt agree on its run id, size and store, and no
rank number is used twice in it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from torchkeel.debuginfo._status.model import Process


@dataclass(slots=True, eq=False)
class Attempt:
    first: Process
    ranks: dict[int | None, Process] = field(default_factory=dict)
    others: list[Process] = field(default_factory=list)
    """Helpers, and processes that are no rank."""
    store: str | None = None
    superseded: bool = False
    number: int = 0

    @property
    def processes(self) -> list[Process]:
        """In the order of their ranks, each followed by its helpers."""
        everyone = [*self.ranks.values(), *self.others]
        return sorted(everyone, key=lambda p: (p.rank is None, p.rank or 0, p.helper, p.started))

    @property
    def members(self) -> list[Process]:
        return list(self.ranks.values()) or [p for p in self.others if not p.helper] or self.others

    def is_over_by(self, moment: float) -> bool:
        return all(_over_by(process, moment) for process in self.members)

    def may_hold(self, rank: Process) -> bool:
        same_store = self.store == rank.store or None in (self.store, rank.store)
        return same_store and not self.superseded and _job(self.first) == _job(rank)

    def add(self, rank: Process) -> None:
        self.ranks[rank.rank] = rank
        self.store = self.store or rank.store


def _job(process: Process) -> object:
    return process.run_id, process.world_size, process.attempt


def attempts_of(processes: Iterable[Process]) -> list[Attempt]:
    """Oldest first."""
    ordered = sorted(processes, key=lambda process: process.started)
    _settle_roles(ordered)
    attempts: list[Attempt] = []
    for process in ordered:
        if not process.helper and process.rank is not None:
            _place_rank(process, attempts)
    homes = {rank.id: attempt for attempt in attempts for rank in attempt.ranks.values()}
    for loner in (p for p in ordered if not p.helper and p.rank is None):
        homes[loner.id] = _home_of(loner, attempts)
        homes[loner.id].others.append(loner)
    by_id = {process.id: process for process in ordered}
    for helper in (p for p in ordered if p.helper):
        if (parent := by_id.get(helper.parent or "")) is not None:
            helper.rank = parent.rank
        homes[helper.id] = homes.get(helper.parent or "") or _home_of(helper, attempts)
        homes[helper.id].others.append(helper)
    attempts.sort(key=lambda attempt: attempt.first.started)
    for index, attempt in enumerate(attempts):
        attempt.number = index if attempt.first.attempt is None else attempt.first.attempt
    return attempts


def _settle_roles(ordered: list[Process]) -> None:
    """Variables that a process inherited may give it a rank that it is not."""
    by_id = {process.id: process for process in ordered}
    launchers = set()
    for child in ordered:
        parent = by_id.get(child.parent or "")
        if parent is None or child.helper:
            continue
        if parent.rank == child.rank and not child.groups and child.wait is None:
            # A parent that set RANK itself, after its record began, could not warn its children.
            child.helper = True
        elif _is_an_inner_job(child, by_id):
            child.helper = True
        elif child.rank is not None and not parent.groups and not parent.helper:
            launchers.add(_job(parent))
    for process in ordered:
        # `srun` numbers the parents of `mp.spawn`, also one whose children have yet to start.
        is_ranked_child = process.parent in by_id and not process.helper
        if _job(process) in launchers and not process.groups and not is_ranked_child:
            process.rank = process.world_size = None


def _is_an_inner_job(child: Process, by_id: dict[str, Process]) -> bool:
    """A rank may start a process with groups of its own, as an inference engine has."""
    parent = by_id.get(child.parent or "")
    while parent is not None and parent.helper and parent.started < child.started:
        child, parent = replace(child, started=parent.started), by_id.get(parent.parent or "")
    if parent is None or not parent.groups:
        return False
    same_store = parent.store == child.store or None in (parent.store, child.store)
    differs = parent.world_size != child.world_size or not same_store
    return differs and (parent.world_size != 1 or child.world_size == 1)


def _place_rank(rank: Process, attempts: list[Attempt]) -> None:
    fitting = [attempt for attempt in attempts if attempt.may_hold(rank)]
    home = next((a for a in reversed(fitting) if rank.rank not in a.ranks), None)
    if home is None:
        home = Attempt(rank)
        attempts.append(home)
        ended = (a for a in reversed(fitting) if _over_by(a.ranks[rank.rank], rank.started))
        if (before := next(ended, None)) is not None:
            # Those that outlive this moment stay: a job may replace one worker alone.
            before.superseded, end = True, before.ranks[rank.rank].last_seen
            for other in list(before.ranks.values()):
                if not _over_by(other, rank.started):
                    home.add(other)
                    if other.started > end:
                        del before.ranks[other.rank]
    home.add(rank)


def _home_of(process: Process, attempts: list[Attempt]) -> Attempt:
    """For a process that is no rank: the last attempt that ran while it did, or one of its own."""
    for attempt in reversed(attempts):
        overlaps = not attempt.is_over_by(process.started)
        # A script that only looked at a finished job, and ended well, does not replace it.
        looked_on = attempt.ranks and process.state == "finished"
        if (overlaps or looked_on) and not _over_by(process, attempt.first.started):
            return attempt
    attempts.append(Attempt(process))
    return attempts[-1]


def _over_by(process: Process, moment: float) -> bool:
    if process.is_over:
        return process.last_seen < moment
    # On another host, a dead process only falls silent.
    return process.state == "silent" and not process.alive and process.last_seen < moment
