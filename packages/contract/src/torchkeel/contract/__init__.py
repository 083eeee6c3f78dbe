"""A typed, checked decorator for module transforms, and an audit of the model that comes out."""

from torchkeel.contract._agree.run import assert_ranks_agree
from torchkeel.contract._audit.report import Finding, Report
from torchkeel.contract._audit.run import audit
from torchkeel.contract._audit.snapshots import Snapshot, snapshot
from torchkeel.contract._errors import ContractError
from torchkeel.contract._ledger import applied
from torchkeel.contract._state_dict import canonical_state_dict, load_canonical_state_dict
from torchkeel.contract._transform.decorator import contract
from torchkeel.contract._transform.effects import Effect
from torchkeel.contract._typed import checkpoint, fully_shard, is_fully_sharded, replicate

__all__ = [
    "ContractError",
    "Effect",
    "Finding",
    "Report",
    "Snapshot",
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
]
