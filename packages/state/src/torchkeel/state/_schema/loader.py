"""A `StatefulDataLoader`'s state dict as a frozen record, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

from torchkeel.state._errors import StateError
from torchkeel.state._schema import facts as facts_codec
from torchkeel.state._schema import sampler as sampler_codec
from torchkeel.state._schema.facts import Facts
from torchkeel.state._schema.sampler import SamplerState
from torchkeel.state._values import MAX_WORKERS, Fields, brief, copied, derived_seed

StateDict = dict[str, Any]
MARKER = sampler_codec.BATCHES
"""A key that every loader state has somewhere, and hardly anything else."""

_SNAPSHOT, _PENDING, _FINISHED = "_snapshot", "_steps_since_snapshot", "_iterator_finished"
_STEP, _LAST, _MAIN = "_snapshot_step", "_last_yielded_worker_id", "_main_snapshot"
_WORKERS, _NUM_WORKERS, _BASE_SEED = "_worker_snapshots", "_num_workers", "_base_seed"
_YIELDED, _DATASET, _FETCHER = "_num_yielded", "dataset_state", "fetcher_state"
_ITERATOR, _ENDED = "dataset_iter_state", "fetcher_ended"
_LENGTH, _SHARED_SEED = "_IterableDataset_len_called", "_shared_seed"
_CORE = {"_index_sampler_state", "_sampler_iter_state", MARKER, _LENGTH, _SHARED_SEED}
_BATCH_SIZE = "_torchkeel_batch_size"
# A map-style loader never reads _LENGTH, yet hands it on from load to save until the epoch ends.
# That makes it the one place where a mark survives in a job that has nothing of ours installed.
_UNEVEN = -1


@dataclass(frozen=True, slots=True)
class WorkerState:
    """One worker as of the last snapshot. A loader without workers counts as worker 0."""

    dataset_state: Any = None
    iterator_state: Any = None
    """The state of an iterable dataset's iterator."""
    ended: bool = False
    """Known to be exhausted. torchdata never marks this with `batch_size=None`."""

    @property
    def has_state(self) -> bool:
        """The dataset or its iterator saved something."""
        return self.dataset_state is not None or self.iterator_state is not None


@dataclass(frozen=True, slots=True)
class LoaderState:
    """One rank's `StatefulDataLoader.state_dict()`. Made by `parse`."""

    num_workers: int
    iterable: bool
    finished: bool
    """The loader ran out. It is still false just after the last batch."""
    snapshot_step: int
    steps_since_snapshot: int
    """Batches delivered after `sampler` and `workers` were recorded."""
    sampler: SamplerState
    workers: tuple[WorkerState, ...]
    last_yielded: int
    """The worker that delivered the snapshot's batch."""
    base_seed: int | None
    world_size: int | None
    """Known only if the trainer wrote `num_ranks` into the state."""
    batch_size: int | None
    """Known only if `for_dcp` had to record it."""
    uneven: bool
    """A reshard left the ranks at different offsets, so this state cannot speak for the others."""
    facts: Facts
    """What `for_dcp`, `reshard` or `save` recorded."""
    _source: StateDict = field(repr=False, compare=False)

    @property
    def epoch(self) -> int | None:
        """None unless it was recorded."""
        return self.facts.epoch if self.sampler.epoch is None else self.sampler.epoch

    @property
    def batches_yielded(self) -> int:
        """The batches delivered in this epoch."""
        return self.snapshot_step + self.steps_since_snapshot

    def to_dict(self) -> StateDict:
        """The state dict, unknown keys included. Tensors are shared with the input."""
        return copied(_write(self))


def with_workers(
    state: LoaderState, num_workers: int, workers: Sequence[WorkerState], rank: int = 0
) -> LoaderState:
    """The same position on other workers. With the same count, it stays the same one's turn."""
    same_count = len(workers) == len(state.workers)
    seed = state.base_seed
    return replace(
        state,
        num_workers=num_workers,
        workers=tuple(workers),
        last_yielded=state.last_yielded if same_count else len(workers) - 1,
        base_seed=derived_seed("workers", rank, state.sampler.count) if seed is None else seed,
    )


