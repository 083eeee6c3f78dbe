"""What the commands do to a checkpoint. Each returns what `--json` prints."""

import warnings
from pathlib import Path
from typing import Any

from torchkeel.state import _inspect, _reshard
from torchkeel.state._containers.checkpoint import write
from torchkeel.state._containers.files import warn_if_unsafe
from torchkeel.state._containers.ranks import lone_rank, states_of
from torchkeel.state._containers.search import Checkpoint, Loader, Progress, choose, search
from torchkeel.state._indexed.repair import mend
from torchkeel.state._model.job import Job, Loaded, read_job

Report = dict[str, Any]


def open_checkpoint(paths: list[Path], trust: bool, progress: Progress) -> Checkpoint:
    warn_if_unsafe(trust)
    return search(paths, trust, progress)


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
    **options: Any,
) -> Report:
    changes, reports = {}, []
    for loader in _named(checkpoint, keys) or [choose(checkpoint, None)]:
        states = states_of(checkpoint, loader)
        changes[loader] = _reshard.reshard(states, **options)
        job = read_job(states, options["old_world_size"], options["old_batch_size"])
        world_size = options["world_size"] or job.known_world_size
        reports.append(
            {
                "key": loader.key,
                "old_world_size": job.known_world_size,
                "world_size": world_size,
                "assumptions": _assumptions(job, loader, world_size, options["dataset_size"]),
            }
        )
    write(checkpoint, changes, out, link, progress)
    if any(report["world_size"] != report["old_world_size"] for report in reports):
        for other in checkpoint.loaders:
            if other not in changes:
                warnings.warn(
                    f"{other.key} was not resharded, and its states do not fit the new ranks; "
                    "name it in another `key`, or do not load it",
                    stacklevel=1,
                )
    return {"out": str(out), "loaders": reports}


def _assumptions(job: Job, loader: Loader, world_size: int | None, size: int | None) -> list[str]:
    assumed = _inspect.assumptions(job)
    first = job.first
    if not (size or first.iterable or first.finished or first.sampler.elastic):
        assumed.append("the epoch's last batch is still to come: `dataset_size` checks that")
    if world_size != job.known_world_size and loader.files.after is not None and loader.path:
        assumed.append("all else in the ranks' files is alike: new ranks get copies of the old")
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
