"""Ranks exchange reports through the process group's store, and all get one verdict.

A collective could not name an absent rank, and would pair up with whichever collective that rank
runs instead. Here each rank posts a report. The last to answer, or the first to run out of time,
writes the verdict; `compare_set` lets only one verdict stand.

torchrun's store outlives its workers, so a report may be a dead rank's. The restart count cannot
tell: each node counts its own, and a change of membership counts for none. So a rank that finds
every report in place posts a random challenge, and only ranks that answer it count as present.
"""

import hashlib
import json
import secrets
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torchkeel.contract._errors import listed
from torchkeel.contract._upstream.store import PrefixStore, Store

_PREFIX = "torchkeel.contract/agree"
_TURN = f"{_PREFIX}/turn"
# How long the first rank, which may host the store, stays for the others to read the verdict.
LINGER = 5.0


@dataclass(frozen=True, slots=True)
class Verdict:
    message: str = ""
    """Empty if the ranks agree."""
    names: Sequence[str] = ()
    absent: Sequence[int] = ()


def on_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {listed(map(str, ranks), 8)}"


def wait_for(ready: Callable[[], bool], deadline: float) -> bool:
    pause = 0.001
    while not ready():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, 0.25)
    return True


@dataclass(frozen=True, slots=True)
class Exchange:
    store: Store
    rank: int
    ranks: Sequence[int]
    timeout: float

    def run(
        self, parts: Sequence[object], judge: Callable[[dict[int, list[Any]]], Verdict]
    ) -> Verdict:
        """Post `parts`. Ranks with an equal part share one copy, and `judge` gets one object."""
        deadline = time.monotonic() + self.timeout
        turn = self._open_turn()
        scope = self._scope(turn)
        scope.set(f"rank/{self.rank}", post(scope, parts))
        if scope.check(self._keys()):
            scope.set("challenge", secrets.token_hex(8))
        answered: list[bytes] = []
        wait_for(lambda: scope.check(["verdict"]) or self._answer(scope, answered), deadline)
        if not scope.check(["verdict"]):
            decided = self._decide(turn, answered, judge)
            scope.compare_set("verdict", "", json.dumps(asdict(decided)))
        verdict = Verdict(**json.loads(scope.get("verdict")))
        self.store.compare_set(_TURN, str(turn), str(turn + 1))
        for challenge in answered:
            scope.delete_key(f"answers/{challenge.decode()}")
        scope.add("left", 1)
        if self.rank == self.ranks[0]:
            expected = len(self.ranks) - len(verdict.absent)
            emptied = wait_for(lambda: scope.add("left", 0) >= expected, time.monotonic() + LINGER)
            if emptied and not verdict.absent:
                self._clear(scope)
        return verdict

    def _open_turn(self) -> int:
        """The store counts the calls, so a rank that missed one or was restarted is not behind."""
        turn = int(self.store.compare_set(_TURN, "", "0"))
        while self._scope(turn).check(["verdict"]):
            turn = int(self.store.compare_set(_TURN, str(turn), str(turn + 1)))
        return turn

    def _scope(self, turn: int) -> Store:
        return PrefixStore(f"{_PREFIX}/{len(self.ranks)}/{turn}", self.store)

    def _keys(self, kind: str = "rank") -> list[str]:
        return [f"{kind}/{rank}" for rank in self.ranks]

    def _answer(self, scope: Store, answered: list[bytes]) -> bool:
        """Answer the newest challenge. Returns whether this rank was the last to do so."""
        if not scope.check(["challenge"]) or (challenge := scope.get("challenge")) in answered:
            return False
        answered.append(challenge)
        scope.set(f"answer/{self.rank}", challenge.decode())
        return scope.add(f"answers/{challenge.decode()}", 1) == len(self.ranks)

    def _absent(self, scope: Store, answered: list[bytes]) -> list[int]:
        keys = self._keys("answer" if answered else "rank")
        if not scope.check(keys):
            return [r for r, key in zip(self.ranks, keys, strict=True) if not scope.check([key])]
        if not answered:  # The last report came just now, and the others are not known to be live.
            return [rank for rank in self.ranks if rank != self.rank]
        answers = zip(self.ranks, scope.multi_get(keys), strict=True)
        return [rank for rank, answer in answers if answer not in answered]

    def _decide(
        self, turn: int, answered: list[bytes], judge: Callable[[dict[int, list[Any]]], Verdict]
    ) -> Verdict:
        scope = self._scope(turn)
        if absent := self._absent(scope, answered):
            scope.set("absent", on_ranks(absent))
            message = (
                f"{on_ranks(absent)} did not call it within {self.timeout:g} s; every rank of the "
                "group must, so look at where they are, or raise timeout="
            )
            if (previous := self._scope(turn - 1)).check(["absent"]):
                message += f" (the call before gave up on {previous.get('absent').decode()})"
            return Verdict(message, absent=absent)
        return judge(
            dict(zip(self.ranks, fetch(scope, scope.multi_get(self._keys())), strict=True))
        )

    def _clear(self, scope: Store) -> None:
        reports = scope.multi_get(self._keys())
        parts = {f"part/{digest}" for report in reports for digest in report.decode().split()}
        for key in (*self._keys(), *self._keys("answer"), *parts, "challenge", "left", "verdict"):
            scope.delete_key(key)


def post(store: Store, parts: Sequence[object]) -> str:
    """Store each part under its hash, so that equal ones are stored once. Returns the hashes."""
    digests = []
    for part in parts:
        text = json.dumps(part).encode()
        digests.append(digest := hashlib.sha256(text).hexdigest())
        if not store.check([f"part/{digest}"]):
            store.set(f"part/{digest}", zlib.compress(text))  # type: ignore[arg-type]
    return " ".join(digests)


def fetch(store: Store, posted: Sequence[bytes]) -> list[list[Any]]:
    """The parts behind each result of `post`. Equal parts are one object."""
    reports = [report.decode().split() for report in posted]
    parts = {
        digest: json.loads(zlib.decompress(store.get(f"part/{digest}")))
        for digest in {digest for report in reports for digest in report}
    }
    return [[parts[digest] for digest in report] for report in reports]
