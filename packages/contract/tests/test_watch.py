"""`watch` in one process. Whole scripts and several ranks are in integration_tests/contract."""

import copy
import gc
import json
import pickle
import sys
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

from torchkeel.contract import ContractError, watch


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2))


def backward(model, rows=8):
    dtype = next(iter(model.parameters())).dtype
    (model(torch.randn(rows, 4, dtype=dtype)) - 1).square().mean().backward()


def train(model, optimizer, steps=6, after=lambda: None):
    for _ in range(steps):
        backward(model)
        optimizer.step()
        optimizer.zero_grad()
        after()


def found(watching):
    assert "watch failed" not in str(watching.report)
    return {finding.code: finding.names for finding in watching.report.findings}


def hooks():
    """All of torch that a watch could touch."""
    owners = [torch.autograd, nn.Module, nn.utils, nn.utils.clip_grad, torch.amp.GradScaler]
    owners += [nn.modules.module, sys.modules["torch.optim.optimizer"]]
    owners += [torch.distributed.distributed_c10d, torch._dynamo.callback_handler]
    clipping = (clip_grad_value_, nn.utils.clip_grads_with_norm_)
    bodies = [cell.cell_contents for function in clipping for cell in function.__closure__]
    return [
        {
            name: dict(value) if name.startswith("_global_") and isinstance(value, dict) else value
            for name, value in vars(owner).items()
            if callable(value) or name.startswith("_global_")
        }
        for owner in owners
    ], [*sys.meta_path, *bodies]


def test_the_report_is_printed_and_written_once_and_then_every_hook_is_gone(tmp_path, capsys):
    model, before = mlp(), hooks()
    optimizer = SGD(model.parameters(), 0.1)
    watching = watch(model, optimizer, steps=3, json=tmp_path / "new" / "report.json")
    assert hooks() != before
    with pytest.raises(ContractError, match="no report yet"):
        _ = watching.report
    for step in range(5):
        assert watching.done == (step >= 3)
        backward(model)
        optimizer.step()
    assert hooks() == before
    assert [vars(p.grad) for p in model.parameters()] == [{}] * 6
    assert found(watching) == {"gradients-not-cleared": tuple(dict(model.named_parameters()))}
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("1 finding in 3 optimizer steps")) == ("", 1)
    written = json.loads((tmp_path / "new" / "report.json").read_text())
    assert "zero_grad" in written["findings"][0]["message"]
    assert written["unchecked"] == []


def test_a_finished_watch_keeps_no_model_alive():
    model = mlp()
    with watch(model) as watching:
        train(model, SGD(model.parameters(), 0.1))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert (watching.done, reference()) == (True, None)


def test_two_watches_and_the_scripts_own_hook_do_not_disturb_each_other():
    model, calls, before = mlp(), [], hooks()
    short, long = watch(model, steps=1), watch(model, steps=2)
    register = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook
    with register(lambda *_: calls.append(1)):
        train(model, SGD(model.parameters(), 0.1), 3)
    assert (found(short), found(long), len(calls), hooks()) == ({}, {}, 3, before)
    assert "two steps" in short.report.unchecked[0]


def test_a_watched_model_can_be_copied_and_pickled():
    model = mlp()
    with watch(model):
        train(model, SGD(model.parameters(), 0.1), 2)
        assert b"torchkeel" not in pickle.dumps(copy.deepcopy(model))


@settings(max_examples=15)
@given(st.lists(st.lists(st.sampled_from(["none", "zeros", "backward"])), min_size=2, max_size=4))
def test_carried_gradients_are_flagged_exactly_when_a_step_applies_an_old_one(plan):
    model, carried = mlp(), False
    optimizer = SGD(model.parameters(), 0.01)
    with watch(model, optimizer) as watching:
        for step, actions in enumerate(plan):
            carried |= step > 0 and set(actions) <= {"backward"}
            for action in (*actions, "backward"):
                if action == "backward":
                    backward(model)
                else:
                    optimizer.zero_grad(set_to_none=action == "none")
            optimizer.step()
    assert list(found(watching)) == ["gradients-not-cleared"] * carried


