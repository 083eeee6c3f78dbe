"""Of the ranks that have died, find those whose death was no mere result of something earlier."""

import dataclasses
from collections.abc import Callable, Sequence

from torchkeel.debuginfo._layout import MISSED_BEATS
from torchkeel.debuginfo._status.findings import Suspect, who
from torchkeel.debuginfo._status.model import Process


def may_be_the_watchdogs(process: Process) -> bool:
    """NCCL's watchdog aborts a rank when a collective times out, or loses its peer."""
    if process.state != "killed" or not process.queues:
        return False
    if process.crash is None:
        return not process.sees_crashes and waited_long(process)
    return process.crash == "Aborted" and bool(
        process.crashed_outside_python or waited_long(process)
    )


def waited_long(process: Process) -> bool:
    waiting = process.wait is not None or bool(process.unfinished_collective)
    return process.last_wait is not None or (waiting and process.quiet >= MISSED_BEATS)


def as_it_waited(process: Process) -> Process:
    """Where the process stood before a timeout let it go on, as far as that is known."""
    last = process.last_wait
    if (
        last is not None
        and process.is_over
        and process.state != "finished"
        and process.cause != "own"
    ):
        groups = [
            dataclasses.replace(g, count=last.counts.get(g.name), open=True) for g in process.groups
        ]
        return dataclasses.replace(process, wait=last.wait, pending=last.pending, groups=groups)
    if process.heartbeat < process.changed and process.ended is None and not process.queues:
        # A heartbeat from before the last change of scope does not say where the process is.
        return dataclasses.replace(process, wait=None, unfinished_collective=None)
    return process


def death_of(process: Process) -> Suspect:
    if process.crash:
        return Suspect(process, "crashed", f"crashed: {process.crash}")
    if process.sees_crashes:
        return Suspect(
            process, "killed", "was killed without warning, by SIGKILL or the OOM killer"
        )
    reason = "died without warning: SIGKILL, the OOM killer or a crash"
    return Suspect(process, "died", f"{reason}; after a crash, its own faulthandler has the stack")


def first_deaths(members: Sequence[Process], held_up: Callable[[], bool]) -> list[Suspect]:
    """`held_up` says whether the waits lead to a rank that is stuck."""
    killed = [p for p in members if p.state == "killed" and not may_be_the_watchdogs(p)]
    if not killed:
        return []
    errors = [p.ended for p in members if p.state == "failed" and p.ended is not None]
    first = min([*errors, *(p.last_seen for p in killed)])
    unexplained = [process for process in killed if not process.crash]
    if any(p.cause == "own" for p in members) and len(unexplained) == len(members) - 1 > 1:
        return []  # That is a launcher's answer to the exception.
    early = [p for p in killed if p.last_seen < first + MISSED_BEATS]
    if crashed := [process for process in early if process.crash]:
        return [death_of(min(crashed, key=lambda process: process.ended or 0))]
    if len(early) == len(members) > 1:
        return []
    # An operator or a launcher may kill the ranks that wait, to end a hang.
    a_survivor_waits = any(p.wait for p in members if p.state in ("running", "failed"))
    return [
        death_of(process)
        for process in early
        if not (waited_long(process) and (process.queues or not a_survivor_waits) and held_up())
    ]


def first_error(members: Sequence[Process]) -> list[Suspect]:
    """A timeout or a lost connection is another rank's doing, however early it came."""
    failed = [p for p in members if p.state == "failed" and p.cause == "own"]
    if not failed:
        return []
    first = min(failed, key=lambda process: process.ended or 0)
    also = sum(p.error == first.error for p in failed) - 1
    reason = f"raised the first uncaught exception, {first.error}"
    if (first.error or "").startswith(("SystemExit", "exit code")):
        reason = f"was the first to exit with an error, {first.error}"
    if also:
        reason += f" (so did {also} more)"
    if rivals := [p for p in failed if p.host != first.host and p.error != first.error]:
        rival = min(rivals, key=lambda process: process.ended or 0)
        reason += (
            f"; if the hosts' clocks differ, {who([rival])} may have been first: {rival.error}"
        )
    return [Suspect(first, "exception", reason)]


def first_abort(members: Sequence[Process]) -> list[Suspect]:
    """With no other explanation: the watchdog also aborts a rank whose own device has failed."""
    aborted = [p for p in members if p.state == "killed" and p.crash]
    if not aborted or any(map(waited_long, aborted)):
        return []
    return [death_of(min(aborted, key=lambda process: process.ended or 0))]
