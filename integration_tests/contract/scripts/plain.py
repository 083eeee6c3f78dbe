"""A hand-written loop."""

import contextlib
import copy

import torch
import torch.distributed as dist
from common import RANK, STEPS, WORLD, mlp, on, samples, save, start
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(4, 4).requires_grad_(False)
        self.a, self.b = nn.Linear(4, 2, bias=False), nn.Linear(2, 4, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + checkpoint(
            lambda x: self.b(self.a(x)), x, use_reentrant=on("reentrant")
        )


class Experts(nn.Module):
    """The second expert is called with no tokens, and the third is never called."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return torch.cat([self.experts[0](x), self.experts[1](x[:0])])


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", torch.arange(1.0, 5.0), persistent=False)

    def forward(self, x):
        return (x * self.inv_freq).cos()


class Normed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4))


class Subclassed(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


def build():
    fronts = {"lora": Lora, "experts": Experts, "meta": Rotary, "batch-norm": Normed}
    with torch.device("meta" if on("meta") else "cpu"):
        model = nn.Sequential(*(front() for flag, front in fronts.items() if on(flag)), *mlp())
    if on("tensor-parallel"):
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        from torch.distributed.tensor.parallel import RowwiseParallel as Rowwise

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        mesh = init_device_mesh("cpu", (WORLD // 2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": Rowwise()})
    early = list(model.parameters())
    if on("fsdp"):
        from torch.distributed.fsdp import fully_shard

        shape = (WORLD, 1) if on("hybrid") else (WORLD,)
        dp = (
            mesh["dp"]
            if on("tensor-parallel")
            else init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
        )
        for module in (model[-1], model):
            fully_shard(module, mesh=dp)
    if on("meta"):
        model.to_empty(device="cpu")
        for name, parameter in model.named_parameters():
            if not (on("forget-weight") and name == "2.weight"):
                parameter.data.fill_(0.25)
        if on("batch-norm") and not on("forget-statistics"):
            model[1][1].reset_running_stats()
        if not on("forget-buffer"):
            model[0].inv_freq = torch.arange(1.0, 5.0)
    return model.to(torch.bfloat16 if on("bf16") else torch.float32), early


def optimizer_for(parameters):
    rate = 1e-3 if on("low-rate") else 5e-2 * (1 + RANK * on("own-rate"))
    if on("zero"):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=rate)
    if on("sgd"):
        return torch.optim.SGD(parameters, rate)
    torch.optim.AdamW([nn.Parameter(torch.ones(1))])  # So that the base class has its hooks too.
    return (Subclassed if on("subclass") else torch.optim.AdamW)(
        parameters, rate, fused=on("fused")
    )


def clip(parameters):
    (clip_grad_value_ if on("by-value") else clip_grad_norm_)(parameters, 0.05)


start()
model, early = build()
teacher = mlp().requires_grad_(False)
average = torch.optim.swa_utils.AveragedModel(model) if on("ema") else None
wrapped = DDP(model, find_unused_parameters=on("experts")) if on("ddp") else model
if on("reinitialize"):
    nn.init.normal_(model[-1].weight)
forward = model if on("bypass") else wrapped
forward = torch.compile(forward, backend="aot_eager") if on("compile") else forward
trained = [p for p in (early if on("stale") else model.parameters()) if p.requires_grad]
optimizer = optimizer_for(trained[:-1] if on("left-out") else trained)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: n / 1000 if on("warm-up") else 1)
scaler = torch.amp.GradScaler("cpu", enabled=on("scaler"))
if on("resume"):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    copy.copy(get_state_dict(model, optimizer))
part = RANK // 2 if on("tensor-parallel") else RANK
batches = iter(torch.utils.data.DataLoader(samples(400, 0 if on("same-data") else part), 8))
fixed = next(batches)

for step in range(STEPS + 2 * on("overflow")):
    for last in (False, False, True) if on("accumulate") else (True,):
        x, y = fixed if on("one-batch") else next(batches)
        unsynchronized = on("ddp") and (not last or on("local-sgd"))
        with wrapped.no_sync() if unsynchronized else contextlib.nullcontext():
            y = teacher(x) if on("teacher") else y
            loss = (forward(x.bfloat16() if on("bf16") else x).float() - y).square().mean()
            loss = loss * 1e38 if on("overflow") and step in (0, 3) else loss
            if on("overwrite"):
                for p, grad in zip(trained, torch.autograd.grad(loss, trained), strict=True):
                    p.grad = grad
            else:
                scaler.scale(loss).backward()
    if on("by-hand"):
        for p in trained:
            dist.all_reduce(p.grad)
    if on("clip") and not on("late"):
        if not on("scaled"):
            scaler.unscale_(optimizer)
        clip(model.parameters())
    scaler.step(optimizer)
    scaler.update()
    if on("late"):
        clip(model.parameters())
    if on("measure"):
        clip_grad_norm_(model.parameters(), float("inf"))
    if on("zero-data"):
        for p in trained:
            p.grad.data.zero_()
    elif not (on("no-zero") or on("overwrite")):
        optimizer.zero_grad(set_to_none=not on("keep-zeros"))
    schedule.step()
    if average:
        average.update_parameters(model)
        with torch.no_grad():
            average(x)
save(model)
