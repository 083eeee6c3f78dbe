"""`load` and `save`."""

import os
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchkeel.state._containers import naming, output, trainers, trees
from torchkeel.state._containers.dcp import Distributed
from torchkeel.state._containers.files import File, reading, warn_if_unsafe
from torchkeel.state._containers.naming import Pattern
from torchkeel.state._containers.search import (
    Checkpoint,
    Document,
    Loader,
    Member,
    Progress,
    StrPath,
    choose,
    search,
)
from torchkeel.state._errors import StateError
from torchkeel.state._model.job import Loaded, Saved, read_job
from torchkeel.state._model.loader import parse, read
from torchkeel.state._streams.plan import is_elastic
from torchkeel.state._values import same, spans


def load(*paths: StrPath, key: str | None = None, trust: bool = False) -> list[dict[str, Any]]:
    """One loader's states by rank, from files, a folder or a distributed checkpoint.

    States are found by their shape, wherever they lie. `key` picks one of several loaders. No
    code from the files runs unless `trust` is set. The list remembers its files, so that errors
    name them, and a file without a rank in its name is not mistaken for a job of one rank.
    """
    warn_if_unsafe(trust)
    checkpoint = search(paths, trust)
    return states_of(checkpoint, choose(checkpoint, key))


def save(
    states: Saved,
    directory: StrPath,
    *,
    like: StrPath | Sequence[StrPath] | None = None,
    key: str | None = None,
    trust: bool = False,
    link: bool = False,
) -> None:
    """Write states by rank into a new folder, which appears whole or not at all.

    Args:
        states: As `reshard` returns them.
        directory: It must not exist, or be empty.
        like: What was given to `load`. The output is then that checkpoint with these states in
            place of its own. Without it, the files are `dataloader_rank_N.pt`.
        key: As in `load`.
        trust: As in `load`.
        link: Hard-link the checkpoint's other files instead of copying them. Saving over either
            checkpoint in place would then change both.
    """
    read_job(states)
    if isinstance(states, Mapping):
        raise StateError("expected a list of states by rank, found one state", "pass [state]")
    if like is None:
        with output.new_folder(Path(directory).absolute()) as staging:
            for rank, state in enumerate(states):
                File(staging, None).write(state, staging / f"dataloader_rank_{rank}.pt")
        return
    warn_if_unsafe(trust)
    checkpoint = search([like] if isinstance(like, str | os.PathLike) else like, trust)
    write(checkpoint, {choose(checkpoint, key): states}, Path(directory), link)


def _ranked(checkpoint: Checkpoint, loader: Loader) -> list[Member]:
    if not loader.members[0].digits:
        return loader.members
    by_rank: dict[int, Member] = {}
    for member in loader.members:
        if (other := by_rank.setdefault(int(member.digits), member)) is not member:
            raise StateError(
                f"rank {int(member.digits)} is also in {other.place}",
                "keep one state for each rank",
                member.place,
            )
    expected = max(max(by_rank) + 1, checkpoint.counts[loader.files])
    if missing := [rank for rank in range(min(expected, 2**20)) if rank not in by_rank]:
        example = checkpoint.root / loader.files.name(missing[0], _width(loader))
        raise StateError(
            f"the state of rank {spans(missing)} is missing",
            "pass one for each data-parallel rank, numbered from 0",
            str(example),
        )
    return [by_rank[rank] for rank in range(expected)]


def _width(loader: Loader) -> int:
    return naming.width(member.digits for member in loader.members)


