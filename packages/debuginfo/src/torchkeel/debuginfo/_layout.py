"""The record file, version 1: all that its writer and its reader share.

    header | beat | beat | 16 lanes | signal

A beat is JSON about the process. The two are written in turn, so a kill during one write leaves the
other whole. A lane holds the scopes of one thread or task, in the encoding of `_core.values`. Each
of these blocks begins with a checksum, a length and a time, by which a reader knows a torn write.
`faulthandler` writes a stack to the last part on SIGTERM.
"""

import struct
from collections.abc import Iterable
from zlib import crc32

SUFFIX = ".debuginfo"
MAGIC = b"torchkeel-record"
VERSION = 1
HEADER = struct.Struct("<16sI44x")
BLOCK = struct.Struct("<IIq")

BEAT_SIZE = 12 * 1024
BEATS = (HEADER.size, HEADER.size + BEAT_SIZE)
LANE_SIZE = 2048
LANES = tuple(BEATS[1] + BEAT_SIZE + index * LANE_SIZE for index in range(16))
SIGNAL = LANES[-1] + LANE_SIZE
SIZE = 64 * 1024

BEAT_INTERVAL = 0.5

# In a lane, an entry with no name is about the entries after it.
RUNNER_TAG = "r"
"""The name of the thread or task."""
SINCE_TAG = "t"
"""When the scope was entered, in nanoseconds."""

_pack = BLOCK.pack
_PRIME = 0xFFFFFFFB


class TornError(Exception):
    """A block does not match its checksum."""


def block(payload: bytes, time_ns: int) -> bytes:
    return _pack(crc32(payload, time_ns % _PRIME), len(payload), time_ns) + payload


def read_block(data: bytes, offset: int, size: int) -> tuple[int, bytes] | None:
    """The time and the payload; None if the block was never written."""
    checksum, length, time_ns = BLOCK.unpack_from(data, offset)
    if not (checksum or length or time_ns):
        return None
    start = offset + BLOCK.size
    payload = data[start : start + length] if length <= size - BLOCK.size else None
    if payload is None or crc32(payload, time_ns % _PRIME) != checksum:
        raise TornError
    return time_ns, payload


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
