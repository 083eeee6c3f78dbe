"""A wrapper, then tensor parallelism, is found without being told the plan."""

import warnings

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

from integration_tests.contract.setups import Transformer
from integration_tests.harness import run_ranks
from torchkeel.contract import audit, fully_shard, snapshot

BLOCK = {"up": ColwiseParallel(), "down": RowwiseParallel()}
BLOCKS = {f"blocks.*.{path}": style for path, style in BLOCK.items()}
ALL = {f"blocks.{index}.{name}" for index in (0, 1) for name in BLOCK}


def compiled(module):
    return torch.compile(module, backend="eager")


def wrap(model, wrapper=checkpoint_wrapper, indices=(0, 1)):
    for index in indices:
        model.blocks[index] = wrapper(model.blocks[index])
    return model


def parallelize(module, plan, action="ignore"):
    with warnings.catch_warnings(action=action, record=True):
        return parallelize_module(module, init_device_mesh("cpu", (2,)), plan)


def missed(model, **options):
    found = {finding.code: set(finding.names) for finding in audit(model, **options).findings}
    assert found.keys() <= {"not-parallelized"}
    return found.get("not-parallelized")


def warned(rank):
    before = snapshot(model := wrap(Transformer()))
    assert missed(model, before=before) is None
    parallelize(model, BLOCKS, "default")
    assert missed(model, before=before) == ALL
    assert missed(model) is None
    assert "torch warned" in "".join(audit(model).unchecked)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    assert missed(model, before=before) == ALL

    # The warning is still on record, and is not about these.
    before_other = snapshot(other := wrap(Transformer()))
    assert missed(other, before=before_other) is None
    assert missed(wrap(parallelize(Transformer(), BLOCKS)), before=before) is None

    before = snapshot(model := Transformer())
    for block in wrap(wrap(model), compiled).blocks:
        parallelize(block, BLOCK, "default")
    assert missed(model, before=before) == ALL

    before = snapshot(model := Transformer())
    assert missed(parallelize(compiled(model), BLOCKS, "default"), before=before) == ALL
    return True


def test_torchs_warning_counts_if_it_came_after_the_snapshot():
    assert all(run_ranks(warned, 2))


def unwarned(rank):
    model = parallelize(wrap(Transformer()), BLOCKS)
    assert missed(model) is None
    assert "blocks.0, blocks.1: no tensor parallelism" in "".join(audit(model).unchecked)
    assert missed(model, plan=BLOCKS) == ALL

    model = parallelize(wrap(Transformer(), indices=[1]), BLOCKS)
    assert missed(model) == missed(wrap(model, compiled)) == {"blocks.1.up", "blocks.1.down"}

    # These plans leave the wrapped layers out on purpose.
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), checkpoint_wrapper(nn.Linear(4, 4)))
    assert missed(parallelize(model, {"0": BLOCK["up"], "1": BLOCK["down"]})) is None
    model = Transformer()
    parallelize(model.blocks[0], BLOCK)
    assert missed(wrap(model)) is None
    plan = {"embed": RowwiseParallel(input_layouts=Replicate())}
    assert missed(wrap(parallelize(Transformer(), plan))) is None

    # Whole blocks would each see half of the sequence, unless it is gathered for them.
    plan = {"embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))}
    assert missed(parallelize(wrap(Transformer()), plan | BLOCKS)) >= ALL
    gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    assert missed(wrap(parallelize(Transformer(), plan | {"blocks.0": gather}))) is None
    return True


def test_the_model_shows_some_misses_when_the_warning_was_dropped():
    assert all(run_ranks(unwarned, 2))
