"""The cost of `@contract` beside torch's decorator, of `audit`, and of a watch.

A model is a stack of blocks of five modules (a norm, two Linears and an activation), or a stack of
bare Linears. A transform that sets one field of its state is applied to each layer and then to the
root, on a new model each round; in one case it also replaces each weight. Building the model is not
timed. The audit gets an optimizer and a snapshot.
Forward and backward are not timed, because the decorator adds no hook or wrapper.

A watch is timed on a training loop with AdamW and clipping, beside the same loop with no watch. It
has to find the model itself, as under `run`. The figures are the mean of steps 2 to 5, the mean of
steps 7 to 18, and the time that finding, auditing and reporting add to steps 1 and 6.
"""

import contextlib
import gc
import io
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed._composable import contract as torch_contract

from benchmarks.measure import Figure, in_turns, timed
from torchkeel.contract import audit, contract, snapshot, watch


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


def encoder(width: int, depth: int) -> nn.Module:
    layer = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, batch_first=True)
    return nn.Sequential(*(layer() for _ in range(depth)))


def step_ms(model: nn.Module, batch: torch.Tensor, watched: bool) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    watching = watch() if watched else None
    times = []
    with contextlib.redirect_stderr(io.StringIO()):
        for _ in range(18):
            start = time.perf_counter()
            (model(batch) - batch.flip(-1)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            times.append((time.perf_counter() - start) * 1000)
    if watching and (watching.report.findings or watching.report.unchecked):
        raise AssertionError(str(watching.report))
    return times


def watch_figures() -> Iterator[Figure]:
    for what, build, shape, dtype in (
        ("100 tiny modules", partial(blocks, 100), (8, 2), torch.float32),
        ("transformer, 0.2 M", partial(encoder, 64, 4), (4, 32, 64), torch.float32),
        ("transformer, 0.2 M, bf16", partial(encoder, 64, 4), (4, 32, 64), torch.bfloat16),
        ("transformer, 6 M", partial(encoder, 512, 2), (2, 32, 512), torch.float32),
    ):
        runs: dict[str, list[list[float]]] = {"watched": [], "plain": []}
        for turn in range(5):
            for name in sorted(runs, reverse=bool(turn % 2)):
                gc.collect()
                batch = torch.randn(shape, dtype=dtype)
                runs[name].append(step_ms(build().to(dtype), batch, name == "watched"))
        for when, steps, target in (("watched", slice(1, 5), 0.5), ("later", slice(6, None), 0.9)):
            samples = {name: [statistics.mean(run[steps]) for run in runs[name]] for name in runs}
            yield Figure(f"A {when} step ({what})", "ms", samples, peer="plain", target=target)
        once = [a[0] + a[5] - b[0] - b[5] for a, b in zip(*runs.values(), strict=True)]
        yield Figure(f"Find, audit and report, once ({what})", "ms", {"torchkeel": once})


def figures() -> Iterator[Figure]:
    yield from watch_figures()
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
