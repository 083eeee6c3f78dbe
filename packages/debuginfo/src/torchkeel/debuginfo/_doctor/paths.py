"""One trial for each path. Each returns what was seen at the far end, which should be `VALUE`."""

import asyncio
import functools
import multiprocessing
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from torchkeel.debuginfo import _torch
from torchkeel.debuginfo._core import torch_tls
from torchkeel.debuginfo._core.keys import Key
from torchkeel.debuginfo._propagation import transfer

KEY = Key("torchkeel.doctor", str)
VALUE = "arrived"
PATIENCE = 120
_seen: list[object] = []
_kept: list[object] = []
"""Freeing a DDP model joins gloo's thread with the GIL held, while that may still need the GIL."""
_c10d: Any = dist  # Its stubs export neither buckets nor stores.


class UncheckedError(Exception):
    """The path cannot be tried here; the message says why."""


def _look(*_: object) -> None:
    _seen.append(KEY.get(None))


def _after(work: Callable[[], object]) -> object:
    _seen.clear()
    with KEY.scope(VALUE):
        work()
    return _seen[-1] if _seen else "no call"


@functools.cache
def _operator() -> Any:
    def look(x: torch.Tensor) -> torch.Tensor:
        _look()
        return x.clone()

    operator = torch.library.custom_op("torchkeel_doctor::look", look, mutates_args=())
    operator.register_fake(torch.empty_like)
    return operator


def python_operator() -> object:
    return _after(lambda: _operator()(torch.ones(1)))


def _as_cpp_reads() -> object:
    """Read what the C++ header reads."""
    link = torch_tls.saved()
    while isinstance(link, tuple):
        if (found := link[0].partition(f"{KEY.name}\0s".encode()))[1]:
            return found[2].partition(b"\0")[0].decode()
        link = link[1]
    return None


def cpp_operator() -> object:
    return _after(lambda: _seen.append(_as_cpp_reads()))


def _backward_on(x: torch.Tensor) -> object:
    x.register_hook(_look)
    return _after(x.sum().backward)


def cpu_backward() -> object:
    return _backward_on(torch.ones(1, requires_grad=True))


@functools.cache
def _python_device() -> Callable[[], torch.Tensor]:
    try:
        return _torch.register_python_device("doctor")
    except AttributeError:
        raise UncheckedError("there is no GPU, and this torch hides its simulated one") from None


def prepare_device() -> None:
    """Autograd starts its device threads once, at the first backward pass."""
    if not torch.cuda.is_available():
        _python_device()


