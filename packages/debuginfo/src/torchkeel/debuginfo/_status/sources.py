"""Collect processes from folders of records, and from the JSON that other nodes printed."""

import contextlib
import json
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchkeel.debuginfo import _events, _layout
from torchkeel.debuginfo._errors import BadInputError
from torchkeel.debuginfo._status import frozen, model
from torchkeel.debuginfo._status.model import Problem, Process
from torchkeel.debuginfo._status.records import UnreadableError, read_record

VIEW_FORMAT = 1
_LARGEST_VIEW = 1 << 30
_SECOND_LOOK = _layout.MISSED_BEATS

Track = Callable[[Sequence[str]], Iterable[str]]


@dataclass(slots=True)
class Found:
    processes: dict[str, Process] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    """The record file of each process that has one here."""
    stack_requests: dict[str, frozen.StackRequest] = field(default_factory=dict)

    def add(self, process: Process) -> None:
        known = self.processes.get(process.id)
        if known is None or _freshness(process) > _freshness(known):
            self.processes[process.id] = process


def _freshness(process: Process) -> tuple[float, bool, float]:
    return process.last_seen, process.alive is not None, process.observed


def collect(paths: Sequence[Path], track: Track = iter, prefix: str = "") -> Found:
    """Raises `BadInputError` for a path that cannot be opened. A bad file is only reported."""
    found = Found()
    files: list[str] = []
    for path in paths:
        try:
            if path.is_dir():
                with os.scandir(path) as entries:
                    wanted = (e for e in entries if e.name.startswith(prefix) and not e.is_dir())
                    files += sorted(
                        e.path for e in wanted if e.name[0] != "." and e.name != _events.NAME
                    )
            elif stat.S_ISFIFO(path.stat().st_mode):  # As in `status <(ssh node ...)`.
                with path.open("rb") as pipe, _reporting(found, str(path)):
                    _read_view(found, str(path), pipe.read(_LARGEST_VIEW))
            else:
                files.append(str(path))
        except OSError as error:
            raise BadInputError(
                f"{path}: {_lower(error)}; give a folder of records, or the output of status --json"
            ) from None
    for file in track(files):
        _read_file(found, file)
    _allow_for_other_clocks(found)
    return found


def _lower(error: OSError) -> str:
    return (error.strerror or str(error)).lower()


@contextlib.contextmanager
def _reporting(found: Found, path: str) -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        foreign = str(error).startswith("foreign") and not path.endswith((_layout.SUFFIX, ".json"))
        found.problems.append(Problem(path, str(error), hides_a_process=not foreign))
    except FileNotFoundError:
        if Path(path).is_symlink():
            found.problems.append(Problem(path, "unreadable: a link to nothing"))
    except OSError as error:
        found.problems.append(Problem(path, f"unreadable: {_lower(error)}"))


def _read_file(found: Found, path: str) -> None:
    with _reporting(found, path):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise UnreadableError("foreign: not a regular file")
            head = os.pread(descriptor, 1024, 0)
            if head.startswith(_layout.MAGIC):
                process, whole, request = read_record(descriptor, status)
                if request is not None:
                    found.stack_requests[path] = request
                found.add(process)
                found.files[process.id] = path
                if not whole:
                    raise UnreadableError("torn: a part fails its checksum; the rest is shown")
            elif _layout.MAGIC.startswith(head) and (head or path.endswith(_layout.SUFFIX)):
                raise UnreadableError(
                    f"truncated: expected {_layout.SIZE} bytes, found {len(head)}"
                )
            elif not head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{"):
                raise UnreadableError(_FOREIGN)
            elif status.st_size > _LARGEST_VIEW:
                raise UnreadableError(f"foreign: a view should be under {_LARGEST_VIEW} bytes")
            else:
                _read_view(found, path, Path(path).read_bytes())
        finally:
            os.close(descriptor)


_FOREIGN = "foreign: neither a record nor the output of status --json"


def _read_view(found: Found, path: str, data: bytes) -> None:
    try:
        view = json.loads(data)
    except (RecursionError, ValueError) as error:
        raise UnreadableError(f"truncated or foreign: not JSON ({error})") from None
    if not isinstance(view, dict) or not isinstance(view.get("processes"), list):
        raise UnreadableError(_FOREIGN)
    version = view.get("format")
    if type(version) is not int or version < VIEW_FORMAT:
        raise UnreadableError(_FOREIGN)
    if version > VIEW_FORMAT:
        raise UnreadableError(
            f"newer: expected format {VIEW_FORMAT}, found {version}; upgrade torchkeel-debuginfo"
        )
    for index, raw in enumerate(view["processes"]):
        try:
            found.add(model.from_json(raw))
        except model.MALFORMED as error:
            found.problems.append(Problem(path, f"damaged: process {index}: {error}"))
    with contextlib.suppress(*model.MALFORMED):
        for p in view["problems"]:
            problem = Problem(
                f"{p['path']} (in {path})", str(p["problem"]), bool(p["hides_a_process"])
            )
            found.problems.append(problem)


def look_at_the_silent(found: Found, stalled_after: float) -> None:
    """The last heartbeat of a process that holds the GIL is from before it took it."""
    silent = [
        process
        for process in found.processes.values()
        if process.alive and process.silence >= _layout.MISSED_BEATS and not process.remote
        if process.id in found.files and not process.is_over and not process.stopped
    ]
    for process in silent:
        if (written := frozen.last_write(process.pid)) > max(
            process.heartbeat, process.active or 0
        ):
            process.activity, process.active = "writing files", written
    paths = [found.files[p.id] for p in silent if min(p.silence, p.idle) >= stalled_after]
    frozen.send([found.stack_requests[path] for path in paths if path in found.stack_requests])
    if paths:  # For the stacks, and since a save may have ended just before we looked for it.
        time.sleep(0.2)
        again = Found()
        for path in paths:
            _read_file(again, path)
        found.processes |= again.processes


def _allow_for_other_clocks(found: Found) -> None:
    """A record from another host bears that host's time, which may be far from ours.

    So one that looks old, or from the future, is read again. If its heart has beaten meanwhile, it
    is alive, and its own clock says what time it is.
    """
    doubtful = [
        process
        for process in found.processes.values()
        if process.id in found.files
        and process.remote
        and not process.is_over
        and not -_layout.BEAT_INTERVAL < process.observed - process.heartbeat < _SECOND_LOOK
    ]
    if not doubtful:
        return
    time.sleep(_SECOND_LOOK)
    again = Found()
    for process in doubtful:
        _read_file(again, found.files[process.id])
    for process in doubtful:
        later = again.processes.get(process.id)
        if later is not None and later.heartbeat != process.heartbeat:
            skew = later.observed - later.last_seen
            later.observed = later.last_seen
            for scopes in (later.scopes, *later.threads):
                scopes.ages = {n: round(age - skew, 3) for n, age in scopes.ages.items()}
            found.processes[later.id] = later
