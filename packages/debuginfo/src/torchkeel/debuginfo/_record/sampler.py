"""What a heartbeat notes about the process: who it is, where it stands, and what it waits for."""

import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from torchkeel.debuginfo import _c10d, _layout, _machine, _stacks, _startup, _torch
from torchkeel.debuginfo._core.rank import rank_from_environment
from torchkeel.debuginfo._record import failure, waits
from torchkeel.debuginfo._record.activity import Activity
from torchkeel.debuginfo._record.collectives import Collectives
from torchkeel.debuginfo._record.pace import Pace
from torchkeel.debuginfo._record.steps import steps

_OWN = ("torchkeel.debuginfo._record", "torchkeel.debuginfo._handle")
_MOST_THREADS = 4
_LONG_WAIT, _CLEAN_UP = 3 * _layout.BEAT_INTERVAL, 5.0


class Sampler:
    def __init__(
        self, identifier: str, forked: bool, spell: Callable[[BaseException], str]
    ) -> None:
        parent, self._parents_rank, family, *_ = (
            f"{os.environ.get(_startup.PARENT_VARIABLE, '')}  ".split(" ")
        )
        self.family = family if family.isalnum() else identifier
        """The record of its first recorded ancestor."""
        self.marker = f"{identifier} {rank_from_environment()[0]} {self.family}"
        self.collectives = Collectives(forked)
        self.pace = Pace() if _startup.launch() else None
        self._activity = Activity()
        self._spell = spell
        self._joined = False
        self._handled: tuple[int, float] | None = None
        attempt = _startup.launch().rpartition("-")[2]
        self.facts: dict[str, Any] = {
            "id": identifier,
            "parent": parent or None,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "machine": _machine.identity("pid"),
            "attempt": int(attempt) if attempt.isdecimal() else None,
            "started": time.time(),
            "changed": time.time(),
            "rank": None,
            "world_size": None,
            "helper": False,
            "groups": [],
            "stack": [],
        }

    def may_join_soon(self) -> bool:
        """Whether this may be a rank that has no number until `init_process_group`."""
        return self.facts["rank"] is None and time.time() < self.facts["started"] + 60

    def has_just_joined(self) -> bool:
        return not self._joined and self.collectives.in_own_group()

    def _still_for(self) -> float:
        return time.time() - self._moved()

    def _moved(self) -> float:
        return max(float(self.facts["changed"]), steps.time)

    def recent_long_wait(self) -> dict[str, Any] | None:
        """An exit code just after such a wait is likely the answer to a timeout that was caught."""
        last = self.facts.get("last_wait")
        counts = {group["name"]: group["count"] for group in self.facts["groups"]}
        unmoved = last and counts == last["counts"] and (self.facts["world_size"] or 0) > 1
        return last["wait"] if last and unmoved else self.caught_timeout()

    def caught_timeout(self) -> dict[str, Any] | None:
        """The wait in which the rank's last collective timed out, however long ago that was."""
        with contextlib.suppress(Exception):
            if (self.facts["world_size"] or 0) > 1 and (operation := self.collectives.timed_out()):
                return {"kind": "unknown", "operation": operation}
        return None

    def sample(self) -> None:
        threads = sys._current_frames()
        main = waits.stack_of(threads.pop(threading.main_thread().ident or 0, None))
        threads.pop(threading.get_ident(), None)
        while main and main[-1].module.startswith(_OWN):  # The first beat, or the last.
            main.pop()
        steps.add_compiled()
        for part in (self._identify, self._sample_groups, self._sample_stacks, self._sample_work):
            # This races with the job, which may be destroying its groups. The next beat will do.
            with contextlib.suppress(Exception):
                part(main, threads)
        with contextlib.suppress(Exception):
            self._sample_exception()
        self._remember_a_long_wait()

    def _identify(self, main: Sequence[waits.Place], threads: object) -> None:
        facts = self.facts
        if self.collectives.in_own_group():
            if not self._joined:
                facts["store"] = _c10d.store_name()
            self._joined = True
            facts.update(rank=dist.get_rank(), world_size=dist.get_world_size(), helper=False)
        elif not self._joined and (joining := waits.joining_as(main)):
            facts.update(rank=joining[0], world_size=joining[1], helper=False)
        elif not self._joined:
            rank, world_size = rank_from_environment()
            inherited = bool(facts["parent"]) and self._parents_rank == str(rank)
            helper = inherited or _torch.loader_worker_id() is not None
            facts.update(rank=rank, world_size=world_size, helper=helper)
        facts["run_id"] = os.environ.get("TORCHELASTIC_RUN_ID", "")[:128] or None

    def _sample_groups(self, main: object, threads: object) -> None:
        if self.collectives.sample(self._still_for()):
            self.facts["changed"] = time.time()
        self.note_collectives()

    def note_collectives(self) -> None:
        of = self.collectives
        self.facts.update(groups=of.groups, unfinished_collective=of.unfinished, pending=of.pending)

    def _sample_stacks(self, main: Sequence[waits.Place], threads: dict[int, Any]) -> None:
        wait = waits.wait_of(main)
        others: dict[str, list[str]] = {}
        if waits.waits_for_a_thread(main):
            names = {thread.ident: thread.name[:64] for thread in threading.enumerate()}
            for ident, frame in threads.items():
                stack = waits.stack_of(frame)
                found = waits.wait_of(stack)
                if found is not None and (wait is None or wait["kind"] == "possible"):
                    wait = found
                if len(others) < _MOST_THREADS and stack[-1].module != threading.__name__:
                    others[names.get(ident, f"thread {ident}")] = waits.spell(stack, 8)
        if main:  # The last beat has none, and where a rank was before it left is worth keeping.
            self.note(main, wait)
        self.facts.update(other_stacks=others, doing=waits.doing(main))

    def _sample_work(self, main: Sequence[waits.Place], threads: dict[int, Any]) -> None:
        activity, doing = self._activity, self.facts.get("doing")
        delegates = doing in ("loader", "child") or waits.waits_for_a_thread(main)
        if doing == "child":
            self.facts["awaited_child"] = time.time()
        wait = self.facts.get("wait")
        waiting = doing == "store" or (wait is not None and wait["kind"] != "possible")
        activity.sample_pauses(waiting, self._moved())
        activity.sample(main, doing == "loader", delegates)
        if self._still_for() < _layout.BEAT_INTERVAL or self.facts["helper"]:
            activity.rest()
        else:
            others = map(waits.stack_of, threads.values() if delegates else ())
            activity.sample_usage(main, others, delegates)
        self.facts.update(
            activity=activity.kind, active=activity.time, computing=activity.computing
        )
        if self.pace is not None:
            self.facts["pace"] = self.pace.summary()

    def _sample_exception(self) -> None:
        """An exception that the main thread is handling, as in a `finally` that never ends."""
        error: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
        error = error[1] if isinstance(error, tuple) else error  # A tuple until Python 3.12.
        if error is None or isinstance(error, StopIteration | GeneratorExit):
            self._handled = self.facts["handling"] = None  # Not the error: it holds tensors.
        elif self._handled is None or self._handled[0] != id(error):
            self._handled, self.facts["handling"] = (id(error), time.time()), None
        elif error.__traceback__ is not None:
            found = failure.failure_of(error)
            if found is not None and found.cause == "own":
                self.facts["handling"] = {
                    "error": self._spell(found.error),
                    "site": _stacks.user_frame(waits.spell(found.stack)),
                    "since": self._handled[1],
                    "propagates": waits.will_raise_on(error.__traceback__.tb_frame),
                }

    def _remember_a_long_wait(self) -> None:
        """After a timeout the backend calls the work finished, and the rank may run on a little."""
        facts = self.facts
        wait, unfinished = facts.get("wait"), facts.get("unfinished_collective")
        certain = wait is not None and wait["kind"] != "possible"
        if self._still_for() >= _LONG_WAIT and (
            certain or unfinished or (wait and unfinished is None)
        ):
            operation = wait["operation"] if wait else "a collective"
            facts["last_wait"] = {
                "seen": time.time(),
                "wait": wait if certain else {"kind": "unknown", "operation": operation},
                "pending": facts.get("pending", []),
                "counts": {group["name"]: group["count"] for group in facts["groups"]},
            }
        elif "last_wait" in facts and time.time() - facts["last_wait"]["seen"] > _CLEAN_UP:
            if self._still_for() > _LONG_WAIT and self.caught_timeout():
                facts["last_wait"]["seen"] = time.time()  # It may be saving before it exits.
            else:
                del facts["last_wait"]

    def note(self, stack: Sequence[waits.Place], wait: dict[str, Any] | None) -> None:
        self.facts.update(stack=waits.spell(stack), wait=wait, other_stacks={})
        if wait is not None and wait["kind"] == "peer":
            self.collectives.note_send(wait["group"])

    def measures_pace(self) -> bool:
        """Only gloo's waits show in the stack. NCCL's are in the device's queue."""
        groups = self.facts["groups"]
        on_gloo = bool(groups) and all(group["backend"] == "gloo" for group in groups)
        return self.pace is not None and steps.count > 0 and on_gloo

    def sample_pace(self) -> None:
        main = waits.stack_of(sys._current_frames().get(threading.main_thread().ident or 0))
        wait = waits.wait_of(main)
        waiting = wait and (wait["kind"] != "possible" or self.collectives.has_unfinished_on_gloo())
        if self.pace is not None and main:
            line = None if waiting else _stacks.user_frame([str(place) for place in main])
            self.pace.add(steps.count, steps.time, line)
