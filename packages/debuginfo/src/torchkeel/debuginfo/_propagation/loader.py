"""Take values to a DataLoader's workers, anew for each epoch.

A worker learns of a new epoch only by making a new fetcher. So a `worker_init_fn` hooks that, in
the worker alone, and reads the epoch's values from shared memory. The dataset is left as it is:
`get_worker_info().dataset`, and a stateful loader's saved state, do not change.
"""

import ctypes
import inspect
import itertools
import multiprocessing
import struct
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from torchkeel.debuginfo import _torch
from torchkeel.debuginfo._core import scope_stack
from torchkeel.debuginfo._core.frame import Frame
from torchkeel.debuginfo._core.scopes import scope
from torchkeel.debuginfo._errors import BadInputError, WrongTypeError, warn_once
from torchkeel.debuginfo._handle import Patches
from torchkeel.debuginfo._propagation import transfer
from torchkeel.debuginfo._propagation.bind import Bound

T = TypeVar("T")
_HEAD = struct.Struct("<II")
_ROOM_TO_GROW = 1 << 18
"""Bytes by which a later epoch's values may exceed those that persistent workers began with."""


def _for_workers() -> bytes:
    # Workers run ahead of the step, for the whole epoch.
    return transfer.pack(scope_stack.top() or scope_stack.NOTHING, without=["step"])


class _Mailbox:
    """The values of the present epoch, in memory that the workers share."""

    def __init__(self) -> None:
        self.posted = _for_workers()
        self._room = len(self.posted) + _ROOM_TO_GROW
        self._memory = multiprocessing.RawArray(ctypes.c_char, _HEAD.size + self._room)
        self.post(self.posted)

    def post(self, data: bytes) -> None:
        if len(data) > self._room:
            raise BadInputError(
                f"DataLoader: the values for its persistent workers should pickle to at most "
                f"{self._room} bytes, found {len(data)}; keep large objects out of the scopes "
                "around the loop, or set persistent_workers=False"
            )
        self.posted = data
        message = _HEAD.pack(len(data), zlib.crc32(data)) + data
        ctypes.memmove(self._memory, message, len(message))

    def read(self) -> Frame | None:
        size, checksum = _HEAD.unpack_from(self._memory)
        data = bytes(memoryview(self._memory)[_HEAD.size : _HEAD.size + size])
        # It is torn only if yet another epoch is beginning, which drops this one's batches.
        return transfer.unpack(data) if zlib.crc32(data) == checksum else None


class _Indexed:
    """Stands for a map-style dataset, and says which sample is being read."""

    def __init__(self, dataset: Any) -> None:
        self._dataset: Any = dataset._dataset if isinstance(dataset, _Indexed) else dataset
        if not getattr(self._dataset, "__getitems__", None):
            self.__getitems__ = None  # type: ignore[assignment,method-assign]

    def __getitem__(self, index: Any) -> Any:
        with scope(sample_index=index):
            return self._dataset[index]

    def __getitems__(self, indices: Any) -> Any:
        with scope(sample_indices=indices):
            return self._dataset.__getitems__(indices)


