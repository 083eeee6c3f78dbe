"""Loops that are rare but correct. Each flag names one function, which returns the step."""

import contextlib
import functools

import torch
from common import FLAGS, RANK, STEPS, WORLD, mlp, on, samples, save, start
from torch import nn
from torch.distributed._composable import replicate as make_replicas
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils import checkpoint


def error(forward, x, y):
    return (forward(x).float() - y).square().mean()


def clear(holder):
    if not on("no-zero"):
        holder.zero_grad()


def usual(forward, parameters=None, loss=error, before_step=lambda: None):
    optimizer = torch.optim.SGD(parameters or forward.parameters(), 0.02)

    def step(x, y):
        loss(forward, x, y).backward()
        before_step()
        optimizer.step()
        clear(optimizer)

    return step


def shard(model, **options):
    mesh = init_device_mesh("cpu", (WORLD,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def in_backward(model):
    optimizers = {p: torch.optim.Adam([p], 0.02) for p in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    return lambda x, y: error(model, x, y).backward()


def lbfgs(model):
    optimizer = torch.optim.LBFGS(model.eval().parameters(), 0.01, max_iter=2)

    def closure(x, y):
        clear(optimizer)
        (loss := error(model, x, y)).backward()
        return loss

    return lambda x, y: optimizer.step(lambda: closure(x, y))


def sam(model):
    inner = usual(model)

    def step(x, y):
        error(model, x, y).backward()
        for parameter in model.parameters():
            parameter.data += 0.01 * parameter.grad
        model.zero_grad()
        inner(x, y)

    return step


def penalty(model):
    def loss(forward, x, y):
        [slope] = torch.autograd.grad(forward(x.requires_grad_()).sum(), x, create_graph=True)
        return error(forward, x, y) + slope.square().mean()

    return usual(model, loss=loss)


def scripted(model):
    return usual(torch.jit.script(model))


def tensors(model):
    weight = torch.zeros(4, 2, requires_grad=True)
    model.register_buffer("result", weight.detach())
    return usual(lambda x: x @ weight, [weight])


def masters(model):
    copies = [p.detach().clone().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.AdamW(copies, 1e-4)
    model.bfloat16()

    def step(x, y):
        error(model, x.bfloat16(), y).backward()
        for master, parameter in zip(copies, model.parameters(), strict=True):
            master.grad, parameter.grad = parameter.grad.float(), None
        optimizer.step()
        for master, parameter in zip(copies, model.parameters(), strict=True):
            parameter.data.copy_(master)

    return step


def selective_checkpoint(model):
    saved = [torch.ops.aten.addmm.default, torch.ops.aten.view.default]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    model.forward = functools.partial(
        checkpoint.checkpoint, model.forward, use_reentrant=False, context_fn=contexts
    )
    return usual(DDP(model))


def bucket_view(model):
    return usual(DDP(model, gradient_as_bucket_view=True, static_graph=True))


def replicate(model):
    return usual(make_replicas(model))


def compiled_step(model):
    return torch.compile(usual(DDP(model)), backend="eager")


def compiled_blocks(model):
    model[0].compile(backend="aot_eager")
    return usual(shard(model))


def mixed_precision(model):
    return usual(shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)))


def ignored(model):
    """The last layer is each rank's own, as an expert is."""
    shard(model, ignored_params=set(model[-1].parameters()))
    if on("add"):
        model.append(nn.Linear(2, 2))
    return usual(model)


def split(model):
    """Every rank gets the whole batch, and takes its own rows."""
    rows = slice(0 if on("same-rows") else RANK, None, WORLD)
    whole = model.forward
    model.forward = lambda x: whole(x[rows])
    return usual(shard(model), loss=lambda forward, x, y: error(forward, x, y[rows]))


def noisy(model):
    """Tensor-parallel replicas, whose kernels round differently on each rank."""
    from torch.distributed.tensor import distribute_module, distribute_tensor

    mesh = init_device_mesh("cpu", (WORLD,))
    distribute_module(model.eval(), mesh)
    factor = 1 + RANK * (0.5 if on("own-scale") else 1e-6)

    def perturb():
        for parameter in model.parameters():
            parameter.grad.to_local().mul_(factor)

    def forward(x):
        return model(distribute_tensor(x, mesh)).to_local()

    return usual(forward, list(model.parameters()), before_step=perturb)


def uneven(model):
    wrapper = DDP(model)
    blocks.enter_context(wrapper.join())
    return usual(wrapper)


def pipeline(model):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    part = nn.Sequential(*(model[3:] if RANK else model[:3]))
    stage = PipelineStage(part, RANK, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, nn.functional.mse_loss)
    optimizer = torch.optim.SGD(part.parameters(), 0.02)

    def step(x, y):
        schedule.step(*([] if RANK else [x]), target=y if RANK else None)
        optimizer.step()
        clear(optimizer)

    return step


start()
model = mlp()
with contextlib.ExitStack() as blocks:
    [build] = (globals()[name] for flag in FLAGS if (name := flag.replace("-", "_")) in globals())
    step = build(model)
    count = 3 if on("uneven") and RANK else STEPS
    for batch in torch.utils.data.DataLoader(samples(8 * count, RANK * (not on("same-data"))), 8):
        step(*batch)
save(model)
