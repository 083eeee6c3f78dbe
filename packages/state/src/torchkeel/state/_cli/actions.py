"""What the commands do to a checkpoint. Each returns what `--json` prints."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torchkeel.state import _inspect, _reshard
from torchkeel.state._checkpoints.checkpoint import write
from torchkeel.state._checkpoints.ranks import lone_rank, states_of
from torchkeel.state._checkpoints.search import Checkpoint, Loader, Progress, choose
from torchkeel.state._errors import StateError
from torchkeel.state._map_style.repair import mend
from torchkeel.state._schema.job import Job, Loaded, read_job

Report = dict[str, Any]


def _named(checkpoint: Checkpoint, keys: list[str] | None) -> list[Loader]:
    return list(dict.fromkeys(choose(checkpoint, key) for key in keys or ()))


def inspect(
    checkpoint: Checkpoint,
    keys: list[str] | None,
    old_world_size: int | None,
    old_batch_size: int | None,
) -> Report:
    reports = []
    for loader in _named(checkpoint, keys) or checkpoint.loaders:
        if (rank := lone_rank(checkpoint, loader)) is None:
            states = states_of(checkpoint, loader)
        else:  # Too little to go on from, but enough to look at.
            states = Loaded([loader.members[0].state], [loader.members[0].place], shared=True)
        job = read_job(states, old_world_size, old_batch_size)
        reports.append({"key": loader.key, **_inspect.describe(job, first_rank=rank or 0)})
    return {"loaders": reports}


def reshard(
    checkpoint: Checkpoint,
    keys: list[str] | None,
    out: Path,
    link: bool,
    progress: Progress,
    **given: Any,
) -> Report:
    changes, reports = {}, []
    loaders = _named(checkpoint, keys) or checkpoint.loaders
    for loader, options in zip(loaders, _by_loader(loaders, bool(keys), given), strict=True):
        states = states_of(checkpoint, loader)
        changes[loader] = _reshard.reshard(states, **options)
        job = read_job(states, options["old_world_size"], options["old_batch_size"])
        world_size = options["world_size"] or job.known_world_size
        reports.append(
            {
                "key": loader.key,
                "old_world_size": job.known_world_size,
                "world_size": world_size,
                "assumptions": _assumptions(read_job(changes[loader]), job),
            }
        )
    write(checkpoint, changes, out, link, progress)
    return {"out": str(out), "loaders": reports}


def _by_loader(loaders: list[Loader], named: bool, given: dict[str, Any]) -> list[dict[str, Any]]:
    """Each loader's options. A size is given once for all that are named, or once for each."""
    options = [dict(given) for _ in loaders]
    for name in ("dataset_size", "batch_size", "old_batch_size"):
        values = given[name] or [None]
        if (given[name] and len(loaders) > 1 and not named) or len(values) not in (1, len(loaders)):
            raise StateError(
                f"it is not clear which of the {len(loaders)} loaders `{name}` is meant for",
                f"give it once after each `key`: {', '.join(repr(each.key) for each in loaders)}",
            )
        for index, own in enumerate(options):
            own[name] = values[index % len(values)]
    return options


def _assumptions(new: Job, old: Job) -> list[str]:
    first, facts = old.first, new.first.facts
    assumed = _inspect.assumptions(replace(old, states=(replace(first, facts=facts),)))
    if not (facts.size or first.iterable or first.finished or first.sampler.elastic):
        assumed.append("the epoch's last batch is still to come: `dataset_size` checks that")
    return assumed


def repair(
    checkpoint: Checkpoint, keys: list[str] | None, out: Path, link: bool, progress: Progress
) -> Report:
    changes, repairs = {}, []
    for loader in _named(checkpoint, keys) or checkpoint.loaders:
        job = read_job(states_of(checkpoint, loader))
        mended = list(map(mend, job.states, job.places))
        for rank, (_, faults) in enumerate(mended):
            repairs += [{"key": loader.key, "rank": rank, "fault": fault} for fault in faults]
        if any(faults for _, faults in mended):
            changes[loader] = [state.to_dict() for state, _ in mended]
    write(checkpoint, changes, out, link, progress)
    return {"out": str(out), "repairs": repairs}