def backward_on_a_device_thread(look: Callable[[], object]) -> None:
    if torch.cuda.is_available():
        x = torch.ones(1, device="cuda", requires_grad=True)
        x.register_hook(lambda _: look() and None)
        x.sum().backward()
        return
    make = _python_device()

    class ToDevice(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            return make()

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> None:
            look()

    function: Any = ToDevice
    function.apply(torch.ones(1, requires_grad=True)).backward(make())


def device_backward() -> object:
    caller = threading.get_ident()

    def look() -> None:
        if threading.get_ident() == caller:
            raise UncheckedError("backward did not run on a device thread")
        _seen.append(KEY.get(None) if KEY.get(None) == _as_cpp_reads() else "two different values")

    return _after(lambda: backward_on_a_device_thread(look))


def jit_fork() -> object:
    _operator()
    if _torch.JIT_PREFIX is None:
        raise UncheckedError("this torch has no TorchScript")
    jit = _torch.JIT_PREFIX
    source = (
        "def task(x: Tensor):\n    return torch.ops.torchkeel_doctor.look(x)\n"
        f"def fork(x: Tensor):\n    return {jit}wait({jit}fork(task, x))\n"
    )
    return _after(lambda: torch.jit.CompilationUnit(source).fork(torch.ones(1)))


def recompute(reentrant: bool) -> object:
    def layer(x: torch.Tensor) -> torch.Tensor:
        _look()
        return x.sin()

    with KEY.scope(VALUE):
        y = checkpoint(layer, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    _seen.clear()
    with KEY.scope("backward's"):
        y.backward()
    return _seen[-1]


def ddp_hook() -> object:
    """In the hook, and in its future's callback, which gloo runs on a thread of its own."""
    if not (dist.is_available() and dist.is_gloo_available()):
        raise UncheckedError("this torch has no gloo")

    def hook(state: object, bucket: _c10d.GradBucket) -> torch.futures.Future[torch.Tensor]:
        in_hook = KEY.get(None)

        def done(future: Any) -> Any:
            _seen.append(in_hook and KEY.get(None))
            return bucket.buffer()

        work: Any = dist.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(done)  # type: ignore[no-any-return]

    timeout = timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", store=_c10d.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        _kept.append(model)
        model.register_comm_hook(None, hook)
        return _after(lambda: model(torch.ones(1)).sum().backward())
    finally:
        dist.destroy_process_group()


def thread_pool() -> object:
    with ThreadPoolExecutor(1) as pool:
        with KEY.scope("an earlier request's"):
            pool.submit(_look).result(PATIENCE)
        return _after(lambda: pool.submit(_look).result(PATIENCE))


def future_callback() -> object:
    future: torch.futures.Future[int] = torch.futures.Future()
    with KEY.scope(VALUE):
        result = future.then(lambda _: KEY.get(None))
    with KEY.scope("another request's"):
        future.set_result(0)
    return result.wait()


def asyncio_tasks() -> object:
    async def request(value: str) -> set[object]:
        with KEY.scope(value):
            await asyncio.sleep(0)
            return {KEY.get(None), _as_cpp_reads(), await asyncio.to_thread(_as_cpp_reads)}

    async def both() -> object:
        seen, _ = await asyncio.gather(request(VALUE), request("another request's"))
        return seen.pop() if len(seen) == 1 else seen

    return asyncio.run(both())


class _Looking(Dataset[str]):
    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> str:
        return KEY.get("nothing")


def worker(method: str, epochs: int = 1) -> object:
    if method not in multiprocessing.get_all_start_methods():
        raise UncheckedError(f"this system cannot {method}")
    loader = DataLoader(
        _Looking(),
        batch_size=None,
        num_workers=1,
        multiprocessing_context=method,
        persistent_workers=epochs > 1,
        timeout=PATIENCE,
    )
    for value in ["an earlier epoch's"] * (epochs - 1) + [VALUE]:
        with KEY.scope(value):
            (seen,) = loader
    return seen


def compiled_operator() -> object:
    operator = _operator()
    graphs: list[object] = []

    def backend(graph: Any, inputs: object) -> Any:
        graphs.append(graph)
        return graph

    @torch.compile(fullgraph=True, backend=backend)
    def step(x: torch.Tensor) -> Any:
        with _INNER.scope(1):
            return operator(x + 1)

    with KEY.scope("the first call's"):
        step(torch.ones(1))
    seen = _after(lambda: step(torch.ones(1)))
    return seen if len(graphs) == 1 else "a recompilation"


_INNER = Key("torchkeel.doctor.inner", int)


def rpc_propagator() -> object:
    from importlib.metadata import entry_points

    found = entry_points(group="torchkeel.rpc.propagators", name="debuginfo")
    if [point.load() for point in found][:1] != [transfer]:
        return "no entry point; install the package with pip"
    with KEY.scope(VALUE):
        data = transfer.capture()
    with transfer.restore(data):
        return KEY.get(None)


PATHS: dict[str, tuple[Callable[[], object], bool]] = {
    "Python operator": (python_operator, False),
    "C++ operator (what the header reads)": (cpp_operator, False),
    "backward on the CPU": (cpu_backward, False),
    "backward on a device thread": (device_backward, False),
    "scripted jit.fork": (jit_fork, False),
    "checkpoint recompute": (lambda: recompute(False), True),
    "checkpoint recompute, reentrant": (lambda: recompute(True), True),
    "DDP hook and its future": (ddp_hook, True),
    "thread pool": (thread_pool, True),
    "future callback": (future_callback, True),
    "interleaved asyncio tasks, and to_thread": (asyncio_tasks, True),
    "forked DataLoader worker": (lambda: worker("fork"), True),
    "spawned DataLoader worker": (lambda: worker("spawn"), True),
    "persistent DataLoader worker": (lambda: worker("fork", epochs=2), True),
    "custom operator under torch.compile": (compiled_operator, False),
    "RPC callee (the propagator)": (rpc_propagator, False),
}
"""Each trial, and whether its path needs `install`."""
