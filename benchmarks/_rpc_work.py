"""What the ranks of the RPC benchmarks do. One body runs on either implementation."""

import dataclasses
import itertools
import os
import socket
import statistics
import threading
import time
import types
import warnings
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

OURS, TORCH = "torchkeel", "TensorPipe"
TLS, TCP = "torchkeel, encrypted TCP", "torchkeel, plain TCP"
SLEEPING, GLOO = "torchkeel, polling off", "torchkeel, process_group"
OPTIONS = {
    TLS: {"transport": "tcp"},
    TCP: {"transport": "tcp", "tls": "off"},
    SLEEPING: {"wait": "sleep"},
}


def start(rank, contender):
    """Returns the modules of that implementation."""
    url = rank.init_method()
    if contender == TORCH:
        warnings.simplefilter("ignore")
        from torch.distributed import autograd, optim, rpc

        options = rpc.TensorPipeRpcBackendOptions(init_method=url)
        optimizer = optim.DistributedOptimizer
    else:
        from torchkeel import rpc

        options = rpc.RpcBackendOptions(init_method=url, backend_options=OPTIONS.get(contender))
        autograd, optimizer = rpc.autograd, rpc.DistributedOptimizer
    backend = "process_group" if contender == GLOO else None
    rpc.init_rpc(f"w{rank.index}", backend, rank.index, rank.world_size, options)
    return types.SimpleNamespace(rpc=rpc, autograd=autograd, optimizer=optimizer)


def nothing():
    pass


def echo(value):
    return value


def latencies(call, seconds, warm_up=10, least=5):
    for _ in range(warm_up):
        call()
    times, end = [], time.perf_counter() + seconds
    while (began := time.perf_counter()) < end or len(times) < least:
        call()
        times.append(time.perf_counter() - began)
    return times


def summary(times):
    return {
        "empty": statistics.median(times) * 1e6,
        "p99": statistics.quantiles(times, n=100)[98] * 1e6,
    }


def calls(rank, contender):
    rpc = start(rank, contender).rpc
    found = None
    if rank.index == 0:
        found = summary(latencies(lambda: rpc.rpc_sync("w1", nothing), 0.2, 50))

        def burst():
            torch.futures.wait_all([rpc.rpc_async("w1", nothing) for _ in range(1000)])

        if contender in (OURS, TORCH):
            found["async"] = 1000 / statistics.median(latencies(burst, 0.3, 1, 2))
        for name, size in (("4 KB", 1 << 10), ("1 MB", 1 << 18), ("64 MB", 1 << 24)):
            tensor = torch.rand(size)
            assert torch.equal(rpc.rpc_sync("w1", echo, (tensor,)), tensor)
            warm_up = 2 if name == "64 MB" else 30
            least = 5 if contender in (OURS, TORCH) else 2
            times = latencies(lambda t=tensor: rpc.rpc_sync("w1", echo, (t,)), 0.15, warm_up, least)
            found[name] = statistics.median(times) * 1e6
    rpc.shutdown()
    return found


@dataclasses.dataclass
class Transition:
    step: int
    reward: float
    done: bool
    action: str


STATE_DICTS = {f"1,000 tensors of {size} KiB": size for size in (1, 4, 16, 30, 64)}
LISTS = {
    "10,000 dataclasses": lambda: [Transition(n, n / 2, False, "left") for n in range(10_000)],
    "5,000 small arrays": lambda: [np.full(8, n, np.float32) for n in range(5_000)],
}


def payloads(rank, contender):
    """Returns the milliseconds of an echo of each."""
    rpc, found = start(rank, contender).rpc, {}
    if rank.index == 0:
        latencies(lambda: rpc.rpc_sync("w1", nothing), 0.02)
        for name in (*STATE_DICTS, *LISTS):
            if name in LISTS:
                value = LISTS[name]()
            else:
                value = {f"layer{n}": torch.rand(STATE_DICTS[name] * 256) for n in range(1000)}
            assert len(rpc.rpc_sync("w1", echo, (value,))) == len(value)
            times = latencies(lambda v=value: rpc.rpc_sync("w1", echo, (v,)), 0.1, 2, 4)
            found[name] = statistics.median(times) * 1e3
    rpc.shutdown()
    return found


def consume(tensor):
    time.sleep(0.02)


def peak_megabytes():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def flood(rank, contender, calls=600):
    """Each call brings a new tensor of 1 MB. Returns calls per second, and the rise in memory."""
    rpc, found = start(rank, contender).rpc, None
    if rank.index == 0:
        before = peak_megabytes() + rpc.rpc_sync("w1", peak_megabytes)
        began = time.perf_counter()
        futures = [rpc.rpc_async("w1", consume, (torch.ones(1 << 18),)) for _ in range(calls)]
        torch.futures.wait_all(futures)
        rate = calls / (time.perf_counter() - began)
        found = rate, peak_megabytes() + rpc.rpc_sync("w1", peak_megabytes) - before
    rpc.shutdown()
    return found


