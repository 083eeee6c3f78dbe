"""Find a secret where other text quotes it, as a URL or an error message may."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Collection, Iterator, Mapping
from urllib.parse import quote, quote_plus

import torch

SECRET = "<secret>"
SHORTEST_PART, _MOST_PARTS, _DEEPEST = 4, 100, 3

secret_names: set[str] = set()
"""It only grows: a name that was secret anywhere is secret wherever its value arrives."""


def spellings(secret: object) -> set[str]:
    """The texts that would give a secret away: as it is, and escaped for Python, JSON or a URL."""
    texts = set()
    for text in texts_in(secret):
        # A field such as "eu" or a number such as 7 is in too much else.
        if len(text) >= SHORTEST_PART or (text and isinstance(secret, str | bytes)):
            data = text.encode("utf-8", "backslashreplace")
            texts |= {text, json.dumps(text)[1:-1], repr(data)[2:-1]}
            texts |= {quote(data), quote(data, safe=""), quote_plus(data)}
    return with_escapes(texts)


def with_escapes(texts: set[str]) -> set[str]:
    """Add what `repr` makes of each. It escapes a single quote only beside a double one."""
    return texts.union(*((repr(text)[1:-1], repr(f'{text}"')[1:-2]) for text in texts))


def texts_in(value: object) -> list[str]:
    """A value as text, or the first texts inside it."""
    texts: list[str] = []
    with contextlib.suppress(Exception):  # Any `__str__` may raise.
        texts.extend(itertools.islice(_parts(value, 0), _MOST_PARTS))
    return texts


def _parts(value: object, depth: int) -> Iterator[str]:
    inner: Collection[object] = ()
    if isinstance(value, str):
        yield str.__str__(value)
    elif isinstance(value, bytes | bytearray):
        yield from (value.decode(errors="replace"), repr(bytes(value))[2:-1])
    elif isinstance(value, Mapping):
        inner = value.values()
    elif isinstance(value, list | tuple | set | frozenset):
        inner = value
    elif dataclasses.is_dataclass(value):
        inner = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif value is not None and not isinstance(value, bool | torch.Tensor):
        yield from (str(value), repr(value))
        inner = getattr(value, "__dict__", {}).values()
    if depth < _DEEPEST:
        for item in inner:
            yield from _parts(item, depth + 1)


def hide(text: str, secrets: Collection[str]) -> str:
    """Replace each of those spellings. Call it before cutting text, or half of one could remain."""
    for secret in sorted((s for s in secrets if s in text), key=len, reverse=True):
        text = text.replace(secret, SECRET)
    return text
