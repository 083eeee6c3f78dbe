"""Ask the backends how far each process group has come, and what this rank has left unfinished.

A stack cannot tell. NCCL's collectives return once they are queued, and the rank blocks later, on
any line that needs the device. gloo's block, but DDP's do so deep inside `backward`.
"""

import itertools
import math
import re
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from torchkeel.debuginfo import _c10d, _layout, _stacks

Entry = dict[str, Any]
_NAME = re.compile(r"(?:\w+:)?_?(\w+)(?: \d+(?:->|<-)(\d+))?")
_SAME_SIZE_ON_ALL = re.compile(r"(all_reduce|broadcast|reduce|(all_gather|reduce_scatter)(_base)?)")
_MOST_PENDING = 6
_FIRST_PATIENCE, _MOST_PATIENCE = 0.9, 4.0


class Collectives:
    def __init__(self, forked: bool) -> None:
        self._inherited = weakref.WeakSet(_c10d.process_groups() if forked else ())
        self._known: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._ranks: dict[str, list[int]] = {}
        self._status: dict[str, dict[int, tuple[int, int]]] = {}
        self._destroyed: set[tuple[str, int]] = set()
        self._position: object = None
        self._listed = False
        self._sends_on_nccl = False
        self._patience = _FIRST_PATIENCE
        self._gloo_changed: float | None = None
        """When gloo's status was last seen to change, if nothing else has happened since."""
        self.groups: list[dict[str, Any]] = []
        self.unfinished: bool | None = None
        """None where a backend does not say."""
        self.pending: list[dict[str, Any]] = []
        """The first unfinished operation of each group and peer, once the rank stands still."""

    def in_own_group(self) -> bool:
        initialized = dist.is_available() and dist.is_initialized()
        return initialized and dist.group.WORLD not in self._inherited

    def sample(self, still_for: float) -> bool:
        """Whether anything has moved since the last sample."""
        live = [group for group in _c10d.process_groups() if group not in self._inherited]
        if not live:  # Keep their members, which say whom a failed rank depended on.
            self.groups = [{**group, "open": False} for group in self.groups]
            self._destroyed |= {(name, key) for name, of in self._status.items() for key in of}
            if self.unfinished and self._status.get("gloo") and not self._status.get("nccl"):
                self._gloo_changed = time.time()
            self._status, self.unfinished, self.pending = {}, None, []
            return False
        self.groups = [self._sample_group(group) for group in live]
        before = self._status
        self._status = {recorder: self._status_of(recorder) for recorder in self._recorders()}
        position = [(group["name"], group["count"]) for group in self.groups], self._status
        moved, self._position = position != self._position, position
        self._sends_on_nccl = self._sends_on_nccl or self._has_a_send_in_flight(live)
        if moved:
            on_gloo = "gloo" in before and before["gloo"] != self._status.get("gloo")
            self._gloo_changed = time.time() if on_gloo else None
            self.unfinished, self.pending, self._listed = self._by_status(), [], False
        elif not self._listed and still_for >= self._patience:
            # A job with long steps would otherwise pay for the list in each of them.
            self._patience = min(_MOST_PATIENCE, self._patience + _layout.BEAT_INTERVAL)
            self.list_pending()
        return moved

    def _has_a_send_in_flight(self, live: Sequence[Any]) -> bool:
        """Its number is no group's count of collectives, before the status was read or after."""
        status = self._status.get("nccl", {}).values()
        if not (in_flight := [queued for queued, done in status if queued != done]):
            return False
        spans = [
            range((before["count"] or 0) - 1, (_c10d.operation_count(group) or 0) + 1)
            for before, group in zip(self.groups, live, strict=True)
        ]
        return not all(any(queued in span for span in spans) for queued in in_flight)

    def _sample_group(self, group: Any) -> dict[str, Any]:
        if group not in self._known:
            ranks = self._ranks[group.group_name] = dist.get_process_group_ranks(group)
            choices = str(dist.get_backend_config(group)).split(",")
            self._known[group] = {
                "name": group.group_name,
                "description": group.group_desc[:64],
                "backend": "+".join(sorted({choice.rpartition(":")[2] for choice in choices})),
                "members": _layout.spell_ranks(ranks),
                "open": True,
                "sends": False,
            }
        entry = self._known[group]
        entry["count"] = _c10d.operation_count(group)
        return entry

    def _recorders(self, used: bool = False) -> set[str]:
        groups = [group for group in self.groups if group["count"] != 0 or not used]
        backends = {name for group in groups for name in group["backend"].split("+")}
        return {"gloo" if name == "gloo" else "nccl" for name in backends}

    def _status_of(self, recorder: str) -> dict[int, tuple[int, int]]:
        status = _c10d.queue_status(recorder)
        return {key: of for key, of in status.items() if (recorder, key) not in self._destroyed}

    def _by_status(self) -> bool | None:
        # Not `<`: NCCL's sends and collectives share these fields, each with its own numbering.
        if any(queued != done for of in self._status.values() for queued, done in of.values()):
            return True
        used = self._recorders(used=True)
        if "nccl" in used:  # A group that serves both devices may never have used gloo.
            used = {"nccl"}
        return False if all(self._status[recorder] for recorder in used) else None

    def timed_out(self) -> str | None:
        """The name of gloo's last collective, if it ran until its deadline and nothing followed.

        gloo marks a failed collective as finished, and the job may have caught the error.
        """
        if self._gloo_changed is None:
            return None
        # gloo raises the error first, and marks the collective a moment later.
        ended = time.time() if self.unfinished else self._gloo_changed
        for entry in _c10d.flight_entries("gloo")[-1:]:
            if entry["time_created_ns"] / 1e9 + entry["timeout_ms"] / 1e3 <= ended:
                return str(entry["profiling_name"]).removeprefix("gloo:")
        return None

    def has_unfinished_on_gloo(self) -> bool:
        """A quick look, between two samples."""
        return any(queued != done for queued, done in self._status_of("gloo").values())

    def list_pending(self, failed: bool = False) -> None:
        """With `failed`, gloo's last operation is listed too: it calls a failed one finished."""
        self._listed, self.pending, unlisted = True, [], False
        for recorder, status in self._status.items():
            entries = [] if self._may_be_capturing(recorder) else _c10d.flight_entries(recorder)
            entries = [e for e in entries if e.get("pg_id") in status]
            if not entries:
                unlisted |= any(queued != done for queued, done in status.values())
                continue
            if recorder == "nccl":
                unfinished = list(_unfinished_on_nccl(entries, status))
            else:
                unfinished = [e for e in entries if not e["retired"]]
                unfinished = unfinished or (entries[-1:] if failed else [])
            self.pending += self._describe(unfinished, entries)
        if self.pending or self.unfinished:
            # Operations that ended out of order leave a status that only looks unfinished.
            self.unfinished = bool(self.pending) or unlisted

    def _may_be_capturing(self, recorder: str) -> bool:
        """A CUDA graph counts collectives and queues none. Asking CUDA would spoil its capture."""
        status = self._status[recorder].values()
        if (
            recorder == "gloo"
            or self._sends_on_nccl
            or any(queued != done for queued, done in status)
        ):
            return False
        counts = {group["count"] for group in self.groups if group["backend"] != "gloo"}
        return not counts <= {0, *(queued for queued, _ in status)}

    def _describe(self, unfinished: list[Entry], entries: list[Entry]) -> list[dict[str, Any]]:
        firsts: dict[object, dict[str, Any]] = {}
        for entry in unfinished:
            group, found = entry["process_group"][0], _NAME.match(entry["profiling_name"])
            if not found or group not in self._ranks:
                continue
            operation = found[1].removeprefix("all_reduce_") if "barrier" in found[1] else found[1]
            peer = self._ranks[group][int(found[2])] if found[2] else None
            key = group, peer, peer is not None and operation
            if key in firsts or len(firsts) == _MOST_PENDING:
                continue
            frames = entry.get("frames", ())
            stack = [_stacks.frame_text(f["filename"], f["line"], f["name"]) for f in frames]
            firsts[key] = wait = {
                "kind": "peer" if entry.get("is_p2p") else "collective",
                "operation": operation,
                "group": group,
                "peer": peer,
                "sequence": None if entry.get("is_p2p") else entry["collective_seq_id"],
                "site": _stacks.user_frame(stack[::-1]),
                "started": entry.get("state") == "started",
                "repeats": _repeats(entry, entries),
            }
            if _SAME_SIZE_ON_ALL.fullmatch(operation) and entry.get("input_sizes"):
                elements = sum(map(math.prod, entry["input_sizes"]))
                wait.update(elements=elements, dtype=entry["input_dtypes"][0])
        return list(firsts.values())

    def note_send(self, name: str | None) -> None:
        """On gloo that group's counts now differ between healthy ranks."""
        for group in self.groups:
            group["sends"] |= group["name"] == name and group["backend"] == "gloo"


