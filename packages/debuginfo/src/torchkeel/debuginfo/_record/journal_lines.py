"""What a lane of the record holds for a stack of scopes. Each frame extends its parent's line."""

from zlib import crc32

from torchkeel.debuginfo import _layout
from torchkeel.debuginfo._core.frame import Frame, Line
from torchkeel.debuginfo._core.secrets import secret_names
from torchkeel.debuginfo._core.values import encode, shown
from torchkeel.debuginfo._text import cut

ROOM = _layout.LANE_SIZE - _layout.LANE_HEAD.size - _layout.BLOCK.size
_opening, _MARK = _layout.OPENING.pack, _layout.SCOPE_MARK
_NO_SECRETS = frozenset[str]()
_Kept = tuple[dict[str, bytes], int]
"""For a stack that overflows a lane: the values that found room, and the count of the others."""


def render(frame: Frame, version: object, below: Line | None = None) -> Line:
    """The frame's line, which is cached unless it holds values that may expire."""
    if below is None and (parent := frame.parent) is not None:
        below = parent.line
        if below is None or below[0] is not version:
            below = _from_the_root(parent, version)
    version, text, _, secrets, kept = below or (version, b"", 0, _NO_SECRETS, None)
    entry = frame.entry
    own = entry._encoded
    plain = entry._plain
    if secret_names:
        if not plain or not secret_names.isdisjoint(entry._values):
            secrets, plain = secrets | frame.own_secrets(), False
        elif secrets:
            spelled = own.decode()
            plain = not any(secret in spelled for secret in secrets)
    if not plain:
        own = encode(shown(frame.own, secrets))
        if frame.expires:
            version = None
    text += _opening(_MARK, frame.since) + own
    if kept is not None or len(text) > ROOM:
        kept = _condensed(frame, secrets, kept)
        text = b"".join(kept[0].values())
        if kept[1]:
            text += _opening(_MARK, frame.since) + b"...\0s%d more values were cut\0" % kept[1]
    frame.line = line = (version, text, crc32(text), secrets, kept)
    return line


def _from_the_root(frame: Frame, version: object) -> Line | None:
    """Not by recursion: the stack may be nearly full."""
    stale, below = [], None
    for each in frame.ancestry():
        if (line := each.line) is not None and line[0] is version:
            below = line
            break
        stale.append(each)
    for each in reversed(stale):
        below = render(each, version, below)
    return below


def _condensed(frame: Frame, secrets: frozenset[str], before: _Kept | None) -> _Kept:
    """Drop shadowed values, shorten the others, and count those that still find no room."""
    frames = [frame] if before else list(frame.ancestry())[::-1]
    entries, lost = (dict(before[0]), before[1]) if before else ({}, 0)
    size = sum(map(len, entries.values()))
    for each in frames:
        for name, value in each.own.items():
            short = {
                cut(n, 60): cut(v, 60) if isinstance(v, str) else v
                for n, v in shown({name: value}, secrets).items()
            }
            entry = _opening(_MARK, each.since) + encode(short)
            size -= len(entries.pop(name, b""))
            if size + len(entry) <= ROOM - 80:
                entries[name] = entry
                size += len(entry)
            else:
                lost += 1
    return entries, lost
