"""Turn the old ranks' map-style states into new ones.

A state goes one of four ways: a custom sampler's is put back as it was, a finished one becomes the
start of the next epoch, one from between two snapshots is left for torchdata to catch up if the
batches stay the same, and any other is moved to the offset that `position` works out.
"""

from collections.abc import Callable
from dataclasses import replace

from torchkeel.state._errors import StateError
from torchkeel.state._map_style import position
from torchkeel.state._map_style.repair import mend
from torchkeel.state._map_style.workers import deal_workers
from torchkeel.state._schema.job import Job, Plan, Shape
from torchkeel.state._schema.loader import LoaderState, counts_batches, with_workers
from torchkeel.state._schema.sampler import NAMES, ONE_ORDER, ElasticPosition, SamplerState

Convert = Callable[[SamplerState], SamplerState]


def _unconverted(sampler: SamplerState) -> SamplerState:
    return sampler


def in_step(job: Job, shares_generator: bool | None = None) -> Job:
    """The job with its states mended, if all were saved at one step."""
    job.require_same("the ranks were saved at different steps", _describe_step)
    pairs = zip(job.states, job.places, strict=True)
    return replace(job, states=tuple(mend(*pair, shares_generator)[0] for pair in pairs))


def _describe_step(state: LoaderState) -> str:
    return "finished" if state.finished else f"step {state.batches_yielded}"


def plan(job: Job, shape: Shape, convert: Convert | None = None) -> Plan:
    """Plan for a job that is `in_step`. `convert` is for a loader that saves another kind."""
    kind = job.first.sampler.kind
    if kind not in ONE_ORDER and shape.changes_world(job):
        raise StateError(
            f"with {NAMES[kind]} the ranks share no known order, so their number cannot change",
            "keep it for this run, and use DistributedSampler or ElasticSampler from now on",
            job.places[0],
        )
    if kind not in ONE_ORDER and len(job.states) > 1:
        return _rank_by_rank(job, shape)

    replays = convert is None and _can_replay(job, shape)
    workers = deal_workers(job, shape, replays)
    if kind == "custom":
        moved = _keep_custom(job, shape, replays)
    elif job.first.finished:
        moved = _next_epoch(job, shape, convert or _unconverted)
    elif replays:
        # With the batch size, moving would work too: that checks the states and counts samples.
        counted = _move(job, shape, _unconverted) if job.batch_size else Plan(job.template, None)
        moved = replace(counted, state_for=job.template, epoch=job.first.epoch)
    else:
        moved = _move(job, shape, convert or _unconverted)

    def state_for(rank: int) -> LoaderState:
        state = moved.state_for(rank)
        if job.first.batch_size and counts_batches(state):  # Keep `for_dcp`'s record true.
            state = replace(state, batch_size=shape.batch_size or job.batch_size)
        return with_workers(state, shape.workers_for(state), workers(rank), rank)

    return replace(moved, state_for=state_for)


def _rank_by_rank(job: Job, shape: Shape) -> Plan:
    alone = replace(shape, world_size=None)
    plans = [plan(job.only(rank), alone) for rank in range(len(job.states))]
    counts = [each.consumed for each in plans if each.consumed is not None]
    return Plan(
        lambda rank: plans[rank].state_for(0),
        consumed=sum(counts) if counts else None,
        repeated=sum(each.repeated for each in plans),
        unit=plans[0].unit,
    )


def _can_replay(job: Job, shape: Shape) -> bool:
    """Whether torchdata can catch up from the snapshot by itself, as it does on any workers."""
    return (
        all(state.steps_since_snapshot and shape.workers_for(state) for state in job.states)
        and not shape.changes_world(job)
        and not shape.changes_batch(job)
    )


def _counts_samples(job: Job, shape: Shape) -> bool:
    saved = job.first.sampler.samples_yielded is not None
    return saved if shape.counts_samples is None else shape.counts_samples


