"""How far the old ranks came, and where the new ones start.

Rank r of W reads positions r, r + W, ... of one order. Ranks in step have therefore consumed a
prefix of it, of some length G, and new rank r of W' starts at G // W' + (r < G % W').
"""

from dataclasses import dataclass

from torchkeel.state._errors import StateError
from torchkeel.state._schema.job import Job, Shape
from torchkeel.state._schema.loader import LoaderState


@dataclass(frozen=True, slots=True)
class Start:
    """The new ranks' offsets: `extra` of them start at `offset + 1`, the rest at `offset`."""

    offset: int
    extra: int = 0
    repeated: int = 0
    at_end: bool = False


def rank_length(size: int, world_size: int, drop_last: bool) -> int:
    return size // world_size if drop_last else -(-size // world_size)


def is_unbatched(state: LoaderState) -> bool:
    """Known to come from `batch_size=None`. A plain sampler's state cannot show that."""
    return state.sampler.samples_yielded is None and state.sampler.kind not in ("plain", "custom")


def rank_position(job: Job, state: LoaderState) -> tuple[int, int]:
    """Bounds on the samples that a rank delivered. They differ if its last batch may be short."""
    if is_unbatched(state):
        return state.batches_yielded, state.batches_yielded
    if (samples := state.sampler.samples_yielded) is None:
        samples, batches, why = 0, state.batches_yielded, "the state counts only batches"
    else:
        batches = state.steps_since_snapshot
        why = f"the state was saved {batches} batches after its last snapshot"
    if not batches:
        return samples, samples
    size = job.need_batch_size(why)
    return samples + (batches - 1) * size + 1, samples + batches * size


def consumed(job: Job, world_size: int) -> tuple[int, int]:
    """G if all batches were full, and the least length of a rank that allows these states."""
    if elastic := job.first.sampler.elastic:
        job.require_same("the samplers disagree", lambda state: state.sampler.epoch)
        job.require_same("the samplers disagree", lambda state: _elastic_position(job, state))
        job.require_same("the samplers disagree", _elastic_order)
        return min(_elastic_position(job, job.first), elastic.size), 0
    bounds = [rank_position(job, state) for state in job.states]
    positions = [most for _, most in bounds]
    least_length = max(least for least, _ in bounds)
    if len(positions) == 1:
        return positions[0] * world_size, least_length
    total = sum(positions)
    for rank, position in enumerate(positions):
        if position != total // world_size + (rank < total % world_size):
            job.require_same(
                "the ranks have read unequal shares of the epoch",
                lambda state: f"{rank_position(job, state)[1]} samples",
            )
    return total, least_length


def _elastic_position(job: Job, state: LoaderState) -> int:
    elastic = state.sampler.elastic
    assert elastic is not None
    pending = rank_position(job, state)[1] - state.sampler.count
    return elastic.position + pending * elastic.world_size


def _elastic_order(state: LoaderState) -> str:
    e = state.sampler.elastic
    assert e is not None
    return f"size {e.size}, seed {e.seed}, shuffle {e.shuffle}, order {e.order}"


def possible_drop_lasts(job: Job, world_size: int, shape: Shape, least_length: int) -> list[bool]:
    """The values of the sampler's `drop_last` that are given, or that fit the states."""
    given = [False, True] if shape.sampler_drop_last is None else [shape.sampler_drop_last]
    if (size := shape.dataset_size) is None:
        return given[:1]
    fitting = [drop for drop in given if least_length <= rank_length(size, world_size, drop)]
    if not fitting:
        raise StateError(
            f"a rank has read at least {least_length} samples, but a dataset of {size} on "
            f"{world_size} ranks gives it only {rank_length(size, world_size, given[0])}",
            "check `dataset_size` or the dataset, `old_batch_size` and `old_world_size`. If the "
            "states were resharded after the epoch's last batch, do that again with `dataset_size`",
            job.places[0],
        )
    return fitting


def deal(
    total: int,
    old_world: int,
    world: int,
    unit: int,
    uniform: bool,
    shape: Shape,
    drops: list[bool],
) -> Start:
    """Start the new ranks after `total` samples, at multiples of `unit`, with equal steps left."""
    starts = [_deal(total, old_world, world, unit, uniform, shape, drop) for drop in drops]
    best, worst = (pick(starts, key=lambda start: start.repeated) for pick in (min, max))
    decided = len({(start.offset, start.extra) for start in starts}) == 1
    if not decided and not (worst.repeated and shape.allow_repeats and not best.at_end):
        raise StateError(
            "the result depends on whether the sampler pads or drops its tail",
            "pass `sampler_drop_last` as true or false",
        )
    if worst.repeated and not shape.allow_repeats:
        raise _indivisible(total, world, unit, uniform, shape, worst.repeated)
    return worst if worst.repeated else starts[0]


def _deal(
    total: int, old_world: int, world: int, unit: int, uniform: bool, shape: Shape, drop: bool
) -> Start:
    size = shape.dataset_size
    length = None if size is None else rank_length(size, world, drop)
    if size is not None and length is not None:
        ends = (size, length * world, rank_length(size, old_world, drop) * old_world)
        if total and total >= min(ends):
            return Start(length, at_end=True)
    offset, extra = divmod(total, world * unit)
    if extra and unit == 1 and not uniform and length is not None and shape.batch_size:
        # A rank with one sample less has a step less if that sample makes or completes a batch.
        critical = {None: (0, 1), True: (0,), False: (1,)}[shape.drop_last]
        if all((length - offset - rest) % shape.batch_size for rest in critical):
            return Start(offset, extra)
    return Start(offset * unit, repeated=extra)


def _indivisible(
    total: int, world: int, unit: int, uniform: bool, shape: Shape, repeated: int
) -> StateError:
    problem = f"{total} consumed samples do not divide among {world} ranks"
    repeat = f"`allow_repeats` to repeat {repeated}"
    missing = [f"`{name}`" for name in ("dataset_size", "batch_size") if not getattr(shape, name)]
    if unit > 1:
        problem += f" in batches of {unit}, and this loader can only skip whole batches"
    elif uniform:
        problem += ", and one state for all ranks cannot start them at different offsets"
    elif missing:
        problem += ", so they may end the epoch at different steps, which hangs DDP"
        return StateError(problem, f"pass {' and '.join(missing)} to check that, or {repeat}")
    else:
        problem += " such that they end the epoch at the same step, and DDP would hang"
    return StateError(problem, f"choose another batch size or number of ranks, or pass {repeat}")
