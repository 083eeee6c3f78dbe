"""Stacks as text, outermost frame first, and which of their frames are the user's own."""

import functools
import re
from collections.abc import Sequence

_FRAME = re.compile(r"(.*):(\d{1,9}) in .*", re.S)
_RUNTIME = re.compile(
    r"^<(frozen|eval_with_key)|/lib(64)?/python3[^/]*/(?!(site|dist)-packages/)|/torchinductor_"
    r"|(-packages|/pytorch)/torch(data)?/|/torchkeel/(debuginfo|state|rpc|contract)/"
)
_INSTALLED = re.compile(r"/(site|dist)-packages/")


def frame_text(file: str, line: int, function: str) -> str:
    return f"{file[-400:]}:{line} in {function[:80]}"


def file_and_line(frame: str | None) -> tuple[str | None, int | None]:
    found = _FRAME.fullmatch(frame or "")
    return (found[1], int(found[2])) if found else (None, None)


def short_place(frame: str | None) -> str:
    """`train.py:41`, or nothing."""
    file, line = file_and_line(frame)
    return f"{file.rpartition('/')[2]}:{line}" if file else ""


@functools.lru_cache(maxsize=4096)
def _distance(frame: str) -> int:
    """0 for the user's script, 1 for an installed package, and 2 for Python and torch."""
    if frame.startswith("..."):
        return 3
    return 2 if _RUNTIME.search(frame) else 1 if _INSTALLED.search(frame) else 0


def user_frame(stack: Sequence[str]) -> str | None:
    """The innermost frame of the user's own code, which may be an installed package."""
    return min(reversed(stack), key=_distance, default=None)


def shortened(stack: Sequence[str], most: int) -> list[str]:
    """About `most` frames: the user's first, then the innermost. Each gap is marked."""
    if len(stack) <= most:
        return list(stack)
    nearest = min(map(_distance, stack))
    own = [at for at, frame in enumerate(stack) if _distance(frame) == nearest]
    kept = set(own[-(most * 2 // 3) :])
    kept.update(range(len(stack) - (most - len(kept)), len(stack)))
    lines: list[str] = []
    for at, frame in enumerate(stack):
        if at in kept and not frame.startswith("..."):
            lines.append(frame)
        elif lines[-1:] != ["..."]:
            lines.append("...")
    return lines
