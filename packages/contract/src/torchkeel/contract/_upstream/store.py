"""The key-value store behind a process group."""

import torch.distributed as dist

from torchkeel.contract._upstream import reading


def store_of(group: dist.ProcessGroup) -> dist.Store:
    with reading("the process group's store"):
        return dist.distributed_c10d._get_process_group_store(group)
