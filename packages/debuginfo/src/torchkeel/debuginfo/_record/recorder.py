"""The record of one process: its heartbeat, and how it ended."""

import contextlib
import dataclasses
import json
import mmap
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchkeel.debuginfo import _layout, _stacks, _torch
from torchkeel.debuginfo._core import observers, scope_stack
from torchkeel.debuginfo._core.notes import note_of
from torchkeel.debuginfo._errors import warn_once
from torchkeel.debuginfo._record import failure
from torchkeel.debuginfo._record.exits import write_exit_code
from torchkeel.debuginfo._record.file import Copier, LockedFile, empty_memory, start_thread
from torchkeel.debuginfo._record.journal import Journal
from torchkeel.debuginfo._record.sampler import Sampler
from torchkeel.debuginfo._record.signals import SignalWatch
from torchkeel.debuginfo._record.steps import steps
from torchkeel.debuginfo._startup import PARENT_VARIABLE

PATIENCE = 5.0
"""The longest wait for one of the record's threads, which a hung disk can hold."""
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def warn_of_no_record(directory: Path, error: Exception) -> None:
    warn_once(
        directory,
        f"cannot keep a record in {str(directory)!r} ({error}); the job goes on without one, so "
        "choose a folder that is writable and has room",
    )


class Recorder:
    """Unless the file is `mapped`, only the copying thread ever touches it."""

    def __init__(self, directory: Path, mapped: bool, forked: bool) -> None:
        self.directory, self.mapped = directory, mapped
        self.lock = threading.RLock()
        self._sampler = Sampler(os.urandom(6).hex(), forked, self._spell)
        self._facts = self._sampler.facts
        self._facts.update(inode=None, locked=False, ended=None)
        self._file: LockedFile | None = None
        self._signals: SignalWatch | None = None
        self._turn = 0
        self._stop, self._due = threading.Event(), threading.Event()
        self._closing = self._discarding = False
        self._memory = self._map() if mapped else empty_memory()
        self._journal = Journal(self._memory)
        self._outer_marker = os.environ.get(PARENT_VARIABLE)
        os.environ[PARENT_VARIABLE] = self._sampler.marker
        steps.begin(self._memory)
        observers.add(self._journal)
        self._journal.begin_in(scope_stack.top(), forked)
        self._began = time.time()
        with self.lock:
            self._heartbeat = start_thread(self._run, "heartbeat")
            self._facts["heartbeat_thread"] = self._heartbeat.native_id
            self._beat()
        self._copier = None if mapped else start_thread(self._copy, "copier")

    def _map(self) -> mmap.mmap:
        file = LockedFile(self.directory, self._facts["id"])
        try:
            memory = mmap.mmap(file.descriptor, _layout.SIZE)
        except OSError:
            file.close()
            file.path.unlink()
            raise
        self._adopt(file)
        return memory

    def _adopt(self, file: LockedFile) -> None:
        with self.lock:
            self._file, self._signals = file, SignalWatch(file)
            self._facts.update(inode=file.inode, locked=file.locked)

    def link_into(self, directory: Path) -> None:
        if self._file is not None:
            directory.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                (directory / self._file.path.name).symlink_to(self._file.path)

    @property
    def is_part_of_a_job(self) -> bool:
        is_rank = self._facts["rank"] is not None and not self._facts["helper"]
        return is_rank or steps.count > 0 or self._journal.last_progress() > self._began

    def _run(self) -> None:
        while self._pause():
            with self.lock:
                if self._stop.is_set():
                    return
                self._journal.sweep()
                self._beat()

    def _pause(self) -> bool:
        sampler, due = self._sampler, time.monotonic() + _layout.BEAT_INTERVAL
        # A process that dies soon after it learns its rank should not die nameless.
        while sampler.may_join_soon() and time.monotonic() < due:
            if self._stop.wait(0.02) or sampler.has_just_joined():
                return not self._stop.is_set()
        while sampler.pace and sampler.measures_pace():
            if self._stop.wait(sampler.pace.interval()):
                return False
            with self.lock, contextlib.suppress(Exception):
                sampler.sample_pace()
            if time.monotonic() > due - 0.1:
                return True
        return not self._stop.wait(max(0, due - time.monotonic()))

    def _beat(self) -> None:
        if self._file is not None and self._signals is not None:
            self._signals.stay_in_front()
            self._facts["sees_crashes"] = self._signals.sees_crashes
            self._facts["stack_signal"] = self._signals.stack_signal
            if self._file.was_signalled():
                self._facts.setdefault("signalled", time.time())
        if self._facts["ended"] is None:
            self._sampler.sample()
        self._write()

    def _write(self) -> None:
        data = _layout.block(_fitted({"heartbeat": f"{time.time():020.6f}", **self._facts}))
        offset = _layout.BEATS[self._turn]
        self._memory[offset : offset + len(data)] = data
        self._turn ^= 1
        if self.mapped and self._file is not None:
            self._tend(self._file)
        self._due.set()

    def _tend(self, file: LockedFile) -> None:
        """Keep the file's name, and the stack that a reader asked for, up to date."""
        with contextlib.suppress(OSError):  # It may have been deleted.
            file.forget_requested_stack()
            worker = _torch.loader_worker_id() if self._closing else None
            if self._discarding:
                file.path.unlink()
            elif not self._facts["helper"] or not self._facts["parent"]:
                file.rename()
            elif worker is not None:  # Loaders start workers each epoch. Keep the last of each.
                file.rename(f"worker{worker}-of-{self._facts['parent']}")
            elif file.path.name.startswith("."):
                file.take_slot(self._sampler.family)

    def _copy(self) -> None:
        # Most children are short-lived, and their parent would wait while they close the file.
        if self._facts["helper"] and self._stop.wait(2) and not self._has_failed():
            return None
        copier = Copier()
        try:
            file = LockedFile(self.directory, self._facts["id"])
        except OSError as error:
            return warn_of_no_record(self.directory, error)
        self._adopt(file)
        while self._due.wait():
            self._due.clear()
            last = self._closing
            try:
                copier.copy(self._memory, file)
            except ValueError:  # `close` has given up on waiting for this thread.
                break
            except OSError as error:
                warn_of_no_record(self.directory, error)
            self._tend(file)
            if last:
                break
        return None

    def _has_failed(self) -> bool:
        return bool(self._facts["ended"]) and self._facts["ended"]["kind"] != "finished"

    def _spell(self, error: BaseException) -> str:
        known = [recent.frame for recent in self._journal.errors.values()]
        return failure.spell(error, scope_stack.top(), *self._journal.shown_frames(), *known)

    def fail(self, error: BaseException) -> None:
        """Record that this exception ends the process."""
        with _locked_if_possible(self.lock):
            if self._facts["ended"] is not None:
                return
            found = failure.failure_of(error)
            if found is None:  # A clean exit, which may be an early one.
                self._sampler.note(failure.stack_of(error), None)
                return
            self._beat()
            if isinstance(found.error, SystemExit):
                wait = self._sampler.recent_long_wait()
            else:
                wait = self._sampler.caught_timeout() if found.cause == "own" else None
            if wait is not None:
                found = dataclasses.replace(found, cause="timeout", wait=wait)
            unwinding = self._journal.errors.get(note_of(found.error) or "")
            self._sampler.note(found.stack, found.wait)
            # What a handler of SIGTERM raises is not the rank's own fault.
            signalled = "signalled" in self._facts
            self._facts["ended"] = {
                "kind": "terminated" if found.cause == "interrupt" else "failed",
                "time": unwinding.time if unwinding else time.time(),
                "cause": "interrupt" if signalled and found.cause == "own" else found.cause,
                "error": self._spell(found.error),
            }
            self._journal.freeze_main(unwinding)
            self._write()  # Now, since a launcher may be about to stop the process.
            if (
                found.cause in ("peer_lost", "timeout")
                and found.wait
                and not found.wait.get("peer")
            ):
                with contextlib.suppress(Exception):
                    self._sampler.collectives.list_pending(failed=found.wait["kind"] != "peer")
                    self._sampler.note_collectives()
                self._write()

    def vanish(self, code: int) -> None:
        with contextlib.suppress(ValueError):
            self._memory[_layout.HARD_EXIT : _layout.EXIT_CODE + 1] = bytes([1, code & 0xFF])

    def close(self, exiting: bool = False, discard: bool = False) -> None:
        # The thread must be gone before the interpreter is: it calls into C++, without the GIL.
        self._stop.set()
        self._heartbeat.join(PATIENCE)
        with _locked_if_possible(self.lock):
            self._beat()
            finished = self._facts["ended"] is None
            if finished:
                self._facts.update(other_stacks={}, wait=None, handling=None)
                self._facts["ended"] = {
                    "kind": "finished",
                    "time": time.time(),
                    "after_wait": self._sampler.recent_long_wait(),
                }
            self._write()
            # Only now, or the copier might take what it has already sent for the last word.
            self._closing, self._discarding = True, discard
            self._write()
        if self._copier is not None:
            self._copier.join(PATIENCE)
        if exiting and finished and self._file and not (self._copier and self._copier.is_alive()):
            write_exit_code(self._file.path, _layout.EXIT_CODE)
        self.abandon()
        if self._outer_marker is None:
            os.environ.pop(PARENT_VARIABLE, None)
        else:
            os.environ[PARENT_VARIABLE] = self._outer_marker

    def abandon(self) -> None:
        """Let go of the file and write nothing more, as a forked child must."""
        observers.remove(self._journal)
        steps.memory = None
        self._memory.close()
        if self._file is not None and self._signals is not None:
            self._signals.close()
            if self.mapped:
                self._file.close()
            elif self._copier is None or not self._copier.is_alive():
                with contextlib.suppress(RuntimeError):  # Python is exiting, which closes it.
                    start_thread(self._file.close, "closer")


def _fitted(facts: dict[str, Any]) -> bytes:
    """The facts as JSON, shortened visibly until a beat holds them."""
    while True:
        data = _to_json(facts).encode()
        if len(data) <= _layout.BEAT_SIZE - _layout.BLOCK.size:
            return data
        stack, groups = facts["stack"], facts["groups"]
        if facts.get("other_stacks") or facts.get("pace"):
            facts.update(other_stacks={}, pace=None)
        elif len(stack) > 8 and len(json.dumps(stack)) > len(json.dumps(groups)):
            facts["stack"] = _stacks.shortened(stack, len(stack) // 3)
        elif len(groups) > 1:
            facts.update(groups=groups[: len(groups) * 3 // 4], groups_cut=True)
        else:
            ended = facts["ended"] and {**facts["ended"], "error": "...(cut)", "after_wait": None}
            facts.update(stack=[], groups=[], pending=[], wait=None, groups_cut=True)
            facts.update(ended=ended, last_wait=None, handling=None)


@contextlib.contextmanager
def _locked_if_possible(lock: "threading.RLock") -> Iterator[None]:
    held = lock.acquire(timeout=PATIENCE)
    try:
        yield
    finally:
        if held:
            lock.release()