def _keep_custom(job: Job, shape: Shape, replays: bool) -> Plan:
    """A sampler that we do not know can only be put back where it was saved."""
    state = job.template(0)
    if state.sampler.samples_yielded is None and shape.changes_batch(job):
        raise StateError(
            "a custom batch sampler wrote this state, and its batch size may be part of it",
            "keep the batch size, and confirm that with `old_batch_size`",
            job.places[0],
        )
    pending = 0 if state.finished else state.steps_since_snapshot
    if pending and replays:
        return Plan(job.template, None)
    if pending and not shape.allow_repeats:
        raise StateError(
            f"a custom sampler cannot be moved over the {pending} batches since its snapshot",
            "keep workers and the batch size (confirm it with `old_batch_size`), "
            "or pass `allow_repeats` to go back to the snapshot",
            job.places[0],
        )
    count = 0 if state.finished else state.sampler.samples_yielded
    return Plan(lambda _: replace(state, steps_since_snapshot=0), count, pending, unit="batches")


def _next_epoch(job: Job, shape: Shape, convert: Convert) -> Plan:
    old = job.first.sampler
    # What this function wrote for an ElasticSampler, saved again, is in the next epoch already.
    advanced = old.elastic and not old.elastic.position and not job.first.batches_yielded
    epoch = job.first.epoch
    if epoch is not None and not advanced:
        epoch += 1
    counts_samples = _counts_samples(job, shape)

    def state_for(rank: int) -> LoaderState:
        state = replace(job.template(rank), steps_since_snapshot=0, uneven=False)
        sampler = convert(state.sampler)
        if sampler.kind == "shuffle":
            # It must stay finished, or its saved generator would deal the old order again.
            steps = state.snapshot_step if counts_samples else sampler.count
            sampler = sampler._at(sampler.count, steps, counts_samples)
            return replace(state, sampler=sampler, snapshot_step=steps)
        if sampler.elastic:
            world = shape.world_size or job.world_size
            start = replace(sampler.elastic, position=0, epoch=epoch, world_size=world)
            sampler = sampler._with_elastic(start)
        # Left finished, torchdata decides itself whether workers' states outlive the epoch.
        finished = state.num_workers > 0 and any(worker.has_state for worker in state.workers)
        sampler = sampler._at(0, 0, counts_samples)._with_epoch(epoch)
        return replace(state, sampler=sampler, snapshot_step=0, finished=finished)

    return Plan(state_for, 0, epoch=epoch)


