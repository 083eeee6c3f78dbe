"""The commands' options. They import torch only when they run, so that `--help` is quick."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from torchkeel.state._cli import display

app = typer.Typer(
    help="Inspect, reshard, verify and repair the checkpoints of torchdata's StatefulDataLoader.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)

Paths = Annotated[list[Path], typer.Argument(metavar="PATH...", help="A file, files or a folder.")]
Out = Annotated[Path, typer.Option(help="A new or empty folder for the output.")]
Key = Annotated[str | None, typer.Option(help="Picks one of several loaders.")]
Keys = Annotated[
    list[str] | None, typer.Option("--key", help="Picks one of several loaders. Repeatable.")
]
Trust = Annotated[bool, typer.Option("--trust", help="Let the files run code as they load.")]
Link = Annotated[bool, typer.Option("--link", help="Hard-link other files instead of copying.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, for scripts.")]
Sizes = list[int] | None
_OLD_BATCH_SIZE = "Needed where a state counts batches."
OldBatchSize = Annotated[int | None, typer.Option(help=_OLD_BATCH_SIZE)]
OldWorldSize = Annotated[
    int | None, typer.Option(help="The old data-parallel ranks, where they are not recorded.")
]
Sampler = Annotated[
    str | None,
    typer.Option(metavar="distributed", help="Says that the order is DistributedSampler's."),
]
_SAMPLER_DROP_LAST = typer.Option(help="The distributed sampler's drop_last.")


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("torchkeel-state", version("torchkeel-state"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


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
        from torchkeel.state._checkpoints.search import search
        from torchkeel.state._cli import actions

        checkpoint = search(paths, trust, progress)
        report = actions.inspect(checkpoint, key, old_world_size, old_batch_size)
    (display.emit if json else display.show_inspected)(report)


@app.command()
def reshard(
    paths: Paths,
    out: Out,
    world_size: Annotated[int | None, typer.Option(help="New data-parallel ranks.")] = None,
    num_workers: Annotated[int | None, typer.Option(help="New workers per rank.")] = None,
    batch_size: Annotated[Sizes, typer.Option(help="New batch size per rank.")] = None,
    dataset_size: Annotated[Sizes, typer.Option(help="len(dataset).")] = None,
    old_batch_size: Annotated[Sizes, typer.Option(help=_OLD_BATCH_SIZE)] = None,
    sampler: Sampler = None,
    epoch: Annotated[int | None, typer.Option(help="The states' epoch, for the record.")] = None,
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
    """Write the checkpoint for other ranks, workers or batch size. A size not given stays.

    All loaders in it are moved. For sizes that differ among them, give --key and the size for each.
    """
    with display.running() as progress:
        from torchkeel.state._checkpoints.search import search
        from torchkeel.state._cli import actions

        report = actions.reshard(
            search(paths, trust, progress, whole=True),
            key,
            out,
            link,
            progress,
            world_size=world_size,
            num_workers=num_workers,
            batch_size=batch_size,
            dataset_size=dataset_size,
            old_batch_size=old_batch_size,
            old_world_size=old_world_size,
            sampler_drop_last=sampler_drop_last,
            allow_repeats=allow_repeats,
            drop_worker_states=drop_worker_states,
            sampler=sampler,
            epoch=epoch,
        )
    (display.emit if json else display.show_resharded)(report)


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
    sampler: Sampler = None,
    key: Key = None,
    trust: Trust = False,
    json: Json = False,
) -> None:
    """Replay both through real samplers. Exit 1 unless the new one is known to be exact."""
    with display.running() as progress:
        from torchkeel.state import _verify
        from torchkeel.state._checkpoints.checkpoint import load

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
            sampler=cast(Any, sampler),
            progress=lambda done, total: progress("replaying", done, total),
        )
    report = {"ok": result.ok, **dataclasses.asdict(result)}
    (display.emit if json else display.show_verified)(report)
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
        from torchkeel.state._checkpoints.search import search
        from torchkeel.state._cli import actions

        checkpoint = search(paths, trust, progress, whole=True)
        report = actions.repair(checkpoint, key, out, link, progress)
    (display.emit if json else display.show_repaired)(report)
