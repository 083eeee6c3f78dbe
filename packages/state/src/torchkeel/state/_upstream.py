"""All use of private names of torch and torchdata. Tests fail if they move."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import _weights_only_unpickler
from torch.utils.data._utils import worker as _worker

from torchkeel.state._errors import StateError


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


def archive_reader(path: Path) -> Any:
    """torch's own, which lists thousands of records far faster than `zipfile`."""
    return torch._C.PyTorchFileReader(str(path))


def typed_storage(storage: Any, dtype: torch.dtype) -> Any:
    """What a pickled tensor expects for its storage."""
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def is_own_loader(loader: Any) -> bool:
    """False for Accelerate's wrappers, which pass for the loader inside them."""
    return "_iterator" in vars(loader)


def running_iterator(loader: Any) -> Any:
    """The unfinished iterator that the loader has handed out, if any."""
    iterator = loader._iterator
    if iterator is None or loader._initial_iter_for_state_dict or iterator._finished:
        return None
    return iterator


def redirect_iterator(old: Any, loader: Any) -> None:
    """Make an iterator from before `load_state_dict` give the batches from after it."""
    if hasattr(old, "_shutdown_workers"):
        old._shutdown_workers()
    new: list[Any] = []

    def next_data() -> Any:
        if not new:
            new.append(running_iterator(loader) or iter(loader))
        return next(new[0])

    old._next_data = next_data


def around_next_iterator(loader: Any, hook: Callable[[Any, Callable[[Any], Any]], Any]) -> None:
    """Call `hook(state, start)` when the loader comes to use the state that was just loaded.

    `start(state)` makes the loader's iterator, which the hook returns.
    """
    inner = loader if is_own_loader(loader) else loader.base_dataloader
    inner._get_iterator = partial(_hooked_iterator, inner, inner.next_iter_state, hook)


def _hooked_iterator(loader: Any, state: Any, hook: Callable[..., Any]) -> Any:
    def start(state: Any) -> Any:
        loader.next_iter_state = state
        return type(loader)._get_iterator(loader)

    loaded = loader.next_iter_state
    try:
        iterator = hook(state, start) if loaded is state else start(loaded)
    except StateError:
        loader.next_iter_state = loaded  # So that another try does not begin the epoch afresh.
        raise
    del loader._get_iterator
    return iterator


def is_loading_no_position(dataset: object) -> bool:
    """In a dataset's `__iter__`: whether torchdata is loading a state with nothing for it.

    torchdata then calls no method of the dataset, so only its own frame shows this.
    """
    frame: Any = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith("torchdata."):
        frame = frame.f_back
    name, local = (frame.f_code.co_name, frame.f_locals) if frame else ("", {})
    state = None
    if name == "load_state_dict" and getattr(local.get("self"), "_dataset", None) is dataset:
        state = local.get("state_dict")
    elif name == "_worker_loop" and local.get("dataset") is dataset:
        state = local.get("worker_state")
    return state is not None and (state["fetcher_state"] or {}).get("dataset_iter_state") is None


def default_group_lookup() -> tuple[Any, str, tuple[str, ...]]:
    """Where `get_rank` and `get_world_size` find the default group, and who calls it there."""
    callers = ("get_rank", "_get_group_size")
    return torch.distributed.distributed_c10d, "_get_default_group", callers


@contextlib.contextmanager
def replaced(holder: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a module or an instance for a while."""
    had, before = name in vars(holder), vars(holder).get(name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        if had:
            setattr(holder, name, before)
        else:
            delattr(holder, name)