def _move(job: Job, shape: Shape, convert: Convert) -> Plan:
    first = job.first
    _require_all_offsets(job, shape)
    old_world = job.known_world_size or 1
    world = shape.world_size or old_world
    shape = replace(shape, batch_size=_new_batch_size(job, shape))
    counts_samples = _counts_samples(job, shape)
    whole_batches = not counts_samples or job.whole_batches
    if whole_batches and shape.batch_size is None and first.sampler.samples_yielded is None:
        return _move_batches(job, shape, old_world, world)
    unit = 1
    if whole_batches and first.batches_yielded:
        unit = shape.batch_size or job.need_batch_size("this trainer counts only batches")

    total, least_length = position.consumed(job, old_world)
    if shape.dataset_size is None and world < old_world:
        _refuse_padded_end(job)
    if first.sampler.elastic:
        shape = _with_recorded_facts(shape, first.sampler.elastic, job.places[0])
    drops = position.possible_drop_lasts(job, old_world, shape, least_length)
    if convert(first.sampler).elastic:
        # It pads the remainder itself, so any position will do.
        size = shape.dataset_size or 0
        if total and position.rank_length(size - total, old_world, drops[0]) <= 0:
            total = size
        start = position.Start(-(-total // world), at_end=total == size)
    else:
        start = position.deal(total, old_world, world, unit, job.shared, shape, drops)
    steps = _steps(first.batches_yielded * old_world, world, start, shape.batch_size)

    def state_for(rank: int) -> LoaderState:
        state = job.template(rank)
        sampler = convert(state.sampler)
        if sampler.elastic:
            sampler = sampler._with_elastic(
                replace(sampler.elastic, position=total, world_size=world)
            )
        sampler = sampler._at(start.offset + (rank < start.extra), steps, counts_samples)
        uneven = bool(start.extra) or (state.uneven and old_world == 1)
        return replace(
            state, sampler=sampler, snapshot_step=steps, steps_since_snapshot=0, uneven=uneven
        )

    consumed = min(total, shape.dataset_size or total)
    return Plan(state_for, consumed, start.repeated, first.epoch)


def _require_all_offsets(job: Job, shape: Shape) -> None:
    several = shape.changes_world(job) or (job.known_world_size or 1) > 1
    if job.first.uneven and len(job.states) == 1 and several:
        raise StateError(
            "an earlier reshard started the ranks at different offsets, so one state is not enough",
            "pass the states of all ranks",
            job.places[0],
        )


def _refuse_padded_end(job: Job) -> None:
    """Fewer ranks pad less, so after a short, last batch they could start past their end."""
    sampler = job.first.sampler
    samples, batches = sampler.samples_yielded, sampler.batches_yielded
    # Our own output has counters that tell nothing about batches.
    if not (samples and batches) or sampler.elastic or job.first.facts.world_size:
        return
    size = job.batch_size or -(-samples // batches)
    if (batches - 1) * size < samples < batches * size:
        raise StateError(
            f"{samples} samples in {batches} batches look like the end of the epoch, where the "
            "sampler may have padded",
            "pass `dataset_size`",
            job.places[0],
        )


def _new_batch_size(job: Job, shape: Shape) -> int | None:
    """None if it stays, and is not known. Offline, a loader without batches stays so."""
    if not position.is_unbatched(job.first) or shape.counts_samples is not None:
        return shape.batch_size or job.batch_size
    if shape.batch_size not in (None, 1):
        raise StateError(
            "the state is of a loader with batch_size=None",
            "leave `batch_size` out, or call resume() with the new loader",
            job.places[0],
        )
    return 1


def _move_batches(job: Job, shape: Shape, old_world: int, world: int) -> Plan:
    """With the batch size unchanged, a count of batches can be dealt without knowing it."""
    steps, repeated = divmod(job.first.batches_yielded * old_world, world)
    if repeated and not shape.allow_repeats:
        raise StateError(
            f"{steps * world + repeated} consumed batches do not divide among {world} ranks",
            "pass `old_batch_size` and a `batch_size` at which they do, "
            f"or `allow_repeats` to repeat {repeated} of them",
            job.places[0],
        )

    def state_for(rank: int) -> LoaderState:
        state = job.template(rank)
        sampler = state.sampler._at(steps, steps, counts_samples=False)
        return replace(state, sampler=sampler, snapshot_step=steps, steps_since_snapshot=0)

    return Plan(state_for, None, repeated, job.first.epoch, "batches")


def _with_recorded_facts(shape: Shape, saved: ElasticPosition, place: str) -> Shape:
    if shape.dataset_size not in (None, saved.size):
        raise StateError(
            f"the dataset has {shape.dataset_size} samples, but had {saved.size} when saved",
            "resume on the same dataset, or start a new epoch without the state",
            place,
        )
    drop_last = saved.drop_last if shape.sampler_drop_last is None else shape.sampler_drop_last
    return replace(shape, dataset_size=saved.size, sampler_drop_last=drop_last)


def _steps(old_batches: int, world: int, start: position.Start, batch_size: int | None) -> int:
    """The step at which a run of the new shape would be, rounded so that none is cut off."""
    count, per_step = (start.offset, batch_size) if batch_size else (old_batches, world)
    return min(-(-count // per_step) if start.at_end else count // per_step, start.offset)