@pytest.mark.parametrize("in_place", [False, True])
def test_a_gradient_that_is_overwritten_after_a_backward_is_no_finding(in_place):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.01)
    with watch(model, optimizer) as watching:
        for _ in range(6):
            backward(model)
            for p in model.parameters():
                new = torch.randn_like(p)
                p.grad = p.grad.copy_(new) if in_place else new
            optimizer.step()
    assert found(watching) == {}
    assert bool(watching.report.unchecked) == in_place


@pytest.mark.parametrize("rate", [1.5e-3, 5e-3])
@pytest.mark.parametrize("schedule", ["steady", "linear", "one cycle", "by hand"])
def test_a_warm_up_is_judged_as_its_peak_rate_really_trains(rate, schedule):
    steady = mlp().bfloat16()
    train(steady, AdamW(steady.parameters(), rate), 12)
    stuck = bool((steady[1].weight == 1).all())
    model = mlp().bfloat16()
    optimizer = AdamW(model.parameters(), rate)
    if schedule == "one cycle":
        scheduler = OneCycleLR(optimizer, rate, 1000)
    else:
        scheduler = LambdaLR(optimizer, lambda n: 1 if schedule == "steady" else n / 1e6)
    [group] = optimizer.param_groups
    advance = scheduler.step
    if schedule == "by hand":
        del group["initial_lr"]

        def advance():
            group["lr"] += 1e-6

    with watch(model, optimizer) as watching:
        train(model, optimizer, after=advance)
    assert ("1.weight" in found(watching).get("never-updated", ())) == stuck == (rate < 2e-3)


def test_a_warm_up_with_no_known_peak_is_doubtful():
    model = mlp().bfloat16()
    optimizer = AdamW(model.parameters(), 0)
    [group] = optimizer.param_groups
    with watch(model, optimizer) as watching:
        train(model, optimizer, after=lambda: group.update(lr=group["lr"] + 1e-6))
    assert found(watching) == {}
    assert "may not have peaked" in watching.report.unchecked[0]


def test_a_16_bit_bias_before_batch_norm_need_not_move():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8, affine=False), nn.Linear(8, 2))
    nn.init.constant_(model.bfloat16()[0].bias, 3)
    with watch(model) as watching:
        train(model, SGD(model.parameters(), 0.05))
    assert (model[0].bias == 3).all()
    assert found(watching) == {}


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x)
        return self.student(x) - target


@pytest.mark.parametrize("kind", ["forgotten", "eval", "ema", "left out"])
def test_a_module_under_no_grad_is_starved_unless_it_looks_like_a_teacher(kind):
    model = Distilled()
    model.teacher.train(kind != "eval")

    def average():
        for ours, theirs in zip(
            model.teacher.parameters(), model.student.parameters(), strict=True
        ):
            ours.data.lerp_(theirs.data, 0.1 * (kind == "ema"))

    with watch(model) as watching:
        trained = model.student if kind == "left out" else model
        train(model, SGD(trained.parameters(), 0.1), after=average)
    starved = {"no-gradient": ("teacher.weight", "teacher.bias")}
    assert found(watching) == (starved if kind == "forgotten" else {})


@pytest.mark.parametrize("own_backward", [False, True])
def test_two_optimizers_may_share_parameters_if_each_has_its_own_backward(own_backward):
    model = mlp()
    first, second = SGD(model.parameters(), 0.1), SGD(model[0].parameters(), 0.1)
    with watch(model, [first, second]) as watching:
        for _ in range(6):
            backward(model)
            first.step()
            if own_backward:
                model.zero_grad()
                backward(model)
            second.step()
            model.zero_grad()
    assert found(watching) == ({} if own_backward else {"optimized-twice": ("0.weight", "0.bias")})


