"""The key-value store behind a process group."""

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore as HashStore
from torch._C._distributed_c10d import PrefixStore as PrefixStore
from torch._C._distributed_c10d import Store as Store
from torch._C._distributed_c10d import TCPStore as TCPStore

from torchkeel.contract._upstream import reading


def store_of(group: dist.ProcessGroup) -> Store:
    with reading("the process group's store"):
        return dist.distributed_c10d._get_process_group_store(group)
