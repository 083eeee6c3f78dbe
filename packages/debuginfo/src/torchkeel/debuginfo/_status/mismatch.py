"""Find ranks whose collectives do not match, and which of them differs from the rest.

A rank that skips a collective, or makes one too many, pairs its next with another of its peers'.
On NCCL they all hang. On gloo they hang if the kinds differ. If only the sizes do, gloo aborts a
rank that is sent more than it has room for, which is often an innocent one.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torchkeel.debuginfo._layout import parse_ranks
from torchkeel.debuginfo._status.findings import (
    Finding,
    Suspect,
    name_group,
    name_operation,
    name_ranks,
    site_of,
    subject,
)
from torchkeel.debuginfo._status.model import Group, Process, Wait
from torchkeel.debuginfo._status.waiting import Waits

Side = list[tuple[Process, Wait]]
"""Ranks that agree, each with its operation."""
_DIFFERS = "skipped a collective, or made another than its peers"
_ITEM_SIZES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Byte": 1}
_NEEDS_ALL = re.compile(r"all_|barrier|reduce_scatter")
_IN_A_COLLECTIVE = re.compile(
    r"distributed_c10d\.py:\d+ in ((?:all_|reduce|gather|scatter|broadcast|barrier)\w*)$"
    r"|autograd/graph\.py:\d+ in _engine_run_(backward)$"
)


def _signature(wait: Wait) -> object:
    return wait.operation, wait.size if wait.elements is None else (wait.elements, wait.dtype)


def _describe(sides: Sequence[Side], verb: tuple[str, str]) -> str:
    """`rank 0 is in all_reduce of 1,000 floats at a.py:41; ranks 1,2 in all_reduce of 1 at ...`."""
    (process, first), *_ = sides[0]
    parts = [f"{subject(_ranks(sides[0]), *verb)} in {name_operation(process, first)}"]
    for side in sides[1:4]:
        process, wait = side[0]
        operation = name_operation(process, wait, with_unit=wait.dtype != first.dtype)
        parts.append(f"{name_ranks(_ranks(side))} in {operation}")
    return "; ".join(parts)


def _ranks(side: Side) -> list[int | None]:
    return [process.rank for process, _ in side]


def _minority(sides: list[Side], group: Group, verb: tuple[str, str], note: str = "") -> Finding:
    *odd, usual = sides = sorted(sides, key=len)
    evidence = f"{_describe(sides, verb)}, in {name_group(group)}{note}"
    if 2 * len(usual) <= len(group.ranks):
        return Finding(doubt=f"{evidence}; either side may have skipped a collective, or added one")
    return Finding(
        [
            Suspect(process, "mismatch", f"{_DIFFERS}: {evidence}", site_of(process, wait))
            for side in odd
            for process, wait in side
        ]
    )


def in_a_hang(waits: Waits) -> Finding | None:
    """Ranks stand at one place in a group's order, but in different collectives."""
    doubt = None
    for key, inside in waits.inside.items():
        listed = {wait.sequence is not None for wait in inside.values()}
        if len(listed) > 1 or (listed == {False} and key in waits.sends):
            continue  # The stack and the flight recorder have different names for one call.
        places: dict[object, dict[object, Side]] = defaultdict(lambda: defaultdict(list))
        for rank, wait in inside.items():
            place = waits.counts[key].get(rank) if wait.sequence is None else wait.sequence
            places[place][_signature(wait)].append((waits.ranks[rank], wait))
        for sides in (list(place.values()) for place in places.values() if len(place) > 1):
            finding = _minority(sides, waits.groups[key], ("is", "are"))
            if finding.suspects:
                return finding
            doubt = doubt or finding
    return doubt


def of_groups(ranks: Mapping[int, Process]) -> Finding | None:
    """Ranks gave `new_group` different members for what torch takes to be one group."""
    claims: dict[str, dict[str, list[Process]]] = defaultdict(lambda: defaultdict(list))
    for process in ranks.values():
        for group in process.groups:
            if group.open and group.name.isdecimal():  # torch numbers them in order of creation.
                claims[group.name][group.members].append(process)
        if (wait := process.wait) and wait.members and wait.group and not process.group(wait.group):
            claims[wait.group][wait.members].append(process)
    for name, sides in claims.items():
        sets = [parse_ranks(members) for members in sides]
        if sum(map(len, sets)) == len(frozenset().union(*sets)):
            continue
        ordered = sorted(sides.items(), key=lambda side: len(side[1]))
        evidence = "; ".join(
            f"{name_ranks(p.rank for p in side)} made group {name} of ranks {members}"
            for members, side in ordered[:4]
        )
        *odd, (_, usual) = ordered
        if len(usual) < 2 or len(usual) <= sum(len(side) for _, side in odd):
            return Finding(doubt=f"{evidence}; either side may have the wrong list of ranks")
        reason = f"made other process groups than its peers: {evidence}"
        return Finding([Suspect(p, "mismatch", reason) for _, side in odd for p in side])
    return None


