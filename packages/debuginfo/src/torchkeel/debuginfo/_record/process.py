"""Start and end the record, of which a process has at most one. A forked child gets its own."""

import os
import threading
from pathlib import Path

from torchkeel.debuginfo import _c10d, _startup
from torchkeel.debuginfo._errors import WrongTypeError
from torchkeel.debuginfo._handle import Handle
from torchkeel.debuginfo._record.exits import ExitWatch
from torchkeel.debuginfo._record.file import can_map
from torchkeel.debuginfo._record.recorder import PATIENCE, Recorder, warn_of_no_record

_BY_THE_VARIABLE = object()


class _Process:
    def __init__(self) -> None:
        self._recorder: Recorder | None = None
        self._for_children: tuple[Path, bool] | None = None
        self._users: list[object] = []
        self._exits: ExitWatch | None = None
        self._forking: dict[int, Recorder] = {}

    def record(self, directory: Path, user: object) -> Handle:
        if self._exits is None:
            _c10d.turn_on_flight_recorder()
            self._exits = ExitWatch(self.fail, self._stop, self._vanish)
            os.register_at_fork(
                before=self._before_fork,
                after_in_parent=self._in_parent,
                after_in_child=self._in_child,
            )
        recorder = self._recorder
        if recorder is None or (recorder.directory != directory and not _startup.launch()):
            self._stop()
            self._users = []
            self._start(directory, can_map(directory), forked=False)
        elif recorder.directory != directory:  # `torchkeel-run` must go on seeing this rank.
            try:
                recorder.link_into(directory)
            except OSError as error:
                warn_of_no_record(directory, error)
        self._users.append(user)
        return Handle(lambda error: self._release(user, error))

    def _start(self, directory: Path, mapped: bool, forked: bool) -> None:
        try:
            self._recorder = Recorder(directory, mapped, forked)
            self._for_children = directory, mapped
        except (OSError, RuntimeError, ValueError) as error:
            warn_of_no_record(directory, error)

    def _release(self, user: object, error: BaseException | None) -> None:
        if self._users == [user]:
            if error is not None:
                self.fail(error)
            self._stop()
        self._users = [other for other in self._users if other is not user]

    def fail(self, error: BaseException) -> None:
        if self._recorder is not None:
            self._recorder.fail(error)

    def _vanish(self, code: int) -> None:
        if self._recorder is not None:
            self._recorder.vanish(code)

    def _stop(self, exiting: bool = False) -> None:
        recorder, self._recorder, self._for_children = self._recorder, None, None
        if recorder is not None:
            recorder.close(exiting)

    def withdraw_an_onlooker(self) -> None:
        """Delete the record of a process that only imported the package, to look at a job."""
        recorder = self._recorder
        if recorder and self._users == [_BY_THE_VARIABLE] and not recorder.is_part_of_a_job:
            self._recorder = None
            recorder.close(discard=True)

    def _before_fork(self) -> None:
        # In the middle of a beat, the thread may hold a lock of torch's that the child would need.
        if (recorder := self._recorder) is not None and recorder.lock.acquire(timeout=PATIENCE):
            self._forking[threading.get_ident()] = recorder

    def _in_parent(self) -> None:
        if (recorder := self._forking.pop(threading.get_ident(), None)) is not None:
            recorder.lock.release()

    def _in_child(self) -> None:
        self._forking.clear()
        inherited, self._recorder = self._recorder, None
        if inherited is not None:
            inherited.abandon()
        if self._for_children is not None:
            self._start(*self._for_children, forked=True)


process = _Process()


def record(directory: str | os.PathLike[str]) -> Handle:
    """Keep a record of this process in a folder, for `torchkeel-debuginfo status`.

    The record can be read while the process is stuck, and after it was killed. Forked children keep
    their own. If the folder is full or read-only, you get one warning and the job goes on. Closing
    the handle marks the process as finished.

    A process has one record, so naming another folder ends the first. Under `torchkeel-run` the
    record stays in the launcher's folder, and yours gets a link to it.

    Examples:
        >>> with debuginfo.record("records"), debuginfo.scope(step=7):
        ...     debuginfo.status("records").to_json()["processes"][0]["scopes"]
        {'step': 7}
    """
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise WrongTypeError(f"record: expected the path of a folder, found {directory!r}")
    return process.record(Path(directory).expanduser().absolute(), object())


def record_if_asked() -> None:
    if directory := os.environ.get(_startup.DIRECTORY_VARIABLE):
        process.record(Path(directory).expanduser().absolute(), _BY_THE_VARIABLE)
