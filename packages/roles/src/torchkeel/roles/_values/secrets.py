"""Find what looks like a credential, going by its name or by where it stands.

What is found here is hidden in a dry run, kept out of Slurm's script and out of a job's record,
and asked for again by `rerun`. So a false alarm has a cost, and common ones are ruled out.
"""

import dataclasses
import enum
import re
from collections.abc import Callable, Collection
from typing import Any

HIDDEN = "<hidden>"

_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|token(?![a-z])|connection.?string"
    r"|(api|access|private|account)key|[^a-z]keys?(?![a-z])|(?-i:^KEY$)"
    r"|(?<![a-z])(pass|pw|pat|auth|creds?|dsn|cookie|webhook|jwt|bearer|sas|sig|signature)(?![a-z])"
    r"|[^a-z]pwd(?![a-z])|(?-i:^-*[Pp]wd$)",
    re.IGNORECASE,
)
_HARMLESS = re.compile(
    r"[^a-z](file|path|dir|name|sock|length|dim|token.ids?)$"
    r"|(?<![a-z])(pad|[be]os|unk|sep|cls|mask|stop|start|end|image|per|special|next).token$"
    r"|(?<![a-z])(sort|text|label|input|output|target|metric|monitor|image|prompt|column|cache"
    r"|split|state|model|topology|public).keys?$",
    re.IGNORECASE,
)
# Kubernetes' own fields that only point to a secret.
_REFERENCE = re.compile(r"secret|\w*[sS]ecret(Key)?Ref|imagePullSecrets|serviceAccountToken")
# A switch, a variable of the shell or of Kubernetes, or what is hidden already.
_NO_SECRET = re.compile(
    r"|[01]|true|false|yes|no|none|(?-i:\$+[{(]?[A-Z_][A-Z0-9_]*[})]?)|<hidden>", re.I
)
_PAIR = re.compile(
    r"""(?<![\w.-])([\w.-]++)["']?(?:=|: ?)(?!//)|(?<!\S)(--?[\w.-]++) +(?!-)""", re.ASCII
)
_SINGLE_QUOTED = r"""(?:'"'"'|[^'])*+"""
_VALUE = re.compile(
    rf"""'({_SINGLE_QUOTED})'|"((?:\\.|[^"\\])*+)"|(?:Bearer |Basic )?((?:(?!,\w+=)[^\s'";])+)"""
)
_REST_OF_QUOTES = re.compile(f"({_SINGLE_QUOTED})'")
_QUERY_VALUE = re.compile(r"""([^\s&'"#]+)""")
# A URL's user and password, and the tokens of well-known services.
_TELLTALE = re.compile(
    r"(?<=://)(?:[^/\s:@]*+:[^/\s]+|[^/\s:@]{16,}+)(?=@(?!sha256:))"
    r"|\b(?:hf_|gh[pousr]_)[A-Za-z0-9]{16,}|\b(?:github_pat_|glpat-|xox.-|AKIA|AIza)[\w-]{16,}"
    r"|(?<![\w/-])sk-[\w-]{16,}|\beyJ[\w-]{8,}+\.[\w-]++\.[\w-]+|(?<=Bearer )[\w.~+/=-]{6,}"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=/api/webhooks/)[\w/-]+"
    r"|(?<=PRIVATE KEY-----)[^-]{16,}|(?<=wandb login )\w[\w-]{7,}"
)
# What would not stand elsewhere by chance, as a short word or the path of a key's file would.
_DISTINCTIVE = re.compile(r"(?![/~.])(?:.{12,}|(?=.*[0-9]).{8,})", re.DOTALL)

# For `certain_secrets_in`: names that mean nothing else, and values that are or are not secrets.
_STRONG_NAME = re.compile(
    r"(passw(or)?d|passphrase|(?<![a-z])pwd?|secret|authorization|credentials?"
    r"|(api|access|secret|private|account).?key|(hf|hub|access|auth|api).?token)$",
    re.IGNORECASE,
)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_CHANGE = re.compile(r"[0-9](?=[A-Za-z])|[A-Za-z](?=[0-9])|[a-z](?=[A-Z])")
_PATH = re.compile(r"(?:\w+://)?[\w.${}=-]*(?:/[\w.${}=-]*)+")
_FILE = re.compile(r"[\w.-]+\.(?:txt|json|ya?ml|toml|ini|cfg|env|pem|key)|.*/.*\.[a-z]{2,8}")


def is_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return bool(_NAME.search(words)) and not _HARMLESS.search(words)


