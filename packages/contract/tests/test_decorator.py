import copy
import inspect
import io
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from packages.contract.tests.models import Net, picture
from torchkeel.contract import ContractError, applied, checkpoint, contract


@dataclass
class Count:
    calls: int = 0


@contract(Count)
def count(model, *, by=1):
    """Counts."""
    count.state(model if isinstance(model, nn.Module) else model[0]).calls += by


@contract
def bare(module):
    return module


def linears(count=2):
    return [nn.Linear(2, 2) for _ in range(count)]


def test_name_docstring_and_signature_survive():
    assert (count.__name__, count.__doc__, count.__module__) == ("count", "Counts.", __name__)
    assert str(inspect.signature(count)) == "(model, *, by=1)"
    assert pickle.loads(pickle.dumps(count)) is count


@pytest.mark.parametrize("keyword", ["model", "module"])
def test_the_module_may_be_passed_by_keyword(keyword):
    net = Net()
    assert count(**{keyword: net}, by=3) is net
    assert count.state(net) == Count(3)


def test_a_call_without_a_module_is_a_type_error():
    with pytest.raises(TypeError, match="'model'"):
        count(by=2)


def test_a_transform_applies_once():
    net = bare(Net())
    with pytest.raises(ContractError, match="bare: already applied to this Net"):
        bare(net)
    assert not bare.is_applied(net.head)
    assert bare.is_applied(bare(net.head))


@pytest.mark.parametrize("container", [list, tuple, iter])
def test_a_sequence_shares_one_state(container):
    a, b = linears()
    assert list(count(container([a, b]))) == [a, b]
    assert count.state(a) is count.state(b)
    assert count.state(a).calls == 1


def test_one_transformed_module_in_a_list_leaves_the_others_unmarked():
    a, b = linears()
    count(b)
    with pytest.raises(ContractError, match="already applied to item 1"):
        count([a, b])
    assert not count.is_applied(a)


def test_reading_state_changes_nothing():
    net = Net()
    before = picture(net)
    assert (count.is_applied(net), applied(net)) == (False, ())
    with pytest.raises(ContractError, match="never applied to this Net"):
        count.state(net)
    assert picture(net) == before


def test_a_misspelt_keyword_can_be_retried():
    net = Net()
    with pytest.raises(TypeError, match="bye"):
        count(net, bye=2)
    assert count.state(count(net, by=2)).calls == 2


@pytest.mark.parametrize("error", [ValueError("own"), KeyboardInterrupt()])
def test_an_exception_passes_unchanged_and_all_is_undone(error):
    @contract
    def messy(net):
        count(net.head)
        checkpoint(net.module)
        nn.utils.parametrizations.weight_norm(net.module[0])
        net.register_forward_hook(print)
        net.extra = nn.Linear(1, 1)
        net.notes.append("b")
        del net.gain
        net.double().eval().requires_grad_(False)
        raise error

    net = Net()
    net.notes = ["a"]
    net(torch.arange(4)).sum().backward()
    before = picture(net)
    with pytest.raises(type(error)) as caught:
        messy(net)
    assert caught.value is error
    assert (picture(net), net.notes) == (before, ["a"])
    assert {p.grad.dtype for p in net.parameters()} == {torch.float32}
    assert applied(checkpoint(net.module)) == ("checkpoint",)


def inference_layer():
    with torch.inference_mode():
        return nn.Linear(2, 2)


@pytest.mark.parametrize(
    "build", [inference_layer, lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))]
)
def test_a_parametrization_is_undone_on_unusual_layers(build):
    @contract
    def constrain(layer):
        with torch.inference_mode(layer.bias.is_inference()):
            nn.utils.parametrize.register_parametrization(layer, "bias", nn.Tanh())

    layer = build()
    with torch.no_grad():
        expected = layer(torch.ones(2))
        with pytest.raises(ContractError, match="removed the parameters bias"):
            constrain(layer)
        assert torch.equal(layer(torch.ones(2)), expected)


def test_a_move_to_the_meta_device_is_undone():
    @contract
    def fails(net):
        net.to("meta")
        raise ValueError

    net = Net()
    before = picture(net)
    with pytest.raises(ValueError):  # noqa: PT011
        fails(net)
    assert picture(net) == before


def test_a_replacement_keeps_the_state_and_the_history():
    @contract(Count, name="swap")
    def swap(old):
        swap.state(old).calls = 5
        return nn.Linear(2, 2)

    new = swap(count(nn.Linear(2, 2)))
    assert (swap.state(new).calls, count.state(new).calls) == (5, 1)
    assert applied(new) == ("count", "swap")


