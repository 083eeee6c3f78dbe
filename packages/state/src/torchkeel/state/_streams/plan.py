"""Gather what is left of each stream from the old consumers, and deal it to the new ones."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchkeel.state._errors import StateError
from torchkeel.state._schema.job import Job, Plan, Shape
from torchkeel.state._schema.loader import LoaderState, WorkerState, with_workers
from torchkeel.state._schema.stream import (
    WHOLE,
    Adopted,
    Consumer,
    Origin,
    Rule,
    Share,
    Slots,
    is_consumer,
    read_consumer,
)
from torchkeel.state._values import MAX_COUNT, spans


class Held(NamedTuple):
    share: Share
    cursor: int

    @property
    def ended(self) -> bool:
        length = self.share.length
        return self.cursor >= (MAX_COUNT if length is None else length)


def is_elastic(state: LoaderState) -> bool:
    return is_consumer(state.workers[0].iterator_state)


def deal(streams: int, place: Origin, balance: bool) -> Iterator[tuple[int, Slots]]:
    """A consumer's slots of each stream: an equal fraction of all, or else whole streams."""
    per_rank = max(1, place.num_workers)
    consumers, consumer = place.world_size * per_rank, place.rank * per_rank + place.worker
    if not balance and streams > consumers:
        # Rank by rank, so that the spare streams do not all go to the workers of rank 0.
        first = place.worker * place.world_size + place.rank
        yield from ((stream, WHOLE) for stream in range(first, streams, consumers))
        return
    common = math.gcd(streams, consumers)
    modulus, taken = consumers // common, streams // common
    first, stop = consumer * taken, (consumer + 1) * taken
    for stream in range(first // modulus, -(-stop // modulus)):
        start = stream * modulus
        slots = Slots(modulus, max(first - start, 0), min(stop - start, modulus))
        yield stream, WHOLE if slots.stop - slots.first == modulus else slots


def plan(
    job: Job,
    shape: Shape,
    seed: int | None = None,
    balance: bool | None = None,
    *,
    may_idle: bool = False,
) -> Plan:
    """Plan from stock states or an ElasticStream's, with the new stream's settings where known.

    With `may_idle`, an unchanged job keeps its dealing even if a rank has run out.
    """
    if len(job.states) == 1 and not is_elastic(job.first) and job.world_size > 1:
        raise StateError(
            f"one rank's state of a stream does not tell where the other {job.world_size - 1} were",
            "next time, save the state of every data-parallel rank",
            job.places[0],
        )
    job.require_same("only some states are an ElasticStream's", is_elastic)
    old = _read_consumers(job) if is_elastic(job.first) else _adopt(job, shape, seed or 0)
    first = old[0][0]
    if seed not in (None, first.seed):
        raise StateError(
            f"the stream's seed is {seed}, but was {first.seed} when saved",
            "restore that, or start a new epoch without the state",
        )
    balance = first.balance if balance is None else balance
    world = shape.world_size or len(old)
    num_workers = shape.workers_for(job.first)
    finished = all(state.finished for state in job.states)
    epoch = first.epoch + 1 if finished and first.epoch is not None else first.epoch
    repeated = 0 if finished else _repeats(job, shape)
    every = [consumer for rank in old for consumer in rank]
    afresh = finished or all(consumer.shares is None for consumer in every)
    counts = [consumer.rows for consumer in every if consumer.rows is not None]
    rows = 0 if afresh else sum(counts) if len(counts) == len(every) else None
    steps = 0 if afresh else max(state.batches_yielded for state in job.states)

    held = [
        [_held(c, state.finished) for c in rank]
        for rank, state in zip(old, job.states, strict=True)
    ]
    streams = [] if afresh else _live_streams([h for rank in held for c in rank for h in c])
    # An unchanged job goes on in the very same order, unless that would leave a rank idle.
    unchanged = (
        not afresh
        and world == len(old)
        and (balance == first.balance or not is_elastic(job.first))
        and all(state.num_workers == num_workers for state in job.states)
        and (may_idle or all(any(not h.ended for c in rank for h in c) for rank in held))
    )

    def consumer(place: Origin) -> Consumer:
        if unchanged:
            return replace(old[place.rank][place.worker], balance=balance)
        own = None if rows is None else rows if (place.rank, place.worker) == (0, 0) else 0
        if afresh:
            return Consumer(place, epoch, first.seed, own, None, (), balance)
        dealt = [(streams[index], slots) for index, slots in deal(len(streams), place, balance)]
        shares = tuple(replace(stream.share, slots=slots) for stream, slots in dealt)
        cursors = tuple(stream.cursor for stream, _ in dealt)
        return Consumer(place, epoch, first.seed, own, shares, cursors, balance)

    def state_for(rank: int) -> LoaderState:
        places = [Origin(rank, world, w, num_workers) for w in range(max(1, num_workers))]
        workers = [WorkerState(None, consumer(place).to_dict()) for place in places]
        state = with_workers(job.template(rank), num_workers, workers, rank)
        return replace(
            state,
            sampler=replace(state.sampler, legacy=False),
            snapshot_step=steps,
            steps_since_snapshot=0,
            finished=False,
            last_yielded=state.last_yielded if unchanged else len(workers) - 1,
        )

    size = _batch_size(job, job.first)
    return Plan(state_for, rows, repeated * (size or 1), epoch, "samples" if size else "batches")


def _held(consumer: Consumer, finished: bool) -> list[Held]:
    cursors = [MAX_COUNT] * len(consumer.cursors) if finished else consumer.cursors
    return list(map(Held, consumer.shares or (), cursors))


def _live_streams(held: Sequence[Held]) -> list[Held]:
    """Each stream restarts from its least advanced copy, with a rule for what others delivered."""
    by_origin = defaultdict(list)
    for each in held:
        by_origin[each.share.origin].append(each)
    streams = []
    for origin, copies in sorted(by_origin.items()):
        slots = sorted(copy.share.slots for copy in copies)
        edges = [0, *(each.stop for each in slots)]
        if [Slots(edges[-1], *edges[i : i + 2]) for i in range(len(slots))] != slots:
            raise StateError(
                f"the states do not hold each row of old rank {origin.rank}'s stream exactly once",
                "use the states of one checkpoint",
            )
        if live := [copy for copy in copies if not copy.ended]:
            share, cursor = min(live, key=lambda copy: copy.cursor)
            rules = {rule for copy in copies for rule in copy.share.rules}
            rules |= {Rule(*c.share.slots, MAX_COUNT if c.ended else c.cursor) for c in copies}
            ahead = tuple(sorted(rule for rule in rules if rule.below > cursor))
            streams.append(Held(replace(share, rules=ahead), cursor))
    return streams


def _read_consumers(job: Job) -> list[list[Consumer]]:
    ranks = [
        [read_consumer(worker.iterator_state, place) for worker in state.workers]
        for state, place in zip(job.states, job.places, strict=True)
    ]
    first = ranks[0][0]
    world = first.place.world_size
    if missing := set(range(min(world, 2**20))) - {rank[0].place.rank for rank in ranks}:
        raise StateError(
            f"the stream ran on {world} ranks, and the state of rank {spans(missing)} is missing",
            "save and pass the state of every data-parallel rank",
            job.places[0],
        )
    if job.known_world_size not in (None, world):
        raise StateError(f"the stream ran on {world} ranks, not on {job.known_world_size}")
    for rank, (state, consumers) in enumerate(zip(job.states, ranks, strict=True)):
        for worker, consumer in enumerate(consumers):
            found = (consumer.place, consumer.epoch, consumer.seed, consumer.shares is None)
            place = Origin(rank, world, worker, state.num_workers)
            if found != (place, first.epoch, first.seed, first.shares is None):
                raise StateError(
                    f"expected {_describe(replace(first, place=place))}, "
                    f"found {_describe(consumer)}",
                    "pass the states of one checkpoint, in the order of their ranks",
                    job.places[rank],
                )
    return ranks


def _describe(c: Consumer) -> str:
    rank, world, worker, _ = c.place
    started = "before" if c.shares is None else "in"
    return f"worker {worker} of rank {rank} of {world}, {started} epoch {c.epoch}, seed {c.seed}"


def _has_state(state: LoaderState) -> bool:
    return any(worker.has_state for worker in state.workers)


def _repeats(job: Job, shape: Shape) -> int:
    """Batches since the last snapshot. A stream without state is replayed, and loses none."""
    behind = {
        place: state.steps_since_snapshot
        for state, place in zip(job.states, job.places, strict=True)
        if state.steps_since_snapshot and not state.finished and _has_state(state)
    }
    if behind and not shape.allow_repeats:
        place, batches = next(iter(behind.items()))
        raise StateError(
            f"the stream was saved {batches} batches after its last snapshot",
            f"pass `allow_repeats` to repeat {sum(behind.values())} batches in all, and from now "
            "on save at multiples of snapshot_every_n_steps",
            place,
        )
    return sum(behind.values())


def _batch_size(job: Job, state: LoaderState) -> int | None:
    """Unlike a resharded state, a stock stream's counts full batches from the epoch's start."""
    sampler = state.sampler
    if sampler.samples_yielded is None:
        return 1
    if job.batch_size or is_elastic(state) or not sampler.batches_yielded:
        return job.batch_size
    size, rest = divmod(sampler.samples_yielded, sampler.batches_yielded)
    return size if size and not rest else None


def _adopt(job: Job, shape: Shape, seed: int) -> list[list[Consumer]]:
    """Each old worker as the consumer of its own stream."""
    job.require_same("the datasets are in different epochs", _hugging_face_epoch)
    epoch = _hugging_face_epoch(job.first)
    ranks = []
    for rank, state in enumerate(job.states):
        batched, size = state.sampler.samples_yielded is not None, _batch_size(job, state)
        batches = state.snapshot_step if _has_state(state) else state.batches_yielded
        if batches and not size and not state.finished and not _has_state(state):
            job.need_batch_size("the dataset has no state and must be replayed")
        count = len(state.workers)
        # Workers take turns, so each one's part is known as long as none can have run out.
        in_turns = not batches or not any(worker.ended for worker in state.workers)
        in_turns &= count == 1 or batches == 0 or (batched and batches == state.snapshot_step)
        consumers = []
        for index, worker in enumerate(state.workers):
            turns = batches // count + (index < batches % count)
            rows = turns * (size or 0) if in_turns and (size or not turns) else None
            adopted = Adopted(
                dataset_state=worker.dataset_state,
                iterator_state=worker.iterator_state,
                base_seed=state.base_seed,
                batches=batches,
                batched=batched,
                batch_size=size,
                drop_last=bool(shape.drop_last),
                rows=rows,
            )
            origin = Origin(rank, len(job.states), index, state.num_workers)
            share = Share(origin, adopted=adopted, length=0 if worker.ended else None)
            consumers.append(Consumer(origin, epoch, seed, rows, (share,), (0,)))
        ranks.append(consumers)
    return ranks


def _hugging_face_epoch(state: LoaderState) -> int | None:
    """Such a dataset silently ignores a state of another epoch than its own."""
    saved = state.workers[0].dataset_state
    if isinstance(saved, dict) and "examples_iterable" in saved:
        return epoch if isinstance(epoch := saved.get("epoch"), int) else None
    return None


def keep(job: Job, shape: Shape) -> Plan:
    """A stock stream's states as they are, which is all that stock torchdata can load."""
    changed = "ranks" if shape.changes_world(job) else None
    for state in job.states:
        if shape.workers_for(state) != state.num_workers:
            changed = "workers"
        skips = state.steps_since_snapshot or (state.batches_yielded and not _has_state(state))
        if skips and not state.finished and shape.batch_size not in (None, _batch_size(job, state)):
            changed = changed or "rows in a batch"
    if changed:
        raise StateError(
            f"an iterable dataset's state fits only the number of {changed} that wrote it",
            "wrap the dataset in ElasticStream and call resume() with these same states",
            job.places[0],
        )
    return Plan(job.states.__getitem__, None)
