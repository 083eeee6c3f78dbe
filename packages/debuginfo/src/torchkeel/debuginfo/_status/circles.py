"""When every rank waits, find the one that took a wrong turn."""

from collections import Counter, defaultdict

from torchkeel.debuginfo._status import mismatch
from torchkeel.debuginfo._status.findings import (
    Finding,
    Suspect,
    name_group,
    name_operation,
    name_ranks,
    subject,
)
from torchkeel.debuginfo._status.model import Process
from torchkeel.debuginfo._status.waiting import Key, Waits

_JUST_RAISED = 3.0


def culprit(waits: Waits) -> Finding:
    """The first rule that names somebody decides. Otherwise the first doubt is given."""
    doubt = ""
    for rule in _RULES:
        finding = rule(waits)
        if finding is not None and finding.suspects:
            return finding
        doubt = doubt or (finding.doubt if finding else "")
    return Finding(doubt=doubt)


def raised(process: Process) -> Suspect | None:
    """It stands in the `finally` or `except` of an exception, and has done nothing since."""
    handling = process.handling
    if handling is None or process.changed - handling.since > _JUST_RAISED:
        return None
    if not handling.propagates and process.wait is None:  # The handler is ordinary code.
        return None
    reason = f"raised {handling.error}, and is stuck in a `finally` or `except` that hides it"
    return Suspect(process, "exception", reason, handling.site)


def _hiding_an_exception(waits: Waits) -> Finding | None:
    suspects = list(filter(None, map(raised, waits.ranks.values())))
    return Finding(suspects) if 2 * len(suspects) <= len(waits.ranks) else None


def _not_blocked(waits: Waits) -> Finding | None:
    """It has begun operations that it has not come to wait for, since its own code is stuck."""
    stuck = [waits.ranks[rank] for rank in waits.waiting if _is_in_its_own_code(waits.ranks[rank])]
    if not stuck or 2 * len(stuck) > len(waits.ranks) or not waits.none_can_complete():
        return None
    reason = "stands in its own code, while all other ranks wait"
    return Finding([Suspect(process, "own-code", reason) for process in stuck])


def _is_in_its_own_code(process: Process) -> bool:
    if process.queues:
        return process.doing in ("sleep", "loader", "child")
    return process.wait is None and process.doing != "poll"  # gloo blocks only in its own calls.


def _device_is_behind(waits: Waits) -> Finding | None:
    """All have queued one collective, and the devices of all but one have reached it."""
    for key, inside in waits.inside.items():
        late = [rank for rank, wait in inside.items() if not wait.started]
        same = len({wait.sequence for wait in inside.values()}) == 1
        all_there = len(inside) == len(waits.groups[key].ranks) > 1
        if same and all_there and len(late) == 1 and waits.first(late[0]) is inside[late[0]]:
            reason = (
                f"its device has not reached {inside[late[0]].operation} of "
                f"{name_group(waits.groups[key])}, as the others have: an earlier kernel hangs"
            )
            return Finding([Suspect(waits.ranks[late[0]], "own-code", reason)])
    return None


def _meetings(waits: Waits) -> dict[tuple[Key, str], set[int]]:
    """The ranks that stand in each operation of each group."""
    meetings: dict[tuple[Key, str], set[int]] = defaultdict(set)
    for rank in waits.waiting:
        process, wait = waits.ranks[rank], waits.first(rank)
        if (own := waits.group_of(rank, wait)) is not None:
            keys = [own.key]
        elif process.queues or (wait and wait.kind == "peer") or _is_connecting(process):
            keys = []
        else:  # Its stack names no group: take those where it is behind nobody.
            keys = waits.ahead_in(rank) or [group.key for group in process.groups]
            keys = [key for key in keys if waits.is_level(rank, key) and waits.counts[key][rank]]
        for key in keys:
            meetings[key, waits.doing([rank])].add(rank)
    return meetings


def _is_connecting(process: Process) -> bool:
    return process.wait is not None and process.wait.operation.startswith("set-up")


def _skipped(waits: Waits, rank: int, evidence: str) -> Suspect:
    wait = waits.first(rank)
    reason = f"skipped a collective, or made another than its peers: {evidence}"
    return Suspect(waits.ranks[rank], "mismatch", reason, wait.site if wait else None)


def _where(waits: Waits, rank: int) -> str:
    wait = waits.first(rank)
    if wait is None:
        return waits.doing([rank])
    group = waits.group_of(rank, wait)
    return name_operation(waits.ranks[rank], wait) + (f", in {name_group(group)}" if group else "")


