"""Offline: the states of an old job become those of a new one."""

import warnings
from dataclasses import replace
from typing import Any

from torchkeel.state._errors import RepeatWarning, StateError
from torchkeel.state._indexed import plan as indexed
from torchkeel.state._model.job import Job, Plan, Saved, Shape, read_job
from torchkeel.state._streams import plan as streams
from torchkeel.state._values import MAX_RANKS, MAX_WORKERS, brief, optional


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
) -> list[dict[str, Any]]:
    """Deal the unread samples to new ranks: one state per old rank in, one per new rank out.

    None keeps the old value. The result loads into stock torchdata, with the same kind of
    sampler, seed and epoch as before. No sample is lost or repeated, and all ranks end the epoch
    at the same step; otherwise `StateError` says which argument would settle it.

    Args:
        states: The old ranks' states, in order.
        world_size: The new number of data-parallel ranks.
        num_workers: The new number of workers per rank.
        batch_size: The new batch size per rank.
        dataset_size: Needed where `world_size` does not divide the consumed samples, and once
            the epoch's last batch has been delivered.
        old_batch_size: Needed where the state counts batches.
        old_world_size: Checks the number of states, or says how many ranks one state stands for.
        sampler_drop_last: The distributed sampler's `drop_last`, where the result depends on it.
        allow_repeats: Step back a little instead of refusing, with a `RepeatWarning`.
        drop_worker_states: Discard what a map-style dataset saved in each worker.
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
    job = read_job(states, old_world_size, old_batch_size)
    plan = _plan(job, shape)
    world = shape.world_size or job.known_world_size
    result = [
        replace(plan.state_for(rank), world_size=world).to_dict() for rank in range(world or 1)
    ]
    warn_of_repeats(plan)
    return result


def _plan(job: Job, shape: Shape) -> Plan:
    if not job.first.iterable:
        return indexed.plan(indexed.in_step(job), shape)
    return (streams.plan if streams.is_elastic(job.first) else streams.keep)(job, shape)


def warn_of_repeats(plan: Plan) -> None:
    if plan.repeated:
        warnings.warn(f"{plan.repeated} {plan.unit} will be repeated", RepeatWarning, stacklevel=3)
