"""Starting a fixed group: all ranks succeed, or all fail with the first cause.

Each attempt is a *round* of keys in the store, with one outcome that is set once. A rank that fails
sets it to its cause; the outcome "started" needs every rank's word. A rank that arrives late at a
failed round takes its outcome too, so that its retry meets the others' retry in the next round.

torchrun's store outlives the workers that it restarts. Nobody can tell whether an entry from
another host is a dead worker's, and each agent counts its own restarts. So there, rounds lie in a
*session* that belongs to rank 0's process. A rank takes a ticket, and trusts only a session that
rank 0 has announced since.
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
from torchkeel.rpc._rendezvous import worker_record
from torchkeel.rpc._rendezvous.store import Store, StoreLostError
from torchkeel.rpc._rendezvous.worker_record import WorkerRecord

_FRESH = 30.0
"""Seconds for which a failure still concerns a rank that arrives late."""
LINGER = 10.0
"""Seconds for which a rank that has failed waits for others, to tell them why."""
_HOST_WAITS = 1.0
_SALT = secrets.token_hex(8)


@dataclass(frozen=True, slots=True)
class Outcome:
    cause: str | None
    """None if the group has started."""
    rank: int | None
    until: float
    """Until when, by the wall clock, late ranks are told. 0 after a timeout or a success."""

    @classmethod
    def parse(cls, text: str) -> Outcome:
        try:
            found = json.loads(text)
            cause = found["cause"] and _printable(found["cause"])
            return cls(cause, found["rank"], float(found["until"]))
        except (ValueError, KeyError, TypeError, RecursionError):
            return cls(f"the rendezvous store holds a damaged outcome, {text[:40]!r}", None, 0)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text)[:4000])


class Decided(InitError):
    """The round has failed."""


class Round:
    def __init__(self, store: Store, world_size: int, timeout: float, patient: bool) -> None:
        self.store = store
        self.rank = store.rendezvous.rank
        self._ranks = range(world_size)
        self._timeout = timeout
        self._me = f"{_SALT}-{socket.gethostname()}-{os.getpid()}-{threading.get_native_id()}"
        self._checked = time.monotonic()
        self._seen: dict[int, WorkerRecord] = {}
        self.outcome: Outcome | None = None
        self.met_the_host = False
        self.prefix = self._next = self._session = ""
        self._tickets = -1
        if store.rendezvous.outlives_restarts:
            self._join_session()
        self._enter(patient)

    def _join_session(self) -> None:
        store = self.store
        if self.rank == 0:
            self._session = f"{_SALT}-{os.getpid()}/"
            self._announce_session()
            return
        ticket = store.add("tickets", 1)
        while True:
            session, _, seen = (store.get("session") or "").partition(" ")
            if seen.isdecimal() and int(seen) >= ticket:
                self._session = session
                return
            if time.monotonic() > store.deadline:
                raise InitError(f"rank 0 did not arrive within {self._timeout:g} s; start it", 0)
            time.sleep(0.02)

    def _announce_session(self) -> None:
        is_ours = self._session and self.rank == 0
        if is_ours and (tickets := self.store.add("tickets", 0)) != self._tickets:
            self._tickets = tickets
            self.store.put("session", f"{self._session} {tickets}")

    def _enter(self, patient: bool) -> None:
        store = self.store
        for number in itertools.count():
            self.prefix = prefix = f"{self._session}{number}/"
            self._next = f"{self._session}{number + 1}/"
            if (text := store.get(prefix + "outcome")) is None:
                if not self._is_abandoned():
                    break
                text = store.swap(prefix + "outcome", "", _dump("an earlier job was cut short"))
            outcome = Outcome.parse(text)
            mine = (f"seen/{self._me}", f"told/{self.rank}", f"rank/{self.rank}")
            if (
                time.time() < outcome.until
                and not any(store.has([prefix + key]) for key in mine)
                and store.add(prefix + "told", 0) < len(self._ranks)
            ):
                self.outcome = outcome
                break
        if store.rendezvous.rank_0_hosts and not store.hosts:
            self._await_the_host(patient)
        store.put(prefix + "open", "")
        store.put(f"{prefix}seen/{self._me}", "")

    def _await_the_host(self, patient: bool) -> None:
        """A round that rank 0 has not opened may be on a store that it is about to close."""
        while not self.store.has([self.prefix + "open"]):
            if not patient:
                raise StoreLostError(f"rank 0 has not opened {self.store}", 0)
            if time.monotonic() > self.store.deadline:
                raise InitError(f"rank 0 did not arrive within {self._timeout:g} s; start it", 0)
            time.sleep(0.02)
        self.met_the_host = True

    def _is_abandoned(self) -> bool:
        """Whether an earlier job left it: all who came are dead, or the one with our rank is."""
        if self.store.rendezvous.rank_0_hosts or not self.store.has([self.prefix + "first"]):
            return False
        keys = itertools.chain(["first"], (f"rank/{rank}" for rank in self._ranks))
        texts = (self.store.get(self.prefix + key) for key in keys)
        with contextlib.suppress(InitError):
            if (own := self.store.get(f"{self.prefix}rank/{self.rank}")) is not None:
                return worker_record.read(own).is_dead()
            return all(worker_record.read(text).is_dead() for text in texts if text)
        return False

    def publish(self, mine: WorkerRecord, key: bytes) -> list[WorkerRecord]:
        """Returns everyone's records."""
        text = mine.signed(key)
        worker_record.accept(self.store.swap(self.prefix + "first", "", text), mine, key)
        if (held := self.store.swap(f"{self.prefix}rank/{mine.rank}", "", text)) != text:
            raise InitError(
                f"rank {mine.rank} is not unique: both {mine.name!r} and "
                f"{worker_record.read(held).name!r} have it; give each worker its own, and delete "
                "a file:// store left by a dead job"
            )
        if (held := self.store.swap(f"{self.prefix}name/{mine.name}", "", text)) != text:
            raise InitError(
                f"the name {mine.name!r} is not unique: both rank {mine.rank} and "
                f"rank {worker_record.read(held).rank} have it; give each worker its own"
            )
        self.agree("arrived", "arrive")
        keys = [f"{self.prefix}rank/{rank}" for rank in self._ranks]
        return [worker_record.accept(text, mine, key) for text in self.store.get_all(keys)]

    def agree(self, step: str, verb: str = "finish starting") -> None:
        """A barrier that a failure breaks."""
        self.store.put(f"{self.prefix}{step}/{self.rank}", "")
        self._await_all(step, verb)

    def commit(self) -> None:
        self.agree("started")
        self._decide(_dump(None))
        self.check()

    def fail(self, cause: str) -> Outcome:
        """Returns the round's outcome, which may be an earlier one."""
        return self._decide(_dump(cause, self.rank, time.time() + _FRESH))

    def check(self) -> None:
        if self.outcome is None and (text := self.store.get(self.prefix + "outcome")):
            self.outcome = Outcome.parse(text)
        if self.outcome is not None and self.outcome.cause is not None:
            raise Decided(self.outcome.cause, self.outcome.rank)

    def wait(self, keys: list[str], on_timeout: Callable[[], str] | None = None) -> None:
        pause = 0.001
        while not self.store.has(keys):
            self._announce_session()
            self.check()
            now = time.monotonic()
            if now > self.store.deadline:
                stuck = f"rank {self.rank} waited {self._timeout:g} s for its backend to start"
                self._decide(on_timeout() if on_timeout else _dump(stuck, self.rank))
            elif now > self._checked + 0.25:
                self._look_for_the_dead()
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05 + len(self._ranks) / 2000)

    def leave(self) -> None:
        """Say that we know the outcome. The store's host stays until the others do, too."""
        store, outcome = self.store, self.outcome
        failed = outcome is None or outcome.cause is not None
        with contextlib.suppress(StoreLostError):
            store.put(f"{self.prefix}told/{self.rank}", "")
            if store.add(self.prefix + "told", 1) >= len(self._ranks):
                store.put(self.prefix + "complete", "")
            # Those who are still to learn the cause need us: for the store, or for the session.
            is_needed = store.hosts or (failed and self.rank == 0 and bool(self._session))
            some_missing = is_needed and not self._all_told(_HOST_WAITS if failed else 5)
            if some_missing and failed and not self._is_spent():
                # A rank that is still importing torch should learn the cause, too.
                threading.Thread(target=self._linger, name="torchkeel-rpc-store").start()
                return
        if failed:
            self.close()
        else:
            store.rest()

    def close(self) -> None:
        self.store.close(lambda: self._is_spent() and not self.store.has([self._next + "open"]))

    def _is_spent(self) -> bool:
        """Whether nobody is still to learn this round's outcome."""
        expects_nobody = self.outcome is not None and not self.outcome.until
        return expects_nobody or self.store.has([self.prefix + "complete"])

    def _linger(self) -> None:
        with contextlib.suppress(StoreLostError):
            self._all_told(LINGER)
        self.store.close()

    def _all_told(self, patience: float) -> bool:
        store, limit = self.store, time.monotonic() + patience
        expected = len(self._ranks) - sum(record.is_dead() for record in self._seen.values())
        if self.outcome is not None and self.outcome.cause and not self.outcome.until:
            expected = sum(store.has([f"{self.prefix}rank/{rank}"]) for rank in self._ranks)
        while store.add(self.prefix + "told", 0) < expected:
            self._announce_session()
            if time.monotonic() > limit:
                return False
            time.sleep(0.005)
        return True

    def _await_all(self, step: str, verb: str) -> None:
        keys = [f"{self.prefix}{step}/{rank}" for rank in self._ranks]

        def name_the_missing() -> str:
            missing = [rank for rank in self._ranks if not self.store.has([keys[rank]])] or [0]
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
            if rank not in self._seen and (text := self.store.get(f"{self.prefix}rank/{rank}")):
                self._seen[rank] = worker_record.read(text)
            if rank in self._seen and self._seen[rank].is_dead():
                cause = f"{self._seen[rank]} died while starting; see its output"
                self._decide(_dump(cause, rank, time.time() + _FRESH))
        self._checked = time.monotonic()

    def _decide(self, text: str) -> Outcome:
        self.outcome = Outcome.parse(self.store.swap(self.prefix + "outcome", "", text))
        return self.outcome


def _dump(cause: str | None, rank: int | None = None, until: float = 0) -> str:
    return json.dumps(asdict(Outcome(cause, rank, until)))
