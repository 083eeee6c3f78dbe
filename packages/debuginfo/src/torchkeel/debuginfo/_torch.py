"""The private names of torch that scopes depend on. A missing one costs a path, never a crash.

`torchkeel-debuginfo doctor` shows which paths work on the installed torch.
"""

import contextlib
import contextvars
import ctypes
import inspect
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.fx._symbolic_trace
import torch.utils.checkpoint
import torch.utils.data

F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C

# The TLS: Python objects in torch's thread-local state, which torch copies to its own threads.

tls_has: Callable[[str], bool] = getattr(_C, "_is_key_in_tls", lambda key: False)
tls_get: Callable[[str], Any] = getattr(_C, "_get_obj_in_tls", lambda key: None)
_set: Callable[[str, object], None] = getattr(_C, "_stash_obj_in_tls", lambda key, value: None)


def _tls_steals_a_reference() -> bool:
    if hasattr(_C, "_remove_obj_from_tls") or not hasattr(_C, "_stash_obj_in_tls"):
        return False
    probe = object()
    _add_reference(probe)  # The probe stays in the TLS.
    before = sys.getrefcount(probe)
    _set("torchkeel.debuginfo.probe", probe)
    return sys.getrefcount(probe) == before


def _add_reference(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _set_with_reference(key: str, value: object) -> None:
    _add_reference(value)
    _set(key, value)


# torch 2.10 takes no reference to what it stores, yet drops one later, and cannot remove a key.
_STEALS = _tls_steals_a_reference()
tls_set = _set_with_reference if _STEALS else _set
tls_remove: Callable[[str], None] = getattr(
    _C, "_remove_obj_from_tls", lambda key: tls_set(key, None)
)

backward_id: Callable[[], int] = getattr(_C, "_current_graph_task_id", lambda: -1)
"""-1 outside a backward pass."""


def context_of_backward() -> contextvars.Context | None:
    """In a backward pass, its caller's context variables. A nested backward loses them."""
    if not _STEALS and tls_has("context"):
        context = tls_get("context")
        if isinstance(context, contextvars.Context):
            return context
    return None


def never_compiled(function: F) -> F:
    """Keep dynamo from compiling calls that it meets between graphs, and all that they call.

    Unlike `torch.compiler.disable` this costs nothing per call, does not import dynamo, and lets
    dynamo trace the function as part of a graph.
    """
    with contextlib.suppress(AttributeError, TypeError):
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


_is_jit_tracing: Callable[[], bool] = _C._is_tracing
_fx = vars(torch.fx._symbolic_trace)


@never_compiled
def tracer() -> str | None:
    """What is recording the caller into a graph, if anything is. Operators are not recorded."""
    if _is_jit_tracing():
        return "torch.jit.trace"
    if _fx.get("_is_fx_tracing_flag", True):
        # That flag is the whole process's, and another thread may be serving requests.
        frame = inspect.currentframe()
        while frame is not None and frame.f_globals is not _fx:
            if frame.f_globals.get("__name__") == "torch._ops":
                return None
            frame = frame.f_back
        if frame is not None:
            return "torch.export" if torch.compiler.is_exporting() else "torch.fx"
    return None


# Places to patch: a class and the name of its method, or None where this torch lacks it.

Site = tuple[type, str] | None


def _site(module: object, owner: str, method: str) -> Site:
    found = getattr(module, owner, None)
    return (found, method) if found is not None and method in vars(found) else None


FUTURE_CALLBACKS = [_site(_C, "Future", "then"), _site(_C, "Future", "add_done_callback")]
CHECKPOINTS = [
    _site(torch.utils.checkpoint, "CheckpointFunction", "forward"),
    _site(torch.utils.checkpoint, "_CheckpointFrame", "__init__"),
]
"""Each takes the function to recompute as its second argument."""
CREATE_FETCHER = _site(torch.utils.data, "_DatasetKind", "create_fetcher")
"""A loader's worker calls it at the start of each epoch."""
PROFILER_START = _site(torch.autograd.profiler, "profile", "_start_trace")

JIT_PREFIX = "torch.jit._" if hasattr(torch.jit, "_fork") else None
"""Where `fork` and `wait` are: torch 2.16 has dropped their public names."""

profiler_enabled: Callable[[], bool] = getattr(_C._autograd, "_profiler_enabled", lambda: False)


def loader_worker_id() -> int | None:
    """This process's number among a loader's workers, even as it exits."""
    if (info := torch.utils.data.get_worker_info()) is not None:
        return info.id
    # torch 2.16 forgets that when the worker's loop ends.
    process: Any = multiprocessing.current_process()
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        if process._target is torch.utils.data._utils.worker._worker_loop:
            return int(
                inspect.signature(process._target).bind(*process._args).arguments["worker_id"]
            )
    return None


def loader_iterator(loader: object) -> object:
    """The iterator that a loader keeps, with its workers, or None."""
    return getattr(loader, "_iterator", None)


def started_only_for_its_state(loader: object) -> bool:
    """Whether a StatefulDataLoader has started an epoch to answer `state_dict`, and no more."""
    return bool(getattr(loader, "_initial_iter_for_state_dict", False))


@contextlib.contextmanager
def on_new_iterator(loader: Any, call: Callable[[Any], None]) -> Iterator[None]:
    """Inside the block, `call` gets each iterator that the loader makes, before it is used."""
    if "_get_iterator" in vars(loader) or not hasattr(loader, "_get_iterator"):
        yield
        return
    make = loader._get_iterator

    def make_and_call() -> Any:
        call(iterator := make())
        return iterator

    loader._get_iterator = make_and_call
    try:
        yield
    finally:
        vars(loader).pop("_get_iterator", None)


def wrap_indexed_dataset(fetcher: Any, wrap: Callable[[Any], Any]) -> None:
    """Replace a map-style dataset for this fetcher alone."""
    if type(fetcher).__name__ == "_MapDatasetFetcher":
        fetcher.dataset = wrap(fetcher.dataset)


def fetcher_of(iterator: object) -> object:
    """The fetcher of a loader that has no workers, or None."""
    return getattr(iterator, "_dataset_fetcher", None)


def version(tensor: torch.Tensor) -> int | None:
    """How often the tensor was changed in place; None under inference mode."""
    return None if tensor.is_inference() else tensor._version


def register_python_device(name: str) -> Callable[[], torch.Tensor]:
    """Give autograd a device thread on a machine with no GPU, for the rest of the process.

    Returns a function that makes a tensor of one element on that device.
    """
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(name)
    getattr(torch, name).get_amp_supported_dtype = lambda: [torch.float16]  # Checkpoints ask.
    create = _C._acc.create_empty_tensor
    return lambda: create((1,), torch.float32)
