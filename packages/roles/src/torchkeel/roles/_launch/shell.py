"""Split a shell script into commands and words that remember where they stand.

Edits are spliced into the original text. Joining the words anew would quote what the shell must
expand, such as `dist.ddp`'s rendezvous endpoint.
"""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*+\)|`[^`]*`"
_TOKEN = re.compile(
    rf"""(?xs) (?P<skip> [ \t]+ | \\\n | \#[^\n]* )
    | (?P<redirect> (?: [0-9]*(?:>>|>&|<&|>\||<(?!<)|>) | &>>? ) (?!\() )
    | (?P<end> [;&|\n()] )
    | (?P<word> (?: '[^']*' | "(?:\\.|{_SUBSTITUTION}|[^"\\])*+" | \\[^\n] | {_SUBSTITUTION}
                  | \$\{{[^{{}}]*\}} | [^\s;&|()<>'"`\\] )++ )
    """
)


@dataclass(frozen=True, slots=True)
class Word:
    raw: str
    start: int
    end: int

    @property
    def text(self) -> str:
        """The word without its quotes. Expansions stay as written."""
        if not re.search(r"['\"\\]", self.raw):
            return self.raw
        try:
            (text,) = shlex.split(self.raw)
        except ValueError:
            return self.raw
        return text


def commands(script: str) -> list[list[Word]] | None:
    """Each simple command's words, less redirections. None for syntax beyond this reader."""
    found: list[list[Word]] = [[]]
    position, redirected = 0, False
    while position < len(script):
        token = _TOKEN.match(script, position)
        if token is None:
            return None
        if token.lastgroup == "word" and not redirected:
            found[-1].append(Word(token[0], *token.span()))
        elif token.lastgroup == "end":
            found.append([])
        if token.lastgroup != "skip":
            redirected = token.lastgroup == "redirect"
        position = token.end()
    return [words for words in found if words]


def splice(script: str, changes: Iterable[tuple[int, int, str]]) -> str:
    for start, end, text in sorted(changes, reverse=True):
        script = script[:start] + text + script[end:]
    return script
