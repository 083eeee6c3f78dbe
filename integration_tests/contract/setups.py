"""Set a small transformer up in any order of steps, train it, and compare with one process.

The oracle knows nothing of the audit. It is the model that the same steps describe, with the
distributed ones left out and the optimizer built last, trained on the whole batch.
"""

import gc
import itertools
import random
import warnings
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torchkeel.contract import audit, checkpoint, fully_shard, replicate, snapshot

VOCABULARY, WIDTH = 16, 8
DATA_PARALLEL = {"fsdp", "fsdp_blocks", "ddp", "replicate"}
# The steps that change what is computed, rather than where.
MEANING = {"lora", "lora_layer", "tie", "freeze", "unfreeze"}
STEPS = [
    *sorted(DATA_PARALLEL | MEANING),
    *("tp", "checkpoint", "checkpoint_wrapper", "compile", "optimizer"),
]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, dim=-1)
        x = x + (q @ k.mT / WIDTH).softmax(-1) @ v
        return x + self.down(self.up(x).tanh())


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def adapter(rows, columns):
    generator = torch.Generator().manual_seed(rows * columns)
    return nn.Parameter(torch.randn(rows, columns, generator=generator) / 4)


class LoraLayer(nn.Module):
    """LoRA as PEFT does it: a new layer around the old."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a, self.b = adapter(2, base.in_features), adapter(base.out_features, 2)

    def forward(self, x):
        return self.base(x) + x @ self.a.T @ self.b.T


def add_update(layer, args, output):
    return output + nn.functional.linear(nn.functional.linear(args[0], layer.a), layer.b)


def plan():
    return {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "blocks.*.up": ColwiseParallel(),
        "blocks.*.down": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }


class Setup:
    """Each method is a step, written as a user would write it with torch alone."""

    def __init__(self, mesh=None):
        torch.manual_seed(0)
        self.model = self.root = Transformer()
        self.blocks = list(self.root.blocks)
        self.ups = [block.up for block in self.blocks]
        self.mesh, self.plan, self.opt = mesh, None, None
        self.before = snapshot(self.root)

    def fsdp_blocks(self):
        for block in self.root.blocks:
            fully_shard(block, mesh=self.mesh["dp"])

    def fsdp(self):
        self.fsdp_blocks()
        fully_shard(self.root, mesh=self.mesh["dp"])

    def ddp(self):
        group = self.mesh.get_group("dp")
        self.model = nn.parallel.DistributedDataParallel(self.model, process_group=group)

    def replicate(self):
        replicate(self.root, process_group=self.mesh.get_group("dp"))

    def tp(self):
        self.plan = plan()
        parallelize_module(self.root, self.mesh["tp"], self.plan)

    def checkpoint(self):
        for block in self.root.blocks:
            checkpoint(block)

    def checkpoint_wrapper(self):
        for index, block in enumerate(self.root.blocks):
            self.root.blocks[index] = checkpoint_wrapper(block)

    def compile(self, backend="eager"):
        for index, block in enumerate(self.root.blocks):
            self.root.blocks[index] = torch.compile(block, backend=backend)

    # From here to `weight_norm`, the steps are slow or rare, so they are not among STEPS.

    def ddp_on_mesh(self):
        self.model = nn.parallel.DistributedDataParallel(self.model, device_mesh=self.mesh["dp"])

    def replicate_on_mesh(self):
        replicate(self.root, device_mesh=self.mesh["dp"])

    def compile_aot(self):
        self.compile("aot_eager")

    def compile_root(self):
        self.model = torch.compile(self.model, backend="aot_eager")

    def to_empty(self):
        values = {
            name: p.detach().clone()
            for name, p in self.root.named_parameters(remove_duplicate=False)
        }
        self.root.to("meta").to_empty(device="cpu")
        with torch.no_grad():
            for name, parameter in self.root.named_parameters():
                parameter.copy_(values[name])

    def weight_norm(self):
        nn.utils.parametrizations.weight_norm(self.blocks[0].qkv)

    def lora(self):
        for layer in self.ups:
            layer.a, layer.b = adapter(2, layer.in_features), adapter(layer.out_features, 2)
            layer.register_forward_hook(add_update, prepend=True)

    def lora_layer(self):
        for block in self.blocks:
            block.down = LoraLayer(block.down)

    def tie(self):
        self.root.head.weight = self.root.embed.weight
        self.before = snapshot(self.root)

    def freeze(self):
        for block in self.blocks:
            block.qkv.requires_grad_(False)

    def unfreeze(self):
        self.root.requires_grad_(True)

    def optimizer(self):
        trainable = [p for p in self.model.parameters() if p.requires_grad]
        self.opt = torch.optim.SGD(trainable, lr=0.5, foreach=False)

    def run(self, order):
        for step in order:
            getattr(self, step)()
        if self.opt is None:
            self.optimizer()
        return self

    def train(self, part=0, parts=1):
        """The logits on one fixed batch, after three steps on this rank's part of the data."""
        generator = torch.Generator().manual_seed(1)
        *batches, probe = torch.randint(VOCABULARY, (4, 4, 6), generator=generator)
        for batch in batches:
            tokens = batch.chunk(parts)[part]
            logits = self.model(tokens[:, :-1])
            nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
            self.opt.step()
            self.opt.zero_grad()
        return self.model(probe[:, :-1]).detach()


