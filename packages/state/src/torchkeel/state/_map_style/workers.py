"""What becomes of the state that a map-style dataset keeps in each worker, such as an RNG."""

from collections.abc import Callable, Sequence

from torchkeel.state._errors import StateError
from torchkeel.state._schema.job import Job, Shape
from torchkeel.state._schema.loader import WorkerState
from torchkeel.state._values import same


def deal_workers(job: Job, shape: Shape, replays: bool) -> Callable[[int], Sequence[WorkerState]]:
    """The workers' states for each new rank. They are kept, or dropped only on request.

    `replays` says that torchdata will fetch the batches since the snapshot again.
    """

    def count(rank: int) -> int:
        return max(1, shape.workers_for(job.template(rank)))

    by_rank = [[worker.dataset_state for worker in state.workers] for state in job.states]
    every = [value for values in by_rank for value in values]
    if shape.drop_worker_states or all(value is None for value in every):
        return lambda rank: [WorkerState()] * count(rank)
    stale = not job.first.finished and any(state.steps_since_snapshot for state in job.states)
    if replays or not stale:
        same_count = all(count(rank) == len(values) for rank, values in enumerate(by_rank))
        if same_count and (_several_alike(by_rank) or not shape.changes_world(job)):
            return lambda rank: job.template(rank).workers
        if _several_alike(every):
            return lambda rank: [job.first.workers[0]] * count(rank)
    raise StateError(
        "the dataset saved a state in each worker (dataset_state), which cannot be split "
        "among other ranks or workers",
        "pass `drop_worker_states` to start it afresh; set_worker_states() can put others in",
        job.places[0],
    )


def _several_alike(values: Sequence[object]) -> bool:
    """One value alone does not show that it would be the same in another rank or worker."""
    return len(values) > 1 and all(same(values[0], value) for value in values)
