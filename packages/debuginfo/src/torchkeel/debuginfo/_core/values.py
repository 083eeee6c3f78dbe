"""What is declared about each name, and how values are shown and encoded.

The encoding is `name NUL tag text NUL` for each value. The tags are `i` int, `f` float, `b` bool,
`s` str, `x` a str with a NUL in it (as hex), `n` None, and `o` anything else, with no text.
The C++ header and the record both read it.
"""

import numbers
import reprlib
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from torchkeel.debuginfo._core.inference import InferenceContext
from torchkeel.debuginfo._core.secrets import SECRET, hide, secret_names
from torchkeel.debuginfo._errors import WrongTypeError
from torchkeel.debuginfo._text import cut

Shown = str | int | float | bool | None

LONGEST_SHOWN = 200
INT_MIN, INT_MAX = -(1 << 63), (1 << 63) - 1
_MOST_NAMES, _MOST_WORDS = 4096, 16

declared: dict[str, Any] = {}
"""The class, or classes, that a declared name's values have."""


def check(name: str, value: object) -> None:
    kind = declared.get(name)
    if kind is None or isinstance(value, kind):
        return
    if isinstance(value, int) and isinstance(0.0, kind):  # As type checkers allow.
        return
    found = type(value).__name__
    if not secret_names:  # Otherwise the value may be a secret, or quote one.
        found += f" {show(value)!r}"
    raise WrongTypeError(
        f"key {name!r}: the value should be {describe(kind)}, found {found}; convert it"
    )


def describe(kind: Any) -> str:
    return " | ".join(k.__name__ for k in kind) if isinstance(kind, tuple) else str(kind.__name__)


int_templates: dict[str, bytes] = {}
"""The encodings of names that have passed `check` with an int. They are the fast path."""
known_words: dict[str, dict[str, bytes]] = {}
"""For names that have passed with a str: the encodings of their first few values, as of phases."""


def declare(name: str, classes: Any) -> None:
    declared[name] = classes
    forget_encodings(name)


def forget_encodings(name: str) -> None:
    int_templates.pop(name, None)
    known_words.pop(name, None)


def check_and_encode(values: Mapping[str, object]) -> bytes:
    for name, value in values.items():
        check(name, value)
        usual = name and name.isprintable() and name not in secret_names
        if usual and len(int_templates) + len(known_words) < _MOST_NAMES:
            if type(value) is int:
                int_templates[name] = name.encode().replace(b"%", b"%%") + b"\0i%d\0"
            elif type(value) is str:
                known_words.setdefault(name, {})
    return encode(values)


def is_plain(value: object) -> bool:
    """Whether it is shown just as it is encoded, so that the record need not encode it again."""
    if type(value) is str:
        return len(value) <= LONGEST_SHOWN and value.isprintable()
    if type(value) is int:
        return INT_MIN <= value <= INT_MAX
    return value is None or type(value) in (bool, float)


def encode_word(name: str, value: str) -> bytes | None:
    """The encoding of short, printable text under a name that is known to take text."""
    words = known_words.get(name)
    if words is None or not is_plain(value):
        return None
    encoded = f"{name}\0s{value}\0".encode()
    if len(words) < _MOST_WORDS:
        words[value] = encoded
    return encoded


def encode(values: Mapping[str, object]) -> bytes:
    """Encode values in full, secrets too. No `repr` is called."""
    text = "".join(
        f"{name.replace(chr(0), '?') or '?'}\0{_tagged(value)}\0" for name, value in _flat(values)
    )
    return text.encode("utf-8", "backslashreplace")


def _tagged(value: object) -> str:
    if isinstance(value, str):
        return (
            "x" + value.encode("utf-8", "backslashreplace").hex() if "\0" in value else "s" + value
        )
    if value is None:
        return "n"
    if isinstance(value, bool):
        return "b1" if value else "b0"
    number = _number(value)
    if number is None:
        return "o"
    return f"i{number}" if isinstance(number, int) else f"f{number!r}"


def _number(value: object) -> int | float | None:
    """The plain number for an int or float of Python or numpy, if 64 bits hold it."""
    try:
        if isinstance(value, numbers.Integral):
            return int(value) if INT_MIN <= int(value) <= INT_MAX else None
        return float(value) if isinstance(value, numbers.Real) else None
    except (OverflowError, TypeError):
        return None


def _flat(values: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for name, value in values.items():
        if isinstance(value, InferenceContext):
            yield f"{name}.request_id", value.request_id
            yield f"{name}.model", value.model
            yield f"{name}.version", value.version
            yield f"{name}.deadline", None if value.deadline is None else float(value.deadline)
        else:
            yield name, value


def shown(values: Mapping[str, object], secrets: Collection[str]) -> dict[str, Shown]:
    """Values as they may leave the process: short and plain, and with no secret.

    `secrets` are the spellings to look for inside the values that are not secret themselves.
    """
    result: dict[str, Shown] = {}
    for name, value in values.items():
        if name in secret_names:
            result[name] = SECRET
        elif isinstance(value, InferenceContext):
            result |= {n: show(v, secrets) for n, v in _flat({name: value}) if v is not None}
        else:
            result[hide(name, secrets) if secrets else name] = show(value, secrets)
    return result


def show(value: object, secrets: Collection[str] = ()) -> Shown:
    if isinstance(value, str):
        text = str.__str__(value)
        return cut(hide(text, secrets) if secrets else text, LONGEST_SHOWN)
    if value is None or isinstance(value, bool):
        return value
    if (number := _number(value)) is not None:
        return SECRET if secrets and str(number) in secrets else number
    try:
        return cut(hide(_Brief(secrets).repr(value), secrets), LONGEST_SHOWN)
    except Exception:
        return f"<{type(value).__name__}>"


class _Brief(reprlib.Repr):
    def __init__(self, secrets: Collection[str]) -> None:
        super().__init__()
        self.secrets = secrets
        self.maxlevel, self.maxstring = 3, LONGEST_SHOWN
        self.maxother = self.maxlong = sys.maxsize  # `show` cuts these, after hiding secrets.

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, torch.Tensor):
            # Reading a GPU tensor would wait for the device, which may be what hangs.
            if x.device.type == "cpu" and x.numel() == 1:
                return f"tensor({x.item()})"
            return f"tensor(shape={tuple(x.shape)}, device={x.device})"
        if isinstance(x, bytes | bytearray):
            longest = max(map(len, self.secrets), default=0)
            start = repr(bytes(x[: 40 + 4 * longest]))
            if (hidden := hide(start, self.secrets)) != start:
                return hidden.partition(SECRET)[0][:42] + SECRET + "..."
            return repr(x[:40]) + ("..." if len(x) > 40 else "")
        return super().repr1(hide(x, self.secrets) if type(x) is str else x, level)
