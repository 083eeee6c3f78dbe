"""Work the position out from a checkpoint that Lightning wrote without `attach`."""

import os
from typing import Any

from torch.utils import data

from torchkeel.state._attach import schedule
from torchkeel.state._attach.feed import Feed
from torchkeel.state._attach.map_style import MapSource
from torchkeel.state._attach.options import Options
from torchkeel.state._attach.position import Position
from torchkeel.state._errors import StateError

BATCHES = "epoch_loop.batch_progress"


def stock_progress(trainer: Any, loop: dict[str, Any], options: Options) -> tuple[int, int]:
    """The epoch to go on with, and the batches that were done in it."""
    epochs, progress = loop["epoch_progress"]["current"], loop[BATCHES]
    batches, limit = progress["current"]["processed"], trainer.limit_train_batches
    if progress["is_last_batch"] or (type(limit) is int and batches == limit) or not batches:
        return epochs["started"] - (not batches and epochs["started"] > epochs["processed"]), 0
    if options.old_world_size is None or options.old_batch_size is None:
        raise StateError(
            "the checkpoint is from before attach(), and records neither the number of ranks "
            "nor the batch size",
            "pass `old_world_size` and `old_batch_size`, as in "
            "`attach(trainer, old_world_size=8, old_batch_size=32)`",
            str(trainer.ckpt_path),
        )
    return epochs["started"] - 1, batches


def adopt(
    trainer: Any, feeds: list[Feed], epoch: int, batches: int, options: Options
) -> tuple[str, list[dict[str, Any] | None]]:
    """Set the feeds' position. Returns what was resumed, and the records for the schedules."""
    feed, source = feeds[0], feeds[0].source
    ranks = options.old_world_size or feed.ranks.world_size
    size = options.old_batch_size or source.batch_size
    unchanged = (ranks, size) == (feed.ranks.world_size, source.batch_size)
    if not batches:
        for each in feeds:
            each.start_at(Position(epoch))
    elif isinstance(source, MapSource) and not feed.fixed:
        feed.start_at(_position(source, epoch, batches * ranks * size, ranks))
    elif unchanged and len(feeds) == 1 and source.kind == "stream":
        feed.start_at(Position(epoch), skip=batches)
    else:
        raise StateError(
            "the checkpoint is from before attach(), and does not tell this loader's position",
            f"use one from the end of an epoch, or for a stream, resume once on {ranks} ranks "
            f"with batches of {size} and save again",
        )
    records = []
    if isinstance(source, MapSource) and not unchanged and trainer.global_step:
        # The old accumulation shows in how many batches the steps took.
        taken = trainer.fit_loop.epoch_loop.batch_progress.total.processed
        step = ranks * size * max(-(-taken // trainer.global_step), 1)
        ticks = schedule.Ticks(-(-source.epoch_length // step), step)
        records = [schedule.stock_record(c.scheduler, ticks) for c in trainer.lr_scheduler_configs]
    return feed.describe(ranks, size), records


def _position(source: MapSource, epoch: int, samples: int, old_ranks: int) -> Position:
    """The position of a checkpoint from before `attach`, in the order that Lightning had."""
    shuffling = source.shuffling
    # On several ranks Lightning shuffles by its seed, whatever the user's sampler does.
    if shuffling.spare_sampler is not None and old_ranks > 1:
        shuffling.sampler, shuffling.seed = None, int(os.environ.get("PL_GLOBAL_SEED", 0))
    elif shuffling.spare_sampler is not None:
        shuffles = isinstance(shuffling.spare_sampler, data.RandomSampler)
        shuffling.sampler, shuffling.seed = shuffling.spare_sampler if shuffles else None, None
    if (cursor := source.seeded_cursor(epoch)) is None:
        raise StateError(
            "the checkpoint is from before attach(), and the order of its epoch was not saved",
            "use one from the end of an epoch",
        )
    if samples >= source.epoch_length:
        raise StateError(
            f"that makes {samples} samples in mid-epoch, but the dataset has {source.epoch_length}",
            "check `old_world_size` and `old_batch_size`",
        )
    at = Position(epoch, -(-samples // source.per_step), samples, samples, cursor)
    source.check(at)
    return at if source.steps_left(at) else Position(epoch + 1)
