"""What a transform may change, and what it did change."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

from torchkeel.contract._errors import ContractError, listed
from torchkeel.contract._upstream.capture import Scan, TensorRecord
from torchkeel.contract._upstream.modules import CHECKPOINT_CHILD

Effect: TypeAlias = Literal[
    "add_parameters",
    "remove_parameters",
    "add_buffers",
    "remove_buffers",
    "add_modules",
    "remove_modules",
    "order",
    "state_dict_keys",
    "ties",
    "shapes",
    "dtypes",
    "requires_grad",
]
"""A kind of change that a transform can declare in `allow`."""

EFFECTS: tuple[str, ...] = get_args(Effect)


def parse(allow: object) -> frozenset[str]:
    effects = list(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
    if unknown := [effect for effect in effects if effect not in EFFECTS]:
        raise ContractError(
            f"contract: unknown effect {listed(map(repr, unknown))} in allow; "
            f"the effects are {', '.join(EFFECTS)}"
        )
    return frozenset(map(str, effects))


@dataclass(frozen=True, slots=True)
class Change:
    effect: str
    names: list[str]
    description: str


@dataclass(slots=True)
class Layout:
    """A scan by name. A shared tensor or module is listed under each of its names."""

    modules: dict[str, int] = field(default_factory=dict)
    parameters: dict[str, TensorRecord] = field(default_factory=dict)
    buffers: dict[str, TensorRecord] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)


def layout(scan: Scan) -> Layout:
    found = Layout()
    for index, root in enumerate(scan.roots):
        start = f"[{index}]." if len(scan.roots) > 1 else ""
        ancestors: dict[int, None] = {}
        stack = [(start, id(root), 0)]
        while stack:
            prefix, key, depth = stack.pop()
            while len(ancestors) > depth:
                ancestors.popitem()
            found.modules[prefix[:-1]] = key
            if key in ancestors:
                continue
            ancestors[key] = None
            children, parameters, buffers, unsaved = scan.records[key]
            for record in parameters:
                found.parameters[name := prefix + record[0]] = record
                found.keys.append(name)
            for record in buffers:
                found.buffers[name := prefix + record[0]] = record
                if record[0] not in unsaved:
                    found.keys.append(name)
            for name, child in reversed(children):
                stack.append((f"{prefix}{name}.", child, depth + 1))
    if scan.keys is not None:
        found.keys = [
            f"[{index}].{key}" if len(scan.roots) > 1 else key
            for index, keys in enumerate(scan.keys)
            for key in keys
        ]
    return found


def changes(old: Layout, new: Layout) -> Iterator[Change]:
    yield from _members("parameters", list(old.parameters), list(new.parameters))
    yield from _members("buffers", list(old.buffers), list(new.buffers))
    yield from _members("modules", list(old.modules), list(new.modules))
    yield from _keys(old, new)
    before, after = old.parameters | old.buffers, new.parameters | new.buffers
    kept = {name: (record, after[name]) for name, record in before.items() if name in after}
    yield from _ties(kept)
    yield from _properties(kept)


def _members(kind: str, old: list[str], new: list[str]) -> Iterator[Change]:
    if old == new:
        return
    kept = set(old) & set(new)
    if added := [name for name in new if name not in kept]:
        yield Change(f"add_{kind}", added, f"added the {kind} {listed(added)}")
    if removed := [name for name in old if name not in kept]:
        yield Change(f"remove_{kind}", removed, f"removed the {kind} {listed(removed)}")
    pairs = zip((n for n in old if n in kept), (n for n in new if n in kept), strict=True)
    if moved := [pair for pair in pairs if pair[0] != pair[1]]:
        was, now = (list(names) for names in zip(*moved, strict=True))
        yield Change(
            "order", was, f"changed the order of the {kind} from {listed(was)} to {listed(now)}"
        )


def _keys(old: Layout, new: Layout) -> Iterator[Change]:
    """Keys that came or went, other than with their own tensor or module."""
    if old.keys == new.keys:
        return
    for verb, here, there in (("added", new, old), ("removed", old, new)):
        tensors = {*here.parameters, *here.buffers} - {*there.parameters, *there.buffers}
        own = {_as_key(name) for name in tensors}
        owners = {_as_key(f"{name}.") for name in here.modules if name not in there.modules}
        others = set(there.keys)
        if keys := [
            key
            for key in here.keys
            if key not in others
            and (plain := _as_key(key)) not in own
            and plain.rpartition(".")[0] + "." not in owners
        ]:
            yield Change("state_dict_keys", keys, f"{verb} the state_dict keys {listed(keys)}")


def _as_key(name: str) -> str:
    return name.replace(f"{CHECKPOINT_CHILD}.", "")


def _ties(kept: dict[str, tuple[TensorRecord, TensorRecord]]) -> Iterator[Change]:
    for verb, side in (("untied", 0), ("tied", 1)):
        first: dict[int, str] = {}
        pairs = [
            (other, name)
            for name, records in kept.items()
            if (other := first.setdefault(records[side][1], name)) != name
            and kept[other][1 - side][1] != records[1 - side][1]
        ]
        if pairs:
            yield tie_change(verb, pairs)


def tie_change(verb: str, pairs: list[tuple[str, str]]) -> Change:
    names = list(dict.fromkeys(name for pair in pairs for name in pair))
    return Change("ties", names, f"{verb} {listed(f'{a} and {b}' for a, b in pairs)}")


def _properties(kept: dict[str, tuple[TensorRecord, TensorRecord]]) -> Iterator[Change]:
    differing = {name: (a, b) for name, (a, b) in kept.items() if a[2:] != b[2:]}
    for effect, what, at in (
        ("shapes", "the shape", 2),
        ("dtypes", "the dtype", 3),
        ("requires_grad", "requires_grad", 4),
    ):
        # A lazy tensor has no shape to keep.
        if found := {
            name: f"{name} from {a[at]} to {b[at]}"
            for name, (a, b) in differing.items()
            if a[at] != b[at] and a[at] is not None
        }:
            yield Change(effect, list(found), f"changed {what} of {listed(found.values())}")