@pytest.mark.parametrize("in_use", [False, True])
def test_a_model_outside_the_optimizer_is_at_fault_only_if_its_gradients_are_new(in_use):
    earlier, model = nn.Linear(4, 4), mlp()
    backward(earlier)
    with watch() as watching:
        train(model, SGD(model.parameters(), 0.1), after=lambda: in_use and backward(earlier))
    expected = {"not-in-optimizer": ("[Linear].weight", "[Linear].bias")}
    assert found(watching) == (expected if in_use else {})


def test_a_gradient_that_is_the_same_at_every_step_is_not_taken_for_an_old_one():
    model = nn.Linear(4, 1)
    optimizer = SGD([model.weight], 0.1)
    with watch() as watching:
        for _ in range(3):
            model.zero_grad()
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    assert found(watching) == {"not-in-optimizer": ("bias",)}


def test_optimizers_that_replace_each_other_are_counted_together_and_not_kept():
    model, watching, references = mlp(), watch(), []
    for _ in range(3):
        assert not watching.done
        train(model, optimizer := SGD(model.parameters(), 0.1), 2)
        references.append(weakref.ref(optimizer))
        del optimizer
    assert [reference() for reference in references] == [None] * 3
    assert (found(watching), watching.report.unchecked) == ({}, ())


def test_a_frozen_teacher_that_was_never_written_is_found():
    with watch() as watching:
        model = mlp()
        teacher, unused = (nn.Linear(4, 2, device="meta").to_empty(device="cpu") for _ in "ab")
        nn.init.zeros_(teacher.requires_grad_(False).bias)
        train(model, SGD(model.parameters(), 0.1), after=lambda: teacher(torch.ones(4)))
    assert found(watching) == {"uninitialized": ("[Linear].weight",)}
    del unused


def test_clipping_scaled_gradients_to_a_scaled_limit_is_healthy():
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = SGD(model.parameters(), 0.1)
    with watch(model, optimizer) as watching:
        for _ in range(6):
            scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
            clip_grad_norm_(model.parameters(), 0.5 * scaler.get_scale())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert found(watching) == {}


def test_a_step_that_raises_does_not_end_the_watch():
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    with watch(model, optimizer) as watching:
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        train(model, optimizer)
        assert watching.done


def test_sparse_lazy_and_closure_training_is_healthy():
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.LazyLinear(2))
    optimizer = SGD(model.parameters(), 0.1)

    def closure():
        optimizer.zero_grad(set_to_none=False)
        model(torch.randint(9, (5,))).square().mean().backward()

    with watch(model, optimizer) as watching:
        for _ in range(6):
            optimizer.step(closure)
    assert (found(watching), watching.report.unchecked) == ({}, ())


@pytest.mark.parametrize("written", [False, True])
def test_integer_and_channels_last_tensors_are_marked_too(written):
    with watch() as watching:
        model = nn.Conv2d(3, 3, 2, device="meta").to(memory_format=torch.channels_last)
        model.register_buffer("positions", torch.arange(8, device="meta"), persistent=False)
        model.to_empty(device="cpu")
        nn.init.zeros_(model.bias)
        if written:
            model.weight.data.zero_()
            model.positions.data.zero_()
        optimizer = SGD(model.parameters(), 0.1)
        model(torch.ones(1, 3, 2, 2)).sum().backward()
        optimizer.step()
    names = [name.rpartition(".")[2] for name in found(watching).get("uninitialized", ())]
    assert names == ([] if written else ["weight", "positions"])


