"""Read the outline of a checkpoint, and build only the parts that are asked for.

Each rank reads every rank's file, and nearly all of such a file is weights. So the pickle is first
read with a `Deferred` in place of every object: that runs no code and touches no tensor, and is
quick. `build` then makes the few objects inside a loader's state, with the checks of `pickles`.
"""

import collections
import io
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torchkeel.state import _pickles, _upstream


class Deferred:
    """The instructions that would make an object. Each name in a pickle gets a subclass."""

    name: tuple[str, str]
    called = False
    args: tuple[Any, ...] = ()
    state: Any = None
    items: Any = ()
    pairs: Any = ()

    def __new__(cls, *args: Any) -> "Deferred":
        self = super().__new__(cls)
        self.args = args
        return self

    def __init__(self, *args: Any) -> None:
        self.called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs = self.pairs or []
        self.pairs.append((key, value))

    def extend(self, items: Any) -> None:
        self.items = self.items or []
        self.items.extend(items)

    def append(self, item: Any) -> None:
        self.extend([item])


class HiddenContentError(Exception):
    """A container of another class could hold a loader's state, which an outline would not show."""


class _Storage(tuple[Any, ...]):
    """torch's reference to a record of the archive."""


class _Outline:
    """What both of Python's unpicklers do differently here."""

    check: bool
    eager: tuple[tuple[str, str], ...] = (("_codecs", "encode"),)
    """Called at once. Bytes may hold a pickled state."""

    persistent_load: Any = _Storage

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) in self.eager:
            return lambda *args: _pickles.allowed(module, name)(*args)
        if self.check and not (module.startswith("torch") and name.endswith("Storage")):
            found = _pickles.allowed(module, name)
            holds_more = isinstance(found, type) and issubclass(found, dict | list | tuple)
            if name == "defaultdict" or (holds_more and name not in ("Size", "Counter")):
                raise HiddenContentError
        deferred = type("Deferred", (Deferred,), {"name": (module, name)})
        if name.startswith("_rebuild_tensor"):  # By far the most calls, so they stay in C.
            return partial(partial, deferred)
        return deferred


class _Quick(_Outline, pickle.Unpickler):
    # An archive has no use for a storage inside its pickle, so look at what that one hides.
    eager = (*_Outline.eager, ("torch.storage", "_load_from_bytes"))


class _Careful(_Outline, pickle._Unpickler):
    """For a file without a checksum: one damaged byte can make the other reserve gigabytes."""


def outline(raw: bytes, has_checksum: bool, check: bool) -> Any:
    """With `check`, a name that is not on the allow-list is refused, wherever it is."""
    unpickler = (_Quick if has_checksum else _Careful)(io.BytesIO(raw))
    unpickler.check = check
    return unpickler.load()


def build(value: Any, path: Path) -> Any:
    """The real value of a part of the outline of the file at `path`."""
    done: dict[int, Any] = {}

    def real(item: Any) -> Any:
        if type(item) in (int, str, bool, bytes, float, type(None)):
            return item
        if id(item) not in done:
            done[id(item)] = _build(item, real, path)
        return done[id(item)]

    return real(value)


def _build(item: Any, real: Callable[[Any], Any], path: Path) -> Any:
    if isinstance(item, _Storage):
        return _read_storage(item, path)
    if isinstance(item, partial):
        item = item()
    if isinstance(item, Deferred):
        return _pickles.construct(
            _pickles.allowed(*item.name),
            real(item.args),
            item.called,
            real(item.items),
            real(item.pairs),
            real(item.state),
        )
    if isinstance(item, dict):
        return type(item)((real(key), real(child)) for key, child in item.items())
    if isinstance(item, list | tuple | set | frozenset):
        return type(item)(map(real, item))
    if isinstance(item, type) and issubclass(item, Deferred):
        return _pickles.allowed(*item.name)
    return item


def _read_storage(reference: _Storage, path: Path) -> Any:
    _, kind, key, *_ = reference
    name = kind.name[1]
    dtype = torch.uint8 if name == "UntypedStorage" else torch.serialization.StorageType(name).dtype
    raw = _upstream.archive_reader(path).get_record(f"data/{key}")
    storage = torch.UntypedStorage.from_buffer(raw, byte_order="native", dtype=torch.uint8)
    return _upstream.typed_storage(storage, dtype)