class _StartWorker:
    def __init__(self, mailbox: _Mailbox, then: Callable[[int], None] | None) -> None:
        self._mailbox = mailbox
        self._then = then

    def __call__(self, worker_id: int) -> None:
        assert _torch.CREATE_FETCHER is not None
        Patches().wrap(*_torch.CREATE_FETCHER, self._create_fetcher)
        scope_stack.adopt(self, self._mailbox.read())
        if self._then is not None:
            self._then(worker_id)

    def _create_fetcher(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if scope_stack.above(self) == []:  # Otherwise a dataset is running a loader of its own.
            scope_stack.leave(self)
            scope_stack.adopt(self, self._mailbox.read())
        fetcher = original(*args, **kwargs)
        _torch.wrap_indexed_dataset(fetcher, _Indexed)
        return fetcher


_mailboxes: weakref.WeakKeyDictionary[Any, _Mailbox] = weakref.WeakKeyDictionary()
"""Of the iterators that loaders keep, with their workers."""


def _obstacle(loader: DataLoader[Any]) -> str | None:
    if loader.num_workers and _torch.CREATE_FETCHER is None:
        return "this torch hides its workers' fetchers; see `torchkeel-debuginfo doctor`"
    kept = _torch.loader_iterator(loader)
    if loader.persistent_workers and kept is not None and kept not in _mailboxes:
        return "its persistent workers are already running; call this before its first epoch"
    return None


def _name_samples(iterator: object) -> None:
    _torch.wrap_indexed_dataset(_torch.fetcher_of(iterator), _Indexed)


def _with_values(loader: DataLoader[Any], start: Callable[[], T]) -> T:
    """Call `start`, which may start workers or an epoch, and have those see the present values."""
    if isinstance(loader.worker_init_fn, _StartWorker):  # Both `install` and `bind_loader`.
        return start()
    if not loader.num_workers:
        _name_samples(_torch.loader_iterator(loader))
        with _torch.on_new_iterator(loader, _name_samples):
            return start()
    kept = _torch.loader_iterator(loader)
    mailbox = _mailboxes.get(kept) if loader.persistent_workers and kept is not None else None
    if mailbox is None:
        mailbox = _Mailbox()
    else:
        mailbox.post(_for_workers())
    own = loader.worker_init_fn
    loader.worker_init_fn = _StartWorker(mailbox, own)
    try:
        result = start()
    finally:
        loader.worker_init_fn = own
    # The memory is reused once the mailbox is freed, so it must live as long as the workers.
    for iterator in (result, _torch.loader_iterator(loader)):
        if isinstance(iterator, Iterator):
            _mailboxes.setdefault(iterator, mailbox)
    return result


def iterate_if_possible(original: Callable[[Any], T], loader: DataLoader[Any]) -> T:
    if not isinstance(loader.worker_init_fn, _StartWorker) and (obstacle := _obstacle(loader)):
        warn_once("loader", f"install: a DataLoader's workers get no new values, as {obstacle}")
        return original(loader)
    return _with_values(loader, lambda: original(loader))


def _innermost(loader: DataLoader[T]) -> DataLoader[T]:
    """Accelerate's loaders only pass for a DataLoader. The one inside starts the workers."""
    while (inner := vars(loader).get("base_dataloader")) is not None:
        loader = inner
    return loader


def _can_restart(loader: DataLoader[Any]) -> bool:
    """Whether its workers have delivered nothing, and new ones would read in the same order."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while (
        inner := getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    ) is not None:
        sampler = inner
    return _torch.started_only_for_its_state(loader) and (
        isinstance(loader.dataset, IterableDataset)
        or isinstance(sampler, SequentialSampler | DistributedSampler)
        or hasattr(sampler, "state_dict")
        or type(sampler).__module__.startswith("torchdata.")  # Their iterators have the state.
    )


def _restart_idle_workers(loader: Any) -> None:
    """`state_dict` starts a StatefulDataLoader's workers, and Accelerate calls it at once."""
    if not (loader.num_workers and _torch.started_only_for_its_state(loader)):
        return
    mailbox = _mailboxes.get(_torch.loader_iterator(loader))
    if mailbox is not None and mailbox.posted == _for_workers():
        return
    if not _can_restart(loader):
        raise BadInputError(
            "bind_loader: state_dict() has started the workers without this epoch's values, and "
            "starting them again would change the order; give the loader a DistributedSampler or "
            "a sampler with a state_dict, or iterate the loader without bind_loader"
        )
    generator = loader.generator or torch.default_generator
    before = generator.get_state()  # Starting draws a seed, which must not shift the job's.
    loader.load_state_dict(loader.state_dict())
    _with_values(loader, loader.state_dict)
    generator.set_state(before)


def _generated(loader: DataLoader[T], batches: Iterator[Any], frame: Frame | None) -> Iterator[Any]:
    """An `__iter__` that is a generator starts its workers only when asked for the first batch."""
    first: list[Any] = []

    def start() -> Iterator[Any]:
        first.extend(itertools.islice(batches, 1))
        return batches  # The mailbox lives as long as this.

    # With no workers, the dataset sees the values of whoever asks for each batch.
    Bound(_with_values, frame if loader.num_workers else scope_stack.top())(loader, start)
    if first:
        yield first.pop()
        yield from batches


class _BoundLoader(Generic[T]):
    def __init__(self, loader: DataLoader[T]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        inner = _innermost(self._loader)
        _restart_idle_workers(inner)
        _require_no_obstacle(inner)
        if inspect.isgeneratorfunction(type(self._loader).__iter__):
            return _generated(inner, iter(self._loader), scope_stack.top())
        return _with_values(inner, lambda: iter(self._loader))

    def __len__(self) -> int:
        return len(self._loader)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Trainers pass over what is no DataLoader, and this is all that we see of their asking.
        if _would_shard(sys._getframe(1), self._loader):
            raise BadInputError(
                "bind_loader: the trainer cannot split a bound loader among the ranks, so each "
                "would read all samples; give it the plain loader, and bind the one that it "
                "returns or call debuginfo.install()"
            )
        return type(self)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":  # While being copied.
            raise AttributeError(name)
        found = getattr(self._loader, name)
        if name == "state_dict" and _torch.loader_iterator(self._loader) is None:
            # A StatefulDataLoader starts its workers in order to ask them.
            return lambda: _with_values(_innermost(self._loader), found)
        return found


def _would_shard(caller: FrameType, loader: DataLoader[Any]) -> bool:
    package, function = (
        caller.f_globals.get("__name__", "").partition(".")[0],
        caller.f_code.co_name,
    )
    if (package, function) == ("accelerate", "_prepare_one"):
        is_prepared = getattr(loader, "_is_accelerate_prepared", False)
        return caller.f_locals["self"].num_processes > 1 and not is_prepared
    if package in ("lightning", "pytorch_lightning") and function == "_prepare_dataloader":
        return bool(caller.f_locals["self"]._requires_distributed_sampler(loader))
    return False


def _require_no_obstacle(loader: DataLoader[Any]) -> None:
    if obstacle := _obstacle(loader):
        raise BadInputError(f"bind_loader: cannot reach the loader's workers, as {obstacle}")


def bind_loader(loader: DataLoader[T]) -> DataLoader[T]:
    """Wrap a loader, so that its workers see the values that are present as each epoch begins.

    It works with forked, spawned and persistent workers, and on the loaders that Accelerate's
    `prepare` returns. Workers prefetch, so they do not get `step`. A map-style dataset also sees
    `sample_index`, or `sample_indices` in `__getitems__`.

    The wrapper iterates, has a length and forwards attribute reads, but it is not a `DataLoader`.
    Where a trainer needs one, call `install` instead. It raises `DebugInfoError` if the workers are
    already running and cannot be restarted in the same order.

    Examples:
        >>> class Samples(torch.utils.data.Dataset):
        ...     def __getitem__(self, index):
        ...         return debuginfo.export()
        >>> loader = torch.utils.data.DataLoader(Samples(), batch_size=None, sampler=[5])
        >>> with debuginfo.scope(epoch=2):
        ...     next(iter(debuginfo.bind_loader(loader)))
        {'epoch': 2, 'sample_index': 5}
    """
    if isinstance(loader, _BoundLoader):
        return loader
    if not isinstance(loader, DataLoader):
        raise WrongTypeError(f"bind_loader: expected a DataLoader, found {type(loader).__name__}")
    if not _can_restart(_innermost(loader)):
        _require_no_obstacle(_innermost(loader))
    return _BoundLoader(loader)  # type: ignore[return-value]