def secrets_in(value: Any) -> set[str]:
    """The secrets within the value, to be `known` where nothing else gives them away."""
    found: set[str] = set()

    def collect(text: str, name: str) -> str:
        found.update(text[start:end] for start, end in spans(text, name))
        return text

    map_text(value, collect)
    return set(filter(_DISTINCTIVE.fullmatch, found))


def certain_secrets_in(value: Any) -> set[str]:
    """Those sure enough to refuse a job for. `--eot_token` and `--json-keys` are only hidden."""
    found: set[str] = set()

    def collect(text: str, name: str) -> str:
        found.update(_TELLTALE.findall(text))
        for start, end in spans(text, name):
            before = re.findall(r"[\w.-]+", text[:start]) or [name]
            if _is_certain(before[-1], text[start:end]):
                found.add(text[start:end])
        return text

    map_text(value, collect)
    return set(filter(_DISTINCTIVE.fullmatch, found))


def _is_certain(name: str, value: str) -> bool:
    if _FILE.fullmatch(value):
        return False
    words = re.findall(r"[A-Za-z0-9]{12,}", value)
    if _UUID.search(value) or any(len(_CHANGE.findall(word)) >= 5 for word in words):
        return True  # it looks random
    return bool(_STRONG_NAME.search(name)) and not _PATH.fullmatch(value)


def spans(text: str, name: str = "", known: Collection[str] = ()) -> list[tuple[int, int]]:
    """Where the secrets stand in the value of `name`, in order and apart."""
    if is_secret(name):
        return [] if _NO_SECRET.fullmatch(text) else [(0, len(text))]
    found = [each.span() for each in _TELLTALE.finditer(text)]
    found += [each.span() for secret in known for each in re.finditer(re.escape(secret), text)]
    position = 0
    while pair := _PAIR.search(text, position):
        position = pair.end()
        if value := _value_of(pair, text):
            found.append(value)
            position = value[1]
    merged: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif not _NO_SECRET.fullmatch(text[start:end]):
            merged.append((start, end))
    return merged


def _value_of(pair: re.Match[str], text: str) -> tuple[int, int] | None:
    name, before = pair[1] or pair[2], text[pair.start() - 1 : pair.start()]
    in_query = before in ("?", "&")
    if not is_secret(name) and not (in_query and name in ("key", "code")):
        return None
    if not before and name.startswith("-") and pair[1] and " -" not in text:
        return pair.end(), len(text)  # a whole argument, `--password=a b`
    pattern = _VALUE
    if in_query:
        pattern = _QUERY_VALUE
    elif before == "'" and "'" not in pair[0]:
        pattern = _REST_OF_QUOTES
    value = pattern.match(text, pair.end()) or _VALUE.match(text, pair.end())
    return value.span(value.lastindex or 0) if value else None


def hide(value: Any, name: str = "", known: Collection[str] = ()) -> Any:
    """The value as plain data (a dataclass becomes a dict), less its secrets."""
    return map_text(value, lambda text, name: _hidden(text, name, known), name)


def hide_in_message(message: str) -> str:
    """Word by word, since in `HF_TOKEN: expected a str` the name is followed by no secret."""
    return " ".join(map(hide, message.split(" ")))


def _hidden(text: str, name: str, known: Collection[str]) -> str:
    edges = [0, *(edge for span in spans(text, name, known) for edge in span), len(text)]
    return HIDDEN.join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def map_text(value: Any, change: Callable[[str, str], str], name: str = "") -> Any:
    """Plain data with `change(text, name)` for each text, named by its key or its flag."""
    if dataclasses.is_dataclass(value):
        value = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    if isinstance(value, dict | list | tuple):
        # All that stands under a secret's name is secret.
        outer = name if is_secret(name) and not _REFERENCE.fullmatch(name) else ""
        if not isinstance(value, dict):
            return [
                map_text(each, change, outer or flag_before(value, at))
                for at, each in enumerate(value)
            ]
        # Kubernetes spells a variable {name: ..., value: ...}.
        names = {"value": str(value.get("name", ""))}
        return {k: map_text(v, change, outer or names.get(k, str(k))) for k, v in value.items()}
    if isinstance(value, str) and not isinstance(value, enum.Enum):
        return change(str(value), name)
    if type(value) is int and value > 999 and is_secret(name):
        return change(str(value), name)
    return value


def flag_before(items: Any, index: int) -> str:
    """The option that the item at `index` is the value of, if any."""
    before = items[index - 1] if index else None
    if not isinstance(before, str) or str(items[index]).startswith("--"):
        return ""
    return before if re.fullmatch(r"--?[\w.-]+", before) else ""
