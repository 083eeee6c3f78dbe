"""git's ignore patterns.

pathspec departs from git on `a/**` with `!a/keep.py`, on `*` with `!*/`, and on character
classes, so the patterns are translated here. As in git, they match bytes.
"""

import functools
import os
import re
from dataclasses import dataclass

_CLASSES = {
    b"alnum": rb"a-zA-Z0-9",
    b"alpha": rb"a-zA-Z",
    b"blank": rb" \t",
    b"cntrl": rb"\x00-\x1f\x7f",
    b"digit": rb"0-9",
    b"graph": rb"!-~",
    b"lower": rb"a-z",
    b"print": rb" -~",
    b"punct": rb"!-/:-@\[-`{-~",
    b"space": rb" \t\n\r",
    b"upper": rb"A-Z",
    b"xdigit": rb"0-9a-fA-F",
}
_MEMBER = rb"\[:[^\]]*:\]|(?:\\.|[^\\%s])(?:-(?:\\.|[^\\\]]))?"
_ATOM = re.compile(
    rb"\\.|\*+|\[[!^]?+(?:%s)(?:%s)*+\]|." % (_MEMBER % b"", _MEMBER % rb"\]"), re.DOTALL
)
_RANGE = re.compile(rb"\[:([^\]]*):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Rule:
    regex: bytes
    negated: bool
    folders_only: bool
    anchored: bool
    # Whether its last part is more than stars: `!.env` asks for that file, and `!*` does not.
    names: bool


@dataclass(frozen=True)
class Rules:
    """One ignore file, for paths that start with `strip` and that it knows as `prepend` + rest."""

    content: bytes
    strip: int = 0
    prepend: bytes = b""

    def match(self, path: str, is_folder: bool) -> Rule | None:
        """The last rule that matches."""
        rules, by_name, by_path = _compiled(self.content, is_folder)
        full = self.prepend + os.fsencode(path[self.strip :])
        hits = (by_name.fullmatch(full.rpartition(b"/")[2]), by_path.fullmatch(full))
        return rules[max(at)] if (at := [int(str(h.lastgroup)[1:]) for h in hits if h]) else None


@functools.lru_cache(maxsize=256)
def _compiled(
    content: bytes, is_folder: bool
) -> tuple[list[Rule], re.Pattern[bytes], re.Pattern[bytes]]:
    lines = content.removeprefix(b"\xef\xbb\xbf").split(b"\n")
    rules = [r for r in map(_rule, lines) if r and (is_folder or not r.folders_only)]

    def combined(anchored: bool) -> re.Pattern[bytes]:
        # An empty group at the end of each branch tells which one matched.
        branches = [
            b"%s(?P<r%d>)" % (r.regex, at) for at, r in enumerate(rules) if r.anchored == anchored
        ]
        return re.compile(b"|".join(reversed(branches)) or b"(?!)", re.DOTALL)

    return rules, combined(False), combined(True)


def _rule(line: bytes) -> Rule | None:
    line = line.removesuffix(b"\r")
    trimmed = line.rstrip(b" ")
    escapes = len(trimmed) - len(trimmed.rstrip(b"\\"))
    line = line[: len(trimmed) + escapes % 2]
    if line.startswith(b"#"):
        return None
    body = line.removeprefix(b"!").removesuffix(b"/")
    regex = _translate(body.removeprefix(b"/"))
    if not regex:
        return None
    names = bool(body.rpartition(b"/")[2].strip(b"*."))
    return Rule(regex, line.startswith(b"!"), line.endswith(b"/"), b"/" in body, names)


def _translate(pattern: bytes) -> bytes | None:
    """None for a malformed pattern, which in git matches nothing."""
    parts: list[list[bytes]] = [[]]
    for atom in _ATOM.findall(pattern):
        if atom in (b"[", b"\\"):
            return None
        if atom in (b"/", b"\\/"):
            parts.append([])
        else:
            parts[-1].append(atom)
    sections = [b""]  # between each `**` and the next
    for at, atoms in enumerate(parts):
        last = at == len(parts) - 1
        if len(atoms) == 1 and atoms[0].startswith(b"**"):
            sections.append(b"[^/]+" if last else b"")
            continue
        runs = [b""]  # between each `*` and the next
        for atom in atoms:
            if atom.startswith(b"*"):
                runs.append(b"")
            elif (single := _single(atom)) is None:
                return None
            else:
                runs[-1] += single
        sections[-1] += _joined(runs, b"[^/]*") + (b"" if last else b"/")
    return _joined(sections, b"(?:[^/]+/)*")


def _joined(pieces: list[bytes], gap: bytes) -> bytes:
    # The earliest place for each middle piece is as good as any, so an atomic group may take it.
    # That keeps `*a*a*a*b` from backtracking without end.
    middle = b"".join(b"(?>%s?%s)" % (gap, piece) for piece in pieces[1:-1])
    return pieces[0] + middle + (gap + pieces[-1] if len(pieces) > 1 else b"")


def _single(atom: bytes) -> bytes | None:
    if atom == b"?":
        return b"[^/]"
    if not atom.startswith(b"["):
        return re.escape(atom[-1:])
    negated = atom[1:2] in b"!^"
    members = b""
    for found in _RANGE.finditer(atom[1 + negated : -1]):
        name, low, high = found.groups()
        if name is None:
            members += b"\\x%02x-\\x%02x" % (low[0], max(low, high or low)[0])
        elif name in _CLASSES:
            members += _CLASSES[name]
        else:
            return None
    return b"(?!/)[%s%s]" % (b"^" * negated, members)
