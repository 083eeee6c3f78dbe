"""Hide what looks like a credential, going by its name or by where it stands."""

import dataclasses
import re
from typing import Any

HIDDEN = "<hidden>"

_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|token(?![a-z])"
    r"|(api|access|private)key|(?<![a-z])(pass|pwd|pat|auth|dsn|cookie|webhook)(?![a-z])"
    r"|[^a-z]keys?(?![a-z])|(?-i:^KEY$)",
    re.IGNORECASE,
)
_PAIR = re.compile(r"""(?<![\w.-])([\w.-]++)([=:] ?)(?!//)|(?<!\S)(--?[\w.-]++)( +)(?!-)""")
_VALUE = re.compile(r"""'[^']*'|"[^"]*"|(?:Bearer |Basic )?[^\s&]+""")
# A URL's user and password, and the tokens of well-known services.
_TELLTALE = re.compile(
    r"(?<=://)[^/\s]+(?=@)|\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox.-|AKIA)[\w-]{16,}"
)


def is_secret(name: str) -> bool:
    return bool(_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)))


def hide(value: Any, name: str = "") -> Any:
    """The value as plain data (a dataclass becomes a dict), less its secrets."""
    if value is not None and is_secret(name):
        return HIDDEN
    if dataclasses.is_dataclass(value):
        value = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    if isinstance(value, dict):
        # Kubernetes spells a variable {name: ..., value: ...}.
        names = {"value": str(value.get("name", ""))}
        return {key: hide(each, names.get(key, str(key))) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [hide(each, flag_before(value, index)) for index, each in enumerate(value)]
    return (
        _hide_within(str(value))
        if isinstance(value, str) and not hasattr(value, "value")
        else value
    )


def flag_before(items: Any, index: int) -> str:
    """The option that the item at `index` is the value of, if any."""
    before = items[index - 1] if index else None
    return before if isinstance(before, str) and re.fullmatch(r"--?[\w.-]+", before) else ""


def _hide_within(text: str) -> str:
    shown, start = "", 0
    for pair in _PAIR.finditer(text):
        secret = pair.start() >= start and is_secret(pair[1] or pair[3])
        if secret and (value := _VALUE.match(text, pair.end())):
            shown, start = shown + text[start : pair.end()] + HIDDEN, value.end()
    return _TELLTALE.sub(HIDDEN, shown + text[start:])
