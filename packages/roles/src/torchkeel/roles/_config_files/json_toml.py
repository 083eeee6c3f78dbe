"""JSON and TOML, by the standard parsers. They keep no lines, so errors give the key's path."""

import datetime
import json
import re
import tomllib
from typing import Any

from torchkeel.roles._config_files.nodes import MAX_DEPTH, Bare, Malformed, check_depth

# Dotted keys nest without recursion, and cost tomllib quadratic time.
_KEY = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')\s*+"""
_DEEP_KEY = re.compile(rf"(?m)(?:^|[{{,])[ \t\[]{{0,99}}+(?:{_KEY}\.\s*+){{{MAX_DEPTH}}}")
# An integer that `str` would spell otherwise.
_ODD_INTEGER = re.compile(
    r"(?<=[=\[,\s])(?:0[xob][0-9a-fA-F_]++|\+[0-9_]++|-0|-?[0-9]++_[0-9_]++)"
    r"(?=[ \t]*+(?:[,\]}#\r\n]|\Z))"
)


def read_json(data: bytes) -> object:
    if not data.strip():
        return None
    try:
        found = json.loads(
            data,
            parse_int=lambda text: Bare(text, int(text)),
            parse_float=_float,
            parse_constant=_float,
            object_pairs_hook=tuple,
        )
    except json.JSONDecodeError as error:
        problem = f"invalid JSON: {error.msg.lower()}"
        if error.doc[error.pos : error.pos + 1] in ("/", "#", "}", "]"):
            problem += "; JSON allows no comment, and no comma after the last item"
        raise Malformed(error.lineno, problem) from None
    return _values(found, ())


def read_toml(data: bytes) -> object:
    text = data.decode("utf-8-sig")
    if _DEEP_KEY.search(text):
        check_depth(MAX_DEPTH + 1, None)
    try:
        values = _values(tomllib.loads(text, parse_float=_float), ())
        return _with_spellings(values, text)
    except tomllib.TOMLDecodeError as error:
        problem, _, place = str(error).partition(" (at ")
        found = re.match(r"line (\d+)", place)
        if re.search("overwrite|twice|Duplicate|redefine", problem):
            problem = f"duplicate key ({problem.lower()}); keep one of them"
        elif "\0" in text:
            problem = "a NUL character; save the file as UTF-8"
        line = int(found[1]) if found else text.rstrip().count("\n") + 1
        raise Malformed(line, f"invalid TOML: {problem[0].lower()}{problem[1:]}") from None


def _with_spellings(values: object, text: str) -> object:
    """tomllib has a hook for floats alone, so parse again with a float in place of `0o755`."""
    spellings: dict[str, str] = {}
    marked = _ODD_INTEGER.sub(lambda m: spellings.setdefault(m[0], f"{len(spellings)}e0"), text)
    by_mark = {mark: spelling for spelling, mark in spellings.items()}

    def spelt(node: Any, twin: Any) -> object:
        if isinstance(node, dict):
            return dict(zip(node, map(spelt, node.values(), twin.values()), strict=True))
        if isinstance(node, list):
            return list(map(spelt, node, twin))
        if isinstance(node, Bare) and isinstance(node.value, int) and isinstance(twin, str):
            return Bare(by_mark[twin], node.value)
        return node

    return spelt(values, tomllib.loads(marked, parse_float=str)) if spellings else values


def _float(text: str) -> Bare:
    return Bare(text, float(text))


def _values(node: object, path: tuple[str, ...]) -> object:
    """Give each unquoted scalar its text. A tuple holds the pairs of a JSON object."""
    check_depth(len(path), None)
    if isinstance(node, dict | tuple):
        table: dict[str, object] = {}
        for key, value in node.items() if isinstance(node, dict) else node:
            if key in table:
                raise Malformed(None, f"duplicate key {'.'.join((*path, key))!r}; keep one of them")
            table[key] = _values(value, (*path, key))
        return table
    if isinstance(node, list):
        return [_values(item, (*path, str(at))) for at, item in enumerate(node)]
    if isinstance(node, int) or type(node) is datetime.date:
        return Bare(str(node).lower(), node)
    return node
