"""Judge the ranks whose heartbeat has stopped, though they are not known to be dead."""

import math
from collections.abc import Sequence

from torchkeel.debuginfo._layout import MISSED_BEATS
from torchkeel.debuginfo._status.findings import Finding, Suspect, name_ranks, subject
from torchkeel.debuginfo._status.model import Process
from torchkeel.debuginfo._status.waiting import Waits


def silent_ranks(members: Sequence[Process], stalled_after: float) -> list[tuple[Process, float]]:
    """Each with the length of its silence."""
    silent = [(p, p.silence) for p in members if p.state == "silent"]
    # One that was then stopped by the launcher fell silent long before the others ended.
    timed_out = [p.ended for p in members if p.cause == "timeout" and p.ended]
    first_timeout = min(timed_out, default=-math.inf)
    stopped = [p for p in members if p.state in ("terminated", "killed")]
    end = max((p.ended or p.last_seen for p in stopped), default=0)
    all_over = all(process.is_over for process in members)
    for p in (p for p in members if p.state in ("terminated", "running")):
        gap = first_timeout - p.last_seen
        if p.state == "running":  # The timeout may be on another host's clock. This age is not.
            gap = min(gap, p.silence)
        unheard = p.state == "terminated" and p.ended is None and all_over
        if unheard and end - p.last_seen >= stalled_after:
            gap = max(gap, end - p.last_seen)
        if gap >= MISSED_BEATS:
            silent.append((p, gap))
    return silent


def may_be_launching(process: Process) -> bool:
    return (
        process.queues and process.state == "silent" and bool(process.alive) and not process.stopped
    )


def blame(
    silent: list[tuple[Process, float]], members: Sequence[Process], waits: Waits
) -> Finding | None:
    """None if the silence is explained by a rank that is still heard."""
    suspects = [_suspect(process, seconds) for process, seconds in silent]
    if stopped := [suspect for suspect in suspects if suspect.cause == "stopped"]:
        return Finding(stopped if len(stopped) < len(members) or len(members) == 1 else [])
    if len(silent) == len(members):
        alone = len(members) == 1 and members[0].alive
        return Finding(suspects) if alone else None
    if not any(s.process.queues and s.cause == "gil" for s in suspects):
        return Finding(suspects)
    # A kernel launch can block with the GIL held, once a waiting rank's queue is full. Its last
    # heartbeat is too old to tell, but its scopes and its count of steps are exact.
    quiet = {suspect.rank for suspect in suspects}
    free = [p for r, p in waits.ranks.items() if r not in quiet and r not in waits.waiting]
    free = [process for process in free if process.rank not in waits.leaving]
    names = subject(quiet, "holds", "hold")
    if free and waits.awaited(among=[p.rank for p in free if p.rank is not None]):
        return None
    behind = _behind([*free, *(suspect.process for suspect in suspects)])
    if free and behind in free:
        reason = (
            f"is behind {name_ranks(quiet)}, whose kernel launches wait for it with the GIL held"
        )
        return Finding([Suspect(behind, "own-code", reason)])
    if not free and len(suspects) == 1:
        return Finding(suspects)
    if behind is not None:
        return Finding([suspect for suspect in suspects if suspect.process is behind])
    other = name_ranks(p.rank for p in free) if free else "another of them"
    either = f"either in its own code, or in a kernel launch that waits for {other}"
    return Finding(doubt=f"{names} the GIL: {either}")


def _behind(processes: list[Process]) -> Process | None:
    """The only one at the earliest step."""
    steps = [process.step for process in processes]
    if None in steps or len({process.counted_step for process in processes}) > 1:
        return None
    least = min(step or 0 for step in steps)
    return processes[steps.index(least)] if steps.count(least) == 1 else None


def _suspect(process: Process, seconds: float) -> Suspect:
    if process.stopped:
        cause, why = "stopped", "it is stopped, by SIGSTOP or a debugger"
    elif process.alive or process.is_over:
        cause, why = "gil", "a call holds the GIL, or the process is frozen"
    else:
        cause, why = "killed", "it was killed, its host is down, or it holds the GIL"
    return Suspect(process, cause, f"its heartbeat was silent for {seconds:.0f} s: {why}")