def counts_batches(state: LoaderState) -> bool:
    """Some of the position is in batches, so that it takes their size to turn it into samples."""
    return bool(state.steps_since_snapshot) or state.sampler.samples_yielded is None


def is_loader_state(value: object) -> TypeGuard[StateDict]:
    """By shape alone, and loosely enough that a damaged state is found and then explained."""
    return isinstance(value, dict) and (
        MARKER in value or _PENDING in value or value.keys() >= {_SNAPSHOT, _FINISHED}
    )


def refuse_nodes(value: object, place: str | None) -> None:
    if not isinstance(value, Mapping):
        return
    if "root" in value and "num_yielded" in value:
        raise StateError(
            "this is a torchdata.nodes state, which is another format",
            "only StatefulDataLoader states are supported",
            place,
        )


def is_grain_state(value: object) -> bool:
    """The layout of torchtitan's Grain loader, or the state of one of Grain's own iterators."""
    return isinstance(value, Mapping) and (
        ("version" in value and "dp_world_size" in value)
        or any(key in value for key in ("next_index", "last_seen_indices"))
    )


def grain_error(place: str | None) -> StateError:
    return StateError(
        "this is the state of a Grain loader, which torchtitan uses from version 0.4 on",
        "only StatefulDataLoader states are supported, so resume it with Grain, on the same ranks",
        place,
    )


def parse(state_dict: Mapping[str, Any]) -> LoaderState:
    """Check a `StatefulDataLoader.state_dict()` and give a frozen view of it.

    `parse(state_dict).to_dict() == state_dict`, whatever else the dict holds.

    Examples:
        >>> from torchdata.stateful_dataloader import StatefulDataLoader
        >>> loader = StatefulDataLoader(range(12), 4)
        >>> first_batch = next(iter(loader))
        >>> view = state.parse(loader.state_dict())
        >>> view.batches_yielded, view.sampler.samples_yielded, view.finished
        (1, 4, False)
    """
    return read(state_dict, None)


def read(state_dict: object, place: str | None) -> LoaderState:
    refuse_nodes(state_dict, place)
    if not isinstance(state_dict, Mapping) or not is_loader_state(source := dict(state_dict)):
        if is_grain_state(state_dict):
            raise grain_error(place)
        raise StateError(
            f"expected a StatefulDataLoader's state, found {brief(state_dict)}",
            "pass what loader.state_dict() returned; `load` finds it inside a checkpoint",
            place,
        )
    source = copied(source, place)
    top = Fields(source, place)
    if _SNAPSHOT in source or _PENDING in source:
        snapshot = top.child(_SNAPSHOT)
        core, listed = snapshot.child(_MAIN), snapshot.child(_WORKERS)
        num_workers = core.count(_NUM_WORKERS, 1, MAX_WORKERS)
        holders = [listed.child(f"worker_{index}") for index in range(num_workers)]
        if len(listed.data) != num_workers:
            snapshot.refuse(_WORKERS, f"{num_workers} workers' states")
        for index, holder in enumerate(holders):
            holder.count("worker_id", index, index)
        step, pending = snapshot.count(_STEP), top.count(_PENDING)
        last, seed = snapshot.count(_LAST, most=num_workers - 1), core.typed(_BASE_SEED, int)
    else:
        core, holders, num_workers = top, [top], 0
        step, pending, last, seed = top.count(_YIELDED), 0, 0, None
    core.any(_SHARED_SEED)
    iterable = holders[0].any(_FETCHER) is not None
    return LoaderState(
        num_workers=num_workers,
        iterable=iterable,
        finished=top.typed(_FINISHED, bool),
        snapshot_step=step,
        steps_since_snapshot=pending,
        sampler=sampler_codec.read(core),
        workers=tuple(_read_worker(holder, iterable) for holder in holders),
        last_yielded=last,
        base_seed=seed,
        world_size=top.optional_count("num_ranks", 1),
        batch_size=top.optional_count(_BATCH_SIZE, 1),
        uneven=core.any(_LENGTH) is not None and core.count(_LENGTH, _UNEVEN) == _UNEVEN,
        facts=Facts.read(top),
        _source=source,
    )