@pytest.mark.parametrize("written", [False, True])
def test_a_complex_buffer_is_marked_and_one_too_small_for_marks_is_named(written):
    with watch() as watching:
        model = mlp().to("meta")
        model.register_buffer("freqs_cis", torch.empty(4, 2, dtype=torch.cfloat, device="meta"))
        model.register_buffer("order", torch.arange(3, device="meta"))
        model.to_empty(device="cpu").load_state_dict(mlp().state_dict(), strict=False)
        for buffer in model.buffers() if written else ():
            buffer.fill_(1)
        train(model, SGD(model.parameters(), 0.1))
    assert found(watching) == ({} if written else {"uninitialized": ("freqs_cis",)})
    assert [line.split(":")[0] for line in watching.report.unchecked] == ["order"] * (not written)


@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
def test_clipping_is_seen_through_a_name_that_was_imported_before_the_watch(clip):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    with watch(model) as watching:
        for _ in range(6):
            optimizer.zero_grad()
            backward(model)
            optimizer.step()
            clip(model.parameters(), 0.1)
    assert list(found(watching)) == ["clipped-after-step"]


def test_a_high_limit_after_the_step_may_only_measure():
    model = mlp()
    with watch(model) as watching:
        optimizer = SGD(model.parameters(), 0.1)
        train(model, optimizer, after=lambda: clip_grad_norm_(model.parameters(), 1e4))
    assert found(watching) == {}
    assert "may only measure" in watching.report.unchecked[0]


@pytest.mark.parametrize("given", [{}, {"lr": 1e-3}])
def test_a_warm_up_by_hand_climbs_to_the_given_rate_even_if_that_equals_the_default(given):
    model = mlp().bfloat16()
    optimizer = AdamW(model.parameters(), **given)
    [group] = optimizer.param_groups
    group["lr"] = 0
    with watch(model, optimizer) as watching:
        train(model, optimizer, after=lambda: group.update(lr=group["lr"] + 1e-6))
    assert ("1.weight" in found(watching).get("never-updated", ())) == bool(given)


class Uncalled(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 1, bias=False)
        self.adapter, self.experts = (nn.ParameterList([*torch.randn(2, 4, 4)]) for _ in range(2))

    def forward(self, x):
        hidden = self.attention(x, x, x)[0] @ self.adapter[0] @ self.adapter[1]
        return hidden.detach() @ self.experts[0]


def test_parameters_that_a_parent_reads_are_starved_with_it_unless_they_may_be_experts():
    model = Uncalled()
    with watch(model) as watching:
        train(model, SGD(model.parameters(), 0.1))
    attention = ("attention.in_proj_weight", "attention.out_proj.weight")
    assert found(watching) == {"no-gradient": (*attention, "adapter.0", "adapter.1")}


class Accumulating(SGD):
    calls = 0

    def step(self):
        self.calls += 1
        if self.calls % 2 == 0:
            super().step()


@pytest.mark.parametrize("clears", [False, True])
def test_an_optimizer_may_accumulate_by_itself(clears):
    model = mlp()
    optimizer = Accumulating(model.parameters(), 0.1)
    with watch(model, optimizer) as watching:
        for _ in range(6):
            backward(model)
            optimizer.step()
            if clears and optimizer.calls % 2 == 0:
                optimizer.zero_grad()
    assert list(found(watching)) == ["gradients-not-cleared"] * (not clears)
    assert [vars(p.grad) for p in model.parameters() if p.grad is not None] == [{}] * 6 * (
        not clears
    )


def test_a_gradient_that_is_overwritten_through_data_before_the_backward_is_no_finding():
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    with watch(model, optimizer) as watching:
        for _ in range(6):
            backward(model)
            optimizer.step()
            for p in model.parameters():
                p.grad.data.copy_(0.01 * p.data)
    assert found(watching) == {}


def test_a_16_bit_weight_behind_a_zero_half_may_start_slowly():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 2, bias=False), nn.Linear(2, 2, bias=False)).bfloat16()
    start = nn.init.uniform_(model[0].weight, 0.5, 1).clone()
    nn.init.zeros_(model[1].weight)
    optimizer = SGD(model.parameters(), 0.005)

    def fit(steps):
        for _ in range(steps):
            (model(torch.ones(1, 4).bfloat16()) - 10).abs().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    with watch(model, optimizer) as watching:
        fit(6)
    assert model[0].weight.equal(start)
    fit(100)
    assert not model[0].weight.equal(start)
    assert found(watching) == {}