def _repeats(entry: Entry, entries: Sequence[Entry]) -> bool:
    """Whether the rank has gone from its previous call to this one before, as a loop does."""
    calls = []
    for each in entries:
        calls.append((each["profiling_name"], each.get("input_sizes"), each.get("frames")))
        if each is entry:
            break
    *earlier, last = list(itertools.pairwise([None, *calls]))
    return last in earlier


def _unfinished_on_nccl(
    entries: Sequence[Entry], status: Mapping[int, tuple[int, int]]
) -> Iterator[Entry]:
    """Two kinds of entry are never marked as finished, and must be told from the rest.

    The sends and receives of a batch share the fate of the `coalesced` entry that follows them.
    What a CUDA graph captured was never queued, so later work has overtaken it, or the status has
    not reached its number.
    """

    def is_done(entry: Entry) -> bool:
        return bool(entry["retired"]) or entry.get("state") == "completed"

    def batch(entry: Entry) -> object:
        return entry["pg_id"], entry["collective_seq_id"], entry.get("p2p_seq_id")

    finished = [entry for entry in entries if is_done(entry)]
    finished_batches = set(map(batch, finished))
    overtaken = {e["pg_id"]: e["collective_seq_id"] for e in finished if not e.get("is_p2p")}
    batches_of_sends = {
        batch(entry)
        for entry in entries
        if entry.get("is_p2p") and "coalesced" not in entry["profiling_name"]
    }
    # There the status may look finished by chance: a send and a collective can have one number.
    sending = {entry["pg_id"] for entry in entries if entry.get("is_p2p")}
    for entry in entries:
        if is_done(entry):
            continue
        queued, done = status[entry["pg_id"]]
        number = entry["p2p_seq_id" if entry.get("is_p2p") else "collective_seq_id"]
        if queued == done != number and entry["pg_id"] not in sending:
            continue
        if "coalesced" in entry["profiling_name"] and batch(entry) in batches_of_sends:
            continue
        if entry.get("is_p2p"):
            if batch(entry) not in finished_batches:
                yield entry
        elif number > overtaken.get(entry["pg_id"], 0):
            yield entry
