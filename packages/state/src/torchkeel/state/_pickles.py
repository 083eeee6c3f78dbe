"""Unpickle without running code from the file.

torch's `weights_only` reader knows neither deques, numpy values nor the protocols of plain
`pickle.dumps`. This one takes torch's list of safe names, adds those, and also checks what each
instruction is applied to, since allowed objects can be turned into harmful ones.
"""

import argparse
import collections
import contextlib
import datetime
import decimal
import enum
import functools
import importlib
import io
import pathlib
import pickle
import types
from collections.abc import Callable
from typing import IO, Any, ClassVar

import numpy as np
import torch

from torchkeel.state import _upstream

_DCP = "torch.distributed.checkpoint"
_DCP_NAMES = {
    f"{_DCP}.filesystem._StorageInfo",
    *(
        f"{_DCP}.metadata.{name}"
        for name in (
            "BytesStorageMetadata",
            "ChunkStorageMetadata",
            "Metadata",
            "MetadataIndex",
            "StorageMeta",
            "TensorProperties",
            "TensorStorageMetadata",
            "_MEM_FORMAT_ENCODING",
        )
    ),
}
_FACTORIES = (dict, list, set, int, float, str, tuple, bool)
_TIMES = (datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone)


class ForbiddenError(pickle.UnpicklingError):
    """The pickle asks for something that is not on the allow-list."""


def _dtype(name: object, *flags: bool) -> np.dtype[Any]:
    dtype = np.dtype(name, False, True) if isinstance(name, str) else None
    if dtype is None or dtype.kind not in "biufcSU":
        raise ForbiddenError(f"a numpy array of {name!r}")
    return dtype


def _empty_array(*_: object) -> Any:
    return np.empty(0, np.uint8)


def _scalar(dtype: np.dtype[Any], raw: bytes) -> Any:
    return np.frombuffer(raw, _checked(dtype), 1)[0]


def _from_buffer(raw: bytes, dtype: np.dtype[Any], shape: tuple[int, ...], order: Any) -> Any:
    return np.frombuffer(raw, _checked(dtype)).reshape(shape, order=order)


def _checked(dtype: object) -> np.dtype[Any]:
    if not isinstance(dtype, np.dtype):
        raise ForbiddenError(f"a numpy array of {type(dtype).__name__}")
    return dtype


def _encode(text: str, codec: str) -> bytes:
    if codec != "latin1":
        raise ForbiddenError(f"the codec {codec!r}")
    return text.encode("latin1")


def _defaultdict(factory: Any = None) -> Any:
    if factory is not None and not any(factory is kind for kind in _FACTORIES):
        raise ForbiddenError(f"a defaultdict of {factory!r}")
    return collections.defaultdict(factory)


def _storage_from_bytes(raw: bytes) -> Any:
    """In place of torch's function of this name, which unpickles without limits."""
    return torch_load(io.BytesIO(raw), trust=False)


@functools.cache
def _own_names() -> dict[str, Any]:
    names: dict[str, Any] = {
        "_codecs.encode": _encode,
        "argparse.Namespace": argparse.Namespace,
        "builtins.bytearray": lambda raw=b"": bytearray(memoryview(raw)),
        "builtins.bytes": lambda raw=b"": bytes(memoryview(raw)),
        "collections.defaultdict": _defaultdict,
        "collections.deque": collections.deque,
        **{f"datetime.{kind.__name__}": kind for kind in _TIMES},
        "decimal.Decimal": decimal.Decimal,
        "numpy.dtype": _dtype,
        "numpy.ndarray": _empty_array,
        "pathlib.PosixPath": pathlib.PosixPath,
        "pathlib._local.PosixPath": pathlib.PosixPath,
        "torch.storage._load_from_bytes": _storage_from_bytes,
    }
    for core in ("numpy.core", "numpy._core"):
        names[f"{core}.multiarray._reconstruct"] = _empty_array
        names[f"{core}.multiarray.scalar"] = _scalar
        names[f"{core}.numeric._frombuffer"] = _from_buffer
    return names | {f"builtins.{kind.__name__}": kind for kind in (*_FACTORIES, frozenset)}


def _guard(code: bytes, check: Callable[[Any], None]) -> tuple[int, Callable[[Any], None]]:
    original = pickle._Unpickler.dispatch[code[0]]

    def guarded(unpickler: Any) -> None:
        check(unpickler)
        original(unpickler)

    return code[0], guarded


