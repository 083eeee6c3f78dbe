"""Read and replace the workers' states in a saved loader state."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchkeel.state._errors import StateError
from torchkeel.state._schema.loader import LoaderState, WorkerState, parse, with_workers
from torchkeel.state._values import MAX_WORKERS, brief, checked, same


def get_worker_states(state_dict: Mapping[str, Any]) -> dict[int, Any]:
    """The dataset's state in each worker, by worker id, as of the loader's last snapshot.

    A loader without workers counts as worker 0. If only the dataset's iterator has a state, that
    is returned. `parse` shows both.

    Examples:
        >>> from torchdata.stateful_dataloader import StatefulDataLoader
        >>> class Augmented(list):
        ...     def state_dict(self): return {"seed": 7}
        ...     def load_state_dict(self, saved): ...
        >>> state.get_worker_states(StatefulDataLoader(Augmented([1, 2])).state_dict())
        {0: {'seed': 7}}
    """
    state = parse(state_dict)
    name = _field(state)
    return {index: getattr(worker, name) for index, worker in enumerate(state.workers)}


def set_worker_states(
    state_dict: Mapping[str, Any], states: Mapping[int, Any], *, last_yielded: int | None = None
) -> dict[str, Any]:
    """A copy of a loader's state with these worker states, for a loader with that many workers.

    If the loader had no workers and you give one entry, it still has none. The next batch comes
    from the worker after `last_yielded`. By default that is the same worker as before, or worker 0
    if their number changes. Only your dataset knows what its states mean, so it is for you to see
    that together they cover all of the data.

    Examples:
        >>> from torchdata.stateful_dataloader import StatefulDataLoader
        >>> loader = StatefulDataLoader(range(12), 4)
        >>> first_batch = next(iter(loader))
        >>> edited = state.set_worker_states(loader.state_dict(), {0: {"seed": 7}, 1: {"seed": 8}})
        >>> state.parse(edited).num_workers, state.get_worker_states(edited)[1]
        (2, {'seed': 8})
    """
    state = parse(state_dict)
    if (
        not isinstance(states, Mapping)
        or not 0 < len(states) <= MAX_WORKERS
        or any(isinstance(key, bool) for key in states)
        or set(states) != set(range(len(states)))
    ):
        found = list(states) if isinstance(states, Mapping) else states
        raise StateError(
            f"`states` should map the worker ids 0 to n-1 to their states, found {brief(found)}",
            f"give 1 to {MAX_WORKERS} entries, with no gap",
        )
    name = _field(state)
    workers = []
    for index in range(len(states)):
        old = state.workers[index] if index < len(state.workers) else WorkerState()
        kept = same(getattr(old, name), states[index])
        workers.append(old if kept else replace(old, ended=False, **{name: states[index]}))
    num_workers = len(workers) if state.num_workers or len(workers) > 1 else 0
    new = with_workers(state, num_workers, workers)
    if last_yielded is not None:
        new = replace(new, last_yielded=checked("last_yielded", last_yielded, 0, len(workers) - 1))
    if state.iterable and not state.finished:
        _refuse_wrong_skips(state, new)
    return new.to_dict()


def _field(state: LoaderState) -> str:
    in_iterator = any(worker.has_state for worker in state.workers) and all(
        worker.dataset_state is None for worker in state.workers
    )
    return "iterator_state" if in_iterator else "dataset_state"


def _refuse_wrong_skips(old: LoaderState, new: LoaderState) -> None:
    """torchdata skips batches when it loads some states, which only suits the old workers."""
    resized = len(old.workers) != len(new.workers)
    if resized and old.steps_since_snapshot:
        raise StateError(
            f"the stream was saved {old.steps_since_snapshot} batches after its last snapshot, "
            "and other workers would skip other batches",
            "keep the worker count, or save with snapshot_every_n_steps=1",
        )
    had_state = any(worker.has_state for worker in (*old.workers, *new.workers))
    skips = new.num_workers and new.snapshot_step and not new.workers[0].has_state
    if skips and (resized or had_state):
        raise StateError(
            f"worker 0 has no state, so torchdata would skip {new.snapshot_step} batches",
            "give worker 0 a state, or resume through an ElasticStream",
        )
