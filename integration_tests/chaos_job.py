"""The job that test_chaos.py kills: it resumes from its newest complete checkpoint at any size.

Each rank notes its pid and progress in FOLDER/progress-RANK. The checkpoint holds how often each
sample has counted toward the weights.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader

from torchkeel import contract, debuginfo, rpc, state

GLOBAL_BATCH, SAVE_EVERY, EPOCHS = 12, 3, 2


def build(steps):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Tanh(), torch.nn.Linear(12, 1))
    return model, list(enumerate(torch.randn(steps // EPOCHS * GLOBAL_BATCH, 6)))


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def train_step(model, optimizer, rows):
    (model(rows) - rows.sin().sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def main(folder, kind, steps):
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    rpc.init_rpc(f"rank{rank}")
    model, samples = build(steps)
    if kind == "fsdp":  # The default mesh would be on a GPU, where there is one.
        fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
    else:
        model = DistributedDataParallel(model)
    optimizer = make_optimizer(model)
    contract.audit(model, optimizer).raise_if_any()
    sampler = state.ElasticSampler(samples, num_replicas=world, rank=rank)
    loader = StatefulDataLoader(
        samples, GLOBAL_BATCH // world, sampler=sampler, num_workers=world % 2
    )
    counts, first_epoch = torch.zeros(EPOCHS, len(samples)), 0

    def items():
        weights, moments = get_state_dict(model, optimizer)
        return {"weights": weights, "moments": moments, "counts": counts}

    def note(phase):
        (partial := folder / f"partial-{rank}").write_text(f"{os.getpid()} {step} {phase}")
        partial.replace(folder / f"progress-{rank}")

    if complete := sorted(folder.glob("step-*/.metadata")):
        dcp.load(saved := items(), checkpoint_id=complete[-1].parent)
        set_state_dict(
            model, optimizer, model_state_dict=saved["weights"], optim_state_dict=saved["moments"]
        )
        first_epoch = state.resume(loader, state.load(complete[-1].parent)).epoch
    step = int(counts.sum()) // GLOBAL_BATCH
    for epoch in range(first_epoch, EPOCHS):
        sampler.set_epoch(epoch)
        for indices, rows in loader:
            step += 1
            note("train")
            with debuginfo.scope(step=step):
                train_step(model, optimizer, rows)
                # Large enough to travel in a shared segment, which a kill must not leave behind.
                rpc.rpc_sync(f"rank{(rank + 1) % world}", torch.sum, (torch.ones(2**18),))
            dist.all_reduce(seen := torch.bincount(indices, minlength=len(samples)))
            counts[epoch] += seen
            if step % SAVE_EVERY == 0:
                note("save")
                name = f"step-{step:04}-{os.environ['ATTEMPT']}"
                dcp.save({**items(), "loader": state.for_dcp(loader)}, checkpoint_id=folder / name)
    rpc.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