def _check_build(unpickler: Any) -> None:
    target, state = unpickler.stack[-2:]
    if isinstance(target, np.dtype):
        expected: Any = target.__reduce__()[2]
        if type(state) is not tuple or state[2:] != expected[2:]:
            raise ForbiddenError("a numpy dtype with fields or flags")
    elif isinstance(target, np.ndarray):
        _checked(state[2])
    elif callable(target) or isinstance(target, torch.Tensor | enum.Enum):
        raise ForbiddenError(f"a change to a {type(target).__name__}")


def _check_container(target: object) -> None:
    if not isinstance(target, dict | list | set | collections.deque):
        raise ForbiddenError(f"a write into a {type(target).__name__}")


def _refuse(_: object) -> None:
    raise ForbiddenError("an instruction of Python 2 or of a copyreg extension")


class _Unpickler(pickle._Unpickler):
    # The Python implementation, since the C one cannot be told to check instructions.
    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | dict(
        [
            _guard(pickle.BUILD, _check_build),
            _guard(pickle.SETITEM, lambda u: _check_container(u.stack[-3])),
            _guard(pickle.APPEND, lambda u: _check_container(u.stack[-2])),
            *(
                _guard(code, lambda u: _check_container(u.metastack[-1][-1]))
                for code in (pickle.SETITEMS, pickle.APPENDS, pickle.ADDITEMS)
            ),
            *(_guard(c, _refuse) for c in (pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.OBJ)),
        ]
    )

    def find_class(self, module: str, name: str) -> Any:
        return allowed(module, name)


def allowed(module: str, name: str) -> Any:
    """What a name in a pickle stands for, if it is on the allow-list."""
    module = "builtins" if module == "__builtin__" else module
    full = f"{module}.{name}".replace("builtins.long", "builtins.int")
    full = full.replace("builtins.unicode", "builtins.str")
    if full in _DCP_NAMES:
        return getattr(importlib.import_module(module), name)
    found = _own_names().get(full) or _upstream.weights_only_globals().get(full)
    if found is None:
        raise ForbiddenError(full)
    return found


def construct(factory: Any, args: Any, called: bool, items: Any, pairs: Any, state: Any) -> Any:
    """Make one object as unpickling would, with the same checks."""
    made = factory(*args) if called else factory.__new__(factory, *args)
    if items or pairs:
        _check_container(made)
    if items:
        made.extend(items)
    for key, value in pairs:
        made[key] = value
    if state is not None:
        machine: Any = types.SimpleNamespace(stack=[made, state])
        _Unpickler.dispatch[pickle.BUILD[0]](machine)
    return made


_RESTRICTED = types.ModuleType("torchkeel.state.restricted_pickle")
vars(_RESTRICTED).update(
    Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
)


def loads(raw: bytes, trust: bool) -> Any:
    return pickle.loads(raw) if trust else _Unpickler(io.BytesIO(raw)).load()


def loads_like(raw: bytes, sample: object) -> Any:
    """Unpickle, and allow also the classes that `sample`, a value of this process, is made of."""
    own: dict[tuple[str, str], Any] = {}

    class Noting(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return own.setdefault((module, name), super().find_class(module, name))

    class Plain(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            raise ForbiddenError(name)

    class Restricted(_Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            with contextlib.suppress(ForbiddenError):
                return allowed(module, name)
            if not isinstance(found := own.get((module, name)), type):
                raise ForbiddenError(f"{module}.{name}")
            return found

    with contextlib.suppress(ForbiddenError):  # Plain data needs no check, and is the most common.
        return Plain(io.BytesIO(raw)).load()
    Noting(io.BytesIO(pickle.dumps(sample))).load()
    return Restricted(io.BytesIO(raw)).load()


def torch_load(source: pathlib.Path | IO[bytes], trust: bool) -> Any:
    """`torch.load` onto the CPU. A path must be a zip archive, whose tensors are then mapped."""
    if not trust and _upstream.is_torchscript(source):
        raise ForbiddenError("a TorchScript program")
    return torch.load(
        source,
        map_location="cpu",
        pickle_module=pickle if trust else _RESTRICTED,
        weights_only=False,
        mmap=isinstance(source, pathlib.Path),
    )
