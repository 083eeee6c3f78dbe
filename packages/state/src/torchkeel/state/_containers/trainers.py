"""The little that trainers record about a loader outside its state."""

from typing import Any

from torchkeel.state._containers import trees
from torchkeel.state._containers.search import Loader
from torchkeel.state._model.loader import LoaderState


def _beside(loader: Loader) -> trees.KeyPath:
    return loader.path if loader.last_key else loader.path[:-1]


def _rank_counts(loader: Loader) -> tuple[str, ...]:
    # Beside one state, `world_size` may well count tensor-parallel ranks too.
    return ("num_ranks", "world_size") if loader.last_key else ("num_ranks",)


def recorded_world_size(loader: Loader) -> int | None:
    """torchtitan's `world_size`, or BioNeMo's `num_ranks`."""
    for name in _rank_counts(loader):
        value = trees.get(loader.members[0].document.tree, (*_beside(loader), name))
        if type(value) is int:
            return value
    return None


def keep_in_step(tree: Any, loader: Loader, old: LoaderState, new: LoaderState, ranks: int) -> Any:
    """Update those records, which the trainer would otherwise hold against the new state."""
    if not loader.path and not loader.last_key:
        return tree
    facts = dict.fromkeys(_rank_counts(loader), ranks) | {"num_workers": new.num_workers}
    for name, value in facts.items():
        if type(trees.get(tree, path := (*_beside(loader), name))) is int:
            tree = trees.updated(tree, path, lambda _, value=value: value)  # type: ignore[misc]
    shift = new.batches_yielded - old.batches_yielded
    if loader.path[-3:] == ("state_dict", "combined_loader", 0) and shift and not old.finished:
        # Lightning ends the epoch when this count reaches len(loader), whatever is left.
        path = (*loader.path[:-3], "epoch_loop.batch_progress", "current")
        if isinstance(trees.get(tree, path), dict):
            tree = trees.updated(
                tree, path, lambda counts: {k: max(n + shift, 0) for k, n in counts.items()}
            )
    return tree
