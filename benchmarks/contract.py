"""The cost of `@contract` beside torch's decorator, and of `audit`.

A model is a stack of blocks of five modules (a norm, two Linears and an activation), or a stack of
bare Linears. A transform that sets one field of its state is applied to each layer and then to the
root, on a new model each round; in one case it also replaces each weight. Building the model is not
timed. The audit gets an optimizer and a snapshot.
Forward and backward are not timed, because the decorator adds no hook or wrapper.
"""

import gc
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed._composable import contract as torch_contract

from benchmarks.measure import Figure, in_turns, timed
from torchkeel.contract import audit, contract, snapshot


@contract()
def ours(module: nn.Module) -> nn.Module:
    ours.state(module).seen = True
    return module


@torch_contract()
def theirs(module: nn.Module) -> nn.Module:
    theirs.state(module).seen = True
    return module


def renewing(decorator: Any) -> Any:
    @decorator()
    def renew(module: nn.Module) -> nn.Module:
        renew.state(module).seen = True
        for layer in module.modules():
            if isinstance(layer, nn.Linear):
                layer.weight = nn.Parameter(layer.weight.detach())
        return module

    return renew


def blocks(modules: int) -> nn.Sequential:
    def block() -> nn.Module:
        return nn.Sequential(nn.LayerNorm(2), nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 2))

    return nn.Sequential(*(block() for _ in range(modules // 5)))


def linears(modules: int) -> nn.Sequential:
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(modules)))


def apply_ms(transform: Any, build: Callable[[int], nn.Sequential], modules: int) -> float:
    model = build(modules)
    gc.collect()
    start = time.perf_counter()
    for layer in model:
        transform(layer)
    transform(model)
    elapsed = time.perf_counter() - start
    if not all(transform.state(module).seen for module in (model, *model)):
        raise AssertionError("a module has no state")
    return elapsed * 1000


def figures() -> Iterator[Figure]:
    for what, build, a, b in (
        ("in blocks", blocks, ours, theirs),
        ("bare Linears", linears, ours, theirs),
        ("replacing weights", blocks, renewing(contract), renewing(torch_contract)),
    ):
        for modules, rounds in ((1_000, 9), (10_000, 5)):
            contenders = {
                "torchkeel": partial(apply_ms, a, build, modules),
                "torch": partial(apply_ms, b, build, modules),
            }
            work = f"Transform {modules:,} modules ({what})"
            yield Figure(work, "ms", in_turns(contenders, rounds), peer="torch", target=1 / 1.5)
    for modules in (1_000, 10_000):
        model = linears(modules)
        optimizer = torch.optim.SGD(model.parameters())
        run = partial(audit, model, optimizer, before=snapshot(model))
        samples = timed({"torchkeel": run}, scale=1000)
        yield Figure(f"Audit {modules:,} modules", "ms", samples, target=1000)
