"""Transforms, the audit and state dicts on models under FSDP, DDP and tensor parallelism."""

import copy
import gc
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD

from docs.examples.contract.int8 import int8
from docs.examples.contract.lora import lora
from integration_tests.harness import run_ranks
from torchkeel.contract import (
    ContractError,
    applied,
    audit,
    canonical_state_dict,
    contract,
    fully_shard,
    load_canonical_state_dict,
    replicate,
    snapshot,
)
from torchkeel.contract._report import WORDING
from torchkeel.contract._upstream import fsdp
from torchkeel.contract.testing import check_transform


def mlp(rank):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)).to(rank.device)


def mesh_of(rank):
    return init_device_mesh(rank.device.type, (rank.world_size,))


def step(rank, model):
    model(torch.ones(2, 4, device=rank.device)).sum().backward()


def found(model, **options):
    report = audit(model, SGD(model.parameters()), **options)
    return {finding.code: finding.names for finding in report.findings}


@contract
def renew(layer):
    layer.weight = nn.Parameter(layer.weight.detach().clone())


def swap_class(model):
    """As float8 conversion does: a new module around the same parameters."""
    new = nn.Linear(4, 4, device="meta")
    new.weight, new.bias = model[0].weight, model[0].bias
    model[0] = new


@contract(allow=["requires_grad"])
def train(module, flag):
    module.requires_grad_(flag)


def refusals(rank):
    mesh = mesh_of(rank)
    model = fully_shard(mlp(rank), mesh=mesh)
    for transform, target in ((lora, model[0]), (renew, model[1]), (contract(swap_class), model)):
        with pytest.raises(
            ContractError, match=r"FSDP already holds .*weight.* before fully_shard"
        ):
            transform(target)
    train(model[2], False)
    contract(lambda m: step(rank, m))(model)
    assert (found(model), applied(model)) == ({}, ("fully_shard", "<lambda>"))

    model = mlp(rank)
    fully_shard(model[0], mesh=mesh)
    lora(model[1])
    assert found(fully_shard(model, mesh=mesh)) == {}

    model = mlp(rank)
    model[0].requires_grad_(False)
    wrapper = DDP(model)
    for call in (
        lambda: lora(model[0]),
        lambda: renew(model[1]),
        lambda: train(model[0], True),
        lambda: train(model[1], False),
    ):
        with pytest.raises(ContractError, match=r"DDP already holds .* before DistributedData"):
            call()
    contract(swap_class)(model)
    assert (found(wrapper), applied(wrapper)) == ({}, ("swap_class", "DistributedDataParallel"))
    step(rank, wrapper), step(rank, wrapper)
    lora(mlp(rank)[0])
    lora(copy.deepcopy(model)[0])
    wrapper.cycle = [wrapper]
    wrapper = None
    lora(model[0])

    model = replicate(mlp(rank))
    lora(model[0])
    step(rank, model)
    with pytest.raises(ContractError, match="replicate's first forward"):
        lora(model[1])
    assert (found(model), applied(model)) == ({}, ("replicate",))
    return True


def test_a_transform_that_would_break_fsdp_or_ddp_is_refused(ranks):
    assert all(ranks.run(refusals, 2))


def undo(rank):
    mesh = mesh_of(rank)

    @contract
    def shard(model, fail):
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
        if fail:
            raise ValueError("late")

    model, x = mlp(rank), torch.ones(2, 4, device=rank.device)
    with pytest.raises(ValueError, match="late"):
        shard(model, fail=True)
    assert not isinstance(model, FSDPModule)
    expected = model(x)
    assert applied(shard(model, fail=False)) == ("shard", "fully_shard")
    with pytest.raises(ContractError, match="dtype"):
        contract(lambda m: m.double())(model)
    torch.testing.assert_close(model(x), expected)

    # Once FSDP has started, it keeps its own pointers to the shards, and swaps them as it runs.
    def calibrate(m):
        m(x)
        raise ValueError("late")

    def wipe(m):
        m.to_empty(device=rank.device)
        raise ValueError("late")

    model.reshard()
    optimizer = SGD(model.parameters(), lr=0.01)
    for failing in (calibrate, wipe, lambda m: m.double()):
        with pytest.raises((ValueError, ContractError), match=r"late|dtype"):
            contract(failing)(model)
    with pytest.raises(ContractError, match="before fully_shard"):
        contract(allow=["dtypes"])(lambda m: m.double())(model[1])
    assert audit(model, optimizer).findings == ()
    plain = mlp(rank)
    for net, opt in ((model, optimizer), (plain, SGD(plain.parameters(), lr=0.01))):
        step(rank, net)
        opt.step()
    torch.testing.assert_close(model(x), plain(x))

    # DDP's hooks hang on gradient accumulators, which a change of dtype drops.
    wrapper = DDP(mlp(rank))
    with pytest.raises(ContractError, match="dtype"):
        contract(lambda m: m.double())(wrapper)
    wrapper(x * (rank.index + 1)).sum().backward()
    return wrapper.module[0].weight.grad.tolist()


