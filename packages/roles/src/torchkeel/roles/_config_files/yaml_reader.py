"""YAML, from the nodes of `yaml.compose`, which keep each scalar's spelling and line."""

import itertools
import re
from typing import Any, cast

import yaml

from torchkeel.roles._config_files.nodes import MAX_VALUES, Bare, Malformed, Table, check_depth

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)(\.0|\.[0-9]*[1-9]|(\.[0-9]+)?[eE][-+]?[0-9]+)")
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")}
_UNTAGGED = "?"
_COMMA = 'a comma inside brackets ends the value; quote a value that holds one, as in "0,1"'


class _Loader(yaml.composer.Composer, yaml.resolver.BaseResolver):
    """PyYAML's composer on its fastest parser. The C composer crashes on deep nesting."""

    def __init__(self, data: bytes) -> None:
        yaml.composer.Composer.__init__(self)
        yaml.resolver.BaseResolver.__init__(self)
        parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(data)
        self.check_event, self.get_event = parser.check_event, parser.get_event
        self.peek_event, self.dispose = parser.peek_event, parser.dispose
        self._depth = self._nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth, self._nodes = self._depth + 1, self._nodes + 1
        check_depth(self._depth - 1, _line(parent) if parent else 1)
        _check_count(self._nodes)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        return _UNTAGGED  # the field's type decides what `no` and `1.10` are


def read_yaml(data: bytes | str) -> object:
    raw = data.encode(errors="surrogatepass") if isinstance(data, str) else data
    try:
        nodes = [node for node in yaml.compose_all(raw, cast(Any, _Loader)) if not _is_null(node)]
    except yaml.MarkedYAMLError as error:
        raise _explained(error, raw) from None
    except yaml.reader.ReaderError as error:
        line = raw.count(b"\n", 0, error.position) + 1
        raise Malformed(line, f"invalid YAML: {error.reason}; save the file as UTF-8") from None
    if len(nodes) > 1:
        raise Malformed(_line(nodes[1]), "a second document; give each its own file")
    return _Values().of(nodes[0], 0) if nodes else None


def _explained(error: yaml.MarkedYAMLError, raw: bytes) -> Malformed:
    mark, context = error.problem_mark or error.context_mark, error.context or ""
    line = mark.line + 1 if mark else 1
    row = b"".join(raw.splitlines()[line - 1 : line])
    problem = f"invalid YAML: {error.problem}"
    if "alias" in context + problem:
        problem += '; quote a glob, as in "*"'
    elif "flow" in context and b"${" in row:
        problem += '; inside brackets, quote a macro, as in "${app_id}"'
    elif b"\t" in row:
        problem += "; use spaces, not tabs"
    elif context and error.context_mark:
        problem += f" {context} from line {error.context_mark.line + 1}"
    return Malformed(line, problem)


class _Values:
    """Expands aliases, and counts what they repeat."""

    def __init__(self) -> None:
        self._count = 0

    def of(self, node: yaml.Node, depth: int) -> object:
        check_depth(depth, _line(node))
        if node.tag != _UNTAGGED and node.tag not in _TAGS:
            problem = f"unsupported tag {node.tag}; quote a value that starts with '!'"
            raise Malformed(_line(node), problem)
        # Long text counts for more, or aliases could repeat a megabyte at will.
        self._count += 1 + len(node.value) // 100
        _check_count(self._count)
        if isinstance(node, yaml.MappingNode):
            return self._table(node, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            if node.flow_style:
                _check_commas(node.value)
            return [self.of(item, depth + 1) for item in node.value]
        return Bare(node.value, _natural(node.value)) if _is_plain(node) else node.value

    def _table(self, node: yaml.MappingNode, depth: int) -> Table:
        table, inherited = Table(), list[object]()
        for key, child in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise Malformed(_line(key), "expected text as a key; quote it")
            is_empty = _is_plain(child) and not child.value
            if node.flow_style and table and is_empty and not key.value.startswith("~"):
                raise Malformed(_line(key), f"{key.value!r} has no value: {_COMMA}")
            value = self.of(child, depth)
            if _is_plain(key) and key.value == "<<":
                inherited += value if isinstance(value, list) else [value]
            else:
                table.add(key.value, value, _line(key))
        # Inherited keys go first, since among overrides the later one wins.
        merged = Table()
        for base in inherited:
            if not isinstance(base, Table):
                raise Malformed(_line(node), "expected '<<' to name mappings")
            for name in base:
                if name not in table and name not in merged:
                    merged.add(name, base[name], base.lines[name])
        merged.update(table)
        merged.lines.update(table.lines)
        return merged


def _check_commas(items: list[Any]) -> None:
    """`[a,b]` is two items, but `[--gpus, 0,1]` and `[--gpus=0,1]` are hardly meant so."""
    pairs = list(itertools.pairwise(items))
    tight = [(a, b) for a, b in pairs if b.start_mark.index - a.end_mark.index == 1]
    for a, b in tight:
        if _is_plain(a) and _is_plain(b) and not b.value.startswith("-"):
            both_numbers = a.value[-1:].isdigit() and b.value[:1].isdigit()
            if both_numbers and (len(tight) < len(pairs) or "=" in a.value):
                raise Malformed(_line(b), _COMMA)
            if a.value.startswith("--") and "=" in a.value:
                raise Malformed(_line(b), _COMMA)


def _check_count(count: int) -> None:
    if count > MAX_VALUES:
        problem = f"more than {MAX_VALUES:,} values once aliases are expanded; use fewer"
        raise Malformed(None, problem)


def _is_plain(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and not node.tag.endswith(":str")


def _is_null(node: yaml.Node) -> bool:
    return _is_plain(node) and _natural(node.value) is None


def _natural(text: str) -> object:
    """The value for a field of no declared type: a number only where no spelling is lost."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
