"""The record file, version 1: all that its writer and its reader share.

    header | beat | beat | 16 lanes | signal | requested stack

The header also holds what must be exact between two beats: the count of optimizer steps, and an
exit code that was learnt too late for a beat. A writer that knows neither leaves zeros.
A beat is JSON about the process. The two are written in turn, so a kill during one write leaves the
other whole. A lane holds the scopes of one thread or task, in the encoding of `_core.values`. A
lane begins with the time of its last change and its runner's name. Beats and scopes are blocks,
which begin with a checksum and a length, by which a reader knows a torn write.
`faulthandler` writes the last two parts, which may lie past `SIZE`: a stack on SIGTERM or a crash,
and one that a reader has asked for.
"""

import struct
from collections.abc import Iterable
from zlib import crc32

SUFFIX = ".debuginfo"
MAGIC = b"torchkeel-record"
VERSION = 1
HEADER = struct.Struct("<16sI44x")
STEPS_AT = 24
STEPS = struct.Struct("<Qd?")
"""Optimizer steps, the time of the last, and whether their count stands for the job's `step`."""
HARD_EXIT = HEADER.size - 2
"""1 once `os._exit` was called."""
EXIT_CODE = HEADER.size - 1
BLOCK = struct.Struct("<II")
LANE_HEAD = struct.Struct("<d56s")

BEAT_SIZE = 12 * 1024
BEATS = (HEADER.size, HEADER.size + BEAT_SIZE)
LANE_SIZE = 2048
LANES = tuple(BEATS[1] + BEAT_SIZE + index * LANE_SIZE for index in range(16))
SIGNAL = LANES[-1] + LANE_SIZE
SIZE = 64 * 1024
REQUESTED_STACK = 4 * SIZE
LARGEST = 8 * SIZE

BEAT_INTERVAL = 0.5
"""Seconds."""
MISSED_BEATS = 4 * BEAT_INTERVAL
"""A shorter gap between two heartbeats, or two processes' ends, proves nothing."""

SCOPE_MARK = b"\xff"
OPENING = struct.Struct("<cd")
"""In a lane, a scope is the mark, which UTF-8 never holds, its time of entry, and its values."""


class TornError(Exception):
    """A block does not match its checksum."""


def block(payload: bytes) -> bytes:
    return BLOCK.pack(crc32(payload), len(payload)) + payload


def read_block(data: bytes, start: int, end: int) -> bytes:
    """A block that was never written is empty."""
    checksum, length = BLOCK.unpack_from(data, start)
    start += BLOCK.size
    payload = data[start : start + length]
    if start + length > end or crc32(payload) != checksum:
        raise TornError
    return payload


def spell_ranks(ranks: Iterable[int]) -> str:
    """`0-3,8,16-64/8`: short even for a group of thousands."""
    ordered = sorted(ranks)
    parts = []
    at = 0
    while at < len(ordered):
        end = at + 1
        step = ordered[end] - ordered[at] if end < len(ordered) else 1
        while end < len(ordered) and ordered[end] - ordered[end - 1] == step:
            end += 1
        if end - at < (3 if step == 1 else 4) or not step:
            parts.append(str(ordered[at]))
            at += 1
        else:
            parts.append(f"{ordered[at]}-{ordered[end - 1]}" + (f"/{step}" if step > 1 else ""))
            at = end
    return ",".join(parts)


MOST_RANKS = 1 << 20


def parse_ranks(text: str) -> frozenset[int]:
    ranks: set[int] = set()
    for part in filter(None, text.split(",")):
        span, _, step = part.partition("/")
        first, _, last = span.partition("-")
        if int(last or first) >= MOST_RANKS:
            raise ValueError(f"a rank should be below {MOST_RANKS}")
        ranks.update(range(int(first), int(last or first) + 1, int(step or 1)))
    return frozenset(ranks)
