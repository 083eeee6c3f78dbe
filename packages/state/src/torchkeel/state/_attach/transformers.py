"""`attach` for a `transformers.Trainer`.

Stock works the position out from `global_step`, which fails at another global batch. We keep
`global_step` as it is, tell the loop the epoch and how long the rest of it is, and skip nothing.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import transformers

from torchkeel.state._attach import position, prepared, schedule
from torchkeel.state._attach.counted import length_of
from torchkeel.state._attach.feed import Feed, log_resume
from torchkeel.state._attach.hooks import wrap
from torchkeel.state._attach.loaders import FedLoader, own_source
from torchkeel.state._attach.options import Options
from torchkeel.state._attach.position import Checkpoint, Position, Saved
from torchkeel.state._attach.transformers_callbacks import has_finished, restore_callbacks
from torchkeel.state._attach.transformers_checkpoints import (
    STATE_FILE,
    has_a_torn_rng_file,
    newest_complete,
)
from torchkeel.state._attach.transformers_stock import adopt
from torchkeel.state._errors import StateError
from torchkeel.state._upstream import replaced


class _OwnLoader(FedLoader):
    """Around a loader that Accelerate has not prepared."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if hasattr(self.stock, "set_epoch"):
            self.stock.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        for batch in self.batches(self.epoch):
            self.feed.deliver(self.is_drained)
            yield batch


class _Run:
    """One call of `train`."""

    feed: Feed
    stock_loader: Any
    length: int | None
    ticks: schedule.Ticks
    start: Position
    steps_in_epoch: int

    def __init__(self, folder: str | None) -> None:
        self.folder = folder
        self.checkpoint: Checkpoint | None = None
        self.schedule: dict[str, Any] | None = None
        self.last_saved: str | None = None
        self.epoch = 0
        self.began = False


@cache
def _wrap_the_inherited_train() -> None:
    """A subclass may be the one that passes True, to `super().train`."""
    stock = transformers.Trainer.train

    @wraps(stock)
    def train(trainer: Any, *args: Any, **options: Any) -> Any:
        for hooks in trainer.callback_handler.callbacks:
            if isinstance(hooks, TrainerHooks) and hooks._trainer is trainer:
                return hooks._train(partial(stock, trainer), *args, **options)
        return stock(trainer, *args, **options)

    transformers.Trainer.train = train


