"""Keep users' text harmless in a log or on a terminal."""

import re
from collections.abc import Mapping

_BARE = re.compile(r"[\w.:/@+<>-]+")
# What rich, and so its log handler, takes for a style tag.
_TAG = re.compile(r"(\\*)(\[[a-z#/@][^[]*?])")


def printable(text: str) -> str:
    """Spell out control, format and separator characters, as `repr` does."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def cut(text: str, limit: int) -> str:
    """At most `limit` characters, and then a mark that says how many there were."""
    return text if len(text) <= limit else f"{text[:limit]}...(cut from {len(text)} characters)"


def pairs(values: Mapping[str, object]) -> str:
    """`step=3 note='two words'`: one line, on which no value can pass for another pair."""
    return " ".join(f"{_word(name)}={_word(value)}" for name, value in values.items())


def without_markup(text: str) -> str:
    return _TAG.sub(r"\1\1\\\2", text) if "[" in text else text


def _word(value: object) -> str:
    return value if isinstance(value, str) and _BARE.fullmatch(value) else repr(value)
