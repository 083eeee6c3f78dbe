"""Resume training on other ranks, workers or batch size, with no sample lost or repeated.

Inside Trainer, Lightning or Accelerate, call `attach`. In a loop of your own, call `resume` on a
torchdata `StatefulDataLoader`. Rank and world size always mean the data-parallel ones. Only
`attach` and `end_together` run collectives.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchkeel.state._attach import attach
    from torchkeel.state._checkpoints.checkpoint import load, save
    from torchkeel.state._errors import RepeatWarning, StateError
    from torchkeel.state._for_dcp import for_dcp
    from torchkeel.state._lockstep import end_together
    from torchkeel.state._map_style.repair import repair
    from torchkeel.state._map_style.sampler import ElasticSampler
    from torchkeel.state._reshard import reshard
    from torchkeel.state._resume import Resumed, resume
    from torchkeel.state._schema.loader import LoaderState, WorkerState, parse
    from torchkeel.state._schema.sampler import SamplerState
    from torchkeel.state._streams.dataset import ElasticStream
    from torchkeel.state._verify import Verification, verify
    from torchkeel.state._workers import get_worker_states, set_worker_states

__all__ = [
    "ElasticSampler",
    "ElasticStream",
    "LoaderState",
    "RepeatWarning",
    "Resumed",
    "SamplerState",
    "StateError",
    "Verification",
    "WorkerState",
    "attach",
    "end_together",
    "for_dcp",
    "get_worker_states",
    "load",
    "parse",
    "repair",
    "reshard",
    "resume",
    "save",
    "set_worker_states",
    "verify",
]

# Imported on first use, so that the command's `--help` does not wait for torch.
_HOMES = {
    "ElasticSampler": "_map_style.sampler",
    "ElasticStream": "_streams.dataset",
    "LoaderState": "_schema.loader",
    "RepeatWarning": "_errors",
    "Resumed": "_resume",
    "SamplerState": "_schema.sampler",
    "StateError": "_errors",
    "Verification": "_verify",
    "WorkerState": "_schema.loader",
    "attach": "_attach",
    "end_together": "_lockstep",
    "for_dcp": "_for_dcp",
    "get_worker_states": "_workers",
    "load": "_checkpoints.checkpoint",
    "parse": "_schema.loader",
    "repair": "_map_style.repair",
    "reshard": "_reshard",
    "resume": "_resume",
    "save": "_checkpoints.checkpoint",
    "set_worker_states": "_workers",
    "verify": "_verify",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
