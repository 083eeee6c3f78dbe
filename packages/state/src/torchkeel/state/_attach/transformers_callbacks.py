"""The state of a Trainer's callbacks, which stock saves and by default does not load."""

from typing import Any

import transformers


def restore_callbacks(trainer: Any) -> None:
    """In place, so that each keeps the arguments that the script gives it now."""
    if trainer.args.restore_callback_states_from_checkpoint:
        return
    for name, saved in (trainer.state.stateful_callbacks or {}).items():
        callbacks = [c for c in trainer.callback_handler.callbacks if type(c).__name__ == name]
        # For several of one class, stock adds to a list at each save.
        states = saved if isinstance(saved, list) else [saved]
        for callback, state in zip(reversed(callbacks), reversed(states), strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def has_finished(trainer: Any) -> str | None:
    """Why a resumed job takes no more steps, if so."""
    if trainer.state.global_step >= trainer.state.max_steps:
        return "the job has already finished"
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, transformers.EarlyStoppingCallback) and (
            callback.early_stopping_patience_counter >= max(callback.early_stopping_patience, 1)
        ):
            return "the job has already stopped early; raise early_stopping_patience to go on"
    return None