def behind_an_abort(members: Sequence[Process]) -> Finding | None:
    """Explain deaths that may be gloo's doing, from where the survivors lost their connections."""
    dead = [p for p in members if p.state == "killed" and not p.queues and _may_be_aborted(p)]
    if not dead:
        return None
    meetings: dict[object, Side] = defaultdict(list)
    for process in members:
        if (lost := _lost_in(process)) is not None:
            group = process.group(lost.group)
            if group and group.open and any(p.rank in group.ranks for p in dead):
                meetings[group.key, lost.sequence or group.count].append((process, lost))
    findings = [_explain(survivors, dead, members) for survivors in meetings.values()]
    found = max(filter(None, findings), key=lambda finding: len(finding.suspects), default=None)
    if found is None and (aborted := [p for p in dead if p.crash and p.groups]):
        return _either(aborted, "a thread of C++ code aborted on its own")
    return found


def _may_be_aborted(process: Process) -> bool:
    if process.crash:
        return process.crash == "Aborted" and bool(process.crashed_outside_python)
    return not process.sees_crashes


def _lost_in(process: Process) -> Wait | None:
    """The collective in which a rank lost a connection, or still stands."""
    if process.cause != "peer_lost" and (process.is_over or not process.pending):
        return None
    wait = next(iter(process.pending), process.wait)
    if wait and wait.operation == "backward" and len(process.groups) == 1:
        return Wait("collective", "backward", process.groups[0].name, None, None)
    return wait if wait and wait.kind == "collective" else None


def _seen_in(process: Process) -> Wait | None:
    """The collective that a signal found it in. Its group and size are unknown."""
    found = _IN_A_COLLECTIVE.search(process.stack[-1]) if process.stack else None
    if not found or not process.exact_stack:
        return None
    return Wait("collective", found[1] or found[2], None, None, None)


def _explain(survivors: Side, dead: list[Process], members: Sequence[Process]) -> Finding | None:
    group = survivors[0][0].group(survivors[0][1].group)
    assert group is not None
    by_signature: dict[object, Side] = defaultdict(list)
    for process, wait in survivors:
        by_signature[_signature(wait)].append((process, wait))
    sides = list(by_signature.values())
    dead = [process for process in dead if process.rank in group.ranks]
    stopped = [p for p in members if p.state == "terminated" and p.rank in group.ranks]
    strays = [process for process in (*dead, *stopped) if not _join_a_side(process, sides)]
    elsewhere = [(process, seen) for process in strays if (seen := _seen_in(process))]
    # No rank gets past such a collective alone, so the only one that is elsewhere has skipped it.
    skipped = len(elsewhere) == 1 and _NEEDS_ALL.match(survivors[0][1].operation)
    died_together = len(elsewhere) == len(dead) > 1 and len({site_of(*e) for e in elsewhere}) == 1
    if len(sides) == 1 and (skipped or died_together):
        sides.append(elsewhere)
    if len(sides) > 1:
        return _minority(
            sides, group, ("was", "were"), ", and gloo aborts a rank when sizes differ"
        )
    all_agree = len(dead) == 1 and len(survivors) == len(group.ranks) - 1 > 1
    if not dead[0].crash:
        alone = len(survivors) == 1 and (len(group.ranks) == 2 or elsewhere or stopped)
        # A survivor that did as it always does, or sent next to nothing, cannot have caused it.
        wait = survivors[0][1]
        harmless = wait.repeats or wait.operation == "barrier" or wait.elements == 1
        return _either(dead, "it was killed or crashed") if alone and not harmless else None
    if all_agree and _seen_in(dead[0]):
        reason = (
            f"made a smaller collective than its peers, for which gloo aborted it: "
            f"{_describe([survivors], ('was', 'were'))}, in {name_group(group)}"
        )
        return Finding([Suspect(dead[0], "mismatch", reason)])
    if all_agree:
        return Finding([Suspect(dead[0], "crashed", "crashed in a thread of C++ code: Aborted")])
    return None


def _join_a_side(process: Process, sides: list[Side]) -> bool:
    """Place a rank that could not list its operation: by its line, or else by its step."""
    if (wait := _seen_in(process)) is not None:
        alike = [side for side in sides if site_of(*side[0]) == site_of(process, wait)]
    elif process.state == "killed" and not process.crash and len(sides) > 1:
        alike = [side for side in sides if side[0][0].step == process.step] or sides
    else:
        return False
    if len(alike) > 1 and process.state == "killed":  # gloo aborts only the smaller side.
        sizes = [_bytes(side[0][1]) for side in alike]
        alike = [side for side in alike if all(sizes) and _bytes(side[0][1]) == min(sizes)]
    if len(alike) == 1:
        alike[0].append((process, alike[0][0][1]))
    return len(alike) == 1


def _bytes(wait: Wait) -> int:
    """0 if unknown."""
    return wait.size or (wait.elements or 0) * _ITEM_SIZES.get(wait.dtype or "", 0)


def _either(dead: Sequence[Process], otherwise: str) -> Finding:
    return Finding(
        doubt=f"{name_ranks(p.rank for p in dead)} died first: either gloo aborted it because two "
        f"ranks disagreed on a collective, which leaves EnforceNotMet in its output and may be "
        f"the fault of either, or {otherwise}"
    )
