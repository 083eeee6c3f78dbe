"""These use one card, or the CPU where there is none, and each row names its device.

The training step is that of `debuginfo`'s table, under DDP on one rank (NCCL on a card), with a
batch that makes it last about 50 ms. It ends by waiting for the device.

For RPC, two workers on the same card echo a tensor, which must come back equal and on its device.
Each call ends by waiting for the device. TensorPipe has its default options and a device map.
The processes take turns on the card, so these are not the figures of a link between two cards.
"""

import functools
import statistics
import time
import warnings
from collections.abc import Iterator

import torch

from benchmarks import _record_cost
from benchmarks.measure import Figure, in_turns
from integration_tests.harness import Rank, run_ranks

SIZES = {"4 KB": 1 << 10, "1 MB": 1 << 18, "64 MB": 1 << 24}
OURS, TORCH, ROUNDS = "torchkeel", "TensorPipe", 3


def figures() -> Iterator[Figure]:
    card, where = ([0], "on the GPU") if torch.cuda.is_available() else ([], "on the CPU")
    ((shares, steps),) = run_ranks(_record_cost.shares_and_steps, 1, ROUNDS, 20, gpus=card)
    title = f"The record and four scopes {where}, in CPU time"
    yield Figure(title, "% of 50 ms", {OURS: shares}, target=1)
    yield Figure(f"A training step {where}, with them", "ms", steps, "no record")

    env = {"TORCHKEEL_RPC_KEY": "a key for benchmarks, long enough to need no stretching"}
    found = run_ranks(echoes, 2, gpus=card * 2, process_group=False, env=env)[0]
    for size in SIZES:
        samples = {name: rows[size] for name, rows in found.items()}
        yield Figure(
            f"Echo of a {size} tensor {where}", "µs", samples, TORCH if TORCH in found else None
        )


def echo(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def echoes(rank: Rank) -> dict[str, dict[str, list[float]]]:
    """Both implementations run in the same two processes, and take turns."""
    from torchkeel import rpc

    name, url = f"w{rank.index}", rank.init_method
    rpc.init_rpc(name, None, rank.index, 2, rpc.RpcBackendOptions(init_method=url(OURS)))
    modules = {OURS: rpc}
    if (theirs := getattr(torch.distributed, "rpc", None)) and theirs.is_available():
        warnings.simplefilter("ignore")
        options = theirs.TensorPipeRpcBackendOptions(init_method=url(TORCH))
        if rank.device.type == "cuda":
            options.set_device_map(f"w{1 - rank.index}", {rank.device: rank.device})
        theirs.init_rpc(name, None, rank.index, 2, options)
        modules[TORCH] = theirs

    def microseconds(module, tensor: torch.Tensor) -> float:
        times, end = [], time.perf_counter() + 0.3
        while (began := time.perf_counter()) < end or len(times) < 4:
            back = module.rpc_sync("w1", echo, (tensor,))
            if tensor.is_cuda:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
        torch.testing.assert_close(back, tensor, rtol=0, atol=0)
        return 1e6 * statistics.median(times[1:])

    found: dict[str, dict[str, list[float]]] = {each: {} for each in modules}
    for size, count in SIZES.items() if rank.index == 0 else ():
        tensor = torch.rand(count, device=rank.device)
        turns = {
            n: functools.partial(microseconds, module, tensor) for n, module in modules.items()
        }
        for each, samples in in_turns(turns, ROUNDS, collect=False).items():
            found[each][size] = samples
    for module in modules.values():
        module.shutdown()
    return found
