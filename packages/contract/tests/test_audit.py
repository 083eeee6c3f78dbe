"""What needs no second rank. The rest is in integration_tests/contract."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.optim import SGD
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointError

from packages.contract.tests.models import Net, picture
from torchkeel.contract import ContractError, assert_ranks_agree, audit, checkpoint, snapshot


def found(*args, **kwargs):
    return {finding.code: finding.names for finding in audit(*args, **kwargs).findings}


def test_a_correct_model_has_no_finding_and_nothing_unchecked():
    net = Net()
    report = audit(net, SGD(net.parameters()), before=snapshot(net))
    assert (report.findings, report.unchecked, str(report)) == ((), (), "audit: no findings")
    report.raise_if_any()


def test_what_was_not_given_is_listed():
    assert [note.split(":")[0] for note in audit(Net()).unchecked] == ["optimizers", "ties"]


def test_the_audit_changes_nothing_and_runs_no_tensor_operation():
    class Forbidden(TorchDispatchMode):
        def __torch_dispatch__(self, operation, *args, **kwargs):
            raise AssertionError(operation)

    net = Net()
    optimizer, before = SGD(net.parameters()), picture(net)
    with Forbidden():
        audit(net, optimizer, before=snapshot(net))
    assert picture(net) == before


def test_each_trainable_parameter_needs_exactly_one_optimizer():
    net = Net()
    body, embed = SGD(net.module.parameters()), SGD(net.embed.parameters())
    assert found(net, [body, embed]) == {}
    assert found(net, body) == {"not-in-optimizer": ("embed.weight", "head.weight")}
    twice = SGD([net.module[0].bias])
    assert found(net, (body, embed, twice)) == {"optimized-twice": ("module.0.bias",)}
    net.embed.requires_grad_(False)
    assert found(net, body) == found(net, [body, embed]) == {}
    assert list(found(net.requires_grad_(False), body)) == ["nothing-trainable"]


def test_a_replaced_parameter_makes_the_optimizer_stale():
    net = Net()
    optimizer = SGD(net.parameters())
    net.module[0] = nn.Linear(4, 4)
    assert found(net, optimizer) == {"stale-optimizer": ("module.0.weight", "module.0.bias")}


def test_an_optimizer_may_also_train_something_else():
    net = Net()
    report = audit(net, SGD([*net.parameters(), nn.Parameter(torch.ones(1))]))
    assert report.findings == ()
    assert "1 tensor(s) that are not in the model" in report.unchecked[0]


@pytest.mark.parametrize(
    "masters",
    [
        lambda weights: [w.detach().float().requires_grad_() for w in weights],
        lambda weights: [nn.Parameter(w.detach().float()) for w in weights],
        lambda weights: [w.detach().clone().requires_grad_() for w in weights],
        lambda weights: [nn.Parameter(torch.cat([w.detach().float().flatten() for w in weights]))],
    ],
    ids=["tensors", "parameters", "same dtype", "flat"],
)
def test_master_weights_are_unchecked_rather_than_stale(masters):
    net = Net().bfloat16()
    report = audit(net, SGD(masters(list(net.parameters()))), before=snapshot(net))
    assert report.findings == ()
    assert "master copies" in report.unchecked[0]


def test_weights_replaced_by_narrower_ones_are_not_taken_for_masters():
    layer = nn.Linear(2, 2)
    optimizer, before = SGD(layer.parameters()), snapshot(layer)
    layer.load_state_dict(nn.Linear(2, 2).bfloat16().state_dict(), assign=True)
    assert found(layer, optimizer, before=before) == {"stale-optimizer": ("weight", "bias")}
    layer = nn.Linear(2, 2, device="meta")
    optimizer = SGD(layer.parameters())
    assert list(found(layer.to_empty(device="cpu").bfloat16(), optimizer)) == ["stale-optimizer"]


def test_to_empty_unties_a_meta_model():
    with torch.device("meta"):
        net = Net()
    before = snapshot(net)
    assert before.ties == (("embed.weight", "head.weight"),)
    assert "on the meta device" in audit(net, before=before).unchecked[-1]
    net.to_empty(device="cpu")
    assert found(net, before=before) == {"untied": ("embed.weight", "head.weight")}
    net.head.weight = net.embed.weight
    assert found(net, before=pickle.loads(pickle.dumps(before))) == {}


def test_what_to_empty_left_unwritten_is_named():
    with torch.device("meta"):
        net = Net()
        net.register_buffer("table", torch.ones(4), persistent=False)
    before = snapshot(net)
    net.to_empty(device="cpu").load_state_dict(Net().state_dict())
    assert audit(net, before=before).unchecked[0].startswith("table: torch counted no write")
    net.table.fill_(1)
    assert "table" not in str(audit(net, before=before))


@pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:Please specify CheckpointImpl")
@pytest.mark.parametrize("starved", [False, True])
def test_after_a_backward_what_got_no_gradient_is_named(starved):
    embed = nn.Embedding(6, 4).requires_grad_(not starved)
    adapter = checkpoint_wrapper(nn.Linear(4, 4), CheckpointImpl.REENTRANT)
    model = nn.Sequential(embed, adapter, nn.Linear(4, 1))
    model[2].spare = nn.Linear(1, 1, bias=False)
    assert "gradient" not in str(audit(model))
    model(torch.arange(6)).sum().backward()
    assert found(model) == ({"no-gradient": ("1.weight", "1.bias")} if starved else {})
    assert audit(model).unchecked[1].startswith("2.spare.weight: got no gradient")


def test_a_copy_that_an_adapter_library_trains_in_place_of_a_tied_layer_is_untied():
    net = Net().requires_grad_(False)
    copies = nn.ModuleDict({"default": copy.deepcopy(net.head).requires_grad_()})
    net.head = nn.ModuleDict({"original_module": net.head, "modules_to_save": copies})
    assert found(net) == {"untied": ("embed.weight", "head.modules_to_save.default.weight")}


def test_ties_are_followed_into_wrappers_and_wrapping_layers():
    net = Net()
    before = snapshot(net)
    net.head = checkpoint_wrapper(nn.Sequential(net.head))
    model = torch.compile(nn.DataParallel(net), backend="eager")
    assert found(model, before=before) == {}
    net.head[0].weight = nn.Parameter(torch.ones(6, 4))
    assert found(model, before=before) == {"untied": ("embed.weight", "head.0.weight")}


def test_ties_are_followed_when_the_model_is_put_inside_another():
    net = Net()
    before = snapshot(net)
    outer = nn.ModuleDict({"base": nn.ModuleDict({"model": net}), "head": nn.Linear(1, 1)})
    assert audit(outer, SGD(outer.parameters()), before=before).unchecked == ()
    net.head.weight = nn.Parameter(torch.ones(6, 4))
    assert found(outer, before=before) == {
        "untied": ("base.model.embed.weight", "base.model.head.weight")
    }


def test_a_snapshot_keeps_nothing_alive_and_lets_tensors_be_swapped():
    net = Net()
    before = snapshot(net)
    torch.utils.swap_tensors(net.embed.weight, nn.Parameter(torch.ones(6, 4)))
    references = [weakref.ref(net), weakref.ref(net.embed.weight)]
    del net
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert before.names[0] == "embed.weight"


def test_stages_are_audited_together():
    whole = Net()
    before = snapshot(whole)
    first = nn.ModuleDict({"embed": whole.embed, "module": whole.module})
    stages = [first, nn.ModuleDict({"head": nn.Linear(4, 6, bias=False)})]
    assert found(stages, SGD(first.parameters()), before=before) == {
        "not-in-optimizer": ("[1].head.weight",),
        "untied": ("[0].embed.weight", "[1].head.weight"),
    }
    assert found(stages, [SGD(s.parameters()) for s in stages], before=snapshot(stages)) == {}


def test_a_lazy_module_is_listed_as_unchecked():
    lazy = nn.LazyLinear(2)
    before = snapshot(lazy)
    assert "weight, bias: lazy" in audit(lazy, SGD(lazy.parameters()), before=before).unchecked[0]
    lazy(torch.ones(3))
    assert audit(lazy, SGD(lazy.parameters()), before=before).unchecked == ()


def test_checkpoint_must_be_outside_a_compile_that_rewrites_autograd():
    inside = {"checkpoint-inside-compile": ("(root)",)}
    assert found(torch.compile(checkpoint(Net()), backend="aot_eager")) == inside
    assert found(checkpoint(torch.compile(Net(), backend="aot_eager"))) == {}
    assert found(torch.compile(checkpoint(Net()), backend="eager")) == {}
    assert found(torch.compiler.disable(checkpoint(Net()))) == {}
    outer = nn.Sequential(checkpoint(Net()))
    outer.compile(backend="aot_eager")
    assert found(outer) == {"checkpoint-inside-compile": ("0",)}


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.a(x) + self.b(x)


class Uncompiled(Pair):
    forward = torch.compiler.disable(Pair.forward)


class Tanh(nn.Module):
    def forward(self, x):
        return x.tanh()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("first", "block", "right"),
    [
        (nn.Linear(4, 4), Pair(), False),
        (
            nn.Identity(),
            nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)),
            torch.__version__ < "2.13",
        ),
        (nn.Identity(), Pair(), True),
        (nn.Identity(), nn.Linear(4, 4), True),
        (nn.Identity(), Pair().requires_grad_(False), True),
        (nn.Linear(4, 4), Uncompiled(), True),
        (nn.Linear(4, 4), Tanh(), True),
    ],
)
def test_checkpoint_inside_compile_is_flagged_only_where_it_goes_wrong(first, block, right):
    def gradients(net):
        net(torch.linspace(-1, 1, 12).reshape(3, 4)).square().sum().backward()
        return [p.grad for p in net.parameters()]

    model = nn.Sequential(first, block, nn.Linear(4, 1))
    expected = gradients(copy.deepcopy(model))
    model[1] = torch.compile(checkpoint(block), backend="aot_eager")
    assert found(model) == ({} if right else {"checkpoint-inside-compile": ("1",)})
    with contextlib.nullcontext() if right else pytest.raises(CheckpointError):
        torch.testing.assert_close(gradients(model), expected)
    torch.compiler.reset()


def test_a_report_shows_names_cause_and_fix():
    layer = nn.Linear(2, 2)
    layer.register_parameter("odd\x1b[2J", nn.Parameter(torch.ones(1)))
    report = audit(layer, SGD([layer.weight]))
    assert str(report).splitlines() == [
        "audit: 1 finding",
        "",
        "not-in-optimizer",
        r"  names: bias, 'odd\x1b[2J'",
        "  cause: trainable, but in no optimizer, so they never train",
        "  fix:   build the optimizer after adding or unfreezing them, pass every optimizer, or "
        "freeze them",
        "",
        "not checked",
        "  - ties: no snapshot was given as before=",
    ]
    assert pickle.loads(pickle.dumps(report)) == report
    with pytest.raises(ContractError, match="not-in-optimizer") as caught:
        report.raise_if_any()
    assert caught.value.names == report.findings[0].names
    report.raise_if_any(ignore=["not-in-optimizer"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: audit(net.state_dict()), "found OrderedDict"),
        (lambda net: audit([]), "empty"),
        (lambda net: snapshot([net, net]), "repeated"),
        (lambda net: audit(net, []), "empty"),
        (lambda net: audit(net, net), "found Net"),
        (lambda net: audit(net, [SGD(net.parameters())] * 2), "repeated"),
        (lambda net: audit(net, before=net), "Snapshot, found Net"),
        (lambda net: audit(net, plan=3), "found int"),
        (lambda net: audit(net).raise_if_any(ignore=["united"]), "unknown code 'united'"),
        (lambda net: assert_ranks_agree(net, timeout=0), "seconds above 0"),
        (lambda net: assert_ranks_agree(net, timeout=float("nan")), "seconds above 0"),
        (lambda net: assert_ranks_agree(3), "found int"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ContractError, match=message):
        call(Net())


def test_one_process_agrees_with_itself_unless_it_should_have_peers(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    assert_ranks_agree(Net(), values=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ContractError, match="call init_process_group first"):
        assert_ranks_agree(Net())


def test_a_module_that_contains_its_own_ancestor_is_audited_once():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].owner = model
    assert found(model, SGD([model[0].weight])) == {"not-in-optimizer": ("0.bias",)}


def test_what_changed_since_the_snapshot_is_listed_as_unchecked():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
    before = snapshot(model)
    model[0].bias = None
    model[1].half()
    notes = audit(model, SGD(model.parameters()), before=before).unchecked
    assert [note.partition(":")[0] for note in notes] == ["0.bias", "1.weight"]
