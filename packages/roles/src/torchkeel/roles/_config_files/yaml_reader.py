"""YAML, built from the parser's events so that limits hold before anything large exists."""

import re
from collections.abc import Iterator

import yaml

from torchkeel.roles._config_files.nodes import MAX_VALUES, Bare, Malformed, Table, check_depth

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)(\.0|\.[0-9]*[1-9]|(\.[0-9]+)?[eE][-+]?[0-9]+)")
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")}
_MERGE = Bare("<<", "<<")


def read_yaml(text: str) -> object:
    events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    try:
        return _Builder(events).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = f"invalid YAML: {error.problem}"
        row = text.split("\n")[min(mark.line, text.count("\n"))] if mark else ""
        if error.context and "alias" in error.context:
            problem += '; quote a glob, as in "*"'
        elif error.context and "flow" in error.context and "${" in row:
            problem += '; inside brackets, quote a macro, as in "${app_id}"'
        elif "\t" in row:
            problem += "; use spaces, not tabs"
        elif error.context and error.context_mark:
            problem += f" {error.context} from line {error.context_mark.line + 1}"
        raise Malformed(mark.line + 1 if mark else 1, problem) from None
    except (yaml.YAMLError, UnicodeError):
        bad = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, bad.start() if bad else 0) + 1
        raise Malformed(line, "invalid YAML: a control character; remove it") from None


def _natural(text: str) -> object:
    """The value for a field of no declared type: a number only where no spelling is lost."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1


class _Builder:
    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self._events = events
        self._anchors: dict[str | None, tuple[object, int]] = {}
        self._values = 0

    def document(self) -> object:
        found: object = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._node(event, 0)
                if isinstance(value, Bare) and value.value is None:
                    continue
                if found is not None:
                    raise Malformed(_line(event), "a second document; give each its own file")
                found = value
        return found

    def _node(self, event: yaml.Event, depth: int) -> object:
        line, before = _line(event), self._values
        check_depth(depth, line)
        anchor, tag = getattr(event, "anchor", None), getattr(event, "tag", None)
        if isinstance(event, yaml.AliasEvent):
            if anchor not in self._anchors:
                raise Malformed(line, f"alias *{anchor} has no finished anchor; quote a glob")
            value, size = self._anchors[anchor]
            self._count(size, line)
            return value
        if tag is not None and tag not in _TAGS:
            raise Malformed(line, f"unsupported tag {tag}; quote a value that starts with '!'")
        if isinstance(event, yaml.ScalarEvent):
            # Long text counts for more, or aliases could repeat a megabyte at will.
            self._count(1 + len(event.value) // 100, line)
            quoted = event.style or tag == "tag:yaml.org,2002:str"
            value = event.value if quoted else Bare(event.value, _natural(event.value))
        else:
            self._count(1, line)
            is_list = isinstance(event, yaml.SequenceStartEvent)
            value = (
                [self._node(e, depth + 1) for e in self._items()] if is_list else self._table(depth)
            )
        if anchor:
            self._anchors[anchor] = value, self._values - before
        return value

    def _items(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _table(self, depth: int) -> Table:
        table, inherited = Table(), list[object]()
        for event in self._items():
            key = self._node(event, depth + 1)
            value = self._node(next(self._events), depth + 1)
            if key == _MERGE:
                inherited += value if isinstance(value, list) else [value]
                if not all(isinstance(base, Table) for base in inherited):
                    raise Malformed(_line(event), "expected '<<' to name mappings")
            elif isinstance(key, Bare | str):
                table.add(key.text if isinstance(key, Bare) else key, value, _line(event))
            else:
                raise Malformed(_line(event), "expected text as a key; quote it")
        # Inherited keys go first, since among overrides the later one wins.
        merged = Table()
        for base in inherited:
            assert isinstance(base, Table)
            for name in base:
                if name not in table and name not in merged:
                    merged.add(name, base[name], base.lines[name])
        merged.update(table)
        merged.lines.update(table.lines)
        return merged

    def _count(self, values: int, line: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise Malformed(
                line, f"more than {MAX_VALUES:,} values once aliases are expanded; use fewer"
            )