def test_replacements_in_a_list_are_checked():
    @contract
    def swap(modules, width):
        return [nn.Linear(2, 2), nn.Linear(2, width)]

    old = linears()
    with pytest.raises(ContractError, match=r"\[1\].weight from \(2, 2\) to \(3, 2\)"):
        swap(old, 3)
    assert all(map(swap.is_applied, swap(old, 2)))


def test_a_list_changed_in_place_is_checked_and_put_back():
    @contract
    def swap(modules):
        modules[0] = nn.ReLU()

    given = linears()
    original = list(given)
    with pytest.raises(ContractError, match="removed the parameters"):
        swap(given)
    assert given == original


@pytest.mark.parametrize(
    ("result", "message"),
    [(3, "found int"), (linears(3), "return 1 module.*found 3"), ([], "empty"), ([None], "item 0")],
)
def test_a_bad_result_is_refused(result, message):
    transform = contract(lambda module: result)
    layer = nn.Linear(2, 2)
    with pytest.raises(ContractError, match=message):
        transform(layer)
    assert applied(layer) == ()


LAYER = nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (None, "found NoneType"),
        (nn.Linear.__new__(nn.Linear), "has not called super"),
        ("net", "found str"),
        (torch.ones(2), "found Tensor"),
        (torch.tensor(2), "found Tensor"),
        (nn.Linear, "the class Linear"),
        ({LAYER}, "found set"),
        ({"a": LAYER}, "found dict"),
        ([], "empty"),
        ([LAYER, 3], "item 1: expected an nn.Module, found int"),
        ([LAYER, LAYER], "repeated as items 0 and 1"),
    ],
)
def test_a_bad_argument_is_named(argument, message):
    with pytest.raises(ContractError, match=message):
        count(argument)
    assert not count.is_applied(LAYER)


@dataclass
class NeedsSize:
    size: int


async def later(module): ...


@pytest.mark.parametrize(
    ("decorate", "message"),
    [
        (lambda: contract(allow=["dtype"]), "unknown effect 'dtype'.*dtypes"),
        (lambda: contract(allow=[["ties"]]), "unknown effect"),
        (lambda: contract(name=""), "non-empty string"),
        (lambda: contract(NeedsSize), "take no arguments"),
        (lambda: contract(Count()), "found Count"),
        (lambda: contract()(lambda: None), "first parameter"),
        (lambda: contract(later), "async"),
    ],
)
def test_a_bad_declaration_is_named(decorate, message):
    with pytest.raises(ContractError, match=message):
        decorate()


def make(option):
    @contract(Count)
    def made(module):
        made.state(module).calls = len(option)

    return made


@pytest.mark.parametrize("options", [("a", "bb"), ([1], [1, 2])])
def test_transforms_from_one_factory_do_not_collide(options):
    first, second = map(make, options)
    net = first(Net())
    with pytest.raises(ContractError, match="another function of that name"):
        second.state(net)
    second(net)
    assert (first.state(net).calls, second.state(net).calls) == (1, 2)


def test_one_name_for_two_state_classes_is_an_error():
    first = contract(Count, name="same")(lambda module: None)
    second = contract(name="same")(lambda module: None)
    with pytest.raises(ContractError, match="two transforms share this name"):
        second.state(first(Net()))


def test_copies_have_their_own_state():
    a, b = count(linears())
    twin = copy.deepcopy(nn.Sequential(a, b))
    assert count.state(twin[0]) is count.state(twin[1])
    count.state(twin[0]).calls = 9
    assert count.state(a).calls == 1
    bare(copy.copy(a))
    assert applied(a) == ("count",)


def test_a_transform_adds_nothing_to_state_dict_forward_or_backward():
    net = Net()
    _, *before = picture(net)
    assert list(picture(count(net))[1:]) == before
    assert type(net) is Net


SCRIPT = """
import sys, torch
from torchkeel.contract import applied, contract

def make(label):
    @contract
    def tag(module):
        tag.state(module).label = label
    return tag

@contract
def plain(module):
    plain.state(module).value = 7

if __name__ == "__main__":
    a, b = make("a"), make("b")
    torch.save(plain(b(torch.nn.Linear(2, 2))), "model.pt")
"""
READER = """
import torch, script
b, a = script.make("b"), script.make("a")
model = torch.load("model.pt", weights_only=False)
print(script.plain.state(model).value, b.state(model).label, a.is_applied(model))
"""


