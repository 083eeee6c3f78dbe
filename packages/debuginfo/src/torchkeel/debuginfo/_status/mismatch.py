"""Explain a death by collectives that do not match.

A rank that skips a collective pairs its next one with its peers' present one. If the sizes differ,
gloo aborts a rank that is sent more than it has room for, which is often an innocent one. The
survivors then lose their connections, at the same count but in different collectives.

A group of two has one survivor, and so nothing to compare: an abort looks just like a kill.
"""

from collections import defaultdict
from collections.abc import Sequence

from torchkeel.debuginfo._status.model import Group, Process
from torchkeel.debuginfo._status.waiting import name_group, name_ranks

Call = tuple[str, int | None]
"""An operation, and its size where that is known."""


def odd_ones_out(members: Sequence[Process]) -> list[tuple[Process, str]] | None:
    """None if no collectives differ. Otherwise the minority, with reasons, if there is one."""
    meetings: dict[tuple[object, ...], dict[Call, list[Process]]] = defaultdict(dict)
    groups: dict[object, Group] = {}
    for process in members:
        if (wait := process.wait) and (group := _group_of_failure(process)):
            groups[group.key] = group
            calls = meetings[group.key, group.count]
            calls.setdefault((wait.operation, wait.size), []).append(process)
    for (key, _), calls in meetings.items():
        group = groups[key]
        dead = [p for p in members if p.state == "killed" and p.rank in group.ranks]
        if dead and len(calls) > 1:
            for process in dead:
                if (call := _side_of(process, calls)) is not None:
                    calls[call].append(process)
            return _minority(calls, group)
    return None


def doubt_in_a_pair(dead: Process, members: Sequence[Process]) -> str | None:
    """What else a death in a group of two may mean.

    The survivor is no suspect even at a later `step`: it also gets there if its peer is killed
    after a step's last collective, as in the optimizer or a checkpoint.
    """
    for other in members:
        group = _group_of_failure(other)
        if group is not None and group.ranks == {dead.rank, other.rank}:
            return (
                f"if its output has EnforceNotMet, gloo aborted it because its collective did not "
                f"match rank {other.rank}'s in {name_group(group)}, and either may be at fault"
            )
    return None


def _group_of_failure(process: Process) -> Group | None:
    """The gloo group in whose collective the process lost a connection, with its last count."""
    if process.cause != "peer_lost" or process.wait is None:
        return None
    group = process.group(process.wait.group) if process.wait.kind == "collective" else None
    if process.wait.operation == "backward" and len(process.groups) == 1:
        group = process.groups[0]
    return group if group and group.open and group.backend == "gloo" and not group.sends else None


def _side_of(dead: Process, calls: dict[Call, list[Process]]) -> Call | None:
    """Its stack is old, but its scopes are exact, and gloo aborts only the smaller side."""
    step = dead.scopes.values.get("step")
    alike = [call for call, side in calls.items() if side[0].scopes.values.get("step") == step]
    if len(alike) == 1:
        return alike[0]
    sized = all(size is not None for _, size in calls)
    return min(calls, key=lambda call: call[1] or 0) if sized else None


def _minority(calls: dict[Call, list[Process]], group: Group) -> list[tuple[Process, str]]:
    usual = max(calls, key=lambda call: len(calls[call]))
    if 2 * len(calls[usual]) <= len(group.ranks):
        return []
    others = name_ranks(p.rank for p in calls[usual] if p.rank is not None)
    return [
        (
            process,
            f"skipped a collective, or made another than its peers: it was in {_spell(call)}, "
            f"while {others} were in {_spell(usual)}, in {name_group(group)}; "
            "gloo aborts a rank when sizes differ",
        )
        for call, side in calls.items()
        if call != usual
        for process in side
    ]


def _spell(call: Call) -> str:
    operation, size = call
    return operation if size is None else f"{operation} of {size} bytes"