def _read_worker(holder: Fields, iterable: bool) -> WorkerState:
    if not iterable:
        if holder.any(_FETCHER) is not None:
            holder.refuse(_FETCHER, "None, like worker 0's")
        return WorkerState(holder.any(_DATASET))
    fetcher = holder.child(_FETCHER)
    return WorkerState(holder.any(_DATASET), fetcher.any(_ITERATOR), fetcher.typed(_ENDED, bool))


def _write_worker(state: LoaderState, index: int, old: Mapping[str, Any]) -> StateDict:
    worker = state.workers[index]
    fetcher = {**(old.get(_FETCHER) or {}), _ITERATOR: worker.iterator_state, _ENDED: worker.ended}
    return {_FETCHER: fetcher if state.iterable else None, _DATASET: worker.dataset_state}


def _without(mapping: Mapping[str, Any], *keys: str) -> StateDict:
    return {key: value for key, value in mapping.items() if key not in keys}


def _write(state: LoaderState) -> StateDict:
    """Lay the record over its source, so that unknown keys stay, also in a change of layout."""
    top = dict(state._source)
    snapshot = top.get(_SNAPSHOT, {})
    old_core = snapshot.get(_MAIN, top)
    old_workers = snapshot.get(_WORKERS, {})
    length = old_core[_LENGTH]
    core = {
        **sampler_codec.write(state.sampler),
        _LENGTH: _UNEVEN if state.uneven else None if length == _UNEVEN else length,
        _SHARED_SEED: old_core[_SHARED_SEED],
    }
    if state.num_workers:
        workers = {}
        for index in range(state.num_workers):
            old = old_workers.get(f"worker_{index}", {})
            new = _write_worker(state, index, old)
            workers[f"worker_{index}"] = {**old, "worker_id": index, **new}
        main = {_NUM_WORKERS: state.num_workers, **core, _BASE_SEED: state.base_seed}
        top = top if snapshot else _without(top, *_CORE, _YIELDED, _DATASET, _FETCHER)
        top[_SNAPSHOT] = {
            **snapshot,
            _STEP: state.snapshot_step,
            _LAST: state.last_yielded,
            _MAIN: {**snapshot.get(_MAIN, {}), **main},
            _WORKERS: workers,
        }
        top[_PENDING] = state.steps_since_snapshot
    else:
        if snapshot:
            inner = {**snapshot, **old_core}
            known = (_STEP, _LAST, _MAIN, _WORKERS, _NUM_WORKERS, _BASE_SEED)
            top = {**_without(inner, *known), **_without(top, _SNAPSHOT, _PENDING)}
        top |= {**core, _YIELDED: state.snapshot_step, **_write_worker(state, 0, top)}
    top[_FINISHED] = state.finished

    # BioNeMo writes these two into the state, and compares them when it loads.
    if "num_workers" in top and state.num_workers != len(old_workers):
        top["num_workers"] = state.num_workers
    if top.get("num_ranks") is not None:
        top["num_ranks"] = state.world_size
    if state.facts is not facts_codec.NONE and state.facts != Facts.read(Fields(top, None)):
        top[facts_codec.KEY] = {**top.get(facts_codec.KEY, {}), **state.facts.to_dict()}
    if state.batch_size is not None:
        top[_BATCH_SIZE] = state.batch_size
    elif top.get(_BATCH_SIZE) is not None:
        del top[_BATCH_SIZE]
    return top