def states_of(checkpoint: Checkpoint, loader: Loader) -> Loaded:
    members = _ranked(checkpoint, loader)
    first = members[0]
    if isinstance(first.document, Distributed) and not first.digits and not first.pickled:
        fetchers = [key for key in first.document.names if "fetcher_ended" in key]
        if any(key[: len(loader.path)] == loader.path for key in fetchers):
            raise StateError(
                "dcp.save has mixed the fields of different ranks' streams into one state",
                "next time, save {'dataloader': for_dcp(loader)}",
                first.place,
            )
    recorded = trainers.recorded_world_size(loader)
    if first.digits and recorded not in (None, len(members)):
        raise StateError(
            f"it records {recorded} ranks, but holds the states of {len(members)}",
            "pass the state of every data-parallel rank, once",
            first.place,
        )
    states = [member.state for member in members]
    if trainers.epoch_ended(loader):
        states = [replace(read(m.state, m.place), finished=True).to_dict() for m in members]
    loaded = Loaded(
        states,
        [member.place for member in members],
        shared=not first.digits,
        world_size=len(members) if first.digits else recorded,
        whole_batches=naming.is_accelerates(loader.files.before),
    )
    read_job(loaded)
    return loaded


def write(
    checkpoint: Checkpoint,
    changes: Mapping[Loader, Saved],
    out: Path,
    link: bool,
    progress: Progress | None = None,
) -> None:
    """Write the checkpoint to `out`, with new states for these loaders."""
    edited: dict[str, tuple[Document, Any]] = {}
    for loader, states in changes.items():
        _put(checkpoint, loader, states, edited)
    replaced = {member.document.path for loader in changes for member in loader.members}
    with reading(checkpoint.root):
        if checkpoint.is_folder:
            rest = list(output.files_below(checkpoint.root))
        else:
            rest = list({m.document.path for each in checkpoint.loaders for m in each.members})
    rest = [path for path in rest if path not in replaced]
    with output.new_folder(Path(os.path.abspath(out))) as staging:  # noqa: PTH100
        for done, (name, (document, tree)) in enumerate(edited.items()):
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            document.write(tree, staging / name)
            if progress:
                progress("writing", done + 1, len(edited))
        for done, path in enumerate(rest):
            output.carry_over(path, staging / path.relative_to(checkpoint.root), link)
            if progress:
                progress("linking" if link else "copying", done + 1, len(rest))


def _put(
    checkpoint: Checkpoint, loader: Loader, states: Saved, edited: dict[str, tuple[Document, Any]]
) -> None:
    """Add a loader's new states to the files to be written. A new rank's file starts as a copy."""
    members, width = _ranked(checkpoint, loader), _width(loader)
    per_file = loader.files.after is not None
    if not members[0].digits:
        _require_alike(states, members[0].place)
    for rank in range(len(states) if per_file else 1):
        member = members[rank % len(members)]
        name = loader.files.name(rank, width)
        document, tree = edited.get(name, (member.document, member.document.tree))
        ranks = [rank] if per_file or not loader.last_key else range(len(states))
        values = {r: pickle.dumps(states[r]) if member.pickled else states[r] for r in ranks}
        old = trees.get(tree, loader.path)
        new = _by_rank(old, values, loader.last_key, width) if loader.last_key else values[rank]
        tree = trees.updated(tree, loader.path, new)
        before, after = parse(member.state), parse(states[rank])
        # A lone state that was only repaired still stands for as many ranks as before.
        lone = (
            len(states) == 1 and not member.digits and after.sampler.count == before.sampler.count
        )
        count = trainers.recorded_world_size(loader) if lone else None
        tree = trainers.keep_in_step(tree, loader, before, after, count or len(states))
        edited[name] = document, tree


def _by_rank(old: Any, values: dict[int, Any], keys: Pattern | type[int], width: int) -> Any:
    if not isinstance(old, dict):
        return tuple(values.values()) if isinstance(old, tuple) else list(values.values())
    if not isinstance(keys, Pattern):
        return {key: value for key, value in old.items() if type(key) is not int} | values
    kept = {k: v for k, v in old.items() if (naming.named_rank(str(k)) or [None])[0] != keys}
    return {keys.name(rank, width): value for rank, value in values.items()} | kept


def _require_alike(states: Saved, place: str) -> None:
    first, *others = map(parse, states)
    for other in others:
        positions = [(s.sampler.count, s.sampler.iterator_state) for s in (first, other)]
        if not same(*positions) or is_elastic(first):
            raise StateError(
                "all ranks load this one state, but theirs differ",
                "choose a number of ranks that divides the samples read, or save without `like`",
                place,
            )
