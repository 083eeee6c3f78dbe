"""`attach` for a Lightning trainer.

Lightning ends an epoch by its own counters. At a resume we set them from the position: to the
epoch's length less the batches that are left, or to the start of the next epoch.
"""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from torchkeel.state._attach import position, schedule
from torchkeel.state._attach.counted import length_of
from torchkeel.state._attach.feed import Feed, log_resume
from torchkeel.state._attach.hooks import wrap
from torchkeel.state._attach.lightning_loaders import source_for
from torchkeel.state._attach.lightning_stock import BATCHES, adopt, stock_progress
from torchkeel.state._attach.loaders import FedLoader, mean_length, own_source
from torchkeel.state._attach.options import Options
from torchkeel.state._attach.position import Saved
from torchkeel.state._errors import StateError
from torchkeel.state._lockstep import Ranks
from torchkeel.state._streams.hugging_face import closing_at_once
from torchkeel.state._streams.rng import Rng
from torchkeel.state._upstream import replaced

KEY = "torchkeel_position"
_SKIP_VALIDATION = "increment_progress_to_evaluation_end"


def make_callback(package: str, options: Options) -> Any:
    return _callback_class(package)(package, options)


@functools.cache
def _callback_class(package: str) -> Any:
    """Lightning comes under two names, each with a `Callback` of its own."""
    return type("ResumeExactly", (_Hooks, importlib.import_module(package).Callback), {})


