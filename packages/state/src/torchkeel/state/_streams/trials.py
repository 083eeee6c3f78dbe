"""Short readings that test what a dataset cannot be asked."""

import time
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from torchkeel.state._errors import StateError
from torchkeel.state._schema.stream import Origin
from torchkeel.state._streams import hugging_face
from torchkeel.state._streams.copies import copy_of
from torchkeel.state._streams.fingerprint import BLANK
from torchkeel.state._streams.rng import Rng
from torchkeel.state._streams.running import Recipe, Running, describe

ROWS = 8
_GAPS = (1, 6, 13)
_OVERLAP_ROWS = 512
_SEEDS, _FEWEST_SEEDS, _SEARCH_SECONDS = 128, 8, 2.0


def beginning(
    recipe: Recipe,
    origin: Origin,
    base_seed: int | None = None,
    rng: Rng | None = None,
    states: tuple[Any, Any] = (None, None),
    rows: int = ROWS,
) -> list[int]:
    """Fingerprints of the first rows of a new build."""
    with closing(Running(recipe, origin, base_seed)) as running:
        running.rng = rng or running.rng
        running.start(*states)
        return running.fingerprints(rows)


def first_reading(recipe: Recipe, origin: Origin) -> list[int]:
    """As `beginning`, and refuse a dataset that needs the same random state on all ranks."""
    with closing(Running(recipe, origin, None)) as running:
        before = running.rng.pack()
        running.start()
        rows = running.fingerprints(1)
        at_first_row = running.rng.pack()
        rows += running.fingerprints(ROWS - 1)
        after = running.rng.pack()
    own_seeds = origin.world_size > 1 and recipe.trainers_seeding is None
    # The search builds the dataset many times, so one stream does it for all.
    if not own_seeds or before == after or origin.rank or origin.worker:
        return rows
    only_at_start = at_first_row == after
    if _shuffles_then_splits(recipe, origin, only_at_start) or (
        only_at_start and _shuffles_then_splits_files(recipe, origin)
    ):
        raise StateError(
            "the dataset shuffles with a global generator before it splits its rows among the "
            "ranks, and each stream has its own random state, so rows would be lost",
            "shuffle with a generator that all ranks seed alike, such as random.Random(epoch)",
        )
    return rows


