"""Replay old and new states through real samplers, and count what becomes of each sample.

Nothing here uses the arithmetic of `reshard`: the new states are loaded, unmended, into stock
loaders. Which order the samplers draw changes no count, so distributed ones run unshuffled,
and each lists only its own rank's share.
"""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal, cast

import numpy as np
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler, StatefulDistributedSampler

from torchkeel.state._errors import StateError, out_of_memory, spelt_call
from torchkeel.state._map_style.position import is_unbatched, rank_position
from torchkeel.state._map_style.repair import mend
from torchkeel.state._map_style.sampler import ElasticSampler
from torchkeel.state._reshard import checked_order
from torchkeel.state._schema.facts import DISTRIBUTED
from torchkeel.state._schema.job import Job, Saved, read_job
from torchkeel.state._schema.loader import LoaderState, WorkerState
from torchkeel.state._values import checked, optional

MAX_SIZE = 10**8


@dataclass(frozen=True, slots=True)
class Verification:
    """The epoch as the old job began it and the new one would end it."""

    consumed: int
    remaining: int
    lost: int
    """Never delivered, though no `drop_last` explains it."""
    repeated: int
    """Delivered again, though no padding explains it."""
    padded: int
    """Repeats with which the sampler evens out the ranks."""
    dropped: int
    """Left out by the sampler's or the loader's `drop_last`."""
    steps: tuple[int, ...]
    """What each new rank has left. Unless they are equal, DDP hangs."""
    assumed: str | None = None
    """Set if the counts rest on an order that the states do not show. It gives the remedy."""

    @property
    def ok(self) -> bool:
        """Nothing is lost, repeated or assumed, and all ranks end together."""
        return not (self.lost or self.repeated or self.assumed) and len(set(self.steps)) == 1


class _Strided(data.DistributedSampler[int]):
    """The stock sampler lists the whole dataset on each rank, which costs samples times ranks."""

    def __iter__(self) -> Iterator[int]:
        size = len(cast(Sized, self.dataset))
        return (index % size for index in range(self.rank, self.total_size, self.num_replicas))


class _StatefulStrided(StatefulDistributedSampler, _Strided):
    pass


