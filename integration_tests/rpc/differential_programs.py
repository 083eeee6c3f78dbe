"""Small programs for torch's RPC. Each runs on rank 0 of three, and returns what it observed.

`python differential_programs.py torch|torchkeel FOLDER` prints them all as JSON.
"""

import collections
import dataclasses
import gc
import json
import multiprocessing
import os
import sys
import threading
import time
import warnings

import numpy as np
import torch
from torch import nn

if sys.argv[1:2] == ["torchkeel"]:
    import torchkeel.rpc

    torchkeel.rpc.patch_torch()

warnings.simplefilter("ignore")

from torch.distributed import autograd, rpc  # noqa: E402
from torch.distributed.nn import RemoteModule  # noqa: E402
from torch.distributed.optim import DistributedOptimizer  # noqa: E402

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def outcome(call, *kinds):
    """Its value, or which of these handlers would catch its error."""
    try:
        return call()
    except Exception as error:
        return {"caught by": [kind.__name__ for kind in kinds if isinstance(error, kind)]}


def echo(value):
    return value


def there(func, *args):
    return rpc.rpc_sync("w1", func, args)


def describe(tensor):
    dense = tensor.layout is torch.strided
    return [
        *(type(tensor).__name__, str(tensor.dtype), str(tensor.layout), list(tensor.shape)),
        *(tensor.requires_grad, tensor.is_leaf, tensor.grad is None),
        [tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()]
        if dense
        else None,
        str(tensor.detach().to_dense().flatten()[:6].tolist()),
    ]


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Sample:
    index: int
    data: object


class Tagged(torch.Tensor):
    pass


@program
def plain_values():
    values = [None, -0.0, 1 << 70, "é", b"", {1: {2}}, Point(1, (2,)), Sample(1, [2]), range(3)]
    return [repr(there(echo, value)) for value in values]


@program
def arrays():
    frozen = np.arange(6)
    frozen.flags.writeable = False
    sent = [np.ones((2, 3), "f4").T, np.arange(9)[::2], np.array(["a"]), np.array(1), frozen]
    return [[repr(back), back.flags.writeable, back.strides] for back in there(echo, sent)]


@program
def tensors():
    matrix, large = torch.arange(12.0).view(3, 4), torch.arange(40_000.0).view(200, 200)
    trained = torch.ones(2, requires_grad=True)
    trained.grad = torch.ones(2)
    sent = [
        *(matrix, matrix.T, matrix[1], matrix[:, 1], matrix[:0], matrix[0].expand(5, 4)),
        *(large, large.T, large[3], large[:, 3], large[10:], large[:20].T, large[::2, ::2]),
        *(torch.tensor(1), matrix.bool(), matrix.bfloat16(), (matrix * 1j).conj()),
        *(
            trained,
            trained * 2,
            nn.Parameter(matrix),
            matrix.as_subclass(Tagged),
            matrix.to_sparse(),
        ),
    ]
    return {n: [there(describe, t), describe(there(echo, [t])[0])] for n, t in enumerate(sent)}


def ties(*tensors):
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [storages.index(storage) for storage in storages], tensors[0] is tensors[1]


