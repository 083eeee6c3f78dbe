"""Starting a fixed group: all ranks succeed, or all fail with the first cause.

Each attempt is a *round* of keys in the store, with one verdict that is set once. A rank that fails
sets it to its cause; the verdict "started" needs every rank's word. A rank that arrives late at a
failed round takes its verdict too, so that its retry meets the others' retry in the next round.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

from torchkeel.rpc._errors import InitError
from torchkeel.rpc._start import card as cards
from torchkeel.rpc._start.board import Board, StoreLostError
from torchkeel.rpc._start.card import Card

_FRESH = 30.0
"""Seconds for which a failure still concerns a rank that arrives late."""
LINGER = 10.0
"""Seconds for which a rank that has failed waits for others, to tell them why."""
_HOST_WAITS = 1.0
_SALT = secrets.token_hex(8)


@dataclass(frozen=True, slots=True)
class Verdict:
    cause: str | None
    """None if the group has started."""
    rank: int | None
    until: float
    """Until when, by the wall clock, late ranks are told. 0 after a timeout or a success."""
    restarts: str = ""
    """torchrun's store outlives the workers that it restarts, and those are not late ranks."""

    @classmethod
    def parse(cls, text: str) -> Verdict:
        try:
            found = json.loads(text)
            cause = found["cause"] and _printable(found["cause"])
            return cls(cause, found["rank"], float(found["until"]), found["restarts"])
        except (ValueError, KeyError, TypeError, RecursionError):
            return cls(f"the rendezvous store holds a damaged verdict, {text[:40]!r}", None, 0)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text)[:4000])


class Decided(InitError):
    """The round has failed."""


