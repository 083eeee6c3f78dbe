"""A key for a transform that was given no name: its own here, and the same in the next process."""

import contextlib
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

_definitions: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))


def default_key(function: Callable[..., object]) -> str:
    key = f"{_module_name(function)}:{getattr(function, '__qualname__', type(function).__name__)}"
    # Transforms from one factory differ in what they close over; failing that, in their turn.
    if "<locals>" in key and (constants := _constants(function)):
        key += "@" + hashlib.sha256(repr(constants).encode()).hexdigest()[:12]
    turn = next(_definitions[key])
    return key if turn == 1 else f"{key}#{turn}"


def _module_name(function: Callable[..., object]) -> str:
    """A script has one name whether it is run, imported, or run again by `spawn`."""
    name = getattr(function, "__module__", None) or ""
    if name not in ("__main__", "__mp_main__"):
        return name
    namespace = getattr(function, "__globals__", {})
    if spec := namespace.get("__spec__"):
        return str(spec.name)
    return Path(namespace.get("__file__") or "__main__").stem


def _constants(function: Callable[..., object]) -> list[object]:
    values = list(getattr(function, "__defaults__", None) or ())
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # The transform's own name is not bound yet.
            values.append(cell.cell_contents)
    return [value for value in values if type(value) in (str, bytes, int, float, bool)]
