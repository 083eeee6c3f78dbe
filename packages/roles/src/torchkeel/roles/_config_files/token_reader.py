"""JSON and TOML.

The standard parsers judge the syntax and decode each scalar, but keep neither lines nor the
spelling of numbers. A second pass over the tokens of the valid text recovers both.
"""

import json
import re
import tomllib
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from torchkeel.roles._config_files.nodes import MAX_VALUES, Bare, Malformed, Table, check_depth

_TOKEN = r"""(?xs) \#[^\n]*
    | "{3}(?:\\.|[^\\])*?(?:"{3,5}|\Z) | '{3}.*?(?:'{3,5}|\Z)
    | "(?:\\.|[^"\\\n])*+"? | '[^'\n]*+'?
    | [\[\]{},\n%(pair)s] | [^\s\[\]{},\#"'%(pair)s](?:[^\s\[\]{},\#"'%(pair)s]|[ ](?=\d\d:))*+
"""


class _Token(NamedTuple):
    text: str
    line: int


def read_json(text: str) -> object:
    tokens = _tokens(text, ":")
    if not tokens:
        return None
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        raise Malformed(error.lineno, f"invalid JSON: {error.msg.lower()}") from None
    return _Reader(tokens, ":", _json_scalar).value()


def read_toml(text: str) -> object:
    tokens = _tokens(text, "=")
    try:
        tomllib.loads(text)
    except ValueError as error:
        problem, _, place = str(error).partition(" (at ")
        found = re.match(r"line (\d+)", place)
        if re.search("overwrite|twice|Duplicate|redefine", problem):
            problem = f"duplicate key ({problem.lower()}); keep one of them"
        line = int(found[1]) if found else text.rstrip().count("\n") + 1
        raise Malformed(line, f"invalid TOML: {problem[0].lower()}{problem[1:]}") from None
    return _Reader(tokens, "=", lambda raw: tomllib.loads(f"v={raw}")["v"]).toml_document()


def _json_scalar(raw: str) -> object:
    return json.loads(raw, parse_int=lambda digits: int(digits) if len(digits) < 100 else digits)


def _tokens(text: str, pair: str) -> deque[_Token]:
    tokens: deque[_Token] = deque()
    line, depth, dots = 1, 0, 0
    for token in re.findall(_TOKEN % {"pair": pair}, text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        # Dotted keys nest too, and cost tomllib quadratic time.
        dots = (
            0 if token in (pair, ",", "\n") else dots + (token[0] not in "\"'#") * token.count(".")
        )
        check_depth(depth + dots, line)
        if token[0] not in "#\n":
            tokens.append(_Token(token, line))
        if len(tokens) > 4 * MAX_VALUES:
            raise Malformed(line, f"more than {MAX_VALUES:,} values; use fewer")
        line += token.count("\n")
    return tokens


class _Reader:
    def __init__(self, tokens: deque[_Token], pair: str, decode: Callable[[str], object]) -> None:
        self._tokens, self._pair, self._decode = tokens, pair, decode

    def toml_document(self) -> Table:
        root = current = Table()
        while self._tokens:
            line = self._tokens[0].line
            if not self._take("["):
                self._entry(current)
            elif self._take("["):
                *parents, key = self._key("]")
                self._take("]")
                parent, current = _descend(root, parents, line), Table()
                parent.lines.setdefault(key, line)
                tables = parent.setdefault(key, [])
                assert isinstance(tables, list)
                tables.append(current)
            else:
                current = _descend(root, self._key("]"), line)
        return root

    def value(self) -> object:
        if self._take("["):
            items = []
            while not self._take("]"):
                items.append(self.value())
                self._take(",")
            return items
        if self._take("{"):
            table = Table()
            while not self._take("}"):
                self._entry(table)
                self._take(",")
            return table
        raw = self._tokens.popleft().text
        value = self._decode(raw)
        # Unlike YAML's, JSON's null is never meant as text.
        return value if raw[0] in "\"'" or value is None else Bare(raw, value)

    def _entry(self, table: Table) -> None:
        line = self._tokens[0].line
        *parents, key = self._key(self._pair)
        _descend(table, parents, line).add(key, self.value(), line)

    def _key(self, end: str) -> list[str]:
        parts: list[str] = []
        while not self._take(end):
            raw = self._tokens.popleft().text
            parts += [str(self._decode(raw))] if raw[0] in "\"'" else filter(None, raw.split("."))
        return parts

    def _take(self, text: str) -> bool:
        if found := self._tokens[0].text == text:
            self._tokens.popleft()
        return found


def _descend(table: Table, keys: list[str], line: int) -> Table:
    for key in keys:
        table.lines.setdefault(key, line)
        child = table.setdefault(key, Table())
        child = child[-1] if isinstance(child, list) else child
        assert isinstance(child, Table)
        table = child
    return table
