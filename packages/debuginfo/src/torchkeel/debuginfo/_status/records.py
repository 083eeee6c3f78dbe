"""Read one record file, which its process may be writing."""

import fcntl
import json
import math
import os
import re
import time
from typing import Any

from torchkeel.debuginfo import _layout, _machine
from torchkeel.debuginfo._status import model
from torchkeel.debuginfo._status.model import Process, Value

_ATTEMPTS = 20
_SCOPE = re.compile(b"(%b.{8})([^%b]*)" % (_layout.SCOPE_MARK, _layout.SCOPE_MARK), re.S)
_SIGNAL_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)


class UnreadableError(Exception):
    """Says what is wrong with the file."""


def read_record(descriptor: int, inode: int) -> tuple[Process, bool]:
    """The process, and whether the file was whole."""
    # Ask first: a process that is dead now has written all that it will.
    locked = _is_locked(descriptor)
    for _ in range(_ATTEMPTS):
        data = os.pread(descriptor, _layout.SIZE, 0)
        _check_header(data)
        beat, lanes, whole = _blocks(data)
        if whole:
            break
        time.sleep(0.001 if locked else 0)  # The writer may have lost the processor in mid-write.
    if not beat:
        raise UnreadableError("torn: neither copy of its heartbeat matches its checksum")
    try:
        raw = json.loads(beat.decode())
        raw.update(heartbeat=float(raw["heartbeat"]), observed=time.time())
        _add_state(raw, data, locked, inode)
        _add_scopes(raw, lanes)
        return model.from_json(raw), whole
    except model.MALFORMED as error:
        raise UnreadableError(f"damaged: {error}") from None


def _check_header(data: bytes) -> None:
    if len(data) >= _layout.HEADER.size:
        version = _layout.HEADER.unpack_from(data)[1]
        if version > _layout.VERSION:
            raise UnreadableError(
                f"newer: expected format {_layout.VERSION}, found {version}; "
                "upgrade torchkeel-debuginfo"
            )
        if version < _layout.VERSION:
            raise UnreadableError(f"damaged: there is no format {version}")
    if len(data) < _layout.SIZE:
        raise UnreadableError(f"truncated: expected {_layout.SIZE} bytes, found {len(data)}")


def _is_locked(descriptor: int) -> bool:
    """A zombie answers `kill(pid, 0)`, but holds no lock."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


Lane = tuple[float, bytes, bytes]
"""The time of its last change, its runner's name, and its scopes."""


def _blocks(data: bytes) -> tuple[bytes, list[Lane], bool]:
    whole = True
    beats: list[bytes] = []
    lanes: list[Lane] = []
    for offset in _layout.BEATS:
        try:
            beats.append(_layout.read_block(data, offset, offset + _layout.BEAT_SIZE))
        except _layout.TornError:
            whole = False
    for offset in _layout.LANES:
        changed, name = _layout.LANE_HEAD.unpack_from(data, offset)
        if not changed and lanes:
            break  # Lanes are first used in order.
        try:
            start = offset + _layout.LANE_HEAD.size
            scopes = _layout.read_block(data, start, offset + _layout.LANE_SIZE)
        except _layout.TornError:
            scopes, whole = b"", False
        lanes.append((changed, name, scopes))
    # Each begins with its time, as text of a fixed width, so the later one sorts last.
    return max(beats, default=b""), lanes, whole


