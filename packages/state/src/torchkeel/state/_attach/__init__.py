"""Exact resumes inside other people's trainers.

A `Feed` stands in for the trainer's loader, and knows the position after the last batch that was
trained on. Its source gives the batches: `map_style`, `streams` or `counted`. One module for each
trainer connects that to the trainer's loop and checkpoint, and holds all of its private names.
"""

import sys
from typing import Any

from torchkeel.state._attach.options import Options
from torchkeel.state._errors import StateError
from torchkeel.state._values import MAX_RANKS, optional

_ATTACHED = "_torchkeel_state_attached"


def attach(
    trainer: Any,
    *,
    old_world_size: int | None = None,
    old_batch_size: int | None = None,
    check_rows: bool = True,
    trust: bool = False,
) -> None:
    """Make a trainer resume without losing or repeating samples, even if the job's size changes.

    The number of ranks, the loader workers, the batch size and the gradient accumulation may all
    change. Call it once on every rank before training, and for an `Accelerator` before `prepare`.
    The position in the data goes into the trainer's own checkpoints, which still load without
    torchkeel. A set-up that cannot be resized warns when training starts, and raises `StateError`
    if you resize it. For a `transformers.Trainer`, `resume_from_checkpoint=True` then takes the
    newest complete checkpoint, or starts afresh if the job has none yet.

    Args:
        trainer: A `transformers.Trainer`, a `lightning.Trainer` or an `accelerate.Accelerator`.
        old_world_size: The data-parallel ranks of a Lightning checkpoint from before `attach`.
        old_batch_size: That checkpoint's batch size on each rank.
        check_rows: Turn it off if the content of a stream's rows is random, and their order is not.
        trust: Let a stream's saved state hold objects of any class, whose loading can run code.

    Examples:
        Train on 8 of 20 samples in batches of 4, and on the rest in batches of 3.

        >>> import contextlib, io, transformers
        >>> class Model(torch.nn.Linear):
        ...     def forward(self, x):
        ...         seen.extend(x.tolist())
        ...         return {"loss": self.weight.sum() * x.sum()}
        >>> def train(batch_size, max_steps, resume):
        ...     args = transformers.TrainingArguments(
        ...         "out", per_device_train_batch_size=batch_size, max_steps=max_steps,
        ...         use_cpu=True, report_to=[], disable_tqdm=True)
        ...     data = [{"x": x} for x in range(20)]
        ...     trainer = transformers.Trainer(Model(1, 1), args, train_dataset=data)
        ...     state.attach(trainer)
        ...     with contextlib.redirect_stdout(io.StringIO()):
        ...         trainer.train(resume_from_checkpoint=resume)
        >>> seen = []
        >>> train(4, max_steps=2, resume=False)
        >>> train(3, max_steps=6, resume=True)
        >>> sorted(seen) == list(range(20))
        True
    """
    options = Options(
        optional("old_world_size", old_world_size, most=MAX_RANKS),
        optional("old_batch_size", old_batch_size),
        bool(check_rows),
        bool(trust),
    )
    if getattr(trainer, _ATTACHED, False):
        raise StateError("attach() was already called for this trainer", "call it once")
    if _is_a(trainer, "transformers.trainer", "Trainer"):
        from torchkeel.state._attach.transformers import TrainerHooks

        TrainerHooks(trainer, options)
    elif _is_a(trainer, "accelerate.accelerator", "Accelerator"):
        from torchkeel.state._attach.accelerate import AcceleratorHooks

        AcceleratorHooks(trainer, options)
    elif package := next((p for p in _LIGHTNING if _is_a(trainer, p, "Trainer")), None):
        from torchkeel.state._attach.lightning import make_callback

        trainer.callbacks.insert(0, make_callback(package, options))
    else:
        raise StateError(
            "expected a transformers.Trainer, a lightning.Trainer or an Accelerator, found "
            f"{type(trainer).__name__}",
            "in a loop of your own, use resume(loader, load(folder))",
        )
    setattr(trainer, _ATTACHED, True)


_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")


def _is_a(value: object, module: str, name: str) -> bool:
    """Without importing a trainer that the job does not use."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
