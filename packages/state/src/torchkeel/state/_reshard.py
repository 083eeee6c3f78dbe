"""Offline: the states of an old job become those of a new one."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from torchkeel.state._errors import RepeatWarning, StateError, spelt_call
from torchkeel.state._map_style import plan as map_style
from torchkeel.state._schema.facts import DISTRIBUTED, Facts
from torchkeel.state._schema.job import Job, Loaded, Plan, Saved, Shape, read_job
from torchkeel.state._schema.sampler import ONE_ORDER
from torchkeel.state._streams import plan as streams
from torchkeel.state._values import MAX_RANKS, MAX_WORKERS, brief, optional

_ORDER_ADVICE = (
    "`sampler` confirms that rank r of W reads samples r, r + W, ... of one shared order. That is "
    "untrue of Lightning with shuffle=True, of Accelerate after its first epoch, of torch's "
    "RandomSampler, of grouping by length, and of a sampler that gives each rank a block. Inside "
    "Trainer, Lightning or Accelerate, use attach(trainer) instead"
)


def reshard(
    states: Saved,
    *,
    world_size: int | None = None,
    num_workers: int | None = None,
    batch_size: int | None = None,
    dataset_size: int | None = None,
    old_batch_size: int | None = None,
    old_world_size: int | None = None,
    sampler_drop_last: bool | None = None,
    allow_repeats: bool = False,
    drop_worker_states: bool = False,
    sampler: Literal["distributed"] | None = None,
    epoch: int | None = None,
) -> list[dict[str, Any]]:
    """Turn the states of the old ranks into one state for each new rank, without a loader.

    The result loads into stock torchdata, if the new job has the same kind of sampler, seed and
    epoch. No sample is lost or repeated, and all ranks end the epoch at the same step. Where that
    cannot be promised, `StateError` names the argument that is missing. A size that is None stays
    as it was. The result records what you said here, so no later call asks for it again.

    Args:
        states: The old ranks' states, in order.
        world_size: The new number of data-parallel ranks.
        num_workers: The new number of workers per rank.
        batch_size: The new batch size per rank.
        dataset_size: Needed where `world_size` does not divide the consumed samples, and once
            the epoch's last batch has been delivered.
        old_batch_size: Needed where the state counts batches.
        old_world_size: Needed where the checkpoint does not record it. If you built the list
            yourself, its length is taken.
        sampler_drop_last: The distributed sampler's `drop_last`, where the result depends on it.
        allow_repeats: Step back a little instead of refusing, with a `RepeatWarning`.
        drop_worker_states: Discard what a map-style dataset saved in each worker.
        sampler: Confirms that all ranks share one shuffled order, as with `DistributedSampler`.
            Needed to change the ranks, unless the states record their order.
        epoch: The epoch of the states, for the record. After 0.11, torchdata needs it to load
            a `StatefulDistributedSampler`.

    Examples:
        >>> from torchdata.stateful_dataloader import StatefulDataLoader
        >>> def make_loader(rank, world_size):
        ...     sampler = torch.utils.data.DistributedSampler(range(8), world_size, rank, False)
        ...     return StatefulDataLoader(range(8), 2, sampler=sampler)
        >>> old = [make_loader(rank, 2) for rank in range(2)]
        >>> [next(iter(loader)) for loader in old]
        [tensor([0, 2]), tensor([1, 3])]
        >>> states = [loader.state_dict() for loader in old]
        >>> [moved] = state.reshard(states, world_size=1, sampler="distributed")
        >>> (new := make_loader(0, 1)).load_state_dict(moved)
        >>> list(new)
        [tensor([4, 5]), tensor([6, 7])]
    """
    if isinstance(states, dict):
        raise StateError(
            "expected a list with the state of each rank, found one state",
            "pass those of all ranks, or [state] with `old_world_size`",
        )
    if sampler_drop_last not in (None, True, False):
        raise StateError(f"`sampler_drop_last` should be a bool, found {brief(sampler_drop_last)}")
    shape = Shape(
        world_size=optional("world_size", world_size, most=MAX_RANKS),
        num_workers=optional("num_workers", num_workers, 0, MAX_WORKERS),
        batch_size=optional("batch_size", batch_size),
        dataset_size=optional("dataset_size", dataset_size),
        sampler_drop_last=sampler_drop_last,
        allow_repeats=allow_repeats,
        drop_worker_states=drop_worker_states,
    )
    call = spelt_call(
        "reshard",
        "states",
        **{name: getattr(shape, name) for name in shape.__slots__},
        old_batch_size=old_batch_size,
        old_world_size=old_world_size,
        sampler=sampler,
        epoch=epoch,
    )
    job = read_job(states, old_world_size, old_batch_size)
    told = Facts(
        size=shape.dataset_size,
        epoch=optional("epoch", epoch, 0),
        drop_last=sampler_drop_last,
        order=checked_order(sampler),
    )
    job = _with_facts(job, told)
    if job.unconfirmed and world_size not in (None, len(job.states)) and _order_is_open(job):
        job.require_count(partial(call, sampler=DISTRIBUTED), _ORDER_ADVICE)
    job.require_count(call)
    if _order_is_open(job) and shape.changes_world(job):
        raise StateError(
            "the states do not show in which order the ranks read",
            f"to change the ranks, say it: {call(sampler=DISTRIBUTED)}. {_ORDER_ADVICE}",
            job.places[0],
        )
    facts = job.first.facts
    plan = _plan(job, replace(shape, dataset_size=facts.size, sampler_drop_last=facts.drop_last))
    world = shape.world_size or job.known_world_size
    facts = replace(facts, world_size=world)
    # A state that stays finished still describes the epoch that it ended.
    advanced = (
        facts if plan.epoch is None or job.first.iterable else replace(facts, epoch=plan.epoch)
    )
    result = []
    for state in map(plan.state_for, range(world or 1)):
        own = facts if state.finished else advanced
        moved = state.sampler._with_epoch(own.epoch)
        result.append(replace(state, sampler=moved, world_size=world, facts=own).to_dict())
    warn_of_repeats(plan)
    # One state for an unknown number of ranks must not pass for a list of one rank.
    return (
        result
        if world
        else Loaded(result, job.places, shared=True, whole_batches=job.whole_batches)
    )


def checked_order(sampler: object) -> str | None:
    if sampler is None:
        return None
    if not isinstance(sampler, str) or sampler != DISTRIBUTED:
        raise StateError(f'`sampler` should be "distributed", found {brief(sampler)}')
    return DISTRIBUTED


def _order_is_open(job: Job) -> bool:
    """A subclass of a stock sampler saves the same state, whatever order it draws."""
    return not job.first.iterable and job.first.sampler.kind in ONE_ORDER and not job.shows_order


def _with_facts(job: Job, told: Facts) -> Job:
    """Add what the caller says to what the states record. The two must agree."""
    facts = replace(job.first.facts, epoch=job.first.epoch)
    options = {"size": "dataset_size", "epoch": "epoch", "drop_last": "sampler_drop_last"}
    for name, option in (options | {"order": "sampler"}).items():
        said, recorded = getattr(told, name), getattr(facts, name)
        if said is None:
            continue
        if recorded not in (None, said):
            raise StateError(
                f"`{option}` is {said}, but the state records {recorded}",
                "leave it out",
                job.places[0],
            )
        facts = replace(facts, **{name: said})
    # The ranks' records are alike, and only the first is looked at.
    return replace(job, states=(replace(job.first, facts=facts), *job.states[1:]))


def _plan(job: Job, shape: Shape) -> Plan:
    if not job.first.iterable:
        return map_style.plan(map_style.in_step(job), shape)
    return (streams.plan if streams.is_elastic(job.first) else streams.keep)(job, shape)


def warn_of_repeats(plan: Plan) -> None:
    if plan.repeated:
        warnings.warn(f"{plan.repeated} {plan.unit} will be repeated", RepeatWarning, stacklevel=3)
