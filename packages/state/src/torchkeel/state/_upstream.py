"""All use of private names of torch and of Hugging Face `datasets`. Tests fail if they move."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import _weights_only_unpickler
from torch.utils.data._utils import worker as _worker


def swap_worker_info(info: Any) -> Any:
    """Set what `get_worker_info()` returns, and give back what it returned."""
    before, _worker._worker_info = _worker._worker_info, info
    return before


def worker_info(index: int, num_workers: int, seed: int, dataset: Any) -> Any:
    return _worker.WorkerInfo(id=index, num_workers=num_workers, seed=seed, dataset=dataset)


def worker_numpy_seed(base_seed: int, index: int) -> list[int]:
    return list(_worker._generate_state(base_seed, index))


def weights_only_globals() -> dict[str, Any]:
    """What `torch.load(weights_only=True)` may look up, with the user's `add_safe_globals`."""
    return {
        **_weights_only_unpickler._get_allowed_globals(),
        **_weights_only_unpickler._get_user_allowed_globals(),
    }


def is_torchscript(source: Any) -> bool:
    """Whether `torch.load` would hand this path or buffer to `torch.jit.load`, which runs code."""
    serialization = torch.serialization
    with serialization._open_file_like(source, "rb") as file:
        if not serialization._is_zipfile(file):
            return False
        start = file.tell()
        with serialization._open_zipfile_reader(file) as archive:
            found = bool(serialization._is_torchscript_zip(archive))
        file.seek(start)
    return found


def storage_location(path: str, offset: int, length: int) -> Any:
    """Where a distributed checkpoint's `.metadata` says that an item lies."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(path, offset, length)


def weights_only_is_unsafe() -> bool:
    return bool(torch.__version__ < (2, 10))  # type: ignore[operator]


def has_shuffle_buffer(dataset: object) -> bool:
    """Whether this is, or holds, a Hugging Face dataset whose state leaves out buffered rows."""
    module = sys.modules.get("datasets.iterable_dataset")
    if module is None:
        return False
    inner = (module.IterableDataset, module._BaseExamplesIterable)
    seen: set[int] = set()

    def walk(value: object, depth: int) -> Iterator[object]:
        if id(value) not in seen and (depth or isinstance(value, inner)):
            seen.add(id(value))
            yield value
            for child in _attributes(value):
                yield from walk(child, max(depth - 1, 0))

    return any(isinstance(part, module.BufferShuffledExamplesIterable) for part in walk(dataset, 3))


def _attributes(value: object) -> Iterator[object]:
    for child in list(getattr(value, "__dict__", {}).values()):
        if isinstance(child, dict):
            child = list(child.values()) if len(child) <= 1024 else []
        yield from child[:1024] if isinstance(child, list | tuple) else [child]