def _shuffles_then_splits(recipe: Recipe, origin: Origin, draws_only_at_start: bool) -> bool:
    """Whether rank W of 2W gets every second row of the random order of rank 0 of W.

    A smaller world would do too, but a dataset that loads its part might not fit in memory.
    """
    size, rngs = origin.world_size, [Rng.seeded(n) for n in range(2)]
    own = Origin(0, size, 0, min(origin.num_workers, 1))
    second = own._replace(rank=size, world_size=2 * size)
    with suppress(Exception):  # `make_dataset` need not work for sizes that the job never has.
        halves = []
        for rng in rngs:
            halves.append(beginning(recipe, own, rng=rng)[1::2])
            if beginning(recipe, second, rng=rng, rows=ROWS // 2) != halves[-1]:
                return False
        if halves[0] == halves[1]:
            return False
        if draws_only_at_start:
            return True
        # A shuffle buffer draws for each row, as augmentation does, but gives the same rows.
        # Each rank draws for the others' rows too, so it goes through the whole dataset anyway.
        whole = own._replace(world_size=1)
        a, b = (beginning(recipe, whole, rng=rng, rows=_OVERLAP_ROWS) for rng in rngs)
        return len(set(a)) == len(a) and not set(a[::2]).isdisjoint(b[1::2])
    return False


def _shuffles_then_splits_files(recipe: Recipe, origin: Origin) -> bool:
    """Whether two ranks, which begin differently under one seed, can begin alike under two.

    By the birthday bound, 128 seeds find that among a few thousand files.
    """
    pair = [Origin(rank, origin.world_size, 0, min(origin.num_workers, 1)) for rank in range(2)]
    fewer = pair[0]._replace(world_size=2 * origin.world_size)
    seen: tuple[set[tuple[int, ...]], ...] = set(), set()
    deadline = time.monotonic() + _SEARCH_SECONDS
    with suppress(Exception):
        for seed in range(_SEEDS):
            first, second = (tuple(beginning(recipe, h, rng=Rng.seeded(seed))) for h in pair)
            if first == second or len(set(first)) < 2:
                return False
            # After a split, a shuffle begins elsewhere if the rank has fewer files.
            with suppress(Exception):  # There may be too few files for that many ranks.
                if seed < 2 and first[0] != beginning(recipe, fewer, rng=Rng.seeded(seed))[0]:
                    return False
            if first in seen[1] or second in seen[0]:
                return True
            seen[0].add(first)
            seen[1].add(second)
            if seed >= _FEWEST_SEEDS and time.monotonic() > deadline:
                break
    return False


def depends_on_build_rng(
    recipe: Recipe, origin: Origin, base_seed: int | None, states: tuple[Any, Any] = (None, None)
) -> bool:
    """Whether the rows change with the global generators under which `make_dataset` runs."""

    def begin(seed: int) -> list[int]:
        return beginning(replace(recipe, seed=seed), origin, base_seed, Rng.seeded(0), states)

    first = begin(0)
    return first != begin(1) and first == begin(0)


def state_is_complete(
    recipe: Recipe, origin: Origin, base_seed: int | None, states: tuple[Any, Any] = (None, None)
) -> bool:
    """Whether a new build goes on from the dataset's state as the one that saved it does.

    It is tried at several points, since a buffer may be empty at one.
    """
    with closing(Running(recipe, origin, base_seed)) as running:
        running.start(*states)
        for gap in _GAPS:
            if running.skip(gap) < gap:
                break
            with running.active():
                states = running.states()
            if states[0] is None and states[1] is None:
                return False
            rng, expected = running.rng, running.fingerprints(ROWS)
            try:
                found = beginning(recipe, origin, base_seed, rng, states)
            except LookupError:
                return False
            if found != expected or set(expected) == {BLANK}:
                return False
    return True


def stock_resumes_exactly(loader: Any, has_state: bool) -> bool:
    """Whether torchdata's own way, by the dataset's state or else by a replay, is right for it."""
    if hugging_face.has_shuffle_buffer(loader.dataset):
        return False
    origin = Origin(0, 1, 0, loader.num_workers)
    recipe = Recipe(
        lambda *_: copy_of(loader.dataset),
        0,
        0,
        True,
        origin,
        loader.worker_init_fn,
        trainers_seeding={},
    )
    if has_state:
        return state_is_complete(recipe, origin, None)
    # The state has the workers' seed, but not the generators of a process without workers.
    rngs = [Rng.seeded(0 if loader.num_workers else trial) for trial in range(2)]
    return beginning(recipe, origin, rng=rngs[0]) == beginning(recipe, origin, rng=rngs[1])


def next_pass_continues(recipe: Recipe, origin: Origin) -> bool:
    """Whether a second `iter` goes on where the first was left."""
    expected = beginning(recipe, origin)
    with closing(Running(recipe, origin, None)) as running:
        running.start()
        running.skip(ROWS // 2)
        running.start()
        return running.fingerprints(ROWS // 2) == expected[ROWS // 2 :] != expected[: ROWS // 2]


def require_own_part(recipe: Recipe, origin: Origin, same_rng: bool) -> None:
    """Refuse a dataset that reads the same whichever rank or worker it is built as.

    With `same_rng`, random rows do not count as a difference.
    """
    siblings, place = {}, recipe.place
    if origin.world_size > 1 and origin[:2] != place[:2]:
        sibling = origin._replace(rank=(origin.rank + 1) % origin.world_size)
        siblings[sibling] = "build it from the rank and world size that make_dataset is given"
    if origin.num_workers > 1 and origin[2:] != place[2:]:
        sibling = origin._replace(worker=(origin.worker + 1) % origin.num_workers)
        siblings[sibling] = "split it by get_worker_info(), or pass ElasticStream(worker_init_fn=)"
    if not siblings:
        return
    rng = Rng.seeded(0) if same_rng else None
    own = beginning(recipe, origin, rng=rng)
    for sibling, remedy in siblings.items():
        if len(set(own)) > 1 and beginning(recipe, sibling, rng=rng) == own:
            raise StateError(
                f"{describe(origin)} begins like {describe(sibling)}, so rows would be lost", remedy
            )
