"""`attach` for an `Accelerator`. The script owns the loop, so we follow its loaders."""

import functools
import logging
import re
from pathlib import Path
from typing import Any

from torchkeel.state._attach import position, prepared, schedule
from torchkeel.state._attach.counted import length_of
from torchkeel.state._attach.feed import Feed, log_resume
from torchkeel.state._attach.hooks import wrap
from torchkeel.state._attach.options import Options
from torchkeel.state._attach.position import Checkpoint, Position, Saved, SavedLoader
from torchkeel.state._errors import StateError
from torchkeel.state._upstream import replaced

logger = logging.getLogger("torchkeel.state")


def _stepped(wrapper: Any) -> Any:
    """The scheduler inside Accelerate's wrapper, unless DeepSpeed steps it."""
    return wrapper if schedule.is_deepspeeds(wrapper) else wrapper.scheduler


class AcceleratorHooks:
    def __init__(self, accelerator: Any, options: Options) -> None:
        if accelerator._dataloaders:
            raise StateError(
                "the Accelerator has prepared a loader already", "call attach() before prepare()"
            )
        self._accelerator, self._options = accelerator, options
        self._loaders: list[Any] = []
        self._training: list[int] = []
        """The loaders that were open during a backward pass."""
        self._used: dict[Feed, Position] = {}
        """Where each was at the last backward pass."""
        self._unstepped: dict[Feed, Position] = {}
        """Where accumulation began, if an epoch has ended since without an optimizer step."""
        self._resumed: dict[Any, tuple[Position, int]] = {}
        """Until the first backward pass: each loader's position, and the old job's steps there."""
        self._folder: Path | None = None
        self._checkpoint: Checkpoint | None = None
        wrap(accelerator, "prepare_data_loader", self._prepare)
        wrap(accelerator, "backward", self._backward)
        wrap(accelerator, "load_state", self._load_state)
        wrap(accelerator, "skip_first_batches", self._skip_first_batches)
        wrap(accelerator, "free_memory", self._free_memory)
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._read)

    def _prepare(self, stock: Any, data_loader: Any, *args: Any, **options: Any) -> Any:
        loader = stock(data_loader, *args, **options)
        if loader is data_loader:
            return loader
        loader = prepared.fed(
            self._accelerator, data_loader, loader, self._options.check_rows, None
        )
        loader.before_delivery = self._commit_if_stepped
        loader.trains = len(self._loaders) in self._training
        loader.feed.warn_if_fixed()
        self._loaders.append(loader)
        if text := self._restore(len(self._loaders) - 1):  # It was prepared after `load_state`.
            log_resume(self._accelerator.process_index, text)
        return loader

    def _free_memory(self, stock: Any, *objects: Any) -> Any:
        self._loaders, self._training, self._checkpoint, self._folder = [], [], None, None
        self._used, self._unstepped, self._resumed = {}, {}, {}
        return stock(*objects)

    def _commit_if_stepped(self, feed: Feed) -> None:
        # Gradients that are still being accumulated are not saved, so their batches come again.
        # So does a batch that the script took just before it left its loop.
        trains = any(loader.trains for loader in self._loaders if loader.feed is feed)
        used = not trains or self._used.get(feed) is feed.delivered
        if self._accelerator.sync_gradients and used:
            feed.commit()

    def _backward(self, stock: Any, *args: Any, **options: Any) -> Any:
        for index, loader in enumerate(self._loaders):
            if loader.is_open and index not in self._training:
                self._training.append(index)
                loader.trains = True
            loader.backward_passes += 1
            self._used[loader.feed] = loader.feed.delivered
            if self._accelerator.sync_gradients:
                self._unstepped.pop(loader.feed, None)
            elif loader.is_open and not loader.feed.delivered.steps:  # The epoch's last batch.
                self._unstepped.setdefault(loader.feed, loader.feed.trained)
            if loader.is_open and loader in self._resumed:
                self._refuse_own_skipping(loader, *self._resumed.pop(loader))
        return stock(*args, **options)

    def _refuse_own_skipping(self, loader: Any, start: Position, old_steps: int) -> None:
        """Some scripts resume by passing over batches with `continue`."""
        feed = loader.feed
        taken = (feed.delivered.total - start.total) // feed.source.per_step
        # A script may also fetch all batches of an optimizer step before it trains on any.
        allowed = 0 if loader.iteration > start.epoch else old_steps
        if taken > max(allowed, self._accelerator.gradient_accumulation_steps):
            raise StateError(
                f"the script has passed over {taken - 1} batches since load_state(), but the "
                "loader had gone on from the saved position already, so they would be lost",
                "remove the code that skips batches after a resume",
            )

    def _ticks(self, scheduler: Any, loader: Any) -> schedule.Ticks:
        accelerator, length = self._accelerator, length_of(loader)
        accumulation, per_step = accelerator.gradient_accumulation_steps, 1
        if scheduler.step_with_optimizer and not scheduler.split_batches:
            per_step = accelerator.num_processes
        per_epoch = None if length is None else -(-length // accumulation) * per_step
        samples = loader.feed.source.per_step * accumulation
        return schedule.Ticks(per_epoch, samples / per_step, per_step)

    @property
    def _schedulers(self) -> list[Any]:
        return [each for each in self._accelerator._schedulers if hasattr(each, "split_batches")]

    @property
    def _main(self) -> Any:
        return self._loaders[self._training[0] if self._training else 0]

    def _save(self, models: Any, weights: Any, folder: str) -> None:
        if not self._loaders:
            return
        for loader in self._loaders:
            self._commit_if_stepped(loader.feed)
        saved = Saved(
            self._accelerator.num_processes,
            tuple(self._saved(loader.feed) for loader in self._loaders),
            [schedule.record(_stepped(s), self._ticks(s, self._main)) for s in self._schedulers],
            {"training": self._training, "epochs": list(map(self._epoch, self._loaders))},
        )
        position.write(folder, self._accelerator.process_index, saved)

    def _epoch(self, loader: Any) -> int:
        """The script's, if it is ahead of the saved position's."""
        ahead = loader.feed.delivered.epoch if loader.feed in self._unstepped else 0
        return int(max(ahead, loader.catches_up_to))

    def _saved(self, feed: Feed) -> SavedLoader:
        """With `sync_with_dataloader=False`, gradients stay pending beyond the end of an epoch."""
        with replaced(feed, "trained", self._unstepped.get(feed, feed.trained)):
            return feed.saved()

    def _read(self, models: Any, folder: str) -> None:
        read = functools.partial(position.read, folder, self._options.trust)
        self._folder, self._checkpoint = Path(folder), None
        self._checkpoint = prepared.processes(self._accelerator).from_first(read)
        if self._checkpoint is None and any(self._folder.glob("dl_state_dict*.bin")):
            raise StateError(
                "the checkpoint holds a stock loader's state, which does not record its epoch",
                "finish that epoch without attach(), or remove dl_state_dict.bin to begin anew",
                folder,
            )
        if any(loader.is_open for loader in self._loaders):
            raise StateError(
                "load_state() was called while a prepared loader is iterating",
                "call it before the loop over the loader, or before iter(loader)",
            )

    def _load_state(self, stock: Any, *args: Any, **options: Any) -> Any:
        for scheduler in self._schedulers:
            scheduler.scheduler = schedule.unwrapped(scheduler.scheduler)
        result, process = stock(*args, **options), self._accelerator.process_index
        if self._checkpoint is None:
            log_resume(process, f"{self._folder} has no position, so loaders start afresh")
            return result
        first = self._checkpoint[0]
        assert first is not None
        # An added rank restores no count, and would synchronize at other batches than the rest.
        self._accelerator.step = 0
        self._unstepped, self._resumed = {}, {}
        self._training = list(first.trainer["training"])
        for index, loader in enumerate(self._loaders):
            loader.trains = index in self._training
        texts = [self._restore(index) for index in range(len(self._loaders))]
        if (main := self._training[0] if self._training else 0) < len(texts) and texts[main]:
            log_resume(process, texts[main])
            for each, saved in zip(self._schedulers, first.schedules, strict=False):
                ticks = self._ticks(each, self._main)
                paced = schedule.followed(_stepped(each), saved, ticks, self._main.feed)
                if paced is not each:
                    each.scheduler = paced
        return result

    def _restore(self, index: int) -> str:
        first = self._checkpoint and self._checkpoint[0]
        if not (self._checkpoint and first and index < len(first.loaders)):
            return ""
        # An evaluation that was broken off starts again, as in stock.
        if self._training and index not in self._training and first.loaders[index].position.steps:
            return ""
        loader = self._loaders[index]
        text: str = loader.feed.restore(position.by_rank(self._checkpoint, index))
        start, steps = loader.feed.trained, first.loaders[index].position.steps
        loader.iteration, loader.catches_up_to = start.epoch, first.trainer["epochs"][index]
        if start.steps and loader.catches_up_to <= start.epoch:
            self._resumed[loader] = start, steps
        return text

    def _skip_first_batches(self, stock: Any, dataloader: Any, num_batches: int = 0) -> Any:
        if not any(dataloader is loader for loader in self._loaders):
            return stock(dataloader, num_batches)
        if self._checkpoint is not None or not num_batches:
            return dataloader
        feed, source = dataloader.feed, prepared.map_source(dataloader.feed)
        if self._folder is not None:
            names = [path.name for path in self._folder.iterdir()]
            ranks = sum(bool(re.fullmatch(r"random_states_\d+\.pkl", name)) for name in names)
            drawn = source is not None and source.shuffling.sampler is not None
            if ranks != self._accelerator.num_processes or drawn:
                raise StateError(
                    "the checkpoint is from before attach(), and a count of batches means other "
                    f"samples {'with an order that was not saved' if drawn else 'on other ranks'}",
                    "resume it as it was saved and without attach(), or leave the skip out",
                    str(self._folder),
                )
        feed.start_at(Position(dataloader.iteration), skip=num_batches)
        return dataloader