@program
def aliasing():
    found = {}
    for size in (8, 100_000):
        flat = torch.zeros(size)
        groups = [
            (flat, flat),
            (flat, flat.detach(), flat.view(2, -1), flat[1:], flat[:2]),
            (flat[: size // 2], flat[size // 2 :]),
            (nn.Parameter(flat), nn.Parameter(flat), flat),
        ]
        found[size] = [[there(ties, *g), ties(*there(echo, g))] for g in groups]
    return found


def change(tensor):
    return tensor.add_(1)


@program
def arguments_and_results_are_copies():
    tensor = torch.zeros(2)
    kept = rpc.remote("w1", torch.zeros, ([100_000],))
    kept.to_here().add_(1)
    own = rpc.RRef(tensor)
    changed = [there(change, tensor), rpc.rpc_sync("w0", change, (tensor,))]
    return [t.sum().item() for t in (*changed, tensor, kept.to_here())], own.to_here() is tensor


@program
def a_forked_child_has_its_own_copy():
    tensor = there(torch.ones, [100_000])
    if not (child := os.fork()):
        tensor.numpy()[:] = 5
        os._exit(0)
    os.waitpid(child, 0)
    return tensor.sum().item()


@program
def received_tensors_can_be_shared_and_shrunk():
    return [there(torch.ones, [n]).share_memory_().resize_(2).tolist() for n in (4, 100_000)]


@program
def a_large_received_tensor_can_grow():
    return outcome(lambda: len(there(torch.ones, [100_000]).resize_(200_000)))


@program
def a_small_received_tensor_can_grow():
    return outcome(lambda: len(there(torch.ones, [2]).resize_(4)))


class Custom(Exception):
    pass


class CustomValue(ValueError):
    pass


def throw(kind, *args):
    raise kind(*args)


ERRORS = [
    *((kind, "text") for kind in (KeyError, IndexError, AssertionError, OSError, TimeoutError)),
    *((kind, "text") for kind in (ValueError, TypeError, RuntimeError, Exception, Custom)),
    (CustomValue, "text"),
    (NotImplementedError, "text"),
    (json.JSONDecodeError, "text", "{", 0),
]


@program
def errors_of_calls():
    ways = [
        lambda error: there(throw, *error),
        lambda error: rpc.rpc_async("w1", throw, error).wait(),
        lambda error: there(rpc.rpc_sync, "w2", throw, error),
        lambda error: rpc.remote("w1", Thrower).rpc_sync().throw(*error),
    ]
    return {
        error[0].__name__: [outcome(lambda w=way, e=error: w(e), RuntimeError) for way in ways]
        for error in ERRORS
    }


@program
def errors_of_rrefs():
    return {
        e[0].__name__: outcome(rpc.remote("w1", throw, e).to_here, RuntimeError, e[0])
        for e in ERRORS[:-1]
    }


@program
def errors_keep_their_own_type():
    def missing():
        rpc.remote("w1", Thrower).rpc_sync().missing()

    return outcome(lambda: there(throw, KeyError), KeyError), outcome(missing, RuntimeError)


@program
def stop_iteration_in_a_call():
    return outcome(lambda: there(throw, StopIteration), RuntimeError, StopIteration)


@program
def stop_iteration_in_an_rref():
    return outcome(rpc.remote("w1", throw, (StopIteration,)).to_here, StopIteration)


class Thrower:
    throw = staticmethod(throw)

    def twice(self, value):
        return 2 * value


@program
def misuse():
    far = rpc.remote("w1", Thrower)
    attempts = [
        lambda: rpc.rpc_sync("nobody", echo, (1,)),
        lambda: rpc.rpc_sync(1.5, echo, (1,)),
        lambda: rpc.rpc_sync("w1", None),
        lambda: there(echo),
        lambda: there(echo, threading.Lock()),
        lambda: rpc.rpc_sync("w1", time.sleep, (0.2,), timeout=0.01),
        far.local_value,
        lambda: autograd.get_gradients(12345),
    ]
    return [outcome(attempt, RuntimeError, ValueError, TypeError) for attempt in attempts]


@program
def a_result_that_cannot_travel():
    return outcome(lambda: there(threading.Lock), RuntimeError)


@program
def lambdas():
    return outcome(lambda: there(lambda: 1))


@rpc.functions.async_execution
def relay(value):
    return rpc.rpc_async("w2", echo, (value,)).then(lambda done: done.wait() + 1)


@program
def futures():
    first = rpc.rpc_async("w1", relay, (1,))
    chained = first.then(lambda done: done.value() * 10)
    failing = first.then(lambda _: throw(KeyError))
    both = torch.futures.collect_all([first, chained]).wait()
    waited = torch.futures.wait_all([first, chained])
    return [f.wait() for f in both], waited, outcome(failing.wait, RuntimeError)


def is_owner(reference):
    return reference.is_owner()


@program
def rrefs():
    far = rpc.remote("w1", Thrower)
    return [
        *(far.owner().name, far.owner().id, far.is_owner(), there(is_owner, far)),
        *(
            far.rpc_sync().twice(1),
            far.rpc_async().twice(2).wait(),
            far.remote().twice(3).to_here(),
        ),
        *(
            rpc.remote("w1", Thrower)._get_type().__name__,
            rpc.remote("w1", Thrower)._get_type(blocking=False).wait().__name__,
        ),
        *(far.confirmed_by_owner(), isinstance(far, torch._C._distributed_rpc.PyRRef)),
    ]


@program
def private_names():
    agent = rpc._get_current_rpc_agent()
    with rpc.api._wait_all():
        future = rpc.rpc_async("w1", time.sleep, (0.05,))
    with autograd.context() as context_id:
        is_current = autograd._current_context()._context_id() == context_id
    return [
        *(future.done(), is_current, sorted(rpc.api._ALL_WORKER_NAMES), agent.is_static_group),
        *(sorted(rpc._get_debug_info()), sorted(info.name for info in agent.get_worker_infos())),
    ]


def gradient(loss_of, leaf):
    with autograd.context() as context_id:
        autograd.backward(context_id, [loss_of(leaf).sum()])
        found = autograd.get_gradients(context_id).get(leaf)
    return None if found is None else found.to_dense().tolist(), leaf.grad


def weigh(boxed):
    return {"y": boxed["x"] ** 2}


@program
def gradients():
    losses = [
        lambda x: there(torch.mul, x, x),
        lambda x: there(weigh, {"x": x})["y"] + x,
        lambda x: there(rpc.rpc_sync, "w2", torch.exp, (x * 0,)) * x,
        lambda x: rpc.remote("w1", torch.mul, (x, 3)).to_here(),
        lambda x: rpc.rpc_async("w1", weigh, ({"x": x},)).wait()["y"],
        lambda x: there(change, x * 2),
    ]
    return [gradient(loss, torch.tensor([1.0, 2.0], requires_grad=True)) for loss in losses]


def ones_layer():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


@program
def a_module_in_a_call_is_a_copy():
    layer, x = ones_layer(), torch.ones(1, requires_grad=True)
    return [
        gradient(lambda w: there(layer, x) + w, layer.weight),
        gradient(lambda w: there(echo, layer)(x) + w, layer.weight),
    ]


@program
def a_bare_parameter_carries_its_gradient():
    return gradient(lambda w: there(weigh, {"x": w})["y"] + w, nn.Parameter(torch.ones(1)))


@program
def no_grad_reaches_the_callee():
    with autograd.context(), torch.no_grad():
        return there(grad_mode)


def grad_mode():
    return torch.is_grad_enabled()


@program
def local_grad_through_a_call():
    x = torch.tensor(2.0, requires_grad=True)
    with autograd.context():
        y = there(torch.pow, x, 3) + x**2
        return outcome(lambda: torch.autograd.grad(y, x)[0].item())


def fails_in_backward(x):
    y = x * 1
    y.register_hook(lambda _: throw(ValueError))
    return y


@program
def an_error_in_backward():
    losses = (fails_in_backward, lambda x: there(fails_in_backward, x))
    x = torch.ones(1, requires_grad=True)
    return [outcome(lambda loss=loss: gradient(loss, x), RuntimeError) for loss in losses]


@program
def training():
    found = []
    for kind, settings in ((torch.optim.SGD, {"momentum": 0.5}), (torch.optim.Adam, {})):
        far, near = RemoteModule("w1/cpu", ones_layer), ones_layer()
        parameters = [*far.remote_parameters(), rpc.RRef(near.weight)]
        optimizer = DistributedOptimizer(kind, parameters, lr=0.1, **settings)
        for _ in range(3):
            with autograd.context() as context_id:
                snapshot = far.get_module_rref().to_here()
                x = torch.ones(1)
                autograd.backward(context_id, [(near(far(x)) + snapshot(x)).square().sum()])
                optimizer.step(context_id)
        found.append([round(parameter.to_here().item(), 4) for parameter in parameters])
    return found


def hooked_layer():
    layer = ones_layer()
    layer.register_forward_hook(double_output)
    return layer


def double_output(module, args, output):
    return 2 * output


@program
def remote_module_runs_hooks():
    return RemoteModule("w1/cpu", hooked_layer)(torch.ones(1)).item()


@program
def a_parent_cannot_skip_a_remote_module():
    parent = nn.Sequential(RemoteModule("w1/cpu", ones_layer))
    methods = (parent.requires_grad_, parent.double, parent.state_dict, parent.share_memory)
    return [outcome(method, ValueError) for method in methods]


@program
def a_parent_lists_its_local_parameters():
    parent = nn.Sequential(RemoteModule("w1/cpu", ones_layer), ones_layer())
    return outcome(lambda: len(list(parent.parameters())))


@program
def a_parent_sets_the_mode():
    far = RemoteModule("w1/cpu", nn.Dropout, (1.0,))
    nn.Sequential(far).eval()
    return far(torch.ones(1)).item()


def main(rank, folder):
    os.dup2(os.open(f"{folder}/errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    url = f"file://{folder}/store"
    options = rpc.TensorPipeRpcBackendOptions(init_method=url, rpc_timeout=60, _transports=["uv"])
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=3, rpc_backend_options=options)
    if rank == 0:
        seen = {}
        for name, function in PROGRAMS.items():
            try:
                seen[name] = function()
            except Exception as error:
                seen[name] = f"the program failed: {error!r}"
        print(json.dumps(seen), flush=True)
    rpc.shutdown()


if __name__ == "__main__":
    torch.set_num_threads(1)
    import torch._dynamo  # Once, and not in each rank's first optimizer.

    gc.freeze()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=main, args=(rank, sys.argv[2]), daemon=True) for rank in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(250)
    sys.exit(any(process.exitcode != 0 for process in ranks))
