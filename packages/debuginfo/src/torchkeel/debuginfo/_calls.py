"""The private functions of torch whose calls show that a rank makes progress."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

_FORWARD: Any = getattr(torch.nn.Module, "_call_impl", None)
_BATCH: Any = getattr(
    getattr(torch.utils.data.dataloader, "_BaseDataLoaderIter", None), "__next__", None
)
_COMPILERS = (
    *("torch._dynamo.convert_frame", "torch._functorch._aot_autograd.graph_compile"),
    *("torch._inductor.compile_fx", "torch._inductor.async_compile", "torch.export._trace"),
    *("torch.utils.cpp_extension", "triton.compiler", "triton.runtime.autotuner"),
)
_FETCHERS = "torch.utils.data._utils.fetch"


def watched_calls() -> Iterator[tuple[str, CodeType]]:
    functions = [("loading data", _BATCH), ("running the model", _FORWARD)]
    functions.append(("running the model", torch.cuda.CUDAGraph.replay))
    yield from ((kind, f.__code__) for kind, f in functions if hasattr(f, "__code__"))
    with contextlib.suppress(AttributeError, KeyError):
        # A compiled function calls no module. It enters through a function that is defined here.
        outer = sys.modules["torch._dynamo.eval_frame"]._TorchDynamoContext.__call__.__code__
        for code in outer.co_consts:
            if isinstance(code, CodeType):
                yield "running the model", code


def is_in_a_compiler(module: str, function: str) -> bool:
    """Only its entry points: much of Inductor is also on the stack when a graph runs."""
    return module.startswith(_COMPILERS) and function != "run"


def warm_up_watched_calls() -> None:
    """Python 3.11 counts nothing in a function's first eight calls. These fail at once."""
    for function in (_FORWARD, _BATCH):
        if getattr(function, "__module__", "").startswith("torch."):
            for _ in range(8):
                with contextlib.suppress(AttributeError):
                    function(None)


def sample_being_fetched(frames: Iterable[FrameType]) -> object:
    """A mark that differs for each sample of a batch, or None outside a loader's fetch."""
    fetching = [frame for frame in frames if frame.f_globals.get("__name__") == _FETCHERS]
    if not fetching:
        return None
    variables = fetching[-1].f_locals
    index, batch = variables.get("idx"), variables.get("data")
    return index if type(index) is int else None, len(batch) if type(batch) is list else None
