"""The commands. They import torch only when they run, so that `--help` is quick."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from torchkeel.state._cli import display
from torchkeel.state._values import spans

if TYPE_CHECKING:
    from torchkeel.state._containers.search import Checkpoint, Loader, Progress

app = typer.Typer(
    help="Inspect, reshard, verify and repair the checkpoints of torchdata's StatefulDataLoader.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Paths = Annotated[list[Path], typer.Argument(metavar="PATH...", help="A file, files or a folder.")]
Out = Annotated[Path, typer.Option(help="A new or empty folder for the output.")]
Key = Annotated[str | None, typer.Option(help="Picks one of several loaders.")]
Keys = Annotated[
    list[str] | None, typer.Option("--key", help="Picks one of several loaders. Repeatable.")
]
Trust = Annotated[bool, typer.Option("--trust", help="Let the files run code as they load.")]
Link = Annotated[bool, typer.Option("--link", help="Hard-link other files instead of copying.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")]
OldBatchSize = Annotated[int | None, typer.Option(help="Needed where a state counts batches.")]
OldWorldSize = Annotated[
    int | None, typer.Option(help="Checks the number of states, or how many ranks share one.")
]
_SAMPLER_DROP_LAST = typer.Option(help="The distributed sampler's drop_last.")


def _open(paths: list[Path], trust: bool, progress: "Progress") -> "Checkpoint":
    from torchkeel.state._containers.files import warn_if_unsafe
    from torchkeel.state._containers.search import search

    warn_if_unsafe(trust)
    return search(paths, trust, progress)


def _chosen(checkpoint: "Checkpoint", keys: list[str] | None) -> "list[Loader]":
    """The named loaders, or else all."""
    from torchkeel.state._containers.search import choose

    return [choose(checkpoint, key) for key in keys] if keys else checkpoint.loaders


@app.command()
def inspect(
    paths: Paths,
    key: Keys = None,
    old_batch_size: OldBatchSize = None,
    old_world_size: OldWorldSize = None,
    trust: Trust = False,
    json: Json = False,
) -> None:
    """Show each rank's and worker's progress, and what the states leave open."""
    with display.running() as progress:
        from torchkeel.state._containers.checkpoint import states_of
        from torchkeel.state._inspect import describe
        from torchkeel.state._model.job import read_job

        checkpoint = _open(paths, trust, progress)
        loaders = []
        for loader in _chosen(checkpoint, key):
            job = read_job(states_of(checkpoint, loader), old_world_size, old_batch_size)
            loaders.append({"key": loader.key, **describe(job)})
    if json:
        display.emit({"loaders": loaders})
    else:
        for described in loaders:
            display.show_loader(described)


@app.command()
def reshard(
    paths: Paths,
    out: Out,
    world_size: Annotated[int | None, typer.Option(help="New data-parallel ranks.")] = None,
    num_workers: Annotated[int | None, typer.Option(help="New workers per rank.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="New batch size per rank.")] = None,
    dataset_size: Annotated[int | None, typer.Option(help="len(dataset).")] = None,
    old_batch_size: OldBatchSize = None,
    old_world_size: OldWorldSize = None,
    sampler_drop_last: Annotated[bool | None, _SAMPLER_DROP_LAST] = None,
    allow_repeats: Annotated[
        bool, typer.Option("--allow-repeats", help="Step back a little instead of refusing.")
    ] = False,
    drop_worker_states: Annotated[
        bool, typer.Option("--drop-worker-states", help="Discard a map-style dataset's state.")
    ] = False,
    key: Keys = None,
    link: Link = False,
    trust: Trust = False,
    json: Json = False,
) -> None:
    """Write the checkpoint for other ranks, workers or batch size. A size not given stays."""
    with display.running() as progress:
        from torchkeel.state import _inspect, _reshard
        from torchkeel.state._containers.checkpoint import states_of, write
        from torchkeel.state._containers.search import choose
        from torchkeel.state._model.job import read_job

        checkpoint = _open(paths, trust, progress)
        changes, loaders = {}, []
        for loader in _chosen(checkpoint, key) if key else [choose(checkpoint, None)]:
            states = states_of(checkpoint, loader)
            changes[loader] = _reshard.reshard(
                states,
                world_size=world_size,
                num_workers=num_workers,
                batch_size=batch_size,
                dataset_size=dataset_size,
                old_batch_size=old_batch_size,
                old_world_size=old_world_size,
                sampler_drop_last=sampler_drop_last,
                allow_repeats=allow_repeats,
                drop_worker_states=drop_worker_states,
            )
            job = read_job(states, old_world_size, old_batch_size)
            assumed = _inspect.assumptions(job)
            if not dataset_size and not job.first.iterable and not job.first.sampler.elastic:
                assumed.append(
                    "the epoch's last batch is still to come: `dataset_size` checks that"
                )
            new_size = world_size or job.known_world_size
            if new_size != job.known_world_size:
                assumed += _left_as_it_was(checkpoint, loader, key or [])
            sizes = {"old_world_size": job.known_world_size, "world_size": new_size}
            loaders.append({"key": loader.key, **sizes, "assumptions": assumed})
        write(checkpoint, changes, out, link, progress)
    if json:
        display.emit({"out": str(out), "loaders": loaders})
        return
    for done in loaders:
        ranks = f"{done['old_world_size']} ranks to {done['world_size']}, " * bool(
            done["world_size"]
        )
        display.say(f"{done['key']}: {ranks}written to {out}", "bold")
        display.show_notes("assumed", done["assumptions"])  # type: ignore[arg-type]


def _left_as_it_was(checkpoint: "Checkpoint", loader: "Loader", keys: list[str]) -> list[str]:
    others = [each.key for each in checkpoint.loaders if each not in _chosen(checkpoint, keys)]
    notes = [f"{name} is not needed: it keeps its old position" for name in others]
    if loader.files.after is not None and loader.path:
        notes.append("all else in the ranks' files is alike: new ranks get copies of the old ones'")
    return notes


@app.command()
def verify(
    old: Annotated[Path, typer.Argument(help="The checkpoint as the old job saved it.")],
    new: Annotated[Path, typer.Argument(help="The one that the new job will load.")],
    dataset_size: Annotated[int, typer.Option(help="len(dataset).")],
    batch_size: Annotated[int, typer.Option(help="The new batch size per rank.")],
    old_batch_size: OldBatchSize = None,
    world_size: Annotated[int | None, typer.Option(help="Ranks that share one new state.")] = None,
    old_world_size: OldWorldSize = None,
    sampler_drop_last: Annotated[bool, _SAMPLER_DROP_LAST] = False,
    drop_last: Annotated[bool, typer.Option(help="The new loader's drop_last.")] = False,
    key: Key = None,
    trust: Trust = False,
    json: Json = False,
) -> None:
    """Replay both through real samplers. Exit 1 if samples are lost or repeated, or a rank lags."""
    with display.running() as progress:
        from torchkeel.state import _verify
        from torchkeel.state._containers.checkpoint import load

        result = _verify.verify(
            load(old, key=key, trust=trust),
            load(new, key=key, trust=trust),
            dataset_size=dataset_size,
            batch_size=batch_size,
            old_batch_size=old_batch_size,
            world_size=world_size,
            old_world_size=old_world_size,
            sampler_drop_last=sampler_drop_last,
            drop_last=drop_last,
            progress=lambda done, total: progress("replaying", done, total),
        )
    counts: dict[str, Any] = dataclasses.asdict(result)
    if json:
        display.emit({"ok": result.ok, **counts})
    else:
        display.show_counts({**counts, "steps": spans(set(result.steps))})
        if len(set(result.steps)) > 1:
            display.say("the ranks have different numbers of steps left, which hangs DDP", "red")
        display.say(*(("exact", "green") if result.ok else ("not exact", "red")))
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def repair(
    paths: Paths,
    out: Out,
    key: Keys = None,
    link: Link = False,
    trust: Trust = False,
    json: Json = False,
) -> None:
    """Write the checkpoint with the states mended that stock torchdata would resume wrongly."""
    with display.running() as progress:
        from torchkeel.state._containers.checkpoint import states_of, write
        from torchkeel.state._indexed.repair import mend
        from torchkeel.state._model.job import read_job

        checkpoint = _open(paths, trust, progress)
        changes, repairs = {}, []
        for loader in _chosen(checkpoint, key):
            job = read_job(states_of(checkpoint, loader))
            mended = list(map(mend, job.states, job.places))
            for rank, (_, faults) in enumerate(mended):
                repairs += [{"key": loader.key, "rank": rank, "fault": fault} for fault in faults]
            if any(faults for _, faults in mended):
                changes[loader] = [state.to_dict() for state, _ in mended]
        write(checkpoint, changes, out, link, progress)
    if json:
        display.emit({"out": str(out), "repairs": repairs})
        return
    display.show_notes("mended", [f"{r['key']}, rank {r['rank']}: {r['fault']}" for r in repairs])
    display.say(f"{'written' if repairs else 'nothing to mend; copied'} to {out}", "bold")