def _add_state(raw: dict[str, Any], data: bytes, locked: bool, inode: int) -> None:
    local = raw["machine"] == _machine.identity("pid")
    alive: bool | None = True if locked else None
    if local and not locked:
        # A copy has no lock, and some file systems have none.
        original = raw["locked"] and raw["inode"] == inode
        alive = False if original or _kernel_state(raw["pid"]) in "ZX" else None
    ended = raw["ended"] or {}
    if ended.get("kind") == "finished" and (code := data[_layout.EXIT_CODE]):
        raw["wait"] = ended.get("after_wait")
        cause = "interrupt" if "signalled" in raw else "timeout" if raw["wait"] else "own"
        ended |= {"kind": "failed", "cause": cause, "error": f"SystemExit: {code}"}
    state = ended.get("kind") or ("killed" if alive is False else "running")
    if data[_layout.SIGNAL]:
        overdue = alive is None and raw["observed"] - raw["heartbeat"] > 4 * _layout.BEAT_INTERVAL
        if not ended and (alive is False or overdue):
            state = "terminated"
            raw["stack"] = _signal_stack(data) or raw["stack"]
        elif ended and ended.get("cause") not in ("own", "timeout"):
            state = "terminated"
    stale = raw["observed"] - raw["heartbeat"] > 2 * _layout.BEAT_INTERVAL
    raw.update(
        state=state,
        remote=not local,
        alive=alive,
        stopped=bool(local and alive and stale and _kernel_state(raw["pid"]) in "Tt"),
        ended=raw.get("signalled", ended.get("time"))
        if state == "terminated"
        else ended.get("time"),
        cause=ended.get("cause"),
        error=ended.get("error"),
        groups_cut=raw.get("groups_cut", False),
    )


def _kernel_state(pid: int) -> str:
    """The state in /proc: `X` if there is no such process, and `?` if it cannot be told."""
    try:
        os.kill(max(pid, 1), 0)
    except ProcessLookupError:
        return "X"
    except OSError:
        pass
    try:
        descriptor = os.open(f"/proc/{pid:d}/stat", os.O_RDONLY)
        try:
            return os.read(descriptor, 256).rpartition(b")")[2].split()[0].decode()
        finally:
            os.close(descriptor)
    except (IndexError, OSError):
        return "?"


def _signal_stack(data: bytes) -> list[str]:
    """Where SIGTERM found the process: true even of one that held the GIL."""
    dump, complete, _ = data[_layout.SIGNAL :].partition(b"\0")
    # The main thread comes last.
    last = dump.decode(errors="replace").rpartition("most recent call first")[2] if complete else ""
    return [f"{file}:{line} in {name}" for file, line, name in _SIGNAL_FRAME.findall(last)][::-1]


def _add_scopes(raw: dict[str, Any], lanes: list[Lane]) -> None:
    # No checksum covers a lane's time, so pass over one that cannot be right.
    plausible = [t for t, _, _ in lanes if t < raw["heartbeat"] + 86400]
    raw["changed"] = max([raw["changed"], *plausible])
    over = raw["state"] != "running"
    now = max(raw["heartbeat"], raw["changed"]) if over else raw["observed"]
    raw.update(_parse_lane(lanes[0][2], now))
    raw["threads"] = [
        {"name": name.rstrip(b"\0").decode(errors="replace"), **lane}
        for _, name, scopes in lanes[1:]
        if scopes and (lane := _parse_lane(scopes, now))["scopes"]
    ]


def _parse_lane(payload: bytes, now: float) -> dict[str, Any]:
    values: dict[str, Value] = {}
    ages: dict[str, float] = {}
    for opening, entries in _SCOPE.findall(payload):
        age = round(now - _layout.OPENING.unpack(opening)[1], 3)
        parts = entries.decode(errors="replace").split("\0")
        for name, tagged in zip(parts[::2], parts[1::2], strict=False):
            if name.endswith(".request_id"):  # An inner request replaces all fields of an outer.
                for field in ("model", "version", "deadline"):
                    values.pop(name.removesuffix("request_id") + field, None)
            values[name], ages[name] = _value(tagged[:1], tagged[1:]), age
    return {"scopes": values, "scope_ages": ages}


def _value(tag: str, text: str) -> Value:
    if tag == "i":
        return int(text)
    if tag == "f":
        return float(text) if math.isfinite(float(text)) else text  # JSON has no NaN.
    if tag == "x":
        return bytes.fromhex(text).decode(errors="replace")
    return text == "1" if tag == "b" else None if tag == "n" else text