class _Loader(FedLoader):
    hooks: "_Hooks"

    def __iter__(self) -> Iterator[Any]:
        # Lightning starts the loader before we can restore it.
        if self.hooks.awaits_position:
            return iter(())
        return self.batches(self.hooks.trainer.current_epoch)

    # With these Lightning knows that the loader resumes. The state goes under our own key.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class _Hooks:
    trainer: Any

    def __init__(self, package: str, options: Options) -> None:
        self._package, self._options = package, options
        self._loaders: list[_Loader] = []
        self._checkpoint: list[Saved] | None = None
        self._stock: tuple[int, int] | None = None
        """The epoch of a checkpoint from before `attach`, and its batches in that epoch."""
        self._epoch, self._batches = 0, 0
        """After the last optimizer step, in Lightning's own count."""
        self._stretched: tuple[Any, Any] | None = None
        self._owes_validation = False
        """From the end of a batch after which validation is due, until it begins."""
        self._rngs_at_stop: tuple[Rng, torch.Tensor | None] | None = None
        """From before the validation that only `should_stop` brings about."""
        self._rngs_at_step: tuple[Rng, torch.Tensor | None] | None = None
        """For a save between two optimizer steps, whose batches will be read again."""
        self.awaits_position = False

    def __reduce__(self) -> Any:
        """Spawned processes get the trainer by pickle."""
        return make_callback, (self._package, self._options)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self.trainer, self._loaders, self._checkpoint, self._stock = trainer, [], None, None
        self.awaits_position, self._owes_validation, self._rngs_at_stop = False, False, None
        self._rngs_at_step = None
        self._originals: dict[int, Any] = {}
        self._epoch, self._batches = trainer.current_epoch, 0
        self._unwrap()
        wrap(trainer._data_connector, "_prepare_dataloader", self._note_original)
        wrap(trainer.fit_loop, "_load_combined_loader_states", self._put_feeds_in)
        wrap(trainer.fit_loop, "on_run_start", self._catch_up_on_validation)
        wrap(trainer.fit_loop.epoch_loop, "on_advance_end", self._after_batch)

    def _unwrap(self) -> None:
        vars(self.trainer._data_connector).pop("_prepare_dataloader", None)
        vars(self.trainer.fit_loop).pop("_load_combined_loader_states", None)
        vars(self.trainer.fit_loop).pop("on_run_start", None)
        vars(self.trainer.fit_loop.epoch_loop).pop("on_advance_end", None)
        vars(self.trainer.fit_loop.epoch_loop.val_loop).pop(_SKIP_VALIDATION, None)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._unwrap()
            for loader in self._loaders:
                loader.feed.source.close()

    def _note_original(self, stock: Any, dataloader: Any, *args: Any, **options: Any) -> Any:
        if isinstance(dataloader, _Loader):  # A CombinedLoader of the user's, from an earlier fit.
            dataloader = dataloader.stock
        loader = stock(dataloader, *args, **options)
        self._originals[id(loader)] = dataloader
        return loader

    @property
    def _ranks(self) -> Ranks:
        place = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return Ranks(place["rank"], place["num_replicas"])

    def _put_feeds_in(self, stock: Any) -> None:
        """Lightning has its loaders ready, and is about to start them."""
        combined, ranks, check_rows = (
            self.trainer.fit_loop._combined_loader,
            self._ranks,
            self._options.check_rows,
        )
        earlier, self._loaders = self._loaders, []
        for index, loader in enumerate(combined.flattened):
            if len(combined.flattened) == 1:
                source = source_for(
                    self._originals.get(id(loader), loader), loader, ranks, check_rows
                )
            else:
                source = own_source(loader, ranks, "it trains on several loaders", check_rows)
            is_stream = source.kind == "stream"
            length = mean_length(loader, ranks) if is_stream else length_of(loader)
            fed = _Loader(loader, Feed(source, ranks), length, is_stream and length is not None)
            fed.hooks = self
            if index < len(earlier):  # `reload_dataloaders_every_n_epochs`
                fed.feed.take_over(earlier[index].feed)
            elif index == 0:
                fed.feed.warn_if_fixed()
            self._loaders.append(fed)
        # Not by the setter: `trainer.train_dataloader` stays the user's, so that a callback that
        # looks at a batch does not move the position.
        combined._flattened, self._originals = self._loaders, {}
        for config in self.trainer.lr_scheduler_configs:
            if type(config.scheduler) is schedule.Paced:
                vars(config.scheduler)["feed"] = self._loaders[0].feed

    def _ticks(self) -> schedule.Ticks:
        trainer, accumulation = self.trainer, self.trainer.accumulate_grad_batches
        per_epoch = None
        if self._loaders[0].length is not None or trainer.num_training_batches != float("inf"):
            per_epoch = -(-int(self._full_length) // accumulation)
        return schedule.Ticks(per_epoch, self._loaders[0].feed.source.per_step * accumulation)

    @property
    def _full_length(self) -> Any:
        return (
            length_of(self.trainer.fit_loop._combined_loader) or self.trainer.num_training_batches
        )

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if not self._loaders or self.awaits_position:
            return
        checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)
        earlier = self._rngs_at_step if self._is_accumulating else self._rngs_at_stop
        rng, device_rng = earlier or self._rngs()
        own = {"epoch": self._epoch, "batches": self._batches, "device_rng": device_rng}
        own["owes_validation"] = self._owes_validation
        saved = Saved(
            trainer.world_size,
            tuple(loader.feed.saved() for loader in self._loaders),
            [schedule.record(c.scheduler, self._ticks()) for c in trainer.lr_scheduler_configs],
            own,
            rng,
        )
        # As tensors of bytes, which Lightning loads whatever a dataset's state holds.
        parts = Ranks(trainer.global_rank, trainer.world_size).gather(saved.to_bytes())
        checkpoint[KEY] = [torch.frombuffer(bytearray(raw), dtype=torch.uint8) for raw in parts]

    def _rngs(self) -> tuple[Rng, torch.Tensor | None]:
        if (device := self.trainer.strategy.root_device).type == "cpu":
            return Rng.current(), None
        return Rng.current(), torch.get_device_module(device).get_rng_state(device)

    @property
    def _is_accumulating(self) -> bool:
        return any(loader.feed.trained is not loader.feed.delivered for loader in self._loaders)

    def _validation_is_due(self) -> bool:
        """As it would be in a run that goes on."""
        loop = self.trainer.fit_loop
        with replaced(self.trainer, "should_stop", False):
            return bool(loop.epoch_loop._should_check_val_fx(loop._data_fetcher))

    def _after_batch(self, stock: Any, *args: Any) -> None:
        self._rngs_at_stop = None
        if self.trainer.should_stop and not self._owes_validation:
            self._rngs_at_stop = self._rngs()
        self._owes_validation = False
        stock(*args)
        if self.trainer.accumulate_grad_batches > 1 and not self._is_accumulating:
            self._rngs_at_step = self._rngs()

    def _catch_up_on_validation(self, stock: Any) -> None:
        """Lightning would skip it, and all later random numbers would differ."""
        stock()
        trainer, loop = self.trainer, self.trainer.fit_loop
        if not (self._checkpoint and trainer.enable_validation):
            return
        # In skipping it, Lightning starts the validation loader, which draws a seed.
        wrap(loop.epoch_loop.val_loop, _SKIP_VALIDATION, lambda _: None)
        if not self._checkpoint[0].trainer["owes_validation"]:
            return
        loop.epoch_loop.val_loop.on_iteration_done()
        epoch = trainer.current_epoch - (not self._batches)
        counts = loop.epoch_progress.current
        with replaced(counts, "processed", epoch), replaced(counts, "completed", epoch):
            trainer.validating = True
            loop.epoch_loop.val_loop.run()
            trainer.training = True

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        loop, place = checkpoint["loops"]["fit_loop"], f"{trainer.ckpt_path}[{KEY}]"
        loop["state_dict"].pop("combined_loader", None)
        self.awaits_position = True
        if KEY in checkpoint:
            parts = (part.cpu().numpy().tobytes() for part in checkpoint[KEY])
            self._checkpoint = [Saved.from_bytes(raw, self._options.trust, place) for raw in parts]
            epoch, batches = (self._checkpoint[0].trainer[name] for name in ("epoch", "batches"))
        else:
            epoch, batches = self._stock = stock_progress(trainer, loop, self._options)
        self._epoch, self._batches = epoch, batches
        begun = epoch + bool(batches)
        counts = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
        loop["epoch_progress"] = {"total": dict(counts), "current": dict(counts)}
        loop[BATCHES]["is_last_batch"] = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not self.awaits_position:
            return
        self.awaits_position, loop = False, trainer.fit_loop
        if self._checkpoint:
            text = self._restore(self._checkpoint)
        else:
            feeds = [loader.feed for loader in self._loaders]
            epoch, batches = self._stock or (trainer.current_epoch, 0)
            text, schedules = adopt(trainer, feeds, epoch, batches, self._options)
            self._follow(schedules)
        log_resume(trainer.global_rank, f"{text}, at step {trainer.global_step}")
        progress, feed = loop.epoch_loop.batch_progress, self._loaders[0].feed
        if self._batches and feed.delivered.epoch > self._epoch and len(self._loaders) == 1:
            # `drop_last` takes all that was left.
            loop.epoch_progress.increment_processed()
            loop.epoch_progress.increment_completed()
            self._epoch, self._batches = self._epoch + 1, 0
        if not self._batches:
            for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
                each.on_iteration_done()
            progress.total.completed = progress.total.processed
            # In later epochs Lightning starts the loader by itself, after the user's hooks.
            if trainer.current_epoch > 0:
                return
        else:
            self._batches = self._batches_done()
            late = loop.epoch_loop.restarted_on_train_batch_end
            for name in ("ready", "started", "processed", "completed"):
                setattr(progress.current, name, self._batches - (late and name == "completed"))
        with closing_at_once():  # Under FSDP, a pass may have begun before the checkpoint was read.
            iter(loop._data_fetcher)

    def _batches_done(self) -> int:
        """As many as leave Lightning just the batches that are left."""
        loader, limit = self._loaders[0], self.trainer.num_training_batches
        at, accumulation = loader.feed.delivered, self.trainer.accumulate_grad_batches
        if len(self._loaders) > 1:
            return self._batches
        left = loader.feed.source.steps_left(at)
        if left is None or loader.length is None:
            done = at.steps + loader.feed.skip
            done += -done % accumulation
        else:
            done = loader.length - left + loader.feed.skip
        return int(max(min(done, limit - 1), 0))

    def _restore(self, checkpoint: list[Saved]) -> str:
        trainer, first = self.trainer, checkpoint[0]
        if len(first.loaders) != len(self._loaders):
            raise StateError(
                f"the checkpoint is of {len(first.loaders)} loaders, not {len(self._loaders)}",
                "train on the same loaders as the old job",
            )
        texts = [
            loader.feed.restore(position.by_rank(checkpoint, index))
            for index, loader in enumerate(self._loaders)
        ]
        self._follow(first.schedules)
        at_first = Ranks(trainer.global_rank, trainer.world_size).from_first(Rng.current)
        if trainer.global_rank >= len(checkpoint):
            # Ranks that were seeded alike stay so. A stream may count on their shuffling alike.
            Rng.current().moved(at_first, first.rng).swap_in()
        else:
            own, device = checkpoint[trainer.global_rank], trainer.strategy.root_device
            own.rng.swap_in()
            if own.trainer["device_rng"] is not None and device.type != "cpu":
                torch.get_device_module(device).set_rng_state(own.trainer["device_rng"], device)
        return texts[0]

    def _follow(self, saved: list[dict[str, Any] | None]) -> None:
        if self.trainer.max_steps != -1:
            return
        feed, by_hand = (
            self._loaders[0].feed,
            not self.trainer.lightning_module.automatic_optimization,
        )
        for config, record in zip(self.trainer.lr_scheduler_configs, saved, strict=False):
            if by_hand or (config.interval == "step" and config.frequency == 1):
                config.scheduler = schedule.followed(config.scheduler, record, self._ticks(), feed)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._loaders[0].length is not None and self._stretched:
            trainer.fit_loop.max_batches, trainer.val_check_batch = self._stretched
        self._stretched = None

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        loop, loader = trainer.fit_loop, self._loaders[0]
        if len(self._loaders) == 1 and loader.feed.source.kind == "stream" and loader.length:
            self._end_with_stream(loader)
        self._deliver(loop.epoch_loop._num_ready_batches_reached())

    def _end_with_stream(self, loader: _Loader) -> None:
        """A stream's length is an estimate, and Lightning would end the epoch by it."""
        trainer, loop = self.trainer, self.trainer.fit_loop
        if self._full_length != loader.length:  # `limit_train_batches` decides.
            return
        progress = loop.epoch_loop.batch_progress
        progress.is_last_batch = loop._data_fetcher.done = last = loader.is_drained
        if last or progress.current.ready >= loop.max_batches:
            self._stretched = self._stretched or (loop.max_batches, trainer.val_check_batch)
            length = progress.current.ready + (not last)
            if trainer.val_check_batch == loop.max_batches:
                trainer.val_check_batch = length
            loop.max_batches = length

    def _deliver(self, last: bool) -> None:
        waiting = len(getattr(self.trainer.fit_loop._data_fetcher, "batches", ()))
        for loader in self._loaders:
            while loader.feed.ahead > waiting + loader.held:
                loader.feed.deliver(last=False)
            if last and (loader.feed.delivered.steps or loader.feed.restored is not None):
                loader.feed.end_epoch()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        epoch_loop = trainer.fit_loop.epoch_loop
        last = epoch_loop._num_ready_batches_reached()
        self._deliver(last)
        if last or not epoch_loop._should_accumulate():
            self._commit(last)
            # Ranks' clocks differ, and all must agree on this.
            by_clock = trainer._val_check_time_interval is not None
            self._owes_validation = not by_clock and self._validation_is_due()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # An epoch that `should_stop` or `max_steps` cut short is not over.
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if trainer.fit_loop.epoch_loop._num_ready_batches_reached() or not stopped:
            self._deliver(last=True)
            self._commit(last=True)
            self._rngs_at_stop = None

    def _commit(self, last: bool) -> None:
        loop = self.trainer.fit_loop
        epoch = loop.epoch_progress.current.started - 1
        self._epoch, self._batches = epoch, loop.epoch_loop.batch_progress.current.ready
        if last:
            self._epoch, self._batches = epoch + 1, 0
        for loader in self._loaders:
            loader.feed.commit()
