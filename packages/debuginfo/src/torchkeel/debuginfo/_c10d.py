"""The private names of torch.distributed that the record reads. A missing one costs evidence.

torch has one flight recorder for gloo and one for NCCL. Each gives a cheap status, which is the
number of each group's last queued and last completed operation, and a slow list of the last 2,000
operations with their sizes and stacks.
"""

import json
import os
import pickle
from typing import Any

import torch
import torch.distributed as dist

_C: Any = torch._C
_MISSING = (AttributeError, KeyError, RuntimeError, TypeError, ValueError)
_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}

COMMUNICATING_CALLS = frozenset(
    {"_broadcast_coalesced", "_rebuild_buckets", "_verify_params_across_processes"}
)
"""DDP's own calls into C++ that wait for the other ranks."""
NEW_GROUP_HELPER = "_new_process_group_helper"
"""It connects a group, whose `group_name` and `global_ranks_in_group` are its arguments."""


def turn_on_flight_recorder() -> None:
    """In torch 2.10 it is off by default. torch reads this as it makes its first process group."""
    chosen = os.environ.keys() & {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}
    if not chosen and torch.__version__ < "2.13":
        os.putenv("TORCH_FR_BUFFER_SIZE", "2000")


def process_groups() -> list[Any]:
    if not dist.is_available():
        return []
    return list(getattr(getattr(dist.distributed_c10d, "_world", None), "pg_map", ()))


def operation_count(group: Any) -> int | None:
    """How many operations this rank has begun in the group. gloo counts sends and receives too."""
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None


def store_name() -> str | None:
    """The port or file of the store in which the ranks met. Its host may have several names."""
    try:
        store: Any = dist.distributed_c10d._get_default_store()
        while isinstance(store, _C._distributed_c10d.PrefixStore):
            store = store.underlying_store
        return str(getattr(store, "path", None) or store.port)[-200:]
    except _MISSING:
        return None


def queue_status(recorder: str) -> dict[int, tuple[int, int]]:
    """The last queued and last completed number of each group that has had an operation."""
    try:
        dump = getattr(_C._distributed_c10d, f"{_DUMPS[recorder]}_json")(False, True)
        return {
            int(key): (int(of["last_enqueued_collective"]), int(of["last_completed_collective"]))
            for key, of in json.loads(dump)["pg_status"].items()
        }
    except _MISSING:
        return {}


def flight_entries(recorder: str) -> list[dict[str, Any]]:
    """Oldest first. It holds the GIL for some 40 ms, and asks CUDA about each unfinished one."""
    try:
        if pickled := getattr(_C._distributed_c10d, _DUMPS[recorder], None):
            # To spell stacks, torch looks up `torch._inductor`, which would import it on our
            # thread, and race with the job's own imports. The first optimizer imports it.
            return list(pickle.loads(pickled(True, "_inductor" in vars(torch), False))["entries"])
        dump = getattr(_C._distributed_c10d, f"{_DUMPS[recorder]}_json")(True, False)
        return list(json.loads(dump)["entries"])
    except _MISSING:
        return []
