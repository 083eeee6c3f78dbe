"""Bring a dataset to the point at which a stock loader left it."""

import logging
from dataclasses import replace
from functools import partial

from torchkeel.state._errors import StateError
from torchkeel.state._schema.stream import Adopted, Origin
from torchkeel.state._streams import hugging_face, trials
from torchkeel.state._streams.rng import Rng
from torchkeel.state._streams.running import Recipe, Running, describe
from torchkeel.state._values import same

logger = logging.getLogger("torchkeel.state")
_LONG_REPLAY = 100_000


def open_adopted(recipe: Recipe, origin: Origin, adopted: Adopted) -> tuple[Running, Adopted]:
    """The running dataset, and the record with what had to be found out, for the next time."""
    running = Running(recipe, origin, adopted.base_seed)
    states = adopted.dataset_state, adopted.iterator_state
    if recipe.check_rows and adopted.batches:
        _require_same_build(recipe, running, origin, adopted)
    usable = has_state(adopted) and not _looks_restarted(recipe, origin, adopted)
    if usable and _is_complete(recipe, running, origin, adopted):
        running.start(*states)
        return running, adopted
    rows = _count_rows(recipe, origin, adopted) if adopted.rows is None else adopted.rows
    _start_as_before(running, origin, adopted)
    whole = replay(running, origin, rows) == rows and rows % (adopted.batch_size or 1) == 0
    if usable and rows and whole and not running.from_hugging_face:
        with running.active():
            reached = same(running.states(), states)
        if not reached:
            raise StateError(
                f"the state of {describe(origin)} leaves something out, such as a buffer, and a "
                "replay from the epoch's start does not lead to that state",
                "seed the dataset and call set_epoch as before, or start a new epoch",
            )
    return running, replace(adopted, dataset_state=None, iterator_state=None, rows=rows)


def _require_same_build(recipe: Recipe, running: Running, origin: Origin, adopted: Adopted) -> None:
    """The old job built its dataset under a random state that its checkpoint does not hold."""
    depends = partial(trials.depends_on_build_rng, recipe, origin, adopted.base_seed)
    if not depends():
        return
    # The dataset's state may hold all that was drawn.
    states = adopted.dataset_state, adopted.iterator_state
    if running.from_hugging_face or depends(states):
        raise StateError(
            f"{describe(origin)} depends on the global generators as make_dataset runs, and a "
            "stock checkpoint does not hold those of the old job",
            "seed them inside make_dataset as the old job had them, or start a new epoch",
        )


def _is_complete(recipe: Recipe, running: Running, origin: Origin, adopted: Adopted) -> bool:
    """A stock state has no fingerprints, so we try how the dataset resumes, early on and there."""
    if hugging_face.has_shuffle_buffer(running.dataset):
        return False
    if not recipe.check_rows:
        return True
    states = adopted.dataset_state, adopted.iterator_state
    complete = partial(trials.state_is_complete, recipe, origin, adopted.base_seed)
    return complete() and complete(states)


def has_state(adopted: Adopted) -> bool:
    return adopted.dataset_state is not None or adopted.iterator_state is not None


def replay(running: Running, origin: Origin, rows: int) -> int:
    if rows >= _LONG_REPLAY:
        logger.warning(
            "replaying %d rows of %s, whose state cannot be used", rows, describe(origin)
        )
    return running.skip(rows)


def _start_as_before(running: Running, origin: Origin, adopted: Adopted) -> None:
    if adopted.base_seed is not None:
        running.rng = Rng.seeded(adopted.base_seed, origin.worker)
    running.start()


def _looks_restarted(recipe: Recipe, origin: Origin, adopted: Adopted) -> bool:
    """With batch_size=None nothing marks a worker that ran out and then reset its own state."""
    if adopted.batched or adopted.rows is not None or adopted.batches <= origin.worker:
        return False
    fresh = Running(recipe, origin, adopted.base_seed)
    _start_as_before(fresh, origin, adopted)
    with fresh.active():
        return same(fresh.states(), (adopted.dataset_state, adopted.iterator_state))


def _count_rows(recipe: Recipe, origin: Origin, adopted: Adopted) -> int:
    """Replay the old rank's workers in their turns, passing over each once it runs out."""
    size = adopted.batch_size
    if size is None:
        raise StateError(
            f"{describe(origin)} must be replayed, but its batch size is not recorded",
            "pass `old_batch_size` to resume()",
        )
    live = {}
    for worker in range(max(1, origin.num_workers)):
        sibling = origin._replace(worker=worker)
        live[worker] = Running(recipe, sibling, adopted.base_seed)
        _start_as_before(live[worker], sibling, adopted)
    left, own = adopted.batches, 0
    while left and origin.worker in live:
        turns = max(1, left // len(live))
        for worker in list(live):
            wanted = min(turns, left) * size
            rows = replay(live[worker], origin._replace(worker=worker), wanted)
            left -= rows // size if adopted.drop_last else -(-rows // size)
            own += rows if worker == origin.worker else 0
            if rows < wanted:
                del live[worker]
    return own
