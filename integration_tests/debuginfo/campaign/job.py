"""A small training job with a place for each fault. It knows nothing of torchkeel.

As a script, under a launcher, it takes a case as JSON and a folder. It saves its step, and meets
the fault only once.
"""

import dataclasses
import json
import os
import resource
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from integration_tests.debuginfo.campaign import queued
from integration_tests.debuginfo.campaign.faults import KINDS

SIZES = {"ddp": 3, "fsdp": 3, "mesh": 4, "pipeline": 3}


@dataclass(frozen=True)
class Case:
    kind: str
    layout: str
    backend: str
    culprit: int = 1
    step: int = 3
    reads_loss: bool = True
    """If not, NCCL's ranks run ahead until their queues are full."""
    slow_for: float = 7
    steps: int = 40

    @property
    def world_size(self):
        return SIZES[self.layout]

    def __str__(self):
        return f"{self.kind}-{self.layout}-{self.backend}"

    def to_json(self):
        return json.dumps(dataclasses.asdict(self))


class Trainer:
    def __init__(self, case, folder, rank, device="cpu"):
        self.case, self.folder, self.rank, self.device = case, folder, rank, device
        self.world_size, self.slow_for, self.reads_loss = (
            case.world_size,
            case.slow_for,
            case.reads_loss,
        )
        self.kind, self.is_culprit = KINDS[case.kind], rank == case.culprit
        self.armed = not (folder / "struck").exists()
        self.step, self.done = case.step, False
        self.device_queue = queued.install() if case.backend == queued.NAME else None

    def reach(self, place, step=None):
        now = self.armed and (self.step if step is None else step) == self.case.step
        if now and place == self.kind.at and (self.is_culprit or self.kind.everyone):
            self.armed = False
            (self.folder / "struck").touch()
            self.kind.act(self)

    def run(self, init_method=None):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        torch.manual_seed(0)
        self.reach("start")
        self.timeout = timedelta(seconds=self.kind.timeout if self.armed else 1800)
        dist.init_process_group(
            self.case.backend, init_method, self.timeout, self.world_size, self.rank
        )
        self.spare_ranks = list(range(self.world_size))
        self.reach("groups")
        self.spare_group = self.new_group(self.spare_ranks)
        dist.all_reduce(torch.ones(1, device=self.device), group=self.spare_group)
        self.train()
        if not self.done:
            dist.barrier()
            dist.destroy_process_group()

    def train(self):
        self.step = -1
        self.model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Linear(6, 6))
        self.model.to(self.device)[0].register_forward_hook(self.in_the_model)
        forward_and_backward = getattr(self, self.case.layout)()
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        checkpoint = self.folder / "checkpoint"
        first = int(checkpoint.read_text()) if checkpoint.exists() else 0
        dist.barrier()  # Or rank 0 might save before another has read.
        steps = range(first, self.case.steps)
        workers = int(self.kind.at == "sample")
        loader = torch.utils.data.DataLoader(Samples(self), sampler=steps, num_workers=workers)
        for self.step, batch in zip(steps, loader, strict=True):
            self.reach("data")
            if self.done:
                return
            forward_and_backward(batch.to(self.device))
            self.metric, self.metric_group = torch.ones(100, device=self.device), None
            self.reach("metric")
            if self.metric is not None:
                dist.all_reduce(self.metric, group=self.metric_group)
            dist.broadcast(seed := torch.ones(3, device=self.device), 0)
            if self.reads_loss:
                read = self.device_queue.synchronizer() if self.device_queue else seed.tolist
                read()
            optimizer.step()
            optimizer.zero_grad()
            self.reach("optimizer")
            if self.rank == 0 and self.step == 1:
                checkpoint.with_suffix(".new").write_text("2")
                checkpoint.with_suffix(".new").replace(checkpoint)
            time.sleep(0.01)

    def new_group(self, ranks):
        return dist.new_group(ranks, timeout=self.timeout)

    def in_the_model(self, module, inputs, output):
        self.reach("forward")
        output.register_hook(lambda gradient: self.reach("backward"))

    def ddp(self):
        model = torch.nn.parallel.DistributedDataParallel(self.model, bucket_cap_mb=1e-4)
        return lambda batch: model(batch).sum().backward()

    def fsdp(self):
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.DeviceMesh.from_group(
            dist.group.WORLD, torch.device(self.device).type
        )
        for module in (*self.model, self.model):
            fully_shard(module, mesh=mesh)
        return lambda batch: self.model(batch).sum().backward()

    def mesh(self):
        rows = [self.new_group(ranks) for ranks in ([0, 1], [2, 3])]
        columns = [self.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        model = torch.nn.parallel.DistributedDataParallel(
            self.model, process_group=columns[self.rank % 2]
        )

        def step(batch):
            output = model(batch)
            dist.all_reduce(output.detach().clone(), group=rows[self.rank // 2])
            output.sum().backward()

        return step

    def pipeline(self):
        before, after = self.rank - 1, self.rank + 1

        def step(batch):
            outputs = []
            for _ in range(2):
                if before >= 0:
                    dist.recv(batch := torch.ones_like(batch), before)
                outputs.append(self.model(batch))
                if after < self.world_size:
                    dist.send(outputs[-1].detach(), after)
            for output in outputs:
                gradient = torch.ones_like(output)
                if after < self.world_size:
                    dist.recv(gradient, after)
                output.backward(gradient)
                if before >= 0:
                    dist.send(gradient, before)

        return step


class Samples:
    def __init__(self, trainer):
        self.trainer = trainer

    def __getitem__(self, step):
        self.trainer.reach("sample", step)
        return torch.ones(6)


if __name__ == "__main__":
    case, folder, rank = Case(**json.loads(sys.argv[1])), Path(sys.argv[2]), int(os.environ["RANK"])
    device = "cpu"
    if case.backend == "nccl":
        os.environ.update(json.loads(sys.argv[3])[rank])
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    Trainer(case, folder, rank, device).run()
    (folder / f"finished{rank}").touch()
