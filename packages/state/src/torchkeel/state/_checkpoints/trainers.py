"""The little that trainers record about a loader outside its state."""

from typing import Any

from torchkeel.state._checkpoints import trees
from torchkeel.state._checkpoints.search import Loader
from torchkeel.state._schema.loader import LoaderState


def _beside(loader: Loader) -> trees.KeyPath:
    return loader.path if loader.last_key else loader.path[:-1]


def _rank_counts(loader: Loader) -> tuple[str, ...]:
    # Beside one state, `world_size` may well count tensor-parallel ranks too. It does not if there
    # are that many states.
    found = trees.get(loader.members[0].document.tree, (*_beside(loader), "world_size"))
    fits = bool(loader.members[0].digits) and type(found) is int and found == len(loader.members)
    return ("num_ranks", "world_size") if loader.last_key or fits else ("num_ranks",)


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
            tree = trees.updated(tree, path, value)
    # Lightning ends the epoch when its own count reaches len(loader), whatever is left.
    path, shift = _lightning(loader, "current"), new.batches_yielded - old.batches_yielded
    counts = trees.get(tree, path)
    if (
        isinstance(counts, dict)
        and loader.path[-1] == 0
        and not (old.finished or epoch_ended(loader))
    ):
        moved = {name: max(n + shift, 0) if type(n) is int else n for name, n in counts.items()}
        tree = trees.updated(tree, path, moved)
    return tree


def epoch_ended(loader: Loader) -> bool:
    """Lightning stops at the last batch, so its loader never learns that the epoch is over."""
    return trees.get(loader.members[0].document.tree, _lightning(loader, "is_last_batch")) is True


def _lightning(loader: Loader, field: str) -> trees.KeyPath:
    return (*loader.path[:-3], "epoch_loop.batch_progress", field)
