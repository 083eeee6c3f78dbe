"""A job that resumes itself at any size, and trains until it is told to end after an epoch.

Its model is a tally: each weight grows by one when its sample is trained on. The final weights
therefore say what was really learned, whatever the logs claim.
"""

import logging
import os
import sys
import time
from pathlib import Path

import witness

witness.note("born")
witness.reached("start")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402
from torchdata.stateful_dataloader import StatefulDataLoader  # noqa: E402

from torchkeel import contract, debuginfo, rpc, state  # noqa: E402

BATCH, SAVE_EVERY = 4, 7


class Tally(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.counts = torch.nn.Parameter(torch.zeros(samples))

    def forward(self, indices):
        return -self.counts[indices].sum() * dist.get_world_size()


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows, self.at = rows, 0

    def __iter__(self):
        while self.at < len(self.rows):
            self.at += 1
            yield self.rows[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, saved):
        self.at = saved["at"]


class Writer(dcp.FileSystemWriter):
    def write_data(self, *args):
        written = super().write_data(*args)
        witness.reached("save")  # The data is there, and the metadata is not.
        return written


def main(samples, features):
    folder = Path(os.environ["CHAOS_FOLDER"])
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    if "rpc" in features:
        rpc.init_rpc(f"rank{rank}")
    model = tally = Tally(samples)
    if "fsdp" in features:  # The default mesh would be on a GPU, where there is one.
        fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
    else:
        model = DistributedDataParallel(tally)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    contract.audit(model, optimizer).raise_if_any()
    workers = int("workers" in features)
    if "stream" in features:
        order = state.ElasticStream(
            lambda part, parts: Rows(range(part, samples, parts)), rank=rank, world_size=world
        )
        loader = StatefulDataLoader(order, BATCH, num_workers=workers)
    else:
        order = state.ElasticSampler(range(samples), num_replicas=world, rank=rank)
        loader = StatefulDataLoader(range(samples), BATCH, sampler=order, num_workers=workers)

    progress, epoch, consumed = {"model": tally, "step": 0}, 0, 0
    newest = [max((file.parent for file in folder.glob("step-*/.metadata")), default=None)]
    dist.broadcast_object_list(newest)
    witness.reached("load")
    if newest[0]:
        dcp.load(progress, checkpoint_id=newest[0])
        resumed = state.resume(loader, state.load(newest[0]))
        epoch, consumed = resumed.epoch, resumed.samples_consumed
    witness.note("resumed", checkpoint=newest[0] and newest[0].name, world=world)

    def save():
        name = f"step-{progress['step']:06}-{witness.attempt_of(os.environ):03}"
        dcp.save(progress | {"loader": state.for_dcp(loader)}, storage_writer=Writer(folder / name))

    def note_the_padding(record):
        if record.msg.startswith("padding"):
            witness.note("padding", epoch=epoch, samples=record.args[0] * BATCH)

    logging.getLogger("torchkeel.state").addFilter(note_the_padding)
    while True:
        order.set_epoch(epoch)
        if "stream" not in features:  # The rest of the epoch is filled up to whole steps.
            witness.note("padding", epoch=epoch, samples=(consumed - samples) % world)
        for indices in state.end_together(loader) if "stream" in features else loader:
            progress["step"] = step = progress["step"] + 1
            witness.note("step", step=step, epoch=epoch, samples=indices.tolist())
            with debuginfo.scope(step=step):
                witness.reached("training")
                time.sleep(0.05)
                model(indices).backward()
                optimizer.step()
                optimizer.zero_grad()
                if "rpc" in features:
                    rpc.rpc_sync(f"rank{(rank + 1) % world}", torch.sum, (torch.ones(2**16),))
                if step % SAVE_EVERY == 0:
                    save()
        epoch, consumed = epoch + 1, 0
        dist.all_reduce(end := torch.tensor(float((folder / "end").exists())))
        if end:
            break
    counts = tally.counts.full_tensor() if "fsdp" in features else tally.counts
    witness.note("done", epochs=epoch, weights=counts.tolist())
    if "rpc" in features:
        rpc.shutdown()
    del model  # torch can deadlock if DDP outlives its process group.
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
