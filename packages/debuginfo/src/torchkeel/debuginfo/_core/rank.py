"""Which rank this process is."""

import os

import torch.distributed as dist

from torchkeel.debuginfo._layout import MOST_RANKS

_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def rank_from_environment() -> tuple[int | None, int | None]:
    """The rank and world size that a launcher gave."""
    for rank_name, size_name in _VARIABLES:
        rank, size = _number(rank_name), _number(size_name)
        # Slurm gives a batch script, which is no rank, the number 0 and no step.
        if rank is not None and (size is not None or rank_name == "RANK"):
            return rank, size
    return None, None


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() and len(text) < 9 and int(text) < MOST_RANKS else None


def rank() -> int | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    return rank_from_environment()[0]
