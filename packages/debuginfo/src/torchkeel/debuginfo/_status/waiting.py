"""In a job that stands still, find the ranks that the others wait for.

A rank with unfinished work waits, wherever its stack stands and however far behind its counts are.
So the suspects are the ranks that someone waits for, and that wait for nobody. The flight recorder
and the stacks say who waits, and often for whom. Counts fill in where they cannot.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from torchkeel.debuginfo._status.findings import name_group, subject
from torchkeel.debuginfo._status.model import Group, Process, Wait

Key = tuple[str, str]
Reasons = dict[int, str]


def _operations(process: Process) -> list[Wait]:
    """What it certainly waits in, in the order in which it will have to get past them."""
    wait = process.wait
    if wait is None or wait.kind == "possible":
        return process.pending
    # gloo's flight recorder knows no sends, and NCCL's no group that is still connecting.
    if not process.pending or (wait.kind == "peer" and not process.queues):
        return [wait, *process.pending]
    return process.pending


class Waits:
    """Who waits for whom. It works by group, so thousands of ranks cost no square.

    Ranks that are `moving` pass through waits all the time, and are not taken to be waiting.
    """

    def __init__(
        self, ranks: Mapping[int, Process], complete: bool, moving: Collection[int] = ()
    ) -> None:
        self.ranks = ranks
        self.complete = complete
        self.groups: dict[Key, Group] = {}
        self.counts: dict[Key, dict[int, int]] = defaultdict(dict)
        self.sends: set[Key] = set()
        """The groups whose counts cannot be compared."""
        self.inside: dict[Key, dict[int, Wait]] = defaultdict(dict)
        self.operations: dict[int, list[Wait]] = {}
        still = {r for r, p in ranks.items() if r not in moving and p.state != "finished"}
        for rank, process in ranks.items():
            self.operations[rank] = _operations(process) if rank in still else []
            for group in process.groups:
                self.groups[group.key] = group
                if group.sends:
                    self.sends.add(group.key)
                if group.open and group.count is not None:
                    self.counts[group.key][rank] = group.count
            for wait in self.operations[rank]:
                if (own := self.group_of(rank, wait)) is not None:
                    self.inside[own.key].setdefault(rank, wait)
        # A rank that has destroyed its groups may be about to make new ones, as the others are.
        has_groups = {r for r, p in ranks.items() if any(group.open for group in p.groups)}
        self.leaving = {
            rank
            for rank, p in ranks.items()
            if p.state == "finished"
            or (p.doing == "exit" and not p.unfinished_collective)
            or (has_groups and p.groups and rank not in has_groups and p.cause is None)
        }
        self._all_connecting = not has_groups
        self._partly_seen = {
            key for key, g in self.groups.items() if not complete and not ranks.keys() >= g.ranks
        }
        self._lowest = {key: min(counts.values()) for key, counts in self.counts.items()}
        self._highest = {key: max(counts.values()) for key, counts in self.counts.items()}
        self._certain = {r for r in still if self.operations[r] or ranks[r].unfinished_collective}
        self._anyone_blocked = any(ranks[rank].wait for rank in still)
        self._perhaps = {r for r in still - self._certain if self._may_wait(ranks[r])}
        self.waiting = self._certain | {r for r in self._perhaps if self._is_held_up(r)}

    def group_of(self, rank: int, wait: Wait | None) -> Group | None:
        return self.ranks[rank].group(wait.group) if wait and wait.kind == "collective" else None

    def first(self, rank: int) -> Wait | None:
        return next(iter(self.operations[rank]), None)

    def _may_wait(self, process: Process) -> bool:
        """Only where the backend does not say. NCCL's ranks block on any line."""
        could_block = process.wait is not None or (process.queues and self._anyone_blocked)
        return process.unfinished_collective is None and could_block

    def _is_held_up(self, rank: int) -> bool:
        # Perhaps blocked, and behind nobody: it cannot be what holds up a collective.
        process = self.ranks[rank]
        level = all(self.is_level(rank, group.key) for group in process.groups)
        return bool(self.ahead_in(rank)) or (process.wait is not None and level)

    def is_level(self, rank: int, key: Key) -> bool:
        """Whether it has begun as many operations in the group as any member."""
        return key not in self.sends and self.counts[key].get(rank, -1) == self._highest.get(key)

    def ahead_in(self, rank: int) -> list[Key]:
        return [
            group.key
            for group in self.ranks[rank].groups
            if group.key not in self.sends
            and self.counts[group.key].get(rank, 0) > self._lowest.get(group.key, 0)
        ]

    def awaited(self, among: Collection[int] | None = None) -> Reasons:
        """The ranks that are waited for and wait for nobody, each with who waits for it."""
        free = self.ranks.keys() - self.waiting
        if among is not None:
            free &= set(among)
        reasons = self._reasons(free)
        # One that may itself be waiting is named only if nobody else explains the stall.
        firm = {r for r in free if r not in self._perhaps or not self.ranks[r].wait}
        if not self.complete:
            free -= {r for r in self._perhaps if self._may_wait_for_the_unseen(r)}
        for candidates in (firm & free, free - firm):
            found = {rank: reasons[rank] for rank in candidates if rank in reasons}
            if found := found or self._by_elimination(candidates):
                return found
        return {}

    def _may_wait_for_the_unseen(self, rank: int) -> bool:
        return any(group.key in self._partly_seen for group in self.ranks[rank].groups)

    def _reasons(self, free: set[int]) -> Reasons:
        reasons: Reasons = {}
        senders: dict[int, list[int]] = defaultdict(list)
        blind: dict[Key, set[int]] = defaultdict(set)
        for rank in self.waiting:
            for wait in self.operations[rank]:
                if wait.peer is not None:
                    senders[wait.peer].append(rank)
            if all(wait.kind == "unknown" for wait in self.operations[rank]):
                for key in self.ahead_in(rank):
                    blind[key].add(rank)
        for key, waiters in blind.items():
            reasons |= self._behind(key, waiters, free)
        for key, inside in self.inside.items():
            if key not in self.sends and self.counts[key]:
                reasons |= self._behind(key, inside, free)
                absent = self.groups[key].ranks & free - self.counts[key].keys()
            else:  # Sends and receives have blurred the counts, but absence is plain.
                absent = self.groups[key].ranks & free
            if absent and key not in self._partly_seen:
                stayers = {rank for rank in absent if rank not in self.leaving}
                reasons = dict.fromkeys(stayers or absent, self.wait_for_it(inside, key)) | reasons
        for peer in senders.keys() & free:
            reasons[peer] = self.wait_for_it(senders[peer])
        return reasons

    def _behind(self, key: Key, waiters: Collection[int], free: set[int]) -> Reasons:
        counts = self.counts[key]
        most = max((counts[rank] for rank in waiters if rank in counts), default=0)
        late = [rank for rank in free & counts.keys() if counts[rank] < most]
        reason = self.wait_for_it(waiters, key) if late else ""
        return {r: f"{reason}; it has begun {counts[r]} operations there, of {most}" for r in late}

    def wait_for_it(self, waiters: Collection[int], key: Key | None = None) -> str:
        where = f" of {name_group(self.groups[key])}" if key else ""
        return f"{subject(waiters, 'waits', 'wait')} for it in {self.doing(waiters, key)}{where}"

    def doing(self, ranks: Iterable[int], key: Key | None = None) -> str:
        inside = self.inside.get(key, {}) if key else {}
        waits = (inside.get(r) or self.first(r) or self.ranks[r].wait for r in ranks)
        return " or ".join(sorted({w.operation if w else "a collective" for w in waits}))

    def _by_elimination(self, free: set[int]) -> Reasons:
        """For waits that name no peer, as `irecv().wait()`: the few who are not waiting."""
        vague = {rank for rank in self._certain if self._is_vague(rank)}
        if not vague or not self.complete:
            return {}
        free = {r for r in free if r not in self.leaving} or free
        if len(free) > len(self.waiting) and not self._all_connecting:  # That takes every rank.
            return {}
        return dict.fromkeys(free, f"{subject(vague, 'waits', 'wait')} in {self.doing(vague)}")

    def _is_vague(self, rank: int) -> bool:
        waits = self.operations[rank]
        return all(wait.peer is None and not self.group_of(rank, wait) for wait in waits)

    def none_can_complete(self) -> bool:
        """Whether every operation that a rank stands in lacks a partner that stands in it too."""
        firsts = {rank: self.first(rank) for rank in self.waiting}
        meetings: dict[Key, set[int]] = defaultdict(set)
        for rank, wait in firsts.items():
            if (group := self.group_of(rank, wait)) is not None:
                meetings[group.key].add(rank)
            elif (
                wait is None
                or wait.peer is None
                or any(
                    theirs.peer == rank and theirs.operation != wait.operation
                    for theirs in self.operations.get(wait.peer, ())
                )
            ):
                return False
        for key, present in meetings.items():
            counts = {} if key in self.sends else self.counts[key]
            least = min((counts.get(rank, 0) for rank in present), default=0)
            absent = self.groups[key].ranks - present
            # A member that is past the operation, as the root of a broadcast may be, is not needed.
            if not any(r in self.inside[key] or counts.get(r, -1) < least for r in absent):
                return False
        return bool(firsts)
