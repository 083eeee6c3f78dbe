"""`load` and `save`, and writing a checkpoint again with other states in it."""

import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchkeel.state._checkpoints import naming, output, trainers, trees
from torchkeel.state._checkpoints.files import File, checked_path, reading
from torchkeel.state._checkpoints.naming import Pattern
from torchkeel.state._checkpoints.ranks import ranked, states_of
from torchkeel.state._checkpoints.search import (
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
from torchkeel.state._schema.job import Saved, read_job
from torchkeel.state._schema.loader import is_loader_state, parse
from torchkeel.state._streams.plan import is_elastic
from torchkeel.state._values import same

Edits = dict[str, tuple[Document, Any]]
"""For each file to be written, by name: the old one that it is modelled on, and its content."""


def load(*paths: StrPath, key: str | None = None, trust: bool = False) -> list[dict[str, Any]]:
    """Read one loader's states, by rank, from files, a folder or a distributed checkpoint.

    States are recognized by their content, wherever they lie in a file. `key` picks one of several
    loaders. No code from the files runs unless `trust` is set. The returned list remembers its
    files, so that errors can name them, and so that the number of files is not mistaken for the
    old job's number of ranks.

    Examples:
        >>> from torchdata.stateful_dataloader import StatefulDataLoader
        >>> loader = StatefulDataLoader(range(12), 4)
        >>> first_batch = next(iter(loader))
        >>> torch.save({"model": {}, "data": loader.state_dict()}, "checkpoint.pt")
        >>> state.load("checkpoint.pt") == [loader.state_dict()]
        True
    """
    checkpoint = search(paths, trust)
    return states_of(checkpoint, choose(checkpoint, key))


def save(
    states: Saved | Mapping[str, Saved],
    directory: StrPath,
    *,
    like: StrPath | Sequence[StrPath] | None = None,
    key: str | None = None,
    trust: bool = False,
    link: bool = False,
) -> None:
    """Write states by rank into a new folder, which appears whole or not at all.

    Args:
        states: As `reshard` returns them; their number is recorded. Where `like` holds several
            loaders and the ranks change, a dict of them all, by `key`.
        directory: It must not exist, or be empty.
        like: What was given to `load`. The output is then that checkpoint with these states in
            place of its own. Without it, the files are `dataloader_rank_N.pt`.
        key: As in `load`.
        trust: As in `load`.
        link: Hard-link the checkpoint's other files instead of copying them. Saving over either
            checkpoint in place would then change both.

    Examples:
        >>> import os
        >>> from torchdata.stateful_dataloader import StatefulDataLoader
        >>> loader = StatefulDataLoader(range(12), 4)
        >>> first_batch = next(iter(loader))
        >>> state.save([loader.state_dict()], "checkpoint")
        >>> os.listdir("checkpoint")
        ['dataloader_rank_0.pt']
    """
    out = checked_path("directory", directory)
    by_key: Mapping[Any, Any] = states if isinstance(states, Mapping) else {key: states}
    if is_loader_state(states) or not by_key or (like is None and by_key is states):
        raise StateError("expected a list of states by rank, found a dict", "pass [state]")
    recorded = {name: _recorded(each) for name, each in by_key.items()}
    if like is None:
        with output.new_folder(out) as staging:
            for rank, state in enumerate(recorded[key]):
                File(staging, None).write(state, staging / f"dataloader_rank_{rank}.pt")
        return
    if isinstance(like, str | os.PathLike) or not isinstance(like, Iterable):
        like = [checked_path("like", like)]
    checkpoint = search(list(like), trust, whole=True)
    changes = {}
    for name, states_as_given in by_key.items():
        # In a file for all ranks, one state does not mean one rank.
        by_rank = (loader := choose(checkpoint, name)).members[0].digits
        changes[loader] = recorded[name] if by_rank else states_as_given
    write(checkpoint, changes, out, link)


def _recorded(states: Saved) -> Saved:
    job = read_job(states)
    if job.first.facts.world_size or not job.known_world_size:
        return states
    facts = replace(job.first.facts, world_size=job.known_world_size)
    return [replace(state, facts=facts).to_dict() for state in job.states]


def write(
    checkpoint: Checkpoint,
    changes: Mapping[Loader, Saved],
    out: Path,
    link: bool,
    progress: Progress | None = None,
) -> None:
    """Write the checkpoint to `out`, with new states for these loaders."""
    edited: Edits = {}
    if resized := [loader for loader, states in changes.items() if _resizes(loader, states)]:
        _require_all_loaders(checkpoint, changes)
        for loader in resized:
            _refuse_per_rank_data(checkpoint, loader)
    for loader, states in changes.items():
        _put(checkpoint, loader, states, edited)
    replaced = {member.document.path for loader in changes for member in loader.members}
    with reading(checkpoint.root):
        if checkpoint.is_folder:
            rest = list(output.files_below(checkpoint.root))
        else:
            rest = list({m.document.path for each in checkpoint.loaders for m in each.members})
    rest = [path for path in rest if path not in replaced]
    with output.new_folder(out, checkpoint.root) as staging:
        for done, (name, (document, tree)) in enumerate(edited.items()):
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            for path in document.write(tree, staging / name):
                output.restrict(path, [document.path])
            if progress:
                progress("writing", done + 1, len(edited))
        for done, path in enumerate(rest):
            output.carry_over(path, staging / path.relative_to(checkpoint.root), link)
            if progress:
                progress("linking" if link else "copying", done + 1, len(rest))
        models = {staging / name: document.path for name, (document, _) in edited.items()}
        models |= {staging / path.relative_to(checkpoint.root): path for path in rest}
        folders = {
            new: old
            for target, model in models.items()
            for new, old in zip(target.parents, model.parents, strict=False)
            if staging in new.parents
        }
        for new, old in folders.items():
            output.restrict(new, [old])


def _resizes(loader: Loader, states: Saved) -> bool:
    first = loader.members[0]
    if first.digits:
        return len(states) != len(loader.members)
    before, after = parse(first.state), parse(states[0])
    if old := before.facts.world_size or trainers.recorded_world_size(loader):
        return after.facts.world_size not in (None, old)
    # One state for all ranks shows a change of their number only as another offset.
    caught_up = before.finished or before.steps_since_snapshot or trainers.epoch_ended(loader)
    return not caught_up and after.sampler.count != before.sampler.count


def _require_all_loaders(checkpoint: Checkpoint, changes: Mapping[Loader, Saved]) -> None:
    if left := [repr(loader.key) for loader in checkpoint.loaders if loader not in changes]:
        raise StateError(
            f"{', '.join(left[:20])} would be left behind, and not fit the new ranks",
            "move every loader: leave `key` out of the command or give one for each, and give "
            "save() a dict of the states by key",
            str(checkpoint.root),
        )


def _refuse_per_rank_data(checkpoint: Checkpoint, loader: Loader) -> None:
    """The ranks' files are dropped or copied, which is right only if all else in them is alike."""
    if loader.files.after is None:
        return
    moved = {
        member.path
        for each in checkpoint.loaders
        for member in each.members
        if each.files == loader.files
    }
    first, *others = loader.members
    for other in others:
        with reading(other.document.path):
            path = trees.first_difference(first.document.tree, other.document.tree, moved)
        if path is not None:
            raise StateError(
                f"{trees.dotted(path)} differs from rank to rank, and cannot be split among "
                "other ranks",
                "call resume() in the script, or write the loader's states alone, with "
                "save(reshard(...), folder)",
                str(other.document.path),
            )


def _put(checkpoint: Checkpoint, loader: Loader, states: Saved, edited: Edits) -> None:
    """Add a loader's new states to the files to be written. A new rank's file starts as a copy."""
    members, width = ranked(checkpoint, loader), loader.width
    if not members[0].digits:
        _require_alike(states, members[0].place)
    file_per_rank = loader.files.after is not None
    for rank in range(len(states) if file_per_rank else 1):
        member, name = members[rank % len(members)], loader.files.name(rank, width)
        document, tree = edited.get(name, (member.document, member.document.tree))
        if loader.last_key:
            held = [rank] if file_per_rank else range(len(states))
            values = {each: _stored(states[each], member) for each in held}
            value = _by_rank(trees.get(tree, loader.path), values, loader.last_key, width)
        else:
            value = _stored(states[rank], member)
        tree = trees.updated(tree, loader.path, value)
        before, after = parse(member.state), parse(states[rank])
        ranks = len(states)
        if ranks == 1 and not member.digits and after.sampler.count == before.sampler.count:
            # A shared state that has not moved still stands for as many ranks as before.
            ranks = trainers.recorded_world_size(loader) or 1
        edited[name] = document, trainers.keep_in_step(tree, loader, before, after, ranks)


def _stored(state: Mapping[str, Any], like: Member) -> Any:
    return pickle.dumps(state) if like.pickled else state


def _by_rank(old: Any, values: dict[int, Any], keys: Pattern | type[int], width: int) -> Any:
    """The container of the ranks' states, of the same type and with its other entries."""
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