@pytest.mark.parametrize("peak", [1e-4, 1e-2])
def test_a_warm_up_by_the_epoch_is_no_finding_if_the_peak_would_train(peak):
    model = mlp().bfloat16()
    optimizer = AdamW(model.parameters(), peak)
    optimizer.param_groups[0]["lr"] = peak / 100
    with watch(model, optimizer) as watching:
        train(model, optimizer)
    assert ("never-updated" in found(watching)) == (peak < 1e-3)
    assert "may not have peaked" in watching.report.unchecked[0]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        return self.layers(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize(
    "what", ["module", "in place", pytest.param("whole step", marks=pytest.mark.trainers)]
)
def test_compiled_code_is_compiled_no_more_often_than_without_a_watch(what):
    def run(watched):
        torch.compiler.reset()
        model, counter = Block(), CompileCounterWithBackend("eager")
        optimizer = SGD(model.parameters(), 0.1)
        watching = watch(model, optimizer) if watched else None
        forward = (
            torch.compile(model, backend=counter, fullgraph=True) if what == "module" else model
        )
        if what == "in place":
            model.compile(backend=counter)

        def step(x):
            forward(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        step = torch.compile(step, backend=counter) if what == "whole step" else step
        for rows in (8, 8, 8, 5, 5, 5, 8, 5, 6):
            step(torch.randn(rows, 4))
        if watching:
            assert found(watching) == {}
            assert "compiled code" in watching.report.unchecked[0]
        return counter.frame_count, [p.tolist() for p in model.parameters()]

    assert run(True) == run(False)
    torch.compiler.reset()


def test_a_fault_of_the_watch_is_reported_and_the_job_goes_on(monkeypatch):
    model, before = mlp(), hooks()
    optimizer = SGD(model.parameters(), 0.1)
    monkeypatch.setattr("torchkeel.contract._watch.models.take_inventories", None)
    with watch(model, optimizer) as watching:
        train(model, optimizer)
        assert hooks() == before
    assert "the watch failed" in str(watching.report)
    assert [finding.code for finding in watching.report.findings] == ["nothing-checked"]


def test_a_job_whose_optimizer_cannot_be_seen_does_not_pass(capsys):
    model = mlp()
    with watch(model) as watching:
        backward(model)
        for tensor in model.parameters():
            tensor.data -= 0.1 * tensor.grad
    assert "nothing was checked" in capsys.readouterr().err
    with pytest.raises(ContractError, match=r"derives from torch\.optim\.Optimizer"):
        watching.report.raise_if_any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps to be 1 or more"),
        ({"ignore": ["no-gradients"]}, "unknown code 'no-gradients'"),
        ({"json": "."}, "it is a folder"),
        ({"model": 3}, "found int"),
        ({"optimizer": nn.ReLU()}, "found ReLU"),
    ],
)
def test_bad_input_is_named_and_leaves_no_hook(options, message):
    before = hooks()
    with pytest.raises(ContractError, match=message):
        watch(**options)
    assert hooks() == before


def test_a_large_tensor_that_the_script_updates_by_hand_is_no_finding():
    model = nn.Sequential(nn.Linear(4, 8192), nn.Linear(8192, 2))
    optimizer, weight = SGD([model[0].bias, *model[1].parameters()], 1e-4), model[0].weight
    for rate, expected in ((0, {"not-in-optimizer": ("0.weight",)}), (1e-2, {})):

        def by_hand(rate=rate):
            weight.data -= rate * weight.grad
            weight.grad = None

        with watch(model, optimizer, steps=3) as watching:
            train(model, optimizer, 3, after=by_hand)
        assert found(watching) == expected