class Round:
    def __init__(self, board: Board, world_size: int, timeout: float, patient: bool) -> None:
        self.board = board
        self.rank = board.place.rank
        self._ranks = range(world_size)
        self._timeout = timeout
        self._me = f"{_SALT}-{socket.gethostname()}-{os.getpid()}-{threading.get_native_id()}"
        self._checked = time.monotonic()
        self._seen: dict[int, Card] = {}
        self.verdict: Verdict | None = None
        self.met_the_host = False
        self.prefix = self._next = ""
        self._enter(patient)

    def _enter(self, patient: bool) -> None:
        board = self.board
        for number in itertools.count():
            self.prefix = prefix = f"{number}/"
            self._next = f"{number + 1}/"
            if (text := board.get(prefix + "verdict")) is None:
                if not self._is_abandoned():
                    break
                text = board.swap(prefix + "verdict", "", _dump("an earlier job was cut short"))
            verdict = Verdict.parse(text)
            mine = (f"seen/{self._me}", f"told/{self.rank}", f"rank/{self.rank}")
            if (
                time.time() < verdict.until
                and verdict.restarts == _restarts()
                and not any(board.has([prefix + key]) for key in mine)
                and board.add(prefix + "told", 0) < len(self._ranks)
            ):
                self.verdict = verdict
                break
        if board.place.rank_0_hosts and not board.hosts:
            self._await_the_host(patient)
        board.put(prefix + "open", "")
        board.put(f"{prefix}seen/{self._me}", "")

    def _await_the_host(self, patient: bool) -> None:
        """A round that rank 0 has not opened may be on a store that it is about to close."""
        while not self.board.has([self.prefix + "open"]):
            if not patient:
                raise StoreLostError(f"rank 0 has not opened {self.board}", 0)
            if time.monotonic() > self.board.deadline:
                raise InitError(f"rank 0 did not arrive within {self._timeout:g} s; start it", 0)
            time.sleep(0.02)
        self.met_the_host = True

    def _is_abandoned(self) -> bool:
        """Whether an earlier job left it: all who came are dead, or the one with our rank is."""
        if self.board.place.rank_0_hosts or not self.board.has([self.prefix + "first"]):
            return False
        keys = itertools.chain(["first"], (f"rank/{rank}" for rank in self._ranks))
        texts = (self.board.get(self.prefix + key) for key in keys)
        with contextlib.suppress(InitError):
            if (own := self.board.get(f"{self.prefix}rank/{self.rank}")) is not None:
                return cards.read(own).is_dead()
            return all(cards.read(text).is_dead() for text in texts if text)
        return False

    def publish(self, mine: Card, key: bytes) -> list[Card]:
        """Returns everyone's cards."""
        text = mine.signed(key)
        cards.accept(self.board.swap(self.prefix + "first", "", text), mine, key)
        if (held := self.board.swap(f"{self.prefix}rank/{mine.rank}", "", text)) != text:
            raise InitError(
                f"rank {mine.rank} is not unique: both {mine.name!r} and {cards.read(held).name!r} "
                "have it; give each worker its own, and delete a file:// store left by a dead job"
            )
        if (held := self.board.swap(f"{self.prefix}name/{mine.name}", "", text)) != text:
            raise InitError(
                f"the name {mine.name!r} is not unique: both rank {mine.rank} and "
                f"rank {cards.read(held).rank} have it; give each worker its own"
            )
        self.agree("arrived", "arrive")
        keys = [f"{self.prefix}rank/{rank}" for rank in self._ranks]
        return [cards.accept(text, mine, key) for text in self.board.get_all(keys)]

    def agree(self, step: str, verb: str = "finish starting") -> None:
        """A barrier that a failure breaks."""
        self.board.put(f"{self.prefix}{step}/{self.rank}", "")
        self._await_all(step, verb)

    def commit(self) -> None:
        self.agree("started")
        self._decide(_dump(None))
        self.check()

    def fail(self, cause: str) -> Verdict:
        """Returns the round's verdict, which may be an earlier one."""
        return self._decide(_dump(cause, self.rank, time.time() + _FRESH))

    def check(self) -> None:
        if self.verdict is None and (text := self.board.get(self.prefix + "verdict")):
            self.verdict = Verdict.parse(text)
        if self.verdict is not None and self.verdict.cause is not None:
            raise Decided(self.verdict.cause, self.verdict.rank)

    def wait(self, keys: list[str], on_timeout: Callable[[], str] | None = None) -> None:
        pause = 0.001
        while not self.board.has(keys):
            self.check()
            now = time.monotonic()
            if now > self.board.deadline:
                stuck = f"rank {self.rank} waited {self._timeout:g} s for its backend to start"
                self._decide(on_timeout() if on_timeout else _dump(stuck, self.rank))
            elif now > self._checked + 0.25:
                self._look_for_the_dead()
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05 + len(self._ranks) / 2000)

    def leave(self) -> None:
        """Say that we know the verdict. The store's host stays until the others do, too."""
        board, verdict = self.board, self.verdict
        failed = verdict is None or verdict.cause is not None
        with contextlib.suppress(StoreLostError):
            board.put(f"{self.prefix}told/{self.rank}", "")
            if board.add(self.prefix + "told", 1) >= len(self._ranks):
                board.put(self.prefix + "complete", "")
            some_missing = board.hosts and not self._all_told(_HOST_WAITS if failed else 5)
            if some_missing and failed and not self._is_spent():
                # A rank that is still importing torch should learn the cause, too.
                threading.Thread(target=self._linger, name="torchkeel-rpc-store").start()
                return
        if failed:
            self.close()
        else:
            board.rest()

    def close(self) -> None:
        self.board.close(lambda: self._is_spent() and not self.board.has([self._next + "open"]))

    def _is_spent(self) -> bool:
        """Whether nobody is still to learn this round's verdict."""
        expects_nobody = self.verdict is not None and not self.verdict.until
        return expects_nobody or self.board.has([self.prefix + "complete"])

    def _linger(self) -> None:
        with contextlib.suppress(StoreLostError):
            self._all_told(LINGER)
        self.board.close()

    def _all_told(self, patience: float) -> bool:
        board, limit = self.board, time.monotonic() + patience
        expected = len(self._ranks) - sum(card.is_dead() for card in self._seen.values())
        if self.verdict is not None and self.verdict.cause and not self.verdict.until:
            expected = sum(board.has([f"{self.prefix}rank/{rank}"]) for rank in self._ranks)
        while board.add(self.prefix + "told", 0) < expected:
            if time.monotonic() > limit:
                return False
            time.sleep(0.005)
        return True

    def _await_all(self, step: str, verb: str) -> None:
        keys = [f"{self.prefix}{step}/{rank}" for rank in self._ranks]

        def name_the_missing() -> str:
            missing = [rank for rank in self._ranks if not self.board.has([keys[rank]])] or [0]
            names = ", ".join(f"rank {rank}" for rank in missing[:20])
            more = f" and {len(missing) - 20} more" if len(missing) > 20 else ""
            cause = (
                f"{names}{more} of {len(keys)} did not {verb} within {self._timeout:g} s; see that "
                "each runs with this init_method and world size, or raise init_timeout"
            )
            return _dump(cause, missing[0])

        self.wait(keys, name_the_missing)

    def _look_for_the_dead(self) -> None:
        # Only the nearest ranks, so that the work does not grow with the square of the world.
        for step in (*range(-4, 0), *range(1, 5)):
            rank = (self.rank + step) % len(self._ranks)
            if rank not in self._seen and (text := self.board.get(f"{self.prefix}rank/{rank}")):
                self._seen[rank] = cards.read(text)
            if rank in self._seen and self._seen[rank].is_dead():
                cause = f"{self._seen[rank]} died while starting; see its output"
                self._decide(_dump(cause, rank, time.time() + _FRESH))
        self._checked = time.monotonic()

    def _decide(self, text: str) -> Verdict:
        self.verdict = Verdict.parse(self.board.swap(self.prefix + "verdict", "", text))
        return self.verdict


def _restarts() -> str:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "")


def _dump(cause: str | None, rank: int | None = None, until: float = 0) -> str:
    return json.dumps(asdict(Verdict(cause, rank, until, _restarts())))
