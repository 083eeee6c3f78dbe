"""In a job that stands still, find the ranks that the others wait for.

A rank that waits is innocent, however far behind its counts are, unless the waits form a circle.
So the suspects are the ranks that someone waits for, and that wait for nobody. Stacks say who
waits, and often for whom. Counts fill in where a stack cannot tell, as in a backward pass.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from torchkeel.debuginfo._layout import spell_ranks
from torchkeel.debuginfo._status.model import Group, Process

Key = tuple[str, str]
Reasons = dict[int, str]


def name_ranks(ranks: Iterable[int]) -> str:
    unique = set(ranks)
    return f"rank{'s' * (len(unique) > 1)} {spell_ranks(unique)}"


def _subject(ranks: Iterable[int], singular: str, plural: str) -> str:
    unique = set(ranks)
    return f"{name_ranks(unique)} {plural if len(unique) > 1 else singular}"


def name_group(group: Group) -> str:
    if group.description == "default_pg":
        return "the default group"
    name = group.name if group.description in ("", "undefined") else group.description
    return f"group {name[:24]} ({group.members})"


class Waits:
    """Who waits for whom. It works by group, so thousands of ranks cost no square."""

    def __init__(self, ranks: Mapping[int, Process], complete: bool) -> None:
        self._ranks = ranks
        self._complete = complete
        self._groups: dict[Key, Group] = {}
        self._counts: dict[Key, dict[int, int]] = defaultdict(dict)
        self._sends: set[Key] = set()
        self._inside: dict[Key, set[int]] = defaultdict(set)
        for rank, process in ranks.items():
            for group in process.groups:
                self._groups[group.key] = group
                if group.sends:
                    self._sends.add(group.key)
                if group.open and group.count is not None:
                    self._counts[group.key][rank] = group.count
            if (collective := self._collective_of(rank)) is not None:
                self._inside[collective.key].add(rank)
        self._partly_seen = {
            key for key, g in self._groups.items() if not complete and not ranks.keys() >= g.ranks
        }
        self._lowest = {key: min(counts.values()) for key, counts in self._counts.items()}
        self._highest = {key: max(counts.values()) for key, counts in self._counts.items()}
        self._certain = {r for r, p in ranks.items() if p.wait and p.wait.kind != "possible"}
        self._anyone_blocked = any(p.wait for p in ranks.values())
        self._perhaps = {r for r in ranks.keys() - self._certain if self._may_wait(ranks[r])}
        self.waiting = self._certain | {r for r in self._perhaps if self._is_held_up(r)}

    def _collective_of(self, rank: int) -> Group | None:
        wait = self._ranks[rank].wait
        return self._ranks[rank].group(wait.group) if wait and wait.kind == "collective" else None

    def _may_wait(self, process: Process) -> bool:
        if process.state == "finished":
            return False
        # A GPU's collectives return at once, and the rank blocks later, on any line.
        on_gpus = any(group.backend != "gloo" for group in process.groups)
        return bool(
            process.wait or process.unfinished_collective or (on_gpus and self._anyone_blocked)
        )

    def _is_held_up(self, rank: int) -> bool:
        process = self._ranks[rank]
        ahead = any(self._is_ahead(rank, g) for g in process.groups if g.key not in self._sends)
        if process.wait and process.unfinished_collective is not None:
            return process.unfinished_collective
        # Perhaps blocked, and behind nobody: it cannot be what holds up a collective.
        return ahead or (process.wait is not None and self._is_level(rank))

    def _is_level(self, rank: int) -> bool:
        return all(
            group.key not in self._sends and group.count == self._highest.get(group.key)
            for group in self._ranks[rank].groups
        )

    def _is_ahead(self, rank: int, group: Group) -> bool:
        count = self._counts[group.key].get(rank)
        return count is not None and count > self._lowest[group.key]

    def suspects(self, eligible: Callable[[Process], bool] | None = None) -> Reasons:
        """With `eligible`, only such ranks are named, and circles of waits are not looked at."""
        free = {
            rank
            for rank in self._ranks.keys() - self.waiting
            if eligible is None or eligible(self._ranks[rank])
        }
        awaited = self._awaited(free)
        # One that may itself be waiting is named only if nobody else explains the stall.
        firm = {r for r in free if r not in self._perhaps or not self._ranks[r].wait}
        if not self._complete:
            free -= {r for r in self._perhaps if self._may_wait_for_the_unseen(r)}
        for candidates in (firm & free, free - firm):
            found = {rank: awaited[rank] for rank in candidates if rank in awaited}
            if found := found or self._by_elimination(candidates):
                return {rank: self._opening(rank) + reason for rank, reason in found.items()}
        if eligible is None and self._complete:
            return self._at_a_later_step() or self._against_a_majority() or self._short_of_a_twin()
        return {}

    def _may_wait_for_the_unseen(self, rank: int) -> bool:
        process = self._ranks[rank]
        unseen = any(group.key in self._partly_seen for group in process.groups)
        return unseen and process.unfinished_collective is not False

    def _opening(self, rank: int) -> str:
        process = self._ranks[rank]
        if process.state == "finished":
            return "has exited, so it skipped a collective or left early: "
        return "waits for no other rank, while "

    def _awaited(self, free: set[int]) -> Reasons:
        """Why each free rank is waited for, where a stack or a count says so."""
        reasons: Reasons = {}
        senders: dict[int, list[int]] = defaultdict(list)
        blind: dict[Key, set[int]] = defaultdict(set)
        for rank in self.waiting:
            wait = self._ranks[rank].wait
            if wait and wait.peer is not None:
                senders[wait.peer].append(rank)
            elif not self._collective_of(rank) and not (wait and wait.kind == "peer"):
                for group in self._ranks[rank].groups:
                    if group.key not in self._sends and self._is_ahead(rank, group):
                        blind[group.key].add(rank)
        for key, waiters in blind.items():
            reasons |= self._behind(key, waiters, free)
        for key, waiters in self._inside.items():
            behind = self._behind(key, waiters, free) if key not in self._sends else {}
            if not behind and key not in self._partly_seen:
                # Sends and receives have blurred the counts, but absence is plain.
                absent = self._groups[key].ranks & free
                behind = dict.fromkeys(absent, self._wait_for_it(waiters, key))
            reasons |= behind
        for peer in senders.keys() & free:
            reasons[peer] = self._wait_for_it(senders[peer])
        return reasons

    def _behind(self, key: Key, waiters: set[int], free: set[int]) -> Reasons:
        counts = self._counts[key]
        most = max((counts[rank] for rank in waiters if rank in counts), default=0)
        late = [rank for rank in free & counts.keys() if counts[rank] < most]
        reason = self._wait_for_it(waiters, key) if late else ""
        return {r: f"{reason}; it has begun {counts[r]} operations there, of {most}" for r in late}

    def _wait_for_it(self, waiters: Iterable[int], key: Key | None = None) -> str:
        where = f" of {name_group(self._groups[key])}" if key else ""
        return f"{_subject(waiters, 'waits', 'wait')} for it in {self._doing(waiters)}{where}"

    def _doing(self, ranks: Iterable[int]) -> str:
        waits = (self._ranks[rank].wait for rank in ranks)
        return " or ".join(sorted({w.operation if w else "a collective" for w in waits}))

    def _by_elimination(self, free: set[int]) -> Reasons:
        """For waits that name no peer, as `irecv().wait()`: the few who are not waiting."""
        vague = {
            rank
            for rank in self._certain
            if (wait := self._ranks[rank].wait)
            and wait.peer is None
            and not self._collective_of(rank)
        }
        if not vague or not self._complete:
            return {}
        free = {r for r in free if self._ranks[r].state != "finished"} or free
        if len(free) > len(self.waiting):
            return {}
        reason = f"{_subject(vague, 'waits', 'wait')} in {self._doing(vague)}"
        return dict.fromkeys(free, reason)

    # In a circle every rank waits. One of them took a wrong turn, usually by skipping a collective.

    def _meetings(self) -> dict[tuple[Key, str], set[int]]:
        """The ranks that stand in each operation of each group."""
        meetings: dict[tuple[Key, str], set[int]] = defaultdict(set)
        for key, group in self._groups.items():
            counts = self._counts[key]
            most = max(counts.values(), default=0)
            for rank in group.ranks & self.waiting:
                wait, own = self._ranks[rank].wait, self._collective_of(rank)
                if own is None:  # Its stack names no group: take those where it is behind nobody.
                    there = not (wait and wait.kind == "peer") and key not in self._sends
                    there = there and counts.get(rank, most) == most > 0
                    there = there and (
                        self._is_ahead(rank, group) or not self._ahead_anywhere(rank)
                    )
                else:
                    there = own.key == key
                if there:
                    meetings[key, self._doing([rank])].add(rank)
        return meetings

    def _ahead_anywhere(self, rank: int) -> bool:
        return any(self._is_ahead(rank, group) for group in self._ranks[rank].groups)

    def _skipped(self, rank: int, evidence: str) -> str:
        return f"skipped a collective, or made another than its peers: {evidence}"

    def _at_a_later_step(self) -> Reasons:
        """It has gone on to a later `step`, yet has begun no more operations in the group."""
        steps = {
            rank: step
            for rank, process in self._ranks.items()
            if type(step := process.scopes.values.get("step")) is int
        }
        reasons = {}
        for (key, operation), waiters in self._meetings().items():
            counts = self._counts[key]
            known = waiters & steps.keys() & counts.keys()
            if key in self._sends or not known:
                continue
            first = min(known, key=lambda rank: steps[rank])
            for rank in steps.keys() & counts.keys():
                if steps[rank] > steps[first] and counts[rank] <= counts[first]:
                    reasons[rank] = self._skipped(
                        rank,
                        f"it is at step {steps[rank]}, while rank {first} waits for it at step "
                        f"{steps[first]}, in {operation} of {name_group(self._groups[key])}",
                    )
                    if len(self._groups[key].ranks) == 2:
                        reasons[rank] += f"; or else rank {first} made one too many"
        return reasons

    def _against_a_majority(self) -> Reasons:
        """Most of a group wait for it in one collective; it is with a minority in another."""
        meetings = self._meetings()
        share = {m: 2 * len(ranks) - len(self._groups[m[0]].ranks) for m, ranks in meetings.items()}
        with_minority = {r for m, ranks in meetings.items() if share[m] < 0 for r in ranks}
        with_minority -= {r for m, ranks in meetings.items() if share[m] >= 0 for r in ranks}
        reasons = {}
        for (key, operation), waiters in meetings.items():
            if share[key, operation] > 0:
                where = (
                    f"{name_ranks(waiters)} are in {operation} of {name_group(self._groups[key])}"
                )
                for rank in self._groups[key].ranks & with_minority:
                    reasons[rank] = self._skipped(
                        rank, f"it is in {self._doing([rank])}, while {where}"
                    )
        return reasons

    def _short_of_a_twin(self) -> Reasons:
        """It reached the same line as other ranks with fewer operations, and is waited for."""
        reasons = {}
        for key, waiters in self._inside.items():
            totals = {r: sum(g.count or 0 for g in self._ranks[r].groups) for r in waiters}
            most = Counter[tuple[str, ...]]()
            for rank in waiters:
                stack = tuple(self._ranks[rank].stack)
                most[stack] = max(most[stack], totals[rank])
            for rank in waiters:
                process = self._ranks[rank]
                short = most[tuple(process.stack)] - totals[rank]
                for group in process.groups if short else ():
                    others = self._inside.get(group.key)
                    if group.key != key and others and group.key not in self._sends:
                        reasons[rank] = self._skipped(
                            rank,
                            f"it reached {self._doing([rank])} with {short} fewer than other "
                            f"ranks, and {self._wait_for_it(others, group.key)}",
                        )
        return reasons if len(reasons) == 1 else {}
