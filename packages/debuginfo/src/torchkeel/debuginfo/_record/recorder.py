"""The record of this process: its heartbeat, its farewell, and a new one after a fork."""

import contextlib
import contextvars
import dataclasses
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchkeel.debuginfo import _layout, _torch
from torchkeel.debuginfo._core import observers, scope_stack
from torchkeel.debuginfo._core.notes import note_of
from torchkeel.debuginfo._errors import WrongTypeError, warn_once
from torchkeel.debuginfo._handle import Handle
from torchkeel.debuginfo._record import failure
from torchkeel.debuginfo._record.exits import ExitWatch, TerminationWatch, write_exit_code
from torchkeel.debuginfo._record.file import RecordFile
from torchkeel.debuginfo._record.journal import Journal
from torchkeel.debuginfo._record.sampler import PARENT_VARIABLE, Sampler

_PATIENCE = 5.0
"""The longest wait for the heartbeat thread, which a hung file server can hold."""
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Recorder:
    def __init__(self, directory: Path, forked: bool) -> None:
        identifier = os.urandom(6).hex()
        self.directory = directory
        self._file = RecordFile(directory, identifier)
        self._journal = Journal(self._file.memory)
        self._sampler = Sampler(identifier, forked)
        self._facts = self._sampler.facts
        self._facts.update(inode=self._file.inode, locked=self._file.locked, ended=None)
        self._facts.update(rank=None, world_size=None, helper=False, stack=[])
        self._turn = 0
        self.lock = threading.RLock()
        self._stop = threading.Event()
        self._beat()
        self._publish()
        self._outer_marker = os.environ.get(PARENT_VARIABLE)
        os.environ[PARENT_VARIABLE] = self._sampler.marker
        self._termination = TerminationWatch(self._file.descriptor)
        observers.add(self._journal)
        self._journal.begin_in(scope_stack.top(), forked)
        self._thread = threading.Thread(target=self._run, name="debuginfo heartbeat", daemon=True)
        # Under `install`, the thread would otherwise keep the present scopes open for ever.
        contextvars.Context().run(self._thread.start)

    def _publish(self) -> None:
        try:
            self._file.publish()
        except OSError:
            self._file.discard()
            raise

    def _run(self) -> None:
        progress, interval = self._journal.last_progress(), _layout.BEAT_INTERVAL
        while self._pause(interval):
            with self.lock:
                if self._stop.is_set():
                    return
                self._termination.stay_in_front()
                self._journal.sweep()
                self._beat()
            self._file.send()
            # A beat costs as much as a dozen scopes, and moving scopes already show progress,
            # though to other hosts only once they are sent.
            before, progress = progress, self._journal.last_progress()
            moving = progress != before and not self._file.networked
            interval = _layout.BEAT_INTERVAL * (2 if moving else 1)

    def _pause(self, interval: float) -> bool:
        due = time.monotonic() + interval
        # A process that dies soon after it learns its rank should not die nameless.
        while self._sampler.may_join_soon() and time.monotonic() < due:
            if self._stop.wait(0.02) or self._sampler.has_just_joined():
                return not self._stop.is_set()
        return not self._stop.wait(max(0, due - time.monotonic()))

    def _beat(self) -> None:
        if self._file.memory[_layout.SIGNAL]:
            self._facts.setdefault("signalled", time.time())
        if self._facts["ended"] is None:
            self._sampler.sample()
        self._write()

    def _write(self) -> None:
        data = _layout.block(_fitted({"heartbeat": f"{time.time():020.6f}", **self._facts}))
        offset = _layout.BEATS[self._turn]
        self._file.memory[offset : offset + len(data)] = data
        self._turn ^= 1

    def fail(self, error: BaseException) -> None:
        """Say farewell with this exception, unless it is a clean exit."""
        with _briefly(self.lock):
            found = failure.failure_of(error)
            if found is None or self._facts["ended"] is not None:
                return
            self._beat()
            if isinstance(found.error, SystemExit) and (wait := self._sampler.recent_long_wait()):
                found = dataclasses.replace(found, cause="timeout", wait=wait)
            note = note_of(found.error) or ""
            unwinding = self._journal.errors.get(note)
            self._sampler.note(found.stack, found.wait)
            known = [recent.frame for recent in self._journal.errors.values()]
            # What a handler of SIGTERM raises is not the rank's own fault.
            signalled = "signalled" in self._facts
            self._facts["ended"] = {
                "kind": "terminated" if found.cause == "interrupt" else "failed",
                "time": unwinding.time if unwinding else time.time(),
                "cause": "interrupt" if signalled and found.cause == "own" else found.cause,
                "error": failure.spell(found.error, scope_stack.top(), *known),
            }
            self._journal.freeze_main(unwinding)
            self._write()

    def close(self, exiting: bool) -> None:
        # The thread must be gone before the interpreter is: it calls into C++, without the GIL.
        self._stop.set()
        self._thread.join(_PATIENCE)
        with _briefly(self.lock):
            self._beat()
            if self._facts["ended"] is None:
                self._facts.update(stack=[], other_stacks={}, wait=None)
                self._facts["ended"] = {
                    "kind": "finished",
                    "time": time.time(),
                    "after_wait": self._sampler.recent_long_wait(),
                }
                self._write()
                if exiting:
                    write_exit_code(self._file.path, _layout.EXIT_CODE)
            if (worker := _torch.loader_worker_id()) is not None and self._facts["parent"]:
                # Loaders start workers each epoch. Keep the last of each, not thousands.
                name = f"worker{worker}-of-{self._facts['parent']}{_layout.SUFFIX}"
                with contextlib.suppress(OSError):
                    self._file.path.replace(self._file.path.with_name(name))
            self._file.send()
            self.abandon()
            if self._outer_marker is None:
                os.environ.pop(PARENT_VARIABLE, None)
            else:
                os.environ[PARENT_VARIABLE] = self._outer_marker

    def abandon(self) -> None:
        """Let go of the file and write nothing more, as a forked child must."""
        observers.remove(self._journal)
        self._termination.close()
        self._file.close()