def test_a_failure_is_undone_under_fsdp_and_ddp(ranks):
    first, second = ranks.run(undo, 2)
    assert first == second


def findings(rank):
    mesh, both = mesh_of(rank), ("0.weight", "0.bias")
    model = fully_shard(mlp(rank), mesh=mesh)
    optimizer = SGD(model.parameters())
    model(torch.ones(2, 4, device=rank.device))
    assert type(model[0].weight) is nn.Parameter
    assert audit(model, optimizer).findings == ()
    assert list(found(model)) == ["stale-optimizer"]

    model = fully_shard(mlp(rank), mesh=mesh)
    swap_class(model)
    assert found(model) == {"detached-from-fsdp": both}
    with pytest.raises(RuntimeError, match="mixed"):
        step(rank, model)

    model = fully_shard(mlp(rank), mesh=mesh)
    model[0].bias = nn.Parameter(torch.ones(4, device=rank.device))
    assert found(model) == {"replaced-after-fsdp": ("0.bias",)}

    model = fully_shard(mlp(rank), mesh=mesh)
    step(rank, model)
    model.zero_grad()
    model[0].double().float()
    assert found(model) == {"replaced-after-fsdp": both}

    model = fully_shard(mlp(rank), mesh=mesh)
    nn.utils.parametrizations.weight_norm(model[0])
    assert "0.weight" in found(model)["detached-from-fsdp"]

    model = mlp(rank)
    model[1].weight = model[0].weight
    before = snapshot(model)
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert found(model, before=before)["untied"] == ("0.weight", "1.weight")
    if torch.__version__ >= (2, 13):
        assert found(model) == {"tied-across-fsdp": ("1.weight", "0.weight")}

    model = replicate(mlp(rank))
    assert list(found(fully_shard(model, mesh=mesh))) == ["nothing-to-replicate"]

    model = mlp(rank)
    model[1], model[2] = DDP(model[1]), DDP(model[2])
    assert found(model) == {"outside-ddp": both}
    wrapper = DDP(mlp(rank))
    wrapper.module[0].double().float()
    assert found(wrapper) == {"converted-after-ddp": both}
    wrapper(torch.full((2, 4), rank.index + 1.0, device=rank.device)).sum().backward()
    with pytest.raises(RuntimeError, match="finished reduction"):
        step(rank, wrapper)

    # A graph holds the frozen parameters too, so DDP's buckets must be asked.
    model = mlp(rank)
    model[0].requires_grad_(False)
    wrapper = DDP(model, find_unused_parameters=True)
    model.requires_grad_(True)[1].requires_grad_(False)
    output = model(torch.ones(2, 4, device=rank.device))
    assert (found(wrapper), output.requires_grad) == ({"unfrozen-after-ddp": both}, True)

    model = mlp(rank)
    report = audit(replicate(model, ignored_modules=[model[0]]))
    assert (report.findings, "told to ignore" in str(report)) == ((), True)

    model = mlp(rank)
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    assert (found(model), applied(model[0])) == ({}, ("parallelize_module",))
    assert "1.weight, 1.bias: outside the tensor-parallel mesh" in "".join(audit(model).unchecked)

    adapter = nn.Sequential(nn.Linear(4, 1), nn.Linear(1, 4)).to(rank.device)
    model[0] = nn.ModuleDict({"base": model[0], "adapter": adapter})
    assert "0.adapter.1.bias" in found(model)["added-after-tensor-parallel"]

    model = fully_shard(mlp(rank), mesh=mesh)
    parallelize_module(model, mesh, {"2": ColwiseParallel()})
    assert found(model) == {"added-after-tensor-parallel": ("2.weight", "2.bias")}
    with pytest.raises(RuntimeError, match="mixed"):
        step(rank, model)

    model = mlp(rank)
    before = snapshot(model)
    fully_shard(model, mesh=mesh, ignored_params=set(model[0].parameters()))
    assert found(model, before=before) == {}
    assert "0.weight, 0.bias: FSDP was told to ignore" in str(audit(model, before=before))
    model[2] = nn.Linear(4, 4, device=rank.device)
    assert found(model, before=before) == {"added-after-fsdp": ("2.weight", "2.bias")}
    assert "2.weight" in found(model, before=snapshot(model))["added-after-fsdp"]

    stages = [fully_shard(mlp(rank), mesh=mesh), mlp(rank)]
    report = audit(
        [PipelineStage(s, i * 2 + rank.index, 4, rank.device) for i, s in enumerate(stages)]
    )
    assert [(f.code, f.names[0]) for f in report.findings] == [("root-not-sharded", "[1].0.weight")]
    return True


