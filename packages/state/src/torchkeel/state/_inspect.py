"""What the `inspect` command says about a loader's states, as plain data."""

from typing import Any

from torchkeel.state._errors import StateError
from torchkeel.state._map_style.plan import in_step
from torchkeel.state._map_style.position import rank_position
from torchkeel.state._map_style.repair import mend
from torchkeel.state._schema.job import Job
from torchkeel.state._schema.loader import LoaderState, WorkerState
from torchkeel.state._schema.sampler import NAMES
from torchkeel.state._schema.stream import is_consumer, read_consumer
from torchkeel.state._streams.plan import is_elastic
from torchkeel.state._values import brief, spans


def describe(job: Job, first_rank: int) -> dict[str, Any]:
    first = job.first
    world_size = len(job.states) if job.unconfirmed else job.known_world_size
    ranks = [{"rank": first_rank + n, **_rank(job, n)} for n in range(len(job.states))]
    samples = [rank["samples"] for rank in ranks]
    consumed = None
    if first.sampler.elastic and not first.steps_since_snapshot:
        consumed = first.sampler.elastic.position
    elif world_size and None not in samples and not first.sampler.elastic:
        consumed = sum(samples) * world_size // len(samples)
    epoch = first.epoch
    if is_elastic(first):
        epoch = read_consumer(first.workers[0].iterator_state, job.places[0]).epoch
    return {
        "dataset": "iterable" if first.iterable else "map-style",
        "sampler": _sampler(first),
        "world_size": world_size,
        "epoch": epoch,
        "samples_consumed": consumed,
        "ranks": ranks,
        "assumptions": assumptions(job),
        "problems": _problems(job),
    }


def _sampler(state: LoaderState) -> str | None:
    if state.iterable:
        return "ElasticStream" if is_elastic(state) else None
    return NAMES[state.sampler.kind]


def _rank(job: Job, rank: int) -> dict[str, Any]:
    state, place = job.states[rank], job.places[rank]
    samples = None
    if not state.iterable:
        try:
            samples = rank_position(job, state if state.finished else mend(state, place)[0])[1]
        except StateError:
            samples = None  # `assumptions` or `problems` says why.
    workers = [_worker(state, index, worker, place) for index, worker in enumerate(state.workers)]
    if is_elastic(state) and None not in (rows := [worker["rows"] for worker in workers]):
        samples = sum(rows)
    return {
        "place": place,
        "batches_yielded": state.batches_yielded,
        "steps_since_snapshot": state.steps_since_snapshot,
        "samples": samples,
        "finished": state.finished,
        "num_workers": state.num_workers,
        "next_worker": (state.last_yielded + 1 + state.steps_since_snapshot) % len(workers),
        "workers": workers,
    }


def _worker(state: LoaderState, index: int, worker: WorkerState, place: str) -> dict[str, Any]:
    held = worker.iterator_state if worker.dataset_state is None else worker.dataset_state
    summary, rows, batches = None if held is None else brief(held), None, None
    if is_consumer(held):
        consumer = read_consumer(held, place)
        pairs = list(zip(consumer.shares or (), consumer.cursors, strict=True))
        at = [f"{share.origin.rank}.{share.origin.worker} at {cursor}" for share, cursor in pairs]
        summary = "stream " + ", ".join(at[:3]) + (", ..." if len(at) > 3 else "") if at else None
        rows = consumer.rows
    elif not any(each.ended for each in state.workers):
        # Workers take turns, and it was last `last_yielded`'s at the snapshot.
        count, steps = len(state.workers), state.batches_yielded
        first = (state.last_yielded + 1 - state.snapshot_step) % count
        batches = steps // count + ((index - first) % count < steps % count)
    return {"id": index, "batches": batches, "rows": rows, "ended": worker.ended, "state": summary}


def assumptions(job: Job) -> list[str]:
    """What the states do not record, and what follows."""
    first, said = job.first, []
    kind = first.sampler.kind
    if job.unconfirmed:
        said.append(f"no rank is missing after the {len(job.states)} found: `old_world_size` tells")
    elif job.known_world_size is None:
        said.append("one state does not tell the number of ranks: `old_world_size` does")
    if first.iterable:
        if not is_elastic(first):
            said.append("only the dataset can read its state: a resize needs ElasticStream")
        return said
    if kind in ("plain", "distributed") and not job.shows_order:
        said.append(
            "the sampler is a DistributedSampler, but others look the same: `sampler` tells"
        )
    if kind in ("plain", "distributed"):
        said.append("the new job uses the same dataset and seed, and calls set_epoch as before")
    counts_batches = kind == "plain" and first.sampler.samples_yielded is None
    if not job.batch_size and (counts_batches or first.steps_since_snapshot):
        said.append("part of the position is in batches: `old_batch_size` turns it into samples")
    return said


def _problems(job: Job) -> list[str]:
    if job.first.iterable:
        behind = [r for r, s in enumerate(job.states) if s.steps_since_snapshot and not s.finished]
        text = f"rank {spans(behind)}: saved between snapshots, so a resize repeats batches"
        return [text] if behind else []
    try:
        in_step(job)
    except StateError as error:
        return [str(error)]
    ranks_by_fault: dict[str, list[int]] = {}
    for rank, state in enumerate(job.states):
        for fault in mend(state, None)[1]:
            ranks_by_fault.setdefault(fault, []).append(rank)
    return [
        f"rank {spans(ranks)}: {fault}; repair, reshard and resume() mend that"
        for fault, ranks in ranks_by_fault.items()
    ]
