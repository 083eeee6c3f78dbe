"""Catch silent mis-training: a watch, an audit, and a checked decorator for module transforms.

Names load on first use, so that the command starts without torch, and the decorator without FSDP.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchkeel.contract._agree.run import assert_ranks_agree
    from torchkeel.contract._audit.run import audit
    from torchkeel.contract._audit.snapshots import Snapshot, snapshot
    from torchkeel.contract._errors import ContractError
    from torchkeel.contract._history import applied
    from torchkeel.contract._report import Finding, Report
    from torchkeel.contract._state_dict import canonical_state_dict, load_canonical_state_dict
    from torchkeel.contract._transform.decorator import contract
    from torchkeel.contract._transform.effects import Effect
    from torchkeel.contract._typed import checkpoint, fully_shard, is_fully_sharded, replicate
    from torchkeel.contract._watch.api import Watch, watch

__all__ = [
    "ContractError",
    "Effect",
    "Finding",
    "Report",
    "Snapshot",
    "Watch",
    "applied",
    "assert_ranks_agree",
    "audit",
    "canonical_state_dict",
    "checkpoint",
    "contract",
    "fully_shard",
    "is_fully_sharded",
    "load_canonical_state_dict",
    "replicate",
    "snapshot",
    "watch",
]

# Searched in this order, so the one that imports FSDP comes last.
_HOMES = (
    "_report",
    "_history",
    "_transform.decorator",
    "_state_dict",
    "_audit.snapshots",
    "_audit.run",
    "_agree.run",
    "_watch.api",
    "_typed",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # Under `run`, importing torch imports our modules, so none may be half loaded then.
        importlib.import_module("torch")
        homes = (vars(importlib.import_module(f"{__name__}.{home}")) for home in _HOMES)
        globals()[name] = next(home[name] for home in homes if name in home)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
