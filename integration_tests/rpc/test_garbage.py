"""CPython before 3.13 crashes when it collects a memoryview whose buffer is still exported."""

import gc
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

from integration_tests.harness import wait_until
from integration_tests.rpc.helper import echo, init, meet, run
from torchkeel import rpc


class Viewed:
    """Pickles as a view, so its buffer is exported by a memoryview that is not ours."""

    def __init__(self, data):
        self.data = data

    def __reduce_ex__(self, protocol):
        return Viewed, (pickle.PickleBuffer(memoryview(self.data)),)


def large():
    tensor = torch.ones(300, 300)
    return [tensor, {"w": tensor.T}, np.ones(50_000), Viewed(bytearray(1 << 18))]


def refuse(*args):
    raise ValueError("no")


def knot(*args):
    cycle = [args]
    cycle.append(cycle)
    return args


CALLS = [
    (ValueError, lambda value: rpc.rpc_sync(1, refuse, (value,))),
    (ValueError, lambda value: rpc.rpc_sync(1, refuse, (value[0],))),
    (ValueError, lambda value: rpc.rpc_sync(0, refuse, (value,))),
    (ValueError, lambda value: rpc.rpc_async(1, refuse, (value,)).wait()),
    (ValueError, lambda value: rpc.remote(1, refuse, (value,)).to_here()),
    (ValueError, lambda value: rpc.rpc_sync(1, refuse, rpc.rpc_sync(1, knot, value))),
    (ZeroDivisionError, lambda value: rpc.rpc_sync(1, lambda _: 1 / 0, (value,))),
    (TypeError, lambda value: rpc.rpc_sync(1, echo, ([value, threading.Lock()],))),
    (TypeError, lambda value: rpc.rpc_sync(1, lambda v: [v, threading.Lock()], (value,))),
]


def fail_in_a_cycle(expected, call):
    """The error holds the frames of the call and this one, which holds the error."""
    value = large()
    try:
        call(value)
    except Exception as error:  # `pytest.raises` would break the cycle at a harmless place.
        kept = error
    assert isinstance(kept, expected)
    return weakref.ref(value[0])


@pytest.mark.parametrize("backend", ["socket", "process_group"])
def test_messages_in_cyclic_garbage_are_freed_without_harm(backend):
    def body(rank):
        ignored = []
        sys.unraisablehook = lambda what: ignored.append(repr(what.exc_value))
        init(rank, backend)
        for expected, call in CALLS if rank.index == 0 else ():
            sent = fail_in_a_cycle(expected, call)
            wait_until(lambda s=sent: gc.collect() >= 0 and s() is None, "the tensor to be freed")
            rpc.rpc_sync(1, gc.collect)
        meet(rank, "called")
        rpc.shutdown()
        gc.collect()
        return ignored

    assert run(body, 2) == [[], []]
