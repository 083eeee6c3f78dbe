"""JSON and TOML, by the standard parsers. They keep no lines, so errors give the key's path."""

import datetime
import json
import re
import tomllib

from torchkeel.roles._config_files.nodes import MAX_DEPTH, Bare, Malformed, check_depth

# Dotted keys nest without recursion, and cost tomllib quadratic time.
_KEY = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')\s*+"""
_DEEP_KEY = re.compile(rf"(?m)(?:^|[{{,])[ \t\[]{{0,99}}+(?:{_KEY}\.\s*+){{{MAX_DEPTH}}}")


def read_json(data: bytes) -> object:
    if not data.strip():
        return None
    try:
        found = json.loads(data, parse_float=_float, parse_constant=_float, object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise Malformed(error.lineno, f"invalid JSON: {error.msg.lower()}") from None
    return _values(found, ())


def read_toml(data: bytes) -> object:
    text = data.decode("utf-8-sig")
    if _DEEP_KEY.search(text):
        check_depth(MAX_DEPTH + 1, None)
    try:
        return _values(tomllib.loads(text, parse_float=_float), ())
    except tomllib.TOMLDecodeError as error:
        problem, _, place = str(error).partition(" (at ")
        found = re.match(r"line (\d+)", place)
        if re.search("overwrite|twice|Duplicate|redefine", problem):
            problem = f"duplicate key ({problem.lower()}); keep one of them"
        elif "\0" in text:
            problem = "a NUL character; save the file as UTF-8"
        line = int(found[1]) if found else text.rstrip().count("\n") + 1
        raise Malformed(line, f"invalid TOML: {problem[0].lower()}{problem[1:]}") from None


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
