"""In the training script: restore a loader from the states of a job of any shape."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal

from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from torchkeel.state._errors import StateError, spelt_call
from torchkeel.state._live import Live, look_at, reads_everything
from torchkeel.state._map_style import plan as map_style
from torchkeel.state._map_style.sampler import position_of, require_same_order
from torchkeel.state._reshard import warn_of_repeats
from torchkeel.state._restore import is_at_end, require_recorded_order, restore
from torchkeel.state._schema.job import Job, Plan, Saved, Shape, read_job
from torchkeel.state._schema.sampler import NAMES, ONE_ORDER, SamplerState
from torchkeel.state._streams import plan as streams
from torchkeel.state._streams import trials
from torchkeel.state._streams.dataset import ElasticStream
from torchkeel.state._streams.rng import Rng
from torchkeel.state._values import brief, same


@dataclass(frozen=True, slots=True)
class Resumed:
    """What `resume` found."""

    epoch: int | None
    """The epoch to go on with, or None if the state does not record it."""
    samples_consumed: int | None
    """By all old ranks in that epoch. None where a state does not show it."""
    repeated: int
    """Above 0 only with `allow_repeats`. It counts batches where their size is not known."""
    old_world_size: int


def resume(
    loader: StatefulDataLoader[Any],
    saved: Saved | Mapping[str, Any],
    *,
    old_batch_size: int | None = None,
    old_world_size: int | None = None,
    allow_repeats: bool = False,
    drop_worker_states: bool = False,
    sampler: Literal["repeatable", "distributed"] | None = None,
) -> Resumed:
    """Restore a loader from the states of all old ranks, in place of `loader.load_state_dict`.

    The number of ranks, the workers and the batch size may differ from the old job's. They are read
    from the loader, and no collective runs. If this raises, the loader is unchanged. An iterator
    that you took from the loader earlier continues from the restored position.

    A stock sampler's state records neither the epoch nor the seed, so keep the seed and call
    `set_epoch` as before. A sampler whose order is neither known nor saved is refused in mid-epoch.
    Pass `sampler="repeatable"` to promise that it draws the same order again. The other arguments
    are those of `reshard`.

    Examples:
        Two ranks read one batch each, and a single rank reads the rest.

        >>> from torchdata.stateful_dataloader import StatefulDataLoader
        >>> def make_loader(rank, world_size):
        ...     sampler = state.ElasticSampler(
        ...         range(8), num_replicas=world_size, rank=rank, shuffle=False)
        ...     return StatefulDataLoader(range(8), 2, sampler=sampler)
        >>> old = [make_loader(rank, 2) for rank in range(2)]
        >>> [next(iter(loader)) for loader in old]
        [tensor([0, 2]), tensor([1, 3])]
        >>> state.resume(new := make_loader(0, 1), [loader.state_dict() for loader in old])
        Resumed(epoch=0, samples_consumed=4, repeated=0, old_world_size=2)
        >>> list(new)
        [tensor([4, 5]), tensor([6, 7])]
    """
    if sampler not in (None, "repeatable", "distributed"):
        raise StateError(f'`sampler` should be "repeatable", found {brief(sampler)}')
    live = look_at(loader)
    job = read_job(saved, old_world_size, old_batch_size)
    call = spelt_call(
        *("resume", "loader", "saved"),
        old_batch_size=old_batch_size,
        old_world_size=old_world_size,
        allow_repeats=allow_repeats,
        drop_worker_states=drop_worker_states,
        sampler=sampler,
    )
    job.require_count(call)
    _check_loader(job, loader)
    shape = Shape(
        world_size=live.world_size,
        num_workers=loader.num_workers,
        batch_size=live.batch_size,
        dataset_size=live.size,
        drop_last=live.drop_last,
        counts_samples=live.counts_samples,
        allow_repeats=allow_repeats,
        drop_worker_states=drop_worker_states,
    )
    if isinstance(loader.dataset, ElasticStream):
        plan = streams.plan(job, shape, loader.dataset.seed, loader.dataset.balance)
        old_ranks = len(job.states)
    else:
        job = _with_ranks_checked(job, live)
        old_ranks = job.world_size
        if job.first.iterable:
            plan = streams.keep(job, shape)
            if job.first.batches_yielded and not job.first.finished and sampler is None:
                _require_exact_stream(job, loader, call)
        else:
            require_recorded_order(job.first, live)
            if job.first.batches_yielded and not job.first.finished:
                own = job.states[min(live.rank or 0, len(job.states) - 1)]
                _require_repeatable_order(own.sampler, live, call, told=sampler is not None)
            plan = _plan_map_style(map_style.in_step(job, live.shares_generator), shape, live)

    state = plan.state_for(live.rank or 0)
    warn_of_repeats(plan)
    restore(loader, live, state, plan.epoch, is_at_end(live, plan.consumed))
    return Resumed(plan.epoch, plan.consumed, plan.repeated, old_ranks)


def _check_loader(job: Job, loader: StatefulDataLoader[Any]) -> None:
    iterable = isinstance(loader.dataset, IterableDataset)
    if iterable != job.first.iterable:
        kinds = {False: "a map-style", True: "an iterable"}
        raise StateError(
            f"the state is of {kinds[not iterable]} dataset, but the loader has {kinds[iterable]}",
            "pass the state of this loader; `key` picks one in load()",
            job.places[0],
        )
    if streams.is_elastic(job.first) and not isinstance(loader.dataset, ElasticStream):
        raise StateError("an ElasticStream saved this state", "wrap the dataset in one again")


def _require_exact_stream(job: Job, loader: Any, call: Callable[..., str]) -> None:
    has_state = any(worker.has_state for worker in job.first.workers)
    if not trials.stock_resumes_exactly(loader, has_state):
        raise StateError(
            "the dataset does not give the same rows again from its state, which may leave out a "
            "buffer or a seed",
            "wrap it in ElasticStream and pass these same states. If only the rows' content is "
            f"random, say so: {call(sampler='repeatable')}",
        )


def _with_ranks_checked(job: Job, live: Live) -> Job:
    """Refuse a change of ranks that the sampler cannot follow, or that cannot be seen."""
    # A bare dict without a sampler's state may be one rank's share of a DistributedSampler.
    whole = job.shared or job.first.sampler.kind == "shuffle"
    if job.known_world_size is None and whole and reads_everything(live):
        return replace(job, known_world_size=1)
    if live.resizable or job.world_size == (live.world_size or 1):
        return job
    name = type(live.sampler).__name__
    if job.first.iterable:
        problem = "a plain iterable dataset shows neither its rank nor their number"
        remedy = "wrap it in ElasticStream, or if the ranks are unchanged, pass [this rank's state]"
    elif live.world_size is None:
        problem = f"the loader's {name} has no rank"
        remedy = "use DistributedSampler, or if each rank has data of its own, pass [its state]"
    else:
        problem = f"{name} may use another order on {live.world_size} ranks"
        remedy = "keep the number of ranks, or use DistributedSampler or ElasticSampler"
    raise StateError(f"the states are of {job.world_size} ranks, but {problem}", remedy)


def _plan_map_style(job: Job, shape: Shape, live: Live) -> Plan:
    saved = job.first.sampler
    if job.batch_size is None and not live.batched and saved.samples_yielded is None:
        job = replace(job, batch_size=1)
    if not (live.resizable and saved.kind in ONE_ORDER):
        return _plan_own_rank(job, shape, live)
    if saved.elastic:
        require_same_order(saved.elastic, live.sampler)

    def convert(sampler: SamplerState) -> SamplerState:
        if live.kind == "elastic":
            return sampler._with_elastic(position_of(live.sampler, epoch=sampler.epoch))
        return sampler._as_kind(live.kind or "plain")

    shape = replace(shape, sampler_drop_last=bool(getattr(live.sampler, "drop_last", False)))
    alike = live.kind == saved.kind and live.counts_samples == (saved.samples_yielded is not None)
    return map_style.plan(job, shape, None if alike else convert)


def _require_repeatable_order(
    saved: SamplerState, live: Live, call: Callable[..., str], told: bool
) -> None:
    """In mid-epoch, the loader must draw the order in which the saved position was counted."""
    problem = f"the order of the loader's {type(live.sampler).__name__} was not saved"
    remedy = (
        "use shuffle=True with `batch_size`, a DistributedSampler or an ElasticSampler from the "
        "next epoch on, or attach(trainer) inside a trainer"
    )
    if live.unrepeatable:
        raise StateError(f"{problem} and cannot be drawn again", remedy)
    if not (told or live.known_order or live.kind == "shuffle" or _saves_order(saved, live)):
        raise StateError(
            f"{problem}, and is not one that we know",
            f"if it will draw the same order as before, say so: {call(sampler='repeatable')}. "
            f"Otherwise {remedy}",
        )
    adopting = live.kind == "elastic" and not saved.elastic
    if adopting and live.sampler.shuffle and live.sampler.order != "torch":
        raise StateError(
            "a stock sampler's position means other samples in the indexed order",
            'finish this epoch with order="torch"',
        )


def _saves_order(saved: SamplerState, live: Live) -> bool:
    """Whether the sampler has a state, and goes on from it alike under any global generators."""
    if saved.kind == "plain" or live.kind is not None:
        return False
    beginnings = []
    for trial in range(2):
        sampler, outer = copy.copy(live.sampler), Rng.seeded(trial).swap_in()
        try:
            if saved.state is not None:
                sampler.load_state_dict(copy.deepcopy(saved.state))
            indices = iter(sampler)
            if saved.iterator_state is not None:
                indices.load_state_dict(copy.deepcopy(saved.iterator_state))
            beginnings.append(list(islice(indices, 64)))
        except (AttributeError, KeyError):  # The state is another sampler's.
            return False
        finally:
            outer.swap_in()
    return same(*beginnings)


def _plan_own_rank(job: Job, shape: Shape, live: Live) -> Plan:
    """The ranks share no known order, so each goes on from its own state, with the same sampler."""
    kind = job.first.sampler.kind
    if live.kind is not None and live.kind != kind:
        raise StateError(
            f"the state is of {NAMES[kind]}, but the loader has {NAMES[live.kind]}",
            "build the loader as the old job did",
            job.places[0],
        )
    own = job.only(min(live.rank or 0, len(job.states) - 1))
    if live.batch_size is None and kind != "plain":
        # A custom batch sampler's counters are its own, however much they look like others.
        custom = replace(own.first, sampler=replace(own.first.sampler, kind="custom"))
        own = replace(own, states=(custom,))
    plan = map_style.plan(own, replace(shape, world_size=None))
    total = plan.consumed and plan.consumed * job.world_size
    return replace(plan, state_for=lambda _: plan.state_for(0), consumed=total)
