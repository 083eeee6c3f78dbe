"""The conformance checks. Each runs on every rank of a group of three, through the public API."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchkeel.rpc import _api as rpc
from torchkeel.rpc._core import current
from torchkeel.rpc._errors import InitError, PeerLostError, RpcTimeoutError
from torchkeel.rpc._options import RpcBackendOptions
from torchkeel.rpc._training import api as autograd

WORLD = 3


@dataclass(frozen=True, slots=True)
class Rank:
    """One rank of one check."""

    backend: str
    backend_options: dict[str, Any]
    rank: int
    folder: Path
    in_process: bool

    def init(self, store: str = "store", world_size: int | None = WORLD, **options: Any) -> None:
        name = options.pop("name", f"w{self.rank}")
        url = f"file://{self.folder / store}"
        settings = RpcBackendOptions(30, url, backend_options=self.backend_options, **options)
        rpc.init_rpc(name, self.backend, self.rank, world_size, settings)

    def post(self, flag: str) -> None:
        (self.folder / flag).touch()

    def await_flag(self, flag: str) -> None:
        _eventually((self.folder / flag).exists, f"another rank to reach {flag!r}")


@dataclass(frozen=True, slots=True)
class Check:
    claim: str
    body: Callable[[Rank], None]
    needs: str | None = None
    """A flag of `Backend`, or "processes"."""
    loses_a_rank: bool = False


CHECKS: list[Check] = []


def _check(claim: str, **details: Any) -> Callable[[Callable[[Rank], None]], None]:
    return lambda body: CHECKS.append(Check(claim, body, **details))


def _from_rank_0(claim: str, **details: Any) -> Callable[[Callable[[], None]], None]:
    def add(calls: Callable[[], None]) -> None:
        def body(worker: Rank) -> None:
            worker.init()
            if worker.rank == 0:
                calls()
            rpc.shutdown()

        CHECKS.append(Check(claim, body, **details))

    return add


def _expect(found: object, expected: object, what: str) -> None:
    if found != expected:
        raise AssertionError(f"{what}: expected {expected!r:.200}, found {found!r:.200}")


def _eventually(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"waited 30 s for {what}")
        time.sleep(0.01)


@contextlib.contextmanager
def _raises(kind: type[Exception], text: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        _expect(text in str(error), True, f"whether {text!r} is in {str(error)!r}")
    else:
        raise AssertionError(f"expected {kind.__name__}, found no error")


def _echo(value: Any) -> Any:
    return value


def _name() -> str:
    return rpc.get_worker_info().name


def _bounce(depth: int, here: str, there: str) -> int:
    return 0 if depth == 0 else 1 + int(rpc.rpc_sync(there, _bounce, (depth - 1, there, here)))


class _Box:
    def __init__(self) -> None:
        self.items: list[Any] = []
        self.gate = threading.Event()
        _boxes.add(self)

    def add(self, item: Any) -> Any:
        self.items.append(item)
        return item

    def contents(self) -> list[Any]:
        return self.items

    def wait(self) -> str:
        self.gate.wait(60)
        return "late"

    def open(self) -> None:
        self.gate.set()


_boxes: weakref.WeakSet[_Box] = weakref.WeakSet()


def _count_boxes() -> int:
    return len(_boxes)


def _die(signal_number: int) -> None:
    if current.agent().endpoint.backend.in_process:
        current.agent().close(linger=0)
    else:
        signal.raise_signal(signal_number)


@_check("every rank reaches every rank")
def _(worker: Rank) -> None:
    worker.init()
    for name in (f"w{rank}" for rank in range(WORLD)):
        _expect(rpc.rpc_sync(name, _name), name, "rpc_sync")
        _expect(rpc.rpc_async(name, _name).wait(), name, "rpc_async")
        _expect(rpc.remote(name, _name).to_here(), name, "remote")
    rpc.shutdown()


@_from_rank_0("messages of any size and number of parts arrive intact")
def _() -> None:
    sizes = [[0], [1], [5000], [70_001], [1 << 20, 3, 50_000], [2_000] * 1100, [9 << 20]]
    batches = [[torch.randint(256, (n,), dtype=torch.uint8) for n in batch] for batch in sizes]
    # All are kept until the end, to catch a buffer that is reused too early.
    echoes = [rpc.rpc_async("w1", _echo, (batch,)).wait() for batch in batches]
    echoes += [rpc.rpc_sync("w1", _echo, (batch,)) for batch in batches]
    for sent, echoed in zip(batches * 2, echoes, strict=True):
        same = len(sent) == len(echoed) and all(map(torch.equal, sent, echoed))
        _expect(same, True, f"whether {len(sent)} tensors of {len(sent[0])} bytes came back equal")


@_from_rank_0("the callee sees a tensor as it was at the call")
def _() -> None:
    for size in (10, 20_000, 2_000_000):
        tensor, futures = torch.zeros(size), []
        for _ in range(6):
            futures.append(rpc.rpc_async("w1", torch.aminmax, (tensor,)))
            tensor.add_(1)
        seen = [[bound.item() for bound in future.wait()] for future in futures]
        _expect(seen, [[step, step] for step in range(6)], "the least and greatest values")


@_from_rank_0("concurrent calls each run once and get their own answer")
def _() -> None:
    box = rpc.remote("w1", _Box)

    def caller(start: int) -> None:
        futures = {n: box.rpc_async().add(n) for n in range(start, start + 25)}
        for number in range(start + 25, start + 50):
            _expect(box.rpc_sync().add(number), number, "an answer")
        for number, future in futures.items():
            _expect(future.wait(), number, "an answer")

    with ThreadPoolExecutor(8) as pool:
        for done in [pool.submit(copy_context().run, caller, n) for n in range(0, 400, 50)]:
            done.result()
    _expect(sorted(box.rpc_sync().contents()), list(range(400)), "the calls that ran")


@_from_rank_0("calls nest 40 deep, and 32 at once can call back")
def _() -> None:
    _expect(_bounce(40, "w0", "w1"), 40, "the depth")
    futures = [rpc.rpc_async("w1", _bounce, (2, "w1", "w0")) for _ in range(32)]
    _expect([future.wait() for future in futures], [2] * 32, "the depths")


@_from_rank_0("an error keeps its type and names its worker")
def _() -> None:
    with _raises(KeyError, "'w2'"):
        rpc.rpc_sync("w2", {"a": 1}.__getitem__, ("b",))


@_from_rank_0("a call times out, and its late answer goes to nobody else")
def _() -> None:
    box = rpc.remote("w1", _Box)
    for number in range(20):
        box.rpc_sync().add(number)
    with _raises(RpcTimeoutError, "'w1'"):
        box.rpc_sync(timeout=0.1).wait()
    with _raises(RpcTimeoutError, "'w1'"):
        box.rpc_async(timeout=0.1).wait().wait()
    box.rpc_sync().open()
    _expect([box.rpc_sync().add(n) for n in range(20)], list(range(20)), "the next answers")


@_from_rank_0("a value lives as long as any RRef to it")
def _() -> None:
    value = rpc.remote("w1", _Box)
    value.rpc_sync().add(7)
    keeper = rpc.remote("w2", _echo, ([value],))
    del value
    _expect(keeper.to_here()[0].rpc_sync().contents(), [7], "the value")
    del keeper
    _eventually(lambda: rpc.rpc_sync("w1", _count_boxes) == 0, "the value to be freed")


@_from_rank_0("gradients cross two hops")
def _() -> None:
    weight = torch.tensor([1.0, 2.0], requires_grad=True)
    with autograd.context() as context_id:
        squared = rpc.rpc_sync("w1", rpc.rpc_sync, ("w2", torch.mul, (weight, weight)))
        autograd.backward(context_id, [squared.sum()])
        _expect(autograd.get_gradients(context_id)[weight].tolist(), [2, 4], "the gradient")


def _resources() -> tuple[list[str], int]:
    return sorted(thread.name for thread in threading.enumerate()), len(os.listdir("/dev/fd"))  # noqa: PTH208


@_check("a failed start and a shutdown release all threads and descriptors")
def _(worker: Rank) -> None:
    def cycle(store: str) -> None:
        with _raises(InitError, "not unique"):
            worker.init(store, name=f"w{min(worker.rank, 1)}")
        worker.init(store)
        for _ in range(10):
            rpc.rpc_sync((worker.rank + 1) % WORLD, _echo, (torch.ones(100_000),))
        rpc.shutdown()

    def meet(flag: str) -> None:
        worker.post(f"{flag}{worker.rank}")
        for rank in range(WORLD):
            worker.await_flag(f"{flag}{rank}")

    cycle("first")  # A library may keep something from its first use.
    meet("warm")
    threads, descriptors = _resources()
    meet("counted")
    cycle("second")
    meet("done")
    _eventually(
        lambda: len(_resources()[0]) <= len(threads) and _resources()[1] <= descriptors,
        f"a return to {descriptors} descriptors and the threads {threads}, from {_resources()}",
    )


def _lose_a_rank(worker: Rank, signal_number: int, **options: Any) -> None:
    worker.init(**options)
    if worker.rank == 0:
        there = rpc.remote("w2", _echo, (1,))
        there.to_here()
        with _raises(PeerLostError, "'w2'"):
            rpc.rpc_sync("w2", _die, (signal_number,), timeout=20)
        with _raises(PeerLostError, "'w2'"):
            there.to_here()
        _expect(rpc.rpc_sync("w1", _bounce, (2, "w1", "w0")), 2, "a call between survivors")
    if worker.rank < 2 or current.find():
        rpc.shutdown()


@_check("a killed peer is named, and the rest go on", needs="survives_lost_peer", loses_a_rank=True)
def _(worker: Rank) -> None:
    _lose_a_rank(worker, signal.SIGKILL)


@_check("a frozen peer is named, and the rest go on", needs="processes", loses_a_rank=True)
def _(worker: Rank) -> None:
    _lose_a_rank(worker, signal.SIGSTOP, heartbeat_timeout=3)


@_check("workers join and leave, and a newcomer takes a name", needs="adds_peers")
def _(worker: Rank) -> None:
    if worker.rank == 0:
        worker.init(world_size=None)
        worker.post("open")
        worker.await_flag("first")
        old = rpc.remote("guest", _name)
        _expect(old.to_here(), "guest", "the first guest's name")
        worker.post("leave")
        worker.await_flag("second")
        _expect(rpc.rpc_sync("guest", rpc.get_worker_info).id, 2, "the second guest's rank")
        with _raises(PeerLostError, "'guest'"):
            old.to_here()
        worker.post("end")
    else:
        worker.await_flag("open" if worker.rank == 1 else "left")
        worker.init(world_size=None, name="guest")
        _expect(rpc.rpc_sync("w0", _name), "w0", "the host's name")
        worker.post("first" if worker.rank == 1 else "second")
        worker.await_flag("leave" if worker.rank == 1 else "end")
    rpc.shutdown()
    worker.post("left")