def verify(
    old: Saved,
    new: Saved,
    *,
    dataset_size: int,
    batch_size: int,
    old_batch_size: int | None = None,
    world_size: int | None = None,
    old_world_size: int | None = None,
    sampler_drop_last: bool = False,
    drop_last: bool = False,
    sampler: Literal["distributed"] | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Verification:
    """Count the samples that would be lost or repeated if the job that saved `old` loaded `new`.

    Both are replayed through real samplers, so this works for map-style datasets only. `batch_size`
    and `drop_last` are the new loader's. `world_size` says how many ranks load a single new state.
    `sampler` is as in `reshard`; if neither it nor the states tell the order, the result is not
    `ok`. `progress` is called with the number of ranks done and their total.

    Examples:
        A single rank that loads rank 0's state as it is would repeat two samples.

        >>> from torchdata.stateful_dataloader import StatefulDataLoader
        >>> def make_loader(rank, world_size):
        ...     sampler = torch.utils.data.DistributedSampler(range(8), world_size, rank, False)
        ...     return StatefulDataLoader(range(8), 2, sampler=sampler)
        >>> old = [make_loader(rank, 2) for rank in range(2)]
        >>> [next(iter(loader)) for loader in old]
        [tensor([0, 2]), tensor([1, 3])]
        >>> states = [loader.state_dict() for loader in old]
        >>> facts = {"dataset_size": 8, "batch_size": 2, "sampler": "distributed"}
        >>> state.verify(states, states[:1], **facts).repeated
        2
        >>> moved = state.reshard(states, world_size=1, sampler="distributed")
        >>> state.verify(states, moved, **facts).ok
        True
    """
    size = checked("dataset_size", dataset_size, most=MAX_SIZE)
    batch_size = checked("batch_size", batch_size)
    before = read_job(old, old_world_size, old_batch_size)
    call = spelt_call(
        *("verify", "old", "new"),
        dataset_size=size,
        batch_size=batch_size,
        old_batch_size=old_batch_size,
        world_size=world_size,
        old_world_size=old_world_size,
        sampler_drop_last=sampler_drop_last,
        drop_last=drop_last,
        sampler=sampler,
    )
    before.require_count(call)
    after = _read_new(new, optional("world_size", world_size))
    _check_supported(before, after, size)
    sampler_drop_last = sampler_drop_last or any(j.first.facts.drop_last for j in (before, after))
    try:
        found = _count(before, after, size, batch_size, sampler_drop_last, drop_last, progress)
    except MemoryError:
        raise out_of_memory(f"replay {size} samples") from None
    shown = before.shows_order or after.first.facts.order or before.first.sampler.kind == "shuffle"
    if checked_order(sampler) or shown:
        return found
    return replace(
        found,
        assumed="the states do not show their order, so these counts hold only for "
        f"DistributedSampler's. If that is the job's, say so: {call(sampler=DISTRIBUTED)}",
    )


def _count(
    before: Job,
    after: Job,
    size: int,
    batch_size: int,
    sampler_drop_last: bool,
    drop_last: bool,
    progress: Callable[[int, int], object] | None,
) -> Verification:
    ranks = before.world_size + after.world_size
    seen = np.zeros(size, np.int32)
    excused = np.zeros(size, bool)
    consumed = remaining = padded = 0
    steps = []

    old_states = [mend(*pair)[0] for pair in zip(before.states, before.places, strict=True)]
    ended = True
    for rank in range(before.world_size):
        state = old_states[rank % len(old_states)]
        if not before.first.finished:
            indices, pads, whole = _delivered(before, state, rank, size, sampler_drop_last)
            np.add.at(seen, indices, 1)
            consumed, padded, ended = consumed + len(indices), padded + pads, ended and whole
        if progress:
            progress(rank + 1, ranks)
    if sampler_drop_last and ended and not before.first.finished:
        excused[min(consumed, size) :] = True

    for rank in range(after.world_size):
        state = after.states[rank % len(after.states)]
        batches = list(_replay(state, rank, after.world_size, size, batch_size, sampler_drop_last))
        tail_is_gone = drop_last and bool(batches) and len(batches[-1]) < batch_size
        if tail_is_gone:
            excused[batches.pop()] = True
        indices = np.fromiter((index for batch in batches for index in batch), np.int64)
        np.add.at(seen, indices, 1)
        # An ElasticSampler pads or cuts what remains; the others, the whole epoch.
        elastic = None if state.finished else state.sampler.elastic
        span = size - (elastic.position if elastic else 0)
        if len(indices) and not (sampler_drop_last or tail_is_gone):
            padded += rank + (-(-span // after.world_size) - 1) * after.world_size >= span
        if sampler_drop_last:
            excused[size - span % after.world_size :] = True
        remaining += len(indices)
        steps.append(len(batches))
        if progress:
            progress(before.world_size + rank + 1, ranks)

    missing = seen == 0
    extra = int(seen.sum()) - int((~missing).sum())
    return Verification(
        consumed=consumed,
        remaining=remaining,
        lost=int((missing & ~excused).sum()),
        repeated=max(extra - padded, 0),
        padded=min(padded, extra),
        dropped=int((missing & excused).sum()),
        steps=tuple(steps),
    )


def _read_new(new: Saved, world_size: int | None) -> Job:
    job = read_job(new)
    if len(job.states) > 1 and world_size not in (None, len(job.states)):
        raise StateError(
            f"`world_size` is {world_size}, but there are {len(job.states)} new states"
        )
    if job.unconfirmed and world_size is None:
        world_size = len(job.states)  # No more ranks than these can load them.
    if not (world_size or job.known_world_size):
        raise StateError("one new state does not tell how many ranks load it", "pass `world_size`")
    return replace(job, known_world_size=world_size or job.known_world_size)


def _check_supported(before: Job, after: Job, size: int) -> None:
    for job in (before, after):
        kind = job.first.sampler.kind
        if job.first.iterable or kind == "custom":
            what = "an iterable dataset" if job.first.iterable else "a custom sampler"
            raise StateError(
                f"replaying {what} needs its code", "count the samples in a run", job.places[0]
            )
        if kind == "shuffle" and job.world_size > 1:
            raise StateError("with shuffle=True the ranks share no order", "verify one at a time")
        if job.first.facts.size not in (None, size):
            raise StateError(
                f"`dataset_size` is {size}, but the state records {job.first.facts.size}",
                "pass that",
                job.places[0],
            )


def _sampler(state: LoaderState, rank: int, world: int, size: int, drop_last: bool) -> Any:
    samples: Any = range(size)
    kind = state.sampler.kind
    if kind == "shuffle":
        return RandomSampler(samples)
    cls: Any = {"elastic": ElasticSampler, "distributed": _StatefulStrided}.get(kind, _Strided)
    return cls(samples, num_replicas=world, rank=rank, shuffle=False, drop_last=drop_last)


def _delivered(
    job: Job, state: LoaderState, rank: int, size: int, drop_last: bool
) -> tuple[Any, int, bool]:
    """An old rank's indices, how many of them were padding, and whether that was all of them."""
    least, count = rank_position(job, state)
    world = job.world_size
    if elastic := state.sampler.elastic:
        stop = min(size, elastic.position + (count - state.sampler.count) * world)
        return np.arange(rank, stop, world), 0, size - stop < world
    sampler = _sampler(state, rank, world, size, drop_last)
    if least > len(sampler):
        raise StateError(
            f"the rank has read at least {least} samples, but its sampler has {len(sampler)}",
            "check `dataset_size`, `old_batch_size` and `old_world_size`",
            job.places[rank % len(job.places)],
        )
    if state.sampler.kind == "shuffle":
        _set_generator(sampler, state)
    indices = np.fromiter(islice(sampler, count), np.int64)
    pads = int(rank + (len(indices) - 1) * world >= size) if len(indices) else 0
    return indices, pads, len(indices) == len(sampler)


def _set_generator(sampler: Any, state: LoaderState) -> None:
    try:
        sampler.generator.set_state(state.sampler.generator)
    except (RuntimeError, TypeError) as error:
        raise StateError(f"the generator is damaged: {error}", "save the state again") from None


def _replay(
    state: LoaderState, rank: int, world: int, size: int, batch_size: int, drop_last: bool
) -> Iterator[list[int]]:
    """The batches that a stock loader yields from this state. Workers only fetch, so none run."""
    sampler = _sampler(state, rank, world, size, drop_last)
    saved = state.sampler
    if saved.elastic:
        saved = saved._with_elastic(replace(saved.elastic, shuffle=False, seed=0, order="torch"))
    elif saved.kind == "shuffle":
        _set_generator(sampler, state)
    options: dict[str, Any] = {"sampler": sampler, "batch_size": batch_size}
    if is_unbatched(state):
        options["batch_size"] = None
    elif saved.samples_yielded is None:
        options = {"batch_sampler": data.BatchSampler(sampler, batch_size, drop_last=False)}
    samples: Any = range(size)
    loader: Any = StatefulDataLoader(samples, collate_fn=lambda batch: batch, **options)
    pending = 0
    if not (state.finished and state.num_workers):
        alone = replace(state, sampler=saved, num_workers=0, workers=(WorkerState(),))
        loader.load_state_dict(alone.to_dict())
        pending = state.steps_since_snapshot
    try:
        batches = iter(loader)
    except StopIteration:
        raise StateError(
            f"new rank {rank} starts past its {len(sampler)} samples, and torchdata would crash",
            "reshard with `dataset_size`",
        ) from None
    for batch in islice(batches, pending, None):
        yield batch if isinstance(batch, list) else [batch]
