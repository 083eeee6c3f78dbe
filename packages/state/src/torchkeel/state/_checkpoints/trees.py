"""Find and replace values inside a nested checkpoint."""

import copy
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torchkeel.state import _pickles
from torchkeel.state._errors import StateError
from torchkeel.state._schema.loader import MARKER, is_grain_state, is_loader_state, refuse_nodes
from torchkeel.state._values import MAX_DEPTH, same

KeyPath = tuple[Any, ...]
MAX_NODES = 10**7


def find_states(tree: Any, place: str, trust: bool) -> Iterator[tuple[KeyPath, Any, bool]]:
    """Each loader state's path, the state, and whether it lay there as pickled bytes."""
    stack: list[tuple[KeyPath, Any]] = [((), tree)]
    for _ in range(MAX_NODES):
        if not stack:
            return
        path, value = stack.pop()
        if is_loader_state(value):
            yield path, value, False
        elif isinstance(value, bytes):
            if value.startswith(b"\x80") and MARKER.encode() in value:
                yield path, _pickles.loads(value, trust), True
        elif len(path) >= MAX_DEPTH:
            break
        else:
            refuse_nodes(value, place)
            items = value.items() if isinstance(value, dict) else enumerate(value)
            inner = [((*path, k), v) for k, v in items if isinstance(v, _SEARCHED)]
            stack += reversed(inner)
    raise StateError(
        f"it nests deeper than {MAX_DEPTH} levels or has over {MAX_NODES} containers",
        "save the loader's state in a file of its own",
        place,
    )


_SEARCHED = (dict, list, tuple, bytes)


def holds_grain_state(tree: Any, depth: int = 4) -> bool:
    if not isinstance(tree, dict) or not depth:
        return False
    return is_grain_state(tree) or any(holds_grain_state(v, depth - 1) for v in tree.values())


def first_difference(
    a: Any, b: Any, ignored: Collection[KeyPath], at: KeyPath = ()
) -> KeyPath | None:
    """Where two trees differ, outside the ignored paths."""
    if at in ignored:
        return None
    if isinstance(a, dict) and isinstance(b, dict):
        keys: Iterable[Any] = {**a, **b}
    elif isinstance(a, list | tuple) and isinstance(b, list | tuple) and len(a) == len(b):
        keys = range(len(a))
    else:
        return None if same(a, b) else at
    found = (first_difference(get(a, (k,)), get(b, (k,)), ignored, (*at, k)) for k in keys)
    return next((path for path in found if path is not None), None)


def is_searchable(tree: object) -> bool:
    return isinstance(tree, _SEARCHED)


def get(tree: Any, path: KeyPath) -> Any:
    """The value at `path`, or None."""
    for key in path:
        try:
            tree = tree.get(key) if isinstance(tree, dict) else tree[key]
        except (IndexError, KeyError, TypeError):
            return None
    return tree


def updated(tree: Any, path: KeyPath, value: Any) -> Any:
    """A tree with another value at `path`. All else is shared with the input."""
    if not path:
        return value
    new = list(tree) if isinstance(tree, tuple) else copy.copy(tree)
    new[path[0]] = updated(tree[path[0]], path[1:], value)
    return tuple(new) if isinstance(tree, tuple) else new


def dotted(path: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).lstrip(".")