def raw_socket():
    """One byte there and back between two processes that sleep in their reads."""
    near, far = socket.socketpair()
    if not (child := os.fork()):
        near.close()
        while data := far.recv(1):
            far.send(data)
        os._exit(0)
    far.close()
    with near:
        times = latencies(lambda: (near.send(b"!"), near.recv(1)), 0.2, 200)
    os.waitpid(child, 0)
    return summary(times)


def meet(rank, name):
    (rank.directory / f"{name}{rank.index}").touch()
    while not all((rank.directory / f"{name}{r}").exists() for r in range(rank.world_size)):
        time.sleep(0.05)


def crowd(rank, contender, threads=4, seconds=0.7):
    """Returns this rank's calls per second to rank 0."""
    rpc, counts = start(rank, contender).rpc, []

    def caller():
        counts.append(len(latencies(lambda: rpc.rpc_sync("w0", nothing), seconds, 0)))

    meet(rank, "ready")
    began = time.perf_counter()
    callers = [threading.Thread(target=caller) for _ in range(threads if rank.index else 0)]
    for thread in callers:
        thread.start()
    for thread in callers:
        thread.join()
    rate = sum(counts) / (time.perf_counter() - began)
    rpc.shutdown()
    return rate


def ring(rank):
    """Each rank calls the next. Returns its CPU time for starting, and what it then holds."""
    from torchkeel.rpc import init_rpc  # noqa: F401 - so that importing is not counted

    me = psutil.Process()
    meet(rank, "imported")
    cpu, threads, files = time.process_time(), me.num_threads(), me.num_fds()
    rpc = start(rank, OURS).rpc
    cpu = time.process_time() - cpu
    for _ in range(10):
        rpc.rpc_sync((rank.index + 1) % rank.world_size, nothing)
    meet(rank, "called")
    held = (cpu * 1e3, me.num_threads() - threads, me.num_fds() - files)
    meet(rank, "counted")
    rpc.shutdown()
    return held


def idle(rank, contender, seconds=1.5):
    rpc = start(rank, contender).rpc
    for _ in range(10):
        rpc.rpc_sync(1 - rank.index, nothing)
    time.sleep(0.2)
    cpu = time.process_time()
    time.sleep(seconds)
    share = (time.process_time() - cpu) / seconds * 100
    rpc.shutdown()
    return share


class Stage:
    def __init__(self, seed, *widths):
        torch.manual_seed(seed)
        first, *rest = (nn.Linear(a, b) for a, b in itertools.pairwise(widths))
        self.model = nn.Sequential(first, *(x for layer in rest for x in (nn.ReLU(), layer)))


def forward(stage, batch):
    batch = batch if isinstance(batch, torch.Tensor) else batch.to_here()
    return stage.local_value().model(batch)


def parameters(stage):
    from torch.distributed import rpc as theirs

    from torchkeel import rpc as ours

    kind = ours.RRef if isinstance(stage, ours.RRef) else theirs.RRef
    return [kind(parameter) for parameter in stage.local_value().model.parameters()]


def train(rank, contender, two_stages):
    """Returns the median milliseconds per step, and the losses."""
    api = start(rank, contender)
    rpc, found = api.rpc, None
    if rank.index == 0:
        shapes = [(256, 512, 512), (512, 512, 10)] if two_stages else [(32, 64, 10)]
        stages = [rpc.remote(i + 1, Stage, (i, *shape)) for i, shape in enumerate(shapes)]
        remote = [p for s in stages for p in rpc.rpc_sync(s.owner(), parameters, (s,))]
        optimizer = api.optimizer(torch.optim.SGD, remote, lr=0.05)
        torch.manual_seed(9)
        rows = 128 if two_stages else 16
        inputs, labels = torch.randn(rows, shapes[0][0]), torch.randint(10, (rows,))

        def model():
            if not two_stages:
                return rpc.rpc_sync(1, forward, (stages[0], inputs))
            hidden = [rpc.remote(1, forward, (stages[0], part)) for part in inputs.chunk(4)]
            outputs = [rpc.rpc_async(2, forward, (stages[1], part)) for part in hidden]
            return torch.cat(torch.futures.wait_all(outputs))

        times, losses = [], []
        for _ in range(30 if two_stages else 300):
            began = time.perf_counter()
            with api.autograd.context() as context_id:
                loss = nn.functional.cross_entropy(model(), labels)
                api.autograd.backward(context_id, [loss])
                optimizer.step(context_id)
            times.append(time.perf_counter() - began)
            losses.append(loss.item())
        found = statistics.median(times[10:]) * 1e3, losses
    rpc.shutdown()
    return found
