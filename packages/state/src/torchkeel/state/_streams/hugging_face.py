"""Make a stream of Hugging Face `datasets` resumable. Its private names are here and in
`shuffle_buffer`, and the library is imported only if the job has done so.
"""

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from torchkeel.state._errors import StateError
from torchkeel.state._upstream import replaced


def _module() -> Any:
    return sys.modules.get("datasets.iterable_dataset")


def is_stream(dataset: object) -> bool:
    return _module() is not None and isinstance(dataset, _module().IterableDataset)


def clone(dataset: Any) -> Any:
    """`copy.copy` would share the attributes, and with them a loaded state and the epoch."""
    new = object.__new__(type(dataset))
    vars(new).update(vars(dataset))
    vars(new).pop("_prepare_ex_iterable_for_iteration", None)
    new._epoch = dataset.epoch
    new._ex_iterable = _rebuilt(dataset._ex_iterable)
    return new


def streams_in(dataset: object) -> list[Any]:
    """The dataset itself if it is one, or else those that it holds, a few attributes down."""
    found: dict[int, Any] = {}
    level = [dataset] if _module() else []
    for _ in range(4):
        found |= {id(value): value for value in level if is_stream(value)}
        level = [child for value in level if not is_stream(value) for child in _attributes(value)]
        level = list({id(value): value for value in level}.values())
    return list(found.values())


def _attributes(value: object) -> Iterator[object]:
    for child in list(getattr(value, "__dict__", {}).values()):
        if isinstance(child, dict):
            child = list(child.values()) if len(child) <= 1024 else []
        yield from child[:1024] if isinstance(child, list | tuple) else [child]


def _stages(stage: Any) -> Iterator[Any]:
    yield stage
    inner = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    for each in (*inner, *getattr(stage, "ex_iterables", ())):
        yield from _stages(each)


def _rebuilt(stage: Any, convert: Any = None) -> Any:
    """A copy of the pipeline, whose stages hold their states."""
    stage = copy.copy(stage)
    if hasattr(stage, "ex_iterable"):
        stage.ex_iterable = _rebuilt(stage.ex_iterable, convert)
    if hasattr(stage, "ex_iterables"):
        stage.ex_iterables = [_rebuilt(each, convert) for each in stage.ex_iterables]
    return convert(stage) if convert else stage


def _shuffles(stream: Any) -> list[Any]:
    kind = _module().BufferShuffledExamplesIterable
    return [stage for stage in _stages(stream._ex_iterable) if isinstance(stage, kind)]


def has_shuffle_buffer(dataset: object) -> bool:
    """Whether a stock state of this dataset leaves out buffered rows."""
    return any(map(_shuffles, streams_in(dataset)))


def require_seeded(dataset: object) -> None:
    """Two copies of an unseeded dataset agree, since it drew its seed when it was made."""
    for stream in streams_in(dataset):
        for stage in _stages(stream._ex_iterable):
            generator = getattr(stage, "generator", None)
            if isinstance(generator, np.random.Generator):
                entropy = getattr(generator.bit_generator.seed_seq, "entropy", None)
                if isinstance(entropy, int) and entropy >= 2**80:
                    raise StateError(
                        "the stream is shuffled or interleaved without a seed, so no other process "
                        "could draw its order again",
                        "pass `seed` to shuffle() and interleave_datasets()",
                    )


def make_resumable(dataset: object) -> bool:
    """Change the streams in it so that their states are complete. False if that cannot be done."""
    complete = True
    for stream in streams_in(dataset):
        stream._prepare_ex_iterable_for_iteration = partial(_prepare, stream)
        if _shuffles(stream):
            from torchkeel.state._streams import shuffle_buffer

            if complete := complete and shuffle_buffer.gives_stock_order():
                stream._ex_iterable = _rebuilt(stream._ex_iterable, shuffle_buffer.converted)
    return complete


def _prepare(stream: Any, *args: Any, **options: Any) -> Any:
    """In a worker, `datasets` first loads the state into the pipeline of all shards, and fails."""
    prepare = partial(type(stream)._prepare_ex_iterable_for_iteration, stream, *args, **options)
    if get_worker_info() is None:
        return prepare()
    with replaced(stream, "_starting_state_dict", None):
        return prepare()


def closing_at_once() -> contextlib.AbstractContextManager[None]:
    """Closing a Parquet stream sleeps for seconds, which only the end of a process needs."""
    if _module() is None:
        return contextlib.nullcontext()
    return replaced(_module().config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)


def node_of(stream: Any) -> tuple[int, int] | None:
    """The rank and world size that `split_dataset_by_node` was given."""
    split = stream._distributed
    return (split.rank, split.world_size) if split else None


def for_node(stream: Any, rank: int, world_size: int) -> Any:
    """A copy that is split for another rank, whatever it was split for before."""
    new = clone(stream)
    if stream._distributed:
        new._distributed = dataclasses.replace(
            stream._distributed, rank=rank, world_size=world_size
        )
    elif world_size > 1:
        new._distributed = _module().DistributedConfig(rank=rank, world_size=world_size)
    return new
