"""Read one record file, which its process may be writing."""

import fcntl
import json
import math
import os
import re
import time
from typing import Any

from torchkeel.debuginfo import _layout, _machine, _procfs, _stacks
from torchkeel.debuginfo._status import model
from torchkeel.debuginfo._status.frozen import StackRequest
from torchkeel.debuginfo._status.model import Process, Value

_ATTEMPTS = 20
_SCOPE = re.compile(b"(%b.{8})([^%b]*)" % (_layout.SCOPE_MARK, _layout.SCOPE_MARK), re.S)
_SIGNAL_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_CRASH = re.compile(r"Fatal Python error: (.*)")
_SERVING = re.compile(r"/(threading|selectors|socketserver|asyncio/\w+)\.py:")


class UnreadableError(Exception):
    """Says what is wrong with the file."""


def read_record(descriptor: int, file: os.stat_result) -> tuple[Process, bool, StackRequest | None]:
    """The process, whether the file was whole, and how to ask for its stack if that is old."""
    # Ask first: a process that is dead now has written all that it will.
    locked = _is_locked(descriptor)
    for _ in range(_ATTEMPTS):
        data = os.pread(descriptor, min(max(file.st_size, _layout.SIZE), _layout.LARGEST), 0)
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
        _add_state(raw, data, locked, file)
        _add_scopes(raw, data, lanes)
        silent = raw["observed"] - raw["heartbeat"] >= _layout.MISSED_BEATS
        return model.from_json(raw), whole, _stack_request(raw, file) if silent else None
    except model.MALFORMED as error:
        raise UnreadableError(f"damaged: {error}") from None


def _stack_request(raw: dict[str, Any], file: os.stat_result) -> StackRequest | None:
    if raw["state"] != "running" or raw["stopped"] or raw.get("exact_stack"):
        return None
    # Anyone may have written a file, so only our own can choose whom we signal.
    ours = raw["alive"] and not raw["remote"] and file.st_uid == os.geteuid()
    request = StackRequest(raw["pid"], raw.get("heartbeat_thread", 0), raw.get("stack_signal", 0))
    return request if ours and all(type(n) is int and n > 0 for n in request) else None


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


def _add_state(raw: dict[str, Any], data: bytes, locked: bool, file: os.stat_result) -> None:
    local = raw["machine"] == _machine.identity("pid")
    alive: bool | None = True if locked else None
    if local and not locked:
        # A copy has no lock, and some file systems have none.
        original = raw["locked"] and raw["inode"] == file.st_ino
        alive = False if original or _kernel_state(raw["pid"]) in "ZX" else None
    ended = _ending(raw, data)
    state = ended.get("kind") or ("killed" if alive is False else "running")
    silence = raw["observed"] - raw["heartbeat"]
    dump = _text_at(data, _layout.SIGNAL)
    gone = alive is False or (alive is None and silence > _layout.MISSED_BEATS)
    if crash := _CRASH.search(dump):
        # It may still be writing a core file. Or another handler, such as a JVM's, has saved it.
        if not ended and (gone or file.st_mtime > raw["heartbeat"] + 0.01 or silence > 1):
            state, dump = "killed", dump[crash.start() :]
            raw.update(crash=crash[1], crashed_outside_python="Current thread" not in dump)
            ended = {"time": file.st_mtime if raw["inode"] == file.st_ino else raw["heartbeat"]}
            _add_stack(raw, dump)
    elif dump and not ended and gone:
        state = "terminated"
        _add_stack(raw, dump)
    elif dump and ended and ended.get("cause") not in ("own", "timeout"):
        state = "terminated"
    if not raw.get("exact_stack") and not ended:
        _add_stack(raw, _text_at(data, _layout.REQUESTED_STACK))
    stale = local and alive and silence > 2 * _layout.BEAT_INTERVAL
    kernel_state = _kernel_state(raw["pid"]) if stale else "R"
    if kernel_state == "t":
        raw["doing"] = "debugger"
    raw.update(
        state=state,
        remote=not local,
        alive=alive,
        stopped=kernel_state in "Tt",
        ended=raw.get("signalled", ended.get("time"))
        if state == "terminated"
        else ended.get("time"),
        cause=ended.get("cause"),
        error=ended.get("error"),
        groups_cut=raw.get("groups_cut", False),
    )


def _ending(raw: dict[str, Any], data: bytes) -> dict[str, Any]:
    """How the process said that it ended, with the exit code that may have come later."""
    ended: dict[str, Any] = raw["ended"] or {}
    if not ended and data[_layout.HARD_EXIT]:
        after_wait = (raw.get("last_wait") or {}).get("wait")
        ended = {"kind": "finished", "time": raw["heartbeat"], "after_wait": after_wait}
        raw["wait"] = None
    if ended.get("kind") == "finished" and (code := data[_layout.EXIT_CODE]):
        raw["wait"] = ended.get("after_wait")
        cause = "interrupt" if "signalled" in raw else "timeout" if raw["wait"] else "own"
        error = f"os._exit({code})" if data[_layout.HARD_EXIT] else f"SystemExit: {code}"
        ended |= {"kind": "failed", "cause": cause, "error": error}
    return ended


def _text_at(data: bytes, start: int) -> str:
    if start >= len(data) or not data[start]:
        return ""
    return data[start:].partition(b"\0")[0].decode(errors="replace")


def _add_stack(raw: dict[str, Any], dump: str) -> None:
    """Where a signal found the process: true even of one that held the GIL."""
    main = dump.rpartition("most recent call first")[2]  # The main thread comes last.
    frames = [_stacks.frame_text(f, int(n), name) for f, n, name in _SIGNAL_FRAME.findall(main)]
    if frames:
        raw.update(stack=frames[::-1], exact_stack=True)


def _kernel_state(pid: int) -> str:
    """The state in /proc: `X` if there is no such process, and `?` if it cannot be told."""
    try:
        os.kill(max(pid, 1), 0)
    except ProcessLookupError:
        return "X"
    except OSError:
        pass
    return _procfs.state(pid)


def _add_scopes(raw: dict[str, Any], data: bytes, lanes: list[Lane]) -> None:
    steps, stepped, is_the_step = _layout.STEPS.unpack_from(data, _layout.STEPS_AT)
    changes = [stepped, lanes[0][0]]
    if len(lanes) > 1 and not steps and not raw["groups"] and _is_serving(raw, lanes[0][2]):
        changes += [changed for changed, _, _ in lanes[1:]]
    # No checksum covers these times, so pass over one that cannot be right.
    raw["changed"] = max([raw["changed"], *(t for t in changes if t < raw["heartbeat"] + 86400)])
    over = raw["state"] != "running"
    now = max(raw["heartbeat"], raw["changed"]) if over else raw["observed"]
    raw.update(_parse_lane(lanes[0][2], now), steps=steps)
    raw["threads"] = [
        {"name": name.rstrip(b"\0").decode(errors="replace"), **lane}
        for _, name, scopes in lanes[1:]
        if scopes and (lane := _parse_lane(scopes, now))["scopes"]
    ]
    if is_the_step and "step" not in raw["scopes"] and stepped <= raw["changed"]:
        raw["scopes"] = {"step": steps, **raw["scopes"]}
        raw["scope_ages"]["step"], raw["counted_step"] = round(now - stepped, 3), True


def _is_serving(raw: dict[str, Any], main_scopes: bytes) -> bool:
    """Whether the main thread leaves the work to others. If not, their scopes are no progress."""
    return not main_scopes or any(map(_SERVING.search, raw["stack"][-1:]))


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