@dataclass
class Result:
    order: tuple
    truth: str
    """`right`, `wrong`, `fails` (in training), or `invalid` (a step itself raised)."""
    codes: list = field(default_factory=list)
    codes_without_plan: list = field(default_factory=list)
    detail: str = ""

    @property
    def misjudged(self):
        return self.truth != "invalid" and bool(self.codes) != (self.truth != "right")


def is_data_parallel(order):
    return any(step.removesuffix("_on_mesh") in DATA_PARALLEL for step in order)


def anywhere(flag):
    flags = [None] * dist.get_world_size()
    dist.all_gather_object(flags, flag)
    return next(filter(None, flags), None)


def judge(order, mesh):
    try:
        setup = Setup(mesh).run(order)
    except Exception as error:
        return Result(order, "invalid", detail=repr(error)[:200])
    reports = [
        audit(setup.model, setup.opt, before=setup.before, plan=p) for p in (setup.plan, None)
    ]
    codes = [[finding.code for finding in report.findings] for report in reports]
    part = (mesh.get_local_rank("dp"), mesh["dp"].size()) if is_data_parallel(order) else (0, 1)
    layers = [layer for block in setup.blocks for layer in (block.up, block.down)]
    unsharded = "tp" in order and not all(
        any(hasattr(part, "_distribute_module_applied") for part in m.modules()) for m in layers
    )
    try:
        found = setup.train(*part)
    except Exception as error:
        return Result(order, "fails", *codes, repr(error)[:200])
    later = [
        finding.code for finding in audit(setup.model, setup.opt, before=setup.before).findings
    ]
    assert codes[0] or not later, f"{order}: training brought a false alarm, {later}"
    expected = Setup().run([step for step in order if step in {*MEANING, "weight_norm"}]).train()
    error = (found - expected).abs().max().item()
    wrong = anywhere(("not sharded" if unsharded else None) or (not error < 1e-4 and f"{error}"))
    return Result(order, "wrong" if wrong else "right", *codes, wrong or "")


def judge_all(rank, orders):
    """With two ranks, an order that has both kinds of parallelism gets a `tp` group of one."""
    warnings.simplefilter("ignore")
    torch._dynamo.config.recompile_limit = 1000
    world, meshes, results = rank.world_size, {}, []
    for order in orders:
        dp = 2 if is_data_parallel(order) else 1
        if dp not in meshes:
            meshes[dp] = init_device_mesh("cpu", (dp, world // dp), mesh_dim_names=("dp", "tp"))
        results.append(judge(tuple(order), meshes[dp]))
        nn.parallel.DistributedDataParallel._active_ddp_module = None  # Left by a failed forward.
        if any(step.startswith("compile") for step in order):
            torch.compiler.reset()
        if results[-1].truth == "fails":
            gc.collect()
    return results


def pairs():
    return list(itertools.permutations(STEPS, 2))


def longer(count, seed):
    """Orders of three to eight steps, with at most one kind of data parallelism."""
    rng = random.Random(seed)
    others = [step for step in STEPS if step not in DATA_PARALLEL]
    orders = []
    for _ in range(count):
        steps = [rng.choice(sorted(DATA_PARALLEL)), *rng.sample(others, rng.randint(2, 7))]
        orders.append(tuple(rng.sample(steps, len(steps))))
    return orders


def pairs_with(*steps):
    return [pair for a in steps for b in STEPS for pair in ((a, b), (b, a))]