def test_findings_that_no_order_of_steps_gives(ranks):
    assert all(ranks.run(findings, 2))


def unreadable(rank):
    model = fully_shard(mlp(rank), mesh=mesh_of(rank))
    fsdp._state = lambda module: object()
    notes = [str(audit(model, SGD(model.parameters())))]
    model = FullyShardedDataParallel(mlp(rank), device_id=rank.device)
    return [*notes, str(audit(model, SGD(model.parameters())))]


def test_what_cannot_be_read_is_listed_as_unchecked():
    moved, fsdp1 = run_ranks(unreadable, 2)[0]
    assert "could not read FSDP's state" in moved
    assert "FSDP1" in fsdp1


def state_dicts(rank):
    mesh = mesh_of(rank)
    whole = {name: tensor + 1 for name, tensor in mlp(rank).state_dict().items()}
    sharded, replicated = mlp(rank), mlp(rank)
    sharded[0] = checkpoint_wrapper(sharded[0])
    fully_shard(sharded, mesh=mesh)
    replicated[1] = torch.compile(checkpoint_wrapper(replicated[1]), backend="eager")
    replicated = torch.compile(DDP(replicated), backend="eager")
    with torch.no_grad():
        sharded(torch.ones(2, 4, device=rank.device))
    for model in (sharded, replicated):
        load_canonical_state_dict(model, whole)
    torch.testing.assert_close(dict(canonical_state_dict(replicated)), whole)
    shards = canonical_state_dict(sharded)
    load_canonical_state_dict(other := fully_shard(mlp(rank), mesh=mesh), shards)
    torch.testing.assert_close({k: v.full_tensor() for k, v in other.state_dict().items()}, whole)
    with pytest.raises(ContractError, match="full_tensor"):
        load_canonical_state_dict(replicated, shards)
    return True


def test_canonical_state_dicts_cross_between_fsdp_and_ddp(ranks):
    assert all(ranks.run(state_dicts, 2))


def examples(rank):
    x = torch.linspace(-1, 1, 8).reshape(2, 4)
    outcomes = [
        check_transform(lambda m: lora(m[0], rank=2), lambda: mlp(rank), x, keeps_output=True),
        check_transform(
            lambda m: int8(m[1]), lambda: mlp(rank), x, keeps_output=True, tolerance=0.01
        ),
    ]
    return [[name for name, outcome in o.items() if outcome != "ok"] for o in outcomes]


def test_the_example_transforms_compose_on_two_ranks():
    refused = ["after DistributedDataParallel", "after fully_shard"]
    assert run_ranks(examples, 2, timeout=280) == [[refused, refused]] * 2


def test_the_docs_list_every_code():
    docs = Path(__file__).parents[2] / "docs"
    pages = "".join((docs / f"contract-{name}.md").read_text() for name in ("audit", "watch"))
    assert re.findall(r"^\| `([a-z][a-z-]+)` \|", pages, re.M) == list(WORDING)


def inside_a_wrapper(rank):
    model = mlp(rank)
    model[0].requires_grad_(False)
    wrapper = DDP(model)
    model[0].requires_grad_(True)
    unfrozen = {"unfrozen-after-ddp": ("0.weight", "0.bias")}
    assert (
        found(model) == found(torch.compile(model, backend="eager")) == found(wrapper) == unfrozen
    )
    assert found(model[0]) == {"unfrozen-after-ddp": ("weight", "bias")}
    assert found(model[1]) == {}
    rebuilt = DDP(model)
    assert found(model) == {}
    del rebuilt
    wrapper.cycle = [wrapper]
    del wrapper
    assert "neither FSDP nor DDP" in str(audit(model))
    hidden = DDP(model)
    model.append(nn.Linear(2, 2, bias=False, device=rank.device))
    gc.freeze()
    assert list(found(model)) == list(found(hidden)) == ["added-after-ddp"]
    with pytest.raises(ContractError, match="DDP already holds"):
        lora(model[0])


def test_the_wrapper_around_a_model_is_found_while_it_is_alive(ranks):
    ranks.run(inside_a_wrapper, 2)
