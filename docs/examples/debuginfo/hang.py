"""A DDP job in which rank 1 hangs while it loads a batch. Stop it with Ctrl-C.

TORCHKEEL_DEBUGINFO_DIR=records torchrun --standalone --nproc-per-node=3 hang.py
torchkeel-debuginfo status records
"""

import time

import torch
import torch.distributed as dist

from torchkeel import debuginfo


def load_batch(step):
    if dist.get_rank() == 1 and step == 7:
        time.sleep(3600)  # A read from a file server that never answers.
    return torch.randn(8, 16)


def main():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
    for step in range(100):
        with debuginfo.scope(step=step):
            with debuginfo.scope(phase="data"):
                batch = load_batch(step)
            with debuginfo.scope(phase="forward"):
                loss = model(batch).square().mean()
            with debuginfo.scope(phase="backward"):
                loss.backward()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
