"""Give the cause for each rank that the others wait for."""

import dataclasses
import re
from collections.abc import Sequence

from torchkeel.debuginfo import _layout, _stacks
from torchkeel.debuginfo._status import circles, mismatch
from torchkeel.debuginfo._status.findings import (
    Finding,
    Suspect,
    name_operation,
    name_ranks,
    subject,
)
from torchkeel.debuginfo._status.model import Process
from torchkeel.debuginfo._status.waiting import Reasons, Waits

_FREE = "waits for no other rank"
_IN_A_WORKER = re.compile(r"data/_utils/fetch\.py:|worker\.py:\d+ in _worker_loop$")


def the_awaited(waits: Waits, awaited: Reasons) -> Finding | None:
    if not awaited:
        return None
    if finding := mismatch.of_groups(waits.ranks):
        return finding
    stayers = [rank for rank in awaited if rank not in waits.leaving]
    # One that waits for a key of the store may be waiting for another of them.
    stayers = [rank for rank in stayers if waits.ranks[rank].doing != "store"] or stayers
    if not stayers and (finding := _one_too_many(waits, awaited)):
        return finding
    return Finding([_suspect(waits, rank, awaited[rank]) for rank in stayers or awaited])


def terminated(process: Process) -> Suspect:
    return Suspect(process, "killed", "was sent SIGTERM or SIGINT, and no other rank was")


def _suspect(waits: Waits, rank: int, waiters: str) -> Suspect:
    process = waits.ranks[rank]
    if (suspect := circles.raised(process)) and process.state != "finished":
        return dataclasses.replace(suspect, reason=f"{suspect.reason}; {waiters}")
    if rank in waits.leaving:
        verb = "has exited" if process.state == "finished" else "is exiting"
        return Suspect(process, "left-early", f"{verb}, while {waiters}")
    what = _FREE
    if process.doing == "debugger":
        what = "is at a debugger's prompt"
    elif process.idle < min(process.quiet, _layout.MISSED_BEATS):
        what = f"was {process.activity} for longer than the others could wait"
    elif process.computing:
        what = "computes or spins, with no sign of progress"
    if process.handling is not None:
        what = f"handles {process.handling.error}, and {what}"
    return Suspect(process, "own-code", f"{what}, while {waiters}")


def with_its_worker(suspect: Suspect, helpers: Sequence[Process]) -> Suspect:
    """A rank that waits for a batch is not where the trouble is."""
    if suspect.cause != "own-code" or suspect.process.doing != "loader":
        return suspect
    worker = max(filter(_holds_a_batch, helpers), key=lambda helper: helper.idle, default=None)
    waits = "waits for a worker of its loader" + (f" (pid {worker.pid})" if worker else "")
    reason = f"{waits}, while {suspect.reason.partition(', while ')[2] or 'all other ranks wait'}"
    site = _stacks.user_frame(worker.stack) if worker else None
    return Suspect(suspect.process, "loader-worker", reason, site)


def _holds_a_batch(worker: Process) -> bool:
    if worker.state == "finished" or not any(map(_IN_A_WORKER.search, worker.stack)):
        return worker.stopped
    is_idle = any("multiprocessing/queues.py" in frame for frame in worker.stack[-6:])
    return worker.state == "silent" or not is_idle


def _one_too_many(waits: Waits, left: Reasons) -> Finding | None:
    """A few ranks stand in a collective that all the others have left without."""
    for key, inside in waits.inside.items():
        gone = waits.groups[key].ranks & left.keys()
        if len(gone) < len(inside):
            continue
        rank, wait = next(iter(inside.items()))
        process = waits.ranks[rank]
        evidence = (
            f"{subject(inside, 'is', 'are')} in {name_operation(process, wait)}, and "
            f"{subject(gone, 'has', 'have')} exited without it"
        )
        if len(gone) > len(inside):
            reason = f"made a collective that its peers did not: {evidence}"
            odd = [(waits.ranks[rank], wait.site) for rank, wait in inside.items()]
            return Finding([Suspect(each, "mismatch", reason, site) for each, site in odd])
        # A call that the loop makes in every step is not the extra one.
        if wait.repeats is False and all(waits.ranks[r].steps == process.steps for r in gone):
            either = f"either {name_ranks(gone)} left early, or that call is one too many"
            return Finding(doubt=f"{evidence}; {either}")
    return None
