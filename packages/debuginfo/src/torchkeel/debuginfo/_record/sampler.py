"""What a heartbeat notes about the process: who it is, its stack, and its process groups."""

import contextlib
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from torchkeel.debuginfo import _layout, _machine, _torch
from torchkeel.debuginfo._core.rank import rank_from_environment
from torchkeel.debuginfo._record import waits

PARENT_VARIABLE = "TORCHKEEL_DEBUGINFO_PARENT"
"""Tells a child which record is its parent's, and that an inherited RANK is not its own."""
_MOST_FRAMES = 48
_MOST_THREADS = 4
_LONG_WAIT, _CLEAN_UP = 3 * _layout.BEAT_INTERVAL, 5.0


class Sampler:
    def __init__(self, identifier: str, forked: bool) -> None:
        self._parent, _, self._parents_rank = os.environ.get(PARENT_VARIABLE, "").partition(" ")
        self.marker = f"{identifier} {rank_from_environment()[0]}"
        self._inherited = weakref.WeakSet(_torch.process_groups() if forked else ())
        self._groups: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._joined = False
        self._long_wait: tuple[float, dict[str, Any] | None] = (0.0, None)
        self.facts: dict[str, Any] = {
            "id": identifier,
            "parent": self._parent or None,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "machine": _machine.identity("pid"),
            "started": time.time(),
            "changed": time.time(),
            "groups": [],
        }

    def may_join_soon(self) -> bool:
        """Whether this may be a rank that has no number until `init_process_group`."""
        return self.facts["rank"] is None and time.time() < self.facts["started"] + 60

    def has_just_joined(self) -> bool:
        return not self._joined and self._in_own_group()

    def _in_own_group(self) -> bool:
        initialized = dist.is_available() and dist.is_initialized()
        return initialized and dist.group.WORLD not in self._inherited

    def recent_long_wait(self) -> dict[str, Any] | None:
        """An exit code just after such a wait is likely the answer to a timeout that was caught."""
        seen, wait = self._long_wait
        unmoved = self.facts["changed"] <= seen and (self.facts["world_size"] or 0) > 1
        return wait if unmoved and time.time() - seen < _CLEAN_UP else None

    def sample(self) -> None:
        for part in (self._sample_identity, self._sample_groups, self._sample_stacks):
            # This races with the job, which may be destroying its groups. The next beat will do.
            with contextlib.suppress(Exception):
                part()

    def _sample_identity(self) -> None:
        facts = self.facts
        if self._in_own_group():
            self._joined = True
            facts.update(rank=dist.get_rank(), world_size=dist.get_world_size(), helper=False)
        elif not self._joined:
            rank, world_size = rank_from_environment()
            inherited = bool(self._parent) and self._parents_rank == str(rank)
            helper = inherited or _torch.loader_worker_id() is not None
            facts.update(rank=rank, world_size=world_size, helper=helper)
        facts["run_id"] = os.environ.get("TORCHELASTIC_RUN_ID", "")[:128] or None

    def _sample_groups(self) -> None:
        live = [group for group in _torch.process_groups() if group not in self._inherited]
        before = [(g["name"], g["count"]) for g in self.facts["groups"] if g["open"]]
        if live:
            self.facts["groups"] = [self._sample_group(group) for group in live]
        else:  # Keep their members, which say whom a failed rank depended on.
            self.facts["groups"] = [{**group, "open": False} for group in self.facts["groups"]]
        counts = [(g["name"], g["count"]) for g in self.facts["groups"] if g["open"]]
        self.facts["unfinished_collective"] = None
        if counts and counts != before:
            self.facts["changed"] = time.time()
        elif live and all(group["backend"] == "gloo" for group in self.facts["groups"]):
            self.facts["unfinished_collective"] = _torch.has_unfinished_gloo_collective()

    def _sample_group(self, group: Any) -> dict[str, Any]:
        if group not in self._groups:
            self._groups[group] = {
                "name": group.group_name,
                "description": group.group_desc[:64],
                "backend": _backend(group),
                "members": _layout.spell_ranks(dist.get_process_group_ranks(group)),
                "open": True,
                "sends": False,
            }
        entry = self._groups[group]
        entry["count"] = _torch.operation_count(group)
        return entry

    def _sample_stacks(self) -> None:
        threads = sys._current_frames()
        main = waits.stack_of(threads.pop(threading.main_thread().ident or 0, None))
        while main and main[-1].module.startswith(__package__):  # The first beat, or the last.
            main.pop()
        wait = waits.wait_of(main)
        others: dict[str, list[str]] = {}
        if waits.waits_for_a_thread(main):
            names = {thread.ident: thread.name[:64] for thread in threading.enumerate()}
            threads.pop(threading.get_ident(), None)
            for ident, frame in threads.items():
                stack = waits.stack_of(frame)
                found = waits.wait_of(stack)
                if found is not None and (wait is None or wait["kind"] == "possible"):
                    wait = found
                if len(others) < _MOST_THREADS and stack[-1].module != threading.__name__:
                    others[names.get(ident, f"thread {ident}")] = spell(stack[-8:])
        self._remember(wait)
        self.note(main, wait)
        self.facts["other_stacks"] = others

    def _remember(self, wait: dict[str, Any] | None) -> None:
        if wait is None or time.time() - self.facts["changed"] < _LONG_WAIT:
            return
        if wait["kind"] != "possible":
            self._long_wait = time.time(), wait
        elif self.facts["unfinished_collective"] is not False:
            # Decide now: once a collective has timed out, gloo calls it finished.
            self._long_wait = time.time(), {**wait, "kind": "unknown"}

    def note(self, stack: Sequence[waits.Place], wait: dict[str, Any] | None) -> None:
        self.facts.update(stack=spell(stack), wait=wait, other_stacks={})
        if wait is not None and wait["kind"] == "peer":
            for group in self.facts["groups"]:
                # Its counts now differ between healthy ranks.
                group["sends"] = group["sends"] or group["name"] == wait["group"]


def _backend(group: Any) -> str:
    """`gloo`, `nccl`, or `gloo+nccl` for a group that serves both devices."""
    choices = str(dist.get_backend_config(group)).split(",")
    return "+".join(sorted({choice.rpartition(":")[2] for choice in choices}))


def spell(stack: Sequence[waits.Place]) -> list[str]:
    lines = [
        f"{place.frame.f_code.co_filename[-160:]}:{place.line} in {place.function[:80]}"
        for place in stack[-_MOST_FRAMES:]
    ]
    if len(stack) > _MOST_FRAMES:
        lines.insert(0, f"...({len(stack) - _MOST_FRAMES} outer frames were cut)")
    return lines