def test_state_survives_into_another_process(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    for argv in (["script.py"], ["-c", READER]):
        done = subprocess.run([sys.executable, *argv], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["7", "b", "False"]


def test_importing_the_decorator_imports_neither_fsdp_nor_dtensor():
    script = (
        "import sys, torch; from torchkeel.contract import audit, contract, watch\n"
        "model = contract(lambda module: None)(torch.nn.Linear(1, 1)); audit(model)\n"
        "print([n for n in sys.modules if n.startswith(('torch.distributed.fsdp', "
        "'torch.distributed.tensor', 'torch._dynamo'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=200) == "[]\n"


def test_format_1_is_read_and_a_later_one_is_refused():
    named = contract(Count, name="named")(lambda module: None)
    layer = nn.Linear(2, 2)
    layer._torchkeel_contract = (1, {"named": ("named", Count(4), ())})
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    assert named.state(torch.load(file, weights_only=False)) == Count(4)
    layer._torchkeel_contract = (2, None)
    with pytest.raises(ContractError, match="found format 2; upgrade"):
        applied(layer)


def test_a_model_pickled_by_the_first_release_opens_with_its_state():
    model = torch.load(Path(__file__).with_name("fixtures") / "format-1.pt", weights_only=False)
    scale, freeze = (contract(name=name)(lambda module: None) for name in ("scale", "freeze"))
    assert [applied(module) for module in (model, *model)] == [("scale",), ("scale", "freeze"), ()]
    assert (scale.state(model).by, scale.state(model[0]).by) == (2, 3)
    assert freeze.state(model[0]).count == 2
    assert model(torch.ones(2)).item() == 1.25
    with pytest.raises(ContractError, match="already applied"):
        scale(model)


def test_applied_lists_ours_and_torchs_in_order():
    layer = checkpoint(count(nn.Linear(2, 2)))
    wrapped = bare(checkpoint_wrapper(layer))
    compiled = torch.compile(wrapped, backend="eager")
    assert applied(compiled) == ("count", "checkpoint", "checkpoint_wrapper", "bare", "compile")
    assert applied(layer) == ("count", "checkpoint", "bare")


def test_state_is_found_through_a_wrapper_and_its_copy():
    compiled = count(torch.compile(nn.Linear(2, 2), backend="eager"))
    assert count.state(copy.deepcopy(compiled)).calls == 1
    with pytest.raises(ContractError, match="already applied"):
        count(checkpoint_wrapper(compiled))


def scaled(module, args, output):
    return output * count.state(module).calls


def test_reading_state_in_a_hook_does_not_break_a_compiled_graph():
    layer = count(nn.Linear(2, 2), by=3)
    expected = layer(torch.ones(2)) * 3
    layer.register_forward_hook(scaled)
    compiled = torch.compile(nn.Sequential(layer), backend="eager", fullgraph=True)
    assert torch.equal(compiled(torch.ones(2)), expected)


def test_meta_and_lazy_modules_work():
    with torch.device("meta"):
        assert count.is_applied(count(Net()))
    assert count(nn.LazyLinear(3))(torch.ones(2)).shape == (3,)


def test_materializing_a_lazy_module_is_allowed_and_can_be_undone():
    @contract
    def run(module, fail):
        module(torch.ones(2))
        if fail:
            raise ValueError("late")

    lazy = nn.LazyLinear(3)
    with pytest.raises(ValueError, match="late"):
        run(lazy, fail=True)
    assert lazy.has_uninitialized_params()
    assert run(lazy, fail=False).weight.shape == (3, 2)


@pytest.mark.parametrize("materialize", [False, True])
def test_a_failure_leaves_lazy_buffers_lazy(materialize):
    @contract
    def fail(module):
        if materialize:
            module(torch.ones(2, 3))
        raise KeyError("late")

    lazy = nn.LazyBatchNorm1d()
    with pytest.raises(KeyError, match="late"):
        fail(lazy)
    assert isinstance(lazy.running_mean, nn.UninitializedBuffer)
    assert lazy(torch.ones(2, 5)).shape == (2, 5)


def test_deep_and_cyclic_models_work():
    root = inner = nn.Module()
    for _ in range(3000):
        inner.child = inner = nn.Module()
    inner.back = root
    grow = contract(allow=["add_buffers"])(lambda m: m.register_buffer("b", torch.ones(1)))
    assert grow.is_applied(grow(root))
