"""Work the position out from a checkpoint that Trainer wrote without `attach`."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torchkeel.state._attach import prepared
from torchkeel.state._attach.feed import Feed
from torchkeel.state._attach.position import Position
from torchkeel.state._attach.schedule import Ticks
from torchkeel.state._checkpoints.files import read_file, reading
from torchkeel.state._errors import StateError
from torchkeel.state._lockstep import Ranks

_REMEDY = "resume it without attach() until the next epoch, or pass ignore_data_skip=True"


@dataclass(frozen=True, slots=True)
class _OldJob:
    processes: int
    batch_size: int
    accumulation: int
    seed: int
    drop_last: bool
    strategy: str
    split_batches: bool


def _read_old_job(folder: Path) -> _OldJob:
    """From the pickled arguments, of which nothing is built or run."""
    path = folder / "training_args.bin"
    outline = read_file(path, trust=False, whole=False).tree
    with reading(path):
        args = outline.state
        shared = getattr(args.get("distributed_state"), "state", None) or {}
        names = [each.name for each in folder.iterdir()]
        counted = sum(bool(re.fullmatch(r"rng_state(_\d+)?\.pth", name)) for name in names)
        config = getattr(args.get("accelerator_config"), "state", None) or {}
        return _OldJob(
            processes=int(shared.get("num_processes") or counted),
            batch_size=args["per_device_train_batch_size"] * max(1, args.get("_n_gpu", 1)),
            accumulation=int(args["gradient_accumulation_steps"]),
            seed=int(args["seed"] if args.get("data_seed") is None else args["data_seed"]),
            drop_last=bool(args["dataloader_drop_last"]),
            strategy=str(args.get("train_sampling_strategy", "random")),
            split_batches=bool(config.get("split_batches")),
        )


def adopt(
    trainer: Any,
    feed: Feed,
    folder: Path,
    state: dict[str, Any],
    length: int | None,
    everyone: Ranks,
) -> tuple[str, dict[str, Any] | None]:
    """Set the feed's position. Returns what was resumed, and the record for the schedule."""
    old, args = everyone.from_first(lambda: _read_old_job(folder)), trainer.args
    ranks = old.processes * feed.ranks.world_size // everyone.world_size
    batch_size = state["train_batch_size"] if args.auto_find_batch_size else old.batch_size
    per_step = batch_size * (1 if old.split_batches else ranks)
    epoch, fraction = divmod(round(state["epoch"] or 0, 12), 1)
    epoch, fraction = int(epoch), 0 if args.ignore_data_skip else fraction
    source = None if feed.fixed else prepared.map_source(feed)
    if source is None:
        unchanged = (ranks, batch_size) == (feed.ranks.world_size, trainer._train_batch_size)
        if fraction and not unchanged:
            raise StateError(
                "the checkpoint is from before attach(), and does not tell the position of "
                f"{'a stream' if feed.source.kind == 'stream' else 'this loader'} at another size",
                f"resume it once on {ranks} ranks with batches of {batch_size}, and save again",
                str(folder),
            )
        length = length or state["max_steps"] * old.accumulation
        feed.start_at(Position(epoch), skip=round(fraction * length))
        return feed.describe(ranks, batch_size), None

    size = source.epoch_length
    batches = size // per_step if old.drop_last else -(-size // per_step)
    if abs(fraction * batches - (done := round(fraction * batches))) > 1e-6:
        raise StateError(
            f"epoch {state['epoch']} is no whole number of the {batches} steps that {size} "
            f"samples take on {ranks} ranks",
            f"use the old job's dataset, or {_REMEDY}",
            str(folder),
        )
    if source.shuffling.seed is not None:
        source.shuffling.seed += old.seed - (
            args.seed if args.data_seed is None else args.data_seed
        )
    cursor = source.seeded_cursor(epoch) if done else None
    if done and (cursor is None or old.strategy != args.train_sampling_strategy):
        raise StateError(
            "the checkpoint is from before attach(), and the order of its epoch was not saved",
            _REMEDY,
            str(folder),
        )
    samples = done * per_step
    at = Position(
        epoch, -(-samples // feed.source.per_step), samples, epoch * size + samples, cursor
    )
    if cursor:
        source.check(at)
    feed.start_at(Position(epoch + 1) if feed.source.steps_left(at) == 0 else at)
    ticks = Ticks(max(-(-batches // old.accumulation), 1), per_step * old.accumulation)
    record = {"ticks": asdict(ticks), "clock": float(state["global_step"]), "values": []}
    return feed.describe(ranks, batch_size), record