def _fitted(facts: dict[str, Any]) -> bytes:
    """The facts as JSON, shortened visibly until a beat holds them."""
    while True:
        data = _to_json(facts).encode()
        if len(data) <= _layout.BEAT_SIZE - _layout.BLOCK.size:
            return data
        facts = {**facts, "other_stacks": {}}
        stack, groups = facts["stack"], facts["groups"]
        if len(stack) > 2 and len(json.dumps(stack)) > len(json.dumps(groups)):
            facts["stack"] = ["...(outer frames were cut)", *stack[len(stack) // 2 + 1 :]]
        elif groups:
            facts.update(groups=groups[: len(groups) * 3 // 4], groups_cut=True)
        else:
            facts.update(stack=[], ended=facts["ended"] and {**facts["ended"], "error": "...(cut)"})


@contextlib.contextmanager
def _briefly(lock: "threading.RLock") -> Iterator[None]:
    held = lock.acquire(timeout=_PATIENCE)
    try:
        yield
    finally:
        if held:
            lock.release()


class _Process:
    """Owns the recorder, of which a process has at most one."""

    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self._users: list[object] = []
        self._exits: ExitWatch | None = None
        self._forking: dict[int, Recorder] = {}

    def record(self, directory: Path) -> Handle:
        if self._exits is None:
            self._exits = ExitWatch(self._fail, self._stop)
            os.register_at_fork(
                before=self._before_fork,
                after_in_parent=self._in_parent,
                after_in_child=self._in_child,
            )
        if self.recorder is None or self.recorder.directory != directory:
            self._stop()
            self._users = []
            self._start(directory, forked=False)
        user = object()
        self._users.append(user)
        return Handle(lambda error: self._release(user, error))

    def _start(self, directory: Path, forked: bool) -> None:
        try:
            self.recorder = Recorder(directory, forked)
        except (OSError, RuntimeError, ValueError) as error:
            warn_once(
                directory,
                f"cannot keep a record in {str(directory)!r} ({error}); the job goes on without "
                "one, so choose a folder that is writable and has room",
            )

    def _release(self, user: object, error: BaseException | None) -> None:
        if self._users == [user]:
            if error is not None:
                self._fail(error)
            self._stop()
        self._users = [other for other in self._users if other is not user]

    def _fail(self, error: BaseException) -> None:
        if self.recorder is not None:
            self.recorder.fail(error)

    def _stop(self, exiting: bool = False) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder is not None:
            recorder.close(exiting)

    def _before_fork(self) -> None:
        # In the middle of a beat, the thread may hold a lock of torch's that the child would need.
        if (recorder := self.recorder) is not None and recorder.lock.acquire(timeout=_PATIENCE):
            self._forking[threading.get_ident()] = recorder

    def _in_parent(self) -> None:
        if (recorder := self._forking.pop(threading.get_ident(), None)) is not None:
            recorder.lock.release()

    def _in_child(self) -> None:
        self._forking.clear()
        inherited, self.recorder = self.recorder, None
        if inherited is not None:
            inherited.abandon()
            self._start(inherited.directory, forked=True)


_process = _Process()


def record(directory: str | os.PathLike[str]) -> Handle:
    """Keep a record of this process in a folder, for `torchkeel-debuginfo status`.

    The record can be read while the process is stuck, and after it was killed. Forked children keep
    their own. A folder that is full or read-only costs one warning, and the job goes on. Closing
    the handle marks the process as finished. A process has one record: naming another folder ends
    the first.
    """
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise WrongTypeError(f"record: expected the path of a folder, found {directory!r}")
    return _process.record(Path(directory).expanduser().absolute())
