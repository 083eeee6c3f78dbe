"""Ranks meet in the process group's store, and all leave with one verdict.

A collective could not name an absent rank, and would pair up with whichever collective that rank
runs instead. Here each rank posts a report. The last to arrive, or the first to run out of time,
writes the verdict; `compare_set` lets only one verdict stand.
"""

import hashlib
import json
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


def _wait(ready: Callable[[], bool], deadline: float) -> bool:
    pause = 0.001
    while not ready():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, 0.25)
    return True


@dataclass(frozen=True, slots=True)
class Meeting:
    store: Store
    rank: int
    ranks: Sequence[int]
    timeout: float

    def attend(
        self, parts: Sequence[object], judge: Callable[[dict[int, list[Any]]], Verdict]
    ) -> Verdict:
        """Post `parts`. Ranks with an equal part share one copy, and `judge` gets one object."""
        deadline = time.monotonic() + self.timeout
        # The store counts the meetings, so a rank that missed one or was restarted is not behind.
        turn = int(self.store.compare_set(_TURN, "", "0"))
        room = self._room(turn)
        room.set(f"rank/{self.rank}", " ".join(_post(room, part) for part in parts))
        last = room.add("arrived", 1) >= len(self.ranks) and room.check(self._keys())
        if last or not _wait(lambda: room.check(["verdict"]), deadline):
            room.compare_set("verdict", "", json.dumps(asdict(self._decide(turn, judge))))
        verdict = Verdict(**json.loads(room.get("verdict")))
        self.store.compare_set(_TURN, str(turn), str(turn + 1))
        room.add("left", 1)
        if self.rank == self.ranks[0]:
            expected = len(self.ranks) - len(verdict.absent)
            emptied = _wait(lambda: room.add("left", 0) >= expected, time.monotonic() + LINGER)
            if emptied and not verdict.absent:
                self._clear(room)
        return verdict

    def _room(self, turn: int) -> Store:
        return PrefixStore(f"{_PREFIX}/{turn}", self.store)

    def _keys(self) -> list[str]:
        return [f"rank/{rank}" for rank in self.ranks]

    def _decide(self, turn: int, judge: Callable[[dict[int, list[Any]]], Verdict]) -> Verdict:
        room, keys = self._room(turn), dict(zip(self.ranks, self._keys(), strict=True))
        if not room.check(self._keys()) and (
            absent := [rank for rank, key in keys.items() if not room.check([key])]
        ):
            room.set("absent", on_ranks(absent))
            message = (
                f"{on_ranks(absent)} did not call it within {self.timeout:g} s; every rank of the "
                "group must, so look at where they are, or raise timeout="
            )
            if (previous := self._room(turn - 1)).check(["absent"]):
                message += f" (the call before gave up on {previous.get('absent').decode()})"
            return Verdict(message, absent=absent)
        posted = [report.decode().split() for report in room.multi_get(self._keys())]
        parts = {
            digest: json.loads(zlib.decompress(room.get(f"part/{digest}")))
            for digest in {digest for report in posted for digest in report}
        }
        return judge({r: [parts[d] for d in ds] for r, ds in zip(keys, posted, strict=True)})

    def _clear(self, room: Store) -> None:
        keys = self._keys()
        digests = {digest for report in room.multi_get(keys) for digest in report.decode().split()}
        keys += [f"{kind}/{digest}" for digest in digests for kind in ("part", "copies")]
        for key in (*keys, "arrived", "left", "verdict"):
            room.delete_key(key)


def _post(room: Store, part: object) -> str:
    text = json.dumps(part).encode()
    digest = hashlib.sha256(text).hexdigest()
    if room.add(f"copies/{digest}", 1) == 1:
        room.set(f"part/{digest}", zlib.compress(text))  # type: ignore[arg-type]
    return digest
