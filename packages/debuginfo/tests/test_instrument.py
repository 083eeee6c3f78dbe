import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchkeel.debuginfo import DebugInfoError, NonFiniteError, current, instrument, scope


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Block(nn.Module):
    def __init__(self, inner=torch.tanh, between=lambda x: x):
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(4, 4), Apply(inner), nn.Linear(4, 4)
        self.relu = nn.ReLU(inplace=True)
        self.between = between

    def forward(self, x):
        return {"out": self.relu(self.last(self.between(self.inner(self.first(x))))) + x}


def nan(x):
    return x * float("nan")


def kink(x):
    """Finite, with a gradient that is not."""
    return (x * 0).sqrt()


def found_by(model, x=None, loss=torch.sum, run=None):
    x = torch.ones(8, 4) if x is None else x
    torch.manual_seed(0)
    with instrument(model), pytest.raises(NonFiniteError) as caught, scope(step=7):
        loss((run or model)(x)["out"]).backward()
    assert current() == {}
    return caught.value


@pytest.mark.parametrize(
    ("options", "module", "phase", "words"),
    [
        ({"inner": nan}, "inner", "forward", "first NaN"),
        ({"inner": lambda x: x.abs() / 0}, "inner", "forward", "first Inf"),
        ({"inner": lambda x: x.mul_(float("nan"))}, "inner", "forward", "output of Apply"),
        ({"between": nan}, "Block", "forward", "passed to 'last'"),
        ({"inner": kink}, "inner", "backward", "SqrtBackward"),
        ({"between": kink}, "Block", "backward", "SqrtBackward"),
    ],
)
def test_the_first_nan_is_named(options, module, phase, words, monkeypatch):
    monkeypatch.setenv("RANK", "5")
    error = pickle.loads(pickle.dumps(found_by(Block(**options))))
    assert (error.module, error.phase, error.step, error.rank) == (module, phase, 7, 5)
    assert str(error).startswith(f"module {module!r}, step 7, rank 5: ")
    assert words in str(error)


def test_bad_inputs_weights_and_losses_are_not_blamed_on_a_modules_code():
    assert "already in its input" in str(found_by(Block(), nan(torch.ones(1, 4))))
    assert "from the loss" in str(found_by(Block(), loss=lambda y: kink(y).sum()))
    model = Block()
    model.last.weight.data[0, 0] = float("nan")
    assert "whose 'weight' was not finite" in str(found_by(model))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_nan_in_a_checkpointed_backward_is_named(reentrant):
    model = Block(kink)

    def run(x):
        return {"out": checkpoint(lambda x: model(x)["out"], x, use_reentrant=reentrant)}

    error = found_by(model, torch.ones(2, 4, requires_grad=True), run=run)
    assert (error.module, error.phase, error.step) == ("inner", "backward", 7)


def test_masks_and_sums_that_overflow_are_no_finding():
    model = nn.ModuleDict({"mask": Apply(lambda x: x - float("inf")), "use": Apply(torch.maximum)})
    big = torch.full((100,), 6e4, dtype=torch.float16)
    with instrument(model, ignore=["ma*"]), torch.inference_mode():
        assert model["use"](big, model["mask"](big)).equal(big)
    with instrument(model), pytest.raises(NonFiniteError, match="`ignore`"):
        model["mask"](big)


@pytest.mark.filterwarnings("ignore:.*(beta|prototype|invariant):UserWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda x: x.to(torch.float8_e5m2),
        lambda x: torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged),
    ],
    ids=["sparse", "csr", "float8", "nested"],
)
def test_a_nan_is_found_in_tensors_that_are_not_dense_floats(convert):
    model = Apply(lambda value: convert(torch.full((2, 2), value)))
    with instrument(model):
        model(1.0)
        with pytest.raises(NonFiniteError, match="first NaN in forward"):
            model(float("nan"))


def test_a_tensor_that_cannot_be_checked_is_reported_and_the_model_runs():
    model = Apply(torch.sin)
    with instrument(model), pytest.warns(match="cannot be checked"):
        assert torch.vmap(model)(torch.zeros(2)).tolist() == [0, 0]


def test_results_and_gradients_do_not_change():
    model, x = Block(), torch.randn(3, 4)
    plain = copy.deepcopy(model)
    with instrument(model):
        model(x)["out"].sum().backward()
    plain(x)["out"].sum().backward()
    assert all(
        a.grad.equal(b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True)
    )
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


class Looking(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seen):
        ctx.seen = seen
        seen.append(current().get("module"))
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.seen.append(current().get("module"))
        if "fail" in ctx.seen:
            raise KeyError
        return gradient, None


def test_each_module_is_a_scope_forward_and_backward():
    seen = []
    model = Block(lambda x: Looking.apply(x, seen), lambda x: Looking.apply(x, seen))
    with instrument(model, on_nonfinite="ignore"):
        model(nan(torch.ones(1, 4)))["out"].sum().backward()
    assert seen == ["inner", "Block", "Block", "inner"]


def test_an_error_names_its_module_and_leaves_no_scope_behind():
    model = Block(lambda x: Looking.apply(x, ["fail"]))
    with instrument(model):
        with pytest.raises(RuntimeError, match="debuginfo: module=first"):
            model(torch.ones(1, 5))
        with pytest.raises(KeyError):
            model(torch.ones(1, 4))["out"].sum().backward()
        assert current() == {}
        with pytest.raises(KeyError, match="step=1 module=inner"), scope(step=1):
            model(torch.ones(1, 4))["out"].sum().backward()


def test_warn_reports_once_and_counts_calls_where_there_is_no_step():
    model = nn.Sequential(nn.Linear(1, 1), Apply(torch.exp))
    with instrument(model, on_nonfinite="warn"):
        model(torch.ones(1))
        with pytest.warns(RuntimeWarning, match="step 1: first NaN"):
            model(nan(torch.ones(1)))
        model(nan(torch.ones(1)))


def test_copies_of_the_model_are_not_instrumented():
    model = nn.Sequential(nn.Linear(1, 1))
    with instrument(model):
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert twin(nan(torch.ones(1))).isnan()


@pytest.mark.parametrize(
    "attempt", [lambda: instrument(len), lambda: instrument(nn.ReLU(), on_nonfinite="stop")]
)
def test_bad_arguments_are_refused(attempt):
    with pytest.raises(DebugInfoError, match="instrument: "):
        attempt()
