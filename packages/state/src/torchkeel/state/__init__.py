"""Resume a torchdata `StatefulDataLoader` on other ranks, workers or batch size, exactly.

Rank and world size always mean the data-parallel ones, and nothing here runs a collective.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchkeel.state._containers.checkpoint import load, save
    from torchkeel.state._errors import RepeatWarning, StateError
    from torchkeel.state._for_dcp import for_dcp
    from torchkeel.state._indexed.repair import repair
    from torchkeel.state._indexed.sampler import ElasticSampler
    from torchkeel.state._model.loader import LoaderState, WorkerState, parse
    from torchkeel.state._model.sampler import SamplerState
    from torchkeel.state._reshard import reshard
    from torchkeel.state._resume import Resumed, resume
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
    "ElasticSampler": "_indexed.sampler",
    "ElasticStream": "_streams.dataset",
    "LoaderState": "_model.loader",
    "RepeatWarning": "_errors",
    "Resumed": "_resume",
    "SamplerState": "_model.sampler",
    "StateError": "_errors",
    "Verification": "_verify",
    "WorkerState": "_model.loader",
    "for_dcp": "_for_dcp",
    "get_worker_states": "_workers",
    "load": "_containers.checkpoint",
    "parse": "_model.loader",
    "repair": "_indexed.repair",
    "reshard": "_reshard",
    "resume": "_resume",
    "save": "_containers.checkpoint",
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
