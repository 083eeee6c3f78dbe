import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

from packages.debuginfo.tests.test_instrument import Apply, Block, kink, nan
from torchkeel.debuginfo import (
    DebugInfoError,
    Key,
    NonFiniteError,
    annotate_profiler,
    bind,
    current,
    instrument,
    peek,
    pop,
    push,
    record,
    scope,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
REQUEST = Key("compile.request", int)
seen = []


@torch.library.custom_op("debuginfo_test::look", mutates_args=())
def look(x: torch.Tensor) -> torch.Tensor:
    seen.append(REQUEST.get(None))
    return x.clone()


look.register_fake(torch.empty_like)
look.register_autograd(lambda ctx, gradient: look(gradient))


@pytest.fixture
def counter():
    torch.compiler.reset()
    seen.clear()
    return CompileCounterWithBackend("aot_eager")


def test_custom_operators_read_live_values_with_no_break_or_recompile(counter):
    @scope(phase="inner")
    def inner(x):
        return look(x) * 2

    @torch.compile(fullgraph=True, backend=counter)
    def step(x, number):
        with scope(step=number), REQUEST.scope(-1):
            push(REQUEST, -2)
            y = bind(inner)(x)
            pop(REQUEST)
        return y.sum()

    for number in range(3):
        with REQUEST.scope(number):
            step(torch.ones(2, requires_grad=True), number).backward()
    assert seen == [0, 0, 1, 1, 2, 2]
    assert counter.frame_count == 1


def test_a_graph_break_inside_a_scope_leaves_both_halves_compiled(counter):
    @torch.compile(backend=counter)
    def step(x):
        with scope(phase="forward"):
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

    step(torch.ones(2))
    assert counter.frame_count == 2
    assert current() == {}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("recorded", [False, True])
def test_scopes_in_a_function_that_fell_back_to_eager_reach_the_profiler(
    counter, tmp_path, recorded
):
    @torch.compile(backend=counter)
    def layers(x):
        for index in range(12):
            with scope(layer=index, value=x):
                torch._dynamo.graph_break()

    with contextlib.ExitStack() as stack:
        if recorded:
            stack.enter_context(record(tmp_path))
        with annotate_profiler(), torch.profiler.profile() as profile:
            layers(torch.ones(()))
    assert sum(event.name.startswith("layer=") for event in profile.events()) == 12
    assert counter.frame_count == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_value_read_in_compiled_code_is_never_baked_in(counter):
    @torch.compile(backend=counter)
    def step(x):
        return x.abs() + REQUEST.get() + current()[REQUEST.name]

    for number in range(12):
        with REQUEST.scope(number):
            assert step(torch.zeros(1)) == 2 * number


TRACERS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "jit.trace": lambda model, x: torch.jit.trace(model, x),
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(nn.Sequential(model)),
    "make_fx": lambda model, x: make_fx(model)(x),
}
if not hasattr(torch.jit, "trace"):  # It is gone in torch 2.16.
    del TRACERS["jit.trace"]
tracers = pytest.mark.parametrize("trace", TRACERS.values(), ids=list(TRACERS))


@tracers
@pytest.mark.filterwarnings("ignore:.*jit.trace")
def test_a_tracer_is_refused_a_value_that_it_would_bake_in(trace):
    readers = [REQUEST.get, lambda: peek(REQUEST), lambda: current()[REQUEST.name]]
    for read in [*readers, lambda: Key("compile.absent", int).get(1)]:
        with REQUEST.scope(1), pytest.raises(DebugInfoError, match="as an input"):
            trace(Apply(lambda x, read=read: x * read()), torch.ones(2))


@tracers
@pytest.mark.filterwarnings("ignore:.*jit.trace")
def test_operators_and_other_threads_still_read_while_a_model_is_traced(trace):
    def forward(x):
        assert pool.submit(elsewhere).result(60) == 1
        with scope(layer=0):
            return torch.ops.debuginfo_test.look(x)

    with ThreadPoolExecutor(1) as pool, REQUEST.scope(1):
        elsewhere = bind(REQUEST.get)
        traced = trace(Apply(forward), torch.ones(2))
    with REQUEST.scope(2):
        traced(torch.ones(2))
    assert seen[-1] == 2


@pytest.mark.parametrize(("inner", "phase"), [(nan, "forward"), (kink, "backward")])
def test_instrument_finds_a_nan_inside_one_compiled_graph(counter, inner, phase):
    model = Block(inner)
    step = torch.compile(model, fullgraph=True, backend=counter)
    with instrument(model), pytest.raises(NonFiniteError) as caught, scope(step=4):
        step(torch.ones(8, 4))["out"].sum().backward()
    assert (caught.value.module, caught.value.phase, caught.value.step) == ("inner", phase, 4)


def test_layers_that_are_compiled_one_by_one_keep_their_names(counter):
    model = nn.Sequential(*[nn.Sequential(Apply(torch.log)) for _ in range(3)])
    for layer in model:
        layer.compile(backend=counter)
    with instrument(model), pytest.raises(NonFiniteError) as caught:
        model(torch.tensor([2.0]))
    assert caught.value.module == "2.0"