class TrainerHooks(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer, self._options = trainer, options
        self._run: _Run | None = None
        for name in (
            "train",
            "_inner_training_loop",
            "get_train_dataloader",
            "set_initial_training_values",
            "_init_training_state",
            "create_scheduler",
            "_run_epoch",
            "_save_checkpoint",
        ):
            wrap(trainer, name, getattr(self, f"_{name.lstrip('_')}"))
        _wrap_the_inherited_train()
        # First, so that the other callbacks see the corrected epoch and last step.
        trainer.callback_handler.callbacks.insert(0, self)

    def _train(self, stock: Any, *args: Any, **options: Any) -> Any:
        if (args[0] if args else options.get("resume_from_checkpoint")) is True:
            limits, trust = self._trainer.args, self._options.trust
            if limits.save_only_model:
                raise StateError(
                    "with save_only_model=True, a resume would reset the optimizer",
                    "leave save_only_model out, or name the checkpoint if that is what you want",
                )
            by_steps = limits.save_strategy == "steps" and limits.save_steps >= 1
            first_save = limits.save_steps if by_steps else None
            folder = prepared.processes(self._trainer.accelerator).from_first(
                lambda: newest_complete(limits.output_dir, first_save, trust)
            )
            if args:
                return stock(folder, *args[1:], **options)
            options["resume_from_checkpoint"] = folder
        return stock(*args, **options)

    def _inner_training_loop(self, stock: Any, *args: Any, **options: Any) -> Any:
        trainer = self._trainer
        if trainer.get_sp_size() > 1:
            raise StateError("attach() does not support DeepSpeed's sequence parallelism")
        self._run = _Run(options.get("resume_from_checkpoint"))
        try:
            return stock(*args, **options)
        finally:
            trainer.lr_scheduler = schedule.unwrapped(trainer.lr_scheduler)

    def _get_train_dataloader(self, stock: Any) -> Any:
        trainer, run = self._trainer, self._run
        if run is None or hasattr(run, "feed"):  # Someone else wants to look at the data.
            return stock()
        accelerator, built = trainer.accelerator, []
        originals: dict[int, tuple[Any, Any]] = {}

        def prepare(loader: Any, *args: Any, **options: Any) -> Any:
            result = prepare_stock(loader, *args, **options)
            originals[id(result)] = loader, result
            return result

        def build(*args: Any, **options: Any) -> Any:
            built.append(build_stock(*args, **options))
            return built[-1]

        prepare_stock, build_stock = accelerator.prepare_data_loader, trainer._get_dataloader
        with (
            replaced(accelerator, "prepare_data_loader", prepare),
            replaced(trainer, "_get_dataloader", build),
        ):
            loader = run.stock_loader = stock()
        kind, check_rows = type(trainer), self._options.check_rows
        own = f"{kind.__name__} builds its own loader"
        # An override that only passes on the stock loader changes nothing.
        passed_on = any(loader is each for each in built) and (
            kind._get_train_sampler is transformers.Trainer._get_train_sampler
        )
        is_stock = (
            kind.get_train_dataloader is transformers.Trainer.get_train_dataloader or passed_on
        )
        if id(loader) in originals and prepared.is_prepared(loader):
            original = originals[id(loader)][0]
            loader = prepared.fed(
                accelerator, original, loader, check_rows, None if is_stock else own
            )
        else:
            ranks = prepared.data_parallel(accelerator)
            source = own_source(loader, ranks, own, check_rows)
            feed, unknown = Feed(source, ranks), source.steps_left(Position()) is None
            loader = _OwnLoader(loader, feed, length_of(loader), looks_ahead=unknown)
        run.feed, run.length = loader.feed, length_of(loader)
        run.feed.warn_if_fixed()
        return loader

    def _set_initial_training_values(self, stock: Any, args: Any, dataloader: Any) -> Any:
        run = self._run
        epochs, per_epoch, *same, steps_in_epoch, max_steps = values = stock(args, dataloader)
        if run is None or run.began:
            return values
        accumulation = args.gradient_accumulation_steps
        samples = run.feed.source.per_step * accumulation
        run.ticks = schedule.Ticks(None if run.length is None else per_epoch, samples)
        if run.folder is None:
            return values
        state = json.loads(Path(run.folder, STATE_FILE).read_text(encoding="utf-8"))
        text = self._restore(run, run.folder, state)
        log_resume(args.process_index, f"{text}, at step {state['global_step']}")
        if run.length is not None:
            epoch, left = run.feed.trained.epoch, -(-self._batches_left(run) // accumulation)
            if args.max_steps > 0:
                later = max(max_steps - state["global_step"] - left, 0)
                epochs = epoch + 1 + -(-later // per_epoch)
            else:
                max_steps += state["global_step"] - (epoch + 1) * per_epoch + left
                max_steps = max(max_steps, state["global_step"])
        return (epochs, per_epoch, *same, steps_in_epoch, max_steps)

    def _restore(self, run: _Run, folder: str, state: dict[str, Any]) -> str:
        trainer, feed = self._trainer, run.feed
        everyone = prepared.processes(trainer.accelerator)
        run.checkpoint = everyone.from_first(lambda: position.read(folder, self._options.trust))
        if run.checkpoint is None:
            text, run.schedule = adopt(trainer, feed, Path(folder), state, run.length, everyone)
            return text
        first, saved = run.checkpoint[0], position.by_rank(run.checkpoint, 0)
        assert first is not None
        [run.schedule] = first.schedules
        if trainer.args.ignore_data_skip:
            start = Position(first.loaders[0].position.epoch)
            saved = [each and replace(each, position=start) for each in saved]
        return feed.restore(saved)

    def _batches_left(self, run: _Run) -> int:
        feed = run.feed
        if (left := feed.source.steps_left(feed.delivered)) is None:
            left = (run.length or 0) - feed.delivered.steps
        return max(left - feed.skip, 1)

    def _init_training_state(self, stock: Any, *args: Any, **options: Any) -> Any:
        epoch_and_batches, run = stock(*args, **options), self._run
        if run is None or run.folder is None:
            return epoch_and_batches
        self._trainer.state.train_batch_size = self._trainer._train_batch_size
        restore_callbacks(self._trainer)
        if reason := has_finished(self._trainer):
            log_resume(self._trainer.args.process_index, reason)
        return run.feed.trained.epoch, 0

    def _create_scheduler(
        self, stock: Any, num_training_steps: int, *args: Any, **options: Any
    ) -> Any:
        """With the first run's length, which also keeps a warm-up that was given in steps."""
        run, limits = self._run, self._trainer.args
        per_epoch = run and run.schedule and run.schedule["ticks"]["per_epoch"]
        if run and not run.began and per_epoch and limits.max_steps <= 0:
            num_training_steps = math.ceil(limits.num_train_epochs * per_epoch)
        return stock(num_training_steps, *args, **options)

    def _run_epoch(self, stock: Any, **options: Any) -> None:
        run, trainer = self._run, self._trainer
        assert run is not None
        feed, accumulation = run.feed, trainer.args.gradient_accumulation_steps
        resumes, run.began, run.epoch = not run.began and run.folder, True, options["epoch"]
        if resumes:
            self._resume(run)
            if has_finished(trainer):
                trainer.control.should_training_stop = True
                return
        if feed.source.steps_left(feed.delivered) is None:
            # A stream's end shows only by reading, and `on_step_end` then ends the epoch.
            steps = 2 * max(trainer.state.max_steps, options["num_update_steps_per_epoch"]) + 64
            batches = steps * accumulation
        else:
            batches = self._batches_left(run)
        run.start, run.steps_in_epoch = feed.delivered, options["steps_in_epoch"]
        in_mid_epoch = resumes and (run.start.steps or feed.skip)
        before = trainer.state.global_step
        options |= {
            "resume_from_checkpoint": None,
            "steps_in_epoch": batches,
            "num_update_steps_per_epoch": -(-batches // accumulation),
        }
        stock(**options)
        if in_mid_epoch and trainer.state.global_step == before:
            trainer.control.should_training_stop = False  # `drop_last` took all that was left.

    def _resume(self, run: _Run) -> None:
        trainer, process = self._trainer, self._trainer.args.process_index
        if run.folder and not has_a_torn_rng_file(run.folder, process):
            trainer._load_rng_state(run.folder)
        # Stock finds no file when the ranks change to one or from one.
        if run.checkpoint and process < len(run.checkpoint) and (own := run.checkpoint[process]):
            own.rng.swap_in()
        if trainer.args.max_steps <= 0:
            rebuilt = not trainer._created_lr_scheduler
            trainer.lr_scheduler = schedule.followed(
                trainer.lr_scheduler, run.schedule, run.ticks, run.feed, rebuilt
            )

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A callback that looks at a batch must not move the position.
        assert self._run is not None
        self._trainer.callback_handler.train_dataloader = self._run.stock_loader

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run = self._run
        assert run is not None
        feed, at = run.feed, run.feed.delivered
        feed.commit()
        last = at.epoch > run.epoch
        control.should_epoch_stop |= last
        if run.length is None:
            steps = run.start.steps + (at.total - run.start.total) // feed.source.per_step
            state.epoch = run.epoch + steps / run.steps_in_epoch
            return
        done = run.length if last else max(run.length - self._batches_left(run), 0)
        state.epoch = run.epoch + done / run.length
        # A stream's length is an estimate, and whole epochs end where it does.
        if args.max_steps <= 0 and args.num_train_epochs % 1 == 0:
            if last and at.epoch >= args.num_train_epochs:
                state.max_steps = state.global_step
            else:
                state.max_steps = max(state.max_steps, state.global_step + 1)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run = self._run
        assert run is not None
        if run.feed.delivered.epoch == run.epoch and not control.should_training_stop:
            run.feed.end_epoch()  # A callback has ended it on purpose.
            run.feed.commit()

    def _save_checkpoint(self, stock: Any, *args: Any, **options: Any) -> Any:
        trainer, run = self._trainer, self._run
        if run is None or not hasattr(run, "ticks"):
            return stock(*args, **options)

        # All ranks pass here with the folder, before it is uploaded or older ones are deleted.
        def save_model(output_dir: str, *args: Any, **options: Any) -> None:
            # An earlier attempt's file would mark this save as complete.
            own = [Path(folder).resolve() for folder in (run.folder, run.last_saved) if folder]
            if limits.should_save and Path(output_dir).resolve() not in own:
                Path(output_dir, STATE_FILE).unlink(missing_ok=True)
            run.last_saved = output_dir
            save_stock(output_dir, *args, **options)
            paced = schedule.record(trainer.lr_scheduler, run.ticks)
            loader = run.feed.saved()
            saved = Saved(trainer.accelerator.num_processes, (loader,), [paced])
            position.write(output_dir, limits.process_index, saved)
            # If a rank hangs before its save, the last complete checkpoint must not be deleted.
            at_risk = limits.should_save and limits.save_total_limit and loader.ranks_needed > 1
            if at_risk and not position.all_arrive(output_dir, saved.processes, trust):
                limits.save_total_limit += 1

        save_stock, limits, trust = trainer.save_model, trainer.args, self._options.trust
        with (
            replaced(trainer, "save_model", save_model),
            replaced(limits, "save_total_limit", limits.save_total_limit),
        ):
            return stock(*args, **options)
