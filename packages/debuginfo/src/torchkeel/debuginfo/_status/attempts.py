"""Set aside the records of earlier attempts and jobs in the same folder.

No variable identifies an attempt: `TORCHELASTIC_RESTART_COUNT` is per agent, and ignores changes of
membership. But when a rank number is used again, or the job changes size, all that had ended by
then belongs to the past.
"""

from collections.abc import Iterable

from torchkeel.debuginfo._status.model import Process


def current_attempt(processes: Iterable[Process]) -> list[Process]:
    """In the order of their ranks, each followed by its helpers."""
    ordered = sorted(processes, key=lambda process: process.started)
    by_id = {process.id: process for process in ordered}
    for child in ordered:
        # A parent that set RANK itself, after its record began, could not warn its children.
        parent = by_id.get(child.parent or "")
        if parent is not None and parent.rank == child.rank and not child.groups:
            child.helper = True
    known = set(by_id)
    ranks = _current_ranks([p for p in ordered if not p.helper and p.rank is not None])
    loners = [p for p in ordered if not p.helper and p.rank is None]
    # A script that only looked at a finished job, and ended well, does not replace it.
    newest = [p for p in loners if not ranks or p.state != "finished"][-1:]
    if newest and all(_over_by(rank, newest[0].started) for rank in ranks):
        ranks, beginning = [], newest[0].started
    else:
        beginning = min((rank.started for rank in ranks), default=0)
    kept = ranks + [p for p in loners if not _over_by(p, beginning)]

    by_id = {process.id: process for process in kept}
    for helper in (p for p in ordered if p.helper):
        parent = by_id.get(helper.parent or "")
        if parent is not None:
            helper.rank = parent.rank
        if parent is not None or (helper.parent not in known and not _over_by(helper, beginning)):
            by_id[helper.id] = helper
    return sorted(by_id.values(), key=lambda p: (p.rank is None, p.rank, p.helper, p.started))


def _current_ranks(ordered: list[Process]) -> list[Process]:
    current: dict[int | None, Process] = {}
    job = None
    boundary = float("-inf")
    for process in ordered:
        if (process.run_id, process.world_size) != job:
            job = process.run_id, process.world_size
            current.clear()
        elif (replaced := current.get(process.rank)) and replaced.started >= boundary:
            # Those that outlive this moment stay: a job may replace one worker alone.
            boundary = process.started
            current = {r: p for r, p in current.items() if not _over_by(p, boundary)}
        current[process.rank] = process
    return list(current.values())


def _over_by(process: Process, moment: float) -> bool:
    if process.is_over:
        return process.last_seen < moment
    # On another host, a dead process only falls silent.
    return process.state == "silent" and not process.alive and process.last_seen < moment