def _at_a_later_step(waits: Waits) -> Finding | None:
    """It has gone on to a later `step`, yet has begun no more operations in the group."""
    # NCCL's ranks run ahead of their collectives, some further than others.
    blocking = [(r, p) for r, p in waits.ranks.items() if p.step is not None and not p.queues]
    if len({process.counted_step for _, process in blocking}) > 1:
        return None
    steps = {rank: process.step or 0 for rank, process in blocking}
    suspects, doubt = {}, ""
    for (key, _), waiters in _meetings(waits).items():
        counts = waits.counts[key]
        known = waiters & steps.keys() & counts.keys()
        if key in waits.sends or not known:
            continue
        first = min(known, key=lambda rank: steps[rank])
        later = [
            r
            for r in steps.keys() & counts.keys()
            if steps[r] > steps[first] and counts[r] <= counts[first]
        ]
        for rank in later:
            evidence = (
                f"rank {rank} is at step {steps[rank]}, while rank {first} waits for it at step "
                f"{steps[first]}, in {_where(waits, first)}"
            )
            if 2 * len(later) < len(counts):
                suspects[rank] = _skipped(waits, rank, evidence)
            else:
                doubt = f"{evidence}; either rank {rank} skipped a collective, or rank {first} "
                doubt += "made one too many"
    return Finding(list(suspects.values()), doubt)


def _against_a_majority(waits: Waits) -> Finding | None:
    """Most of a group wait for it in one collective, and it is with a minority in another."""
    meetings = _meetings(waits)
    alone = {rank for rank in waits.waiting if _is_connecting(waits.ranks[rank])}
    in_company: set[int] = set()
    for (key, _), ranks in meetings.items():
        if 2 * len(ranks) < len(waits.groups[key].ranks):
            alone |= ranks
        elif len(ranks) > 1:
            in_company |= ranks
    suspects = {}
    for (key, _), waiters in meetings.items():
        if 2 * len(waiters) > len(waits.groups[key].ranks) > 1:
            odd = waits.groups[key].ranks & waits.waiting - waiters
            if len(odd) > 1 or len(waits.waiting) > len(waiters) + 1:
                odd &= alone - in_company
            known = (r for r in odd if waits.first(r) or not waits.ranks[r].queues)
            for rank in (r for r in known if not _is_in_its_own_code(waits.ranks[r])):
                evidence = (
                    f"rank {rank} is in {_where(waits, rank)}; "
                    f"{name_ranks(waiters)} in {_where(waits, min(waiters))}"
                )
                suspects[rank] = _skipped(waits, rank, evidence)
    return Finding(list(suspects.values()))


def _short_of_a_twin(waits: Waits) -> Finding | None:
    """It reached the same line as other ranks with fewer operations, and is waited for."""
    suspects = {}
    for key, inside in waits.inside.items():
        waiters = [waits.ranks[rank] for rank in inside if not waits.ranks[rank].queues]
        most = Counter[tuple[str, ...]]()
        for process in waiters:
            most[tuple(process.stack)] = max(most[tuple(process.stack)], _total(process))
        for process in waiters:
            short = most[tuple(process.stack)] - _total(process)
            for group in process.groups if short else ():
                others = waits.inside.get(group.key)
                if (
                    group.key != key
                    and others
                    and group.key not in waits.sends
                    and process.rank is not None
                ):
                    evidence = (
                        f"it reached {waits.doing([process.rank])} with {short} fewer than other "
                        f"ranks, and {waits.wait_for_it(others, group.key)}"
                    )
                    suspects[process.rank] = _skipped(waits, process.rank, evidence)
    return Finding(list(suspects.values())) if len(suspects) == 1 else None


def _total(process: Process) -> int:
    return sum(group.count or 0 for group in process.groups)


def _who_stands_where(waits: Waits) -> Finding | None:
    places: dict[str, list[int]] = defaultdict(list)
    for rank in sorted(waits.waiting):
        places[_where(waits, rank)].append(rank)
    shown = [
        f"{subject(ranks, 'is', 'are')} in {place}" for place, ranks in list(places.items())[:4]
    ]
    if len(places) == 1:
        return Finding(doubt=f"{shown[0]}; either it is slow, or a device or the network is stuck")
    return Finding(
        doubt=f"{'; '.join(shown)}; any of them may have skipped an operation, or added one"
    )


_RULES = (
    _hiding_an_exception,
    lambda waits: mismatch.of_groups(waits.ranks),
    mismatch.in_a_hang,
    _not_blocked,
    _device_is_behind,
    _at_a_later_step,
    _against_a_majority,
    _short_of_a_twin,
    _who_stands_where,
)
