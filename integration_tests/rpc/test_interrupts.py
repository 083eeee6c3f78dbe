"""Seeded exceptions from a real signal handler, at any moment of any kind of call."""

import gc
import os
import random
import signal
import sys
from unittest import mock

import psutil
import pytest
import torch

from integration_tests.harness import wait_until
from integration_tests.rpc.helper import echo, init, open_dedicated_connection, run
from torchkeel import rpc
from torchkeel.rpc._backends.socket.stream import Stream
from torchkeel.rpc._core import current

TRANSPORTS = {
    "unix": (None, {}),
    "tls": (None, {"transport": "tcp"}),
    "tcp": (None, {"transport": "tcp", "tls": "off"}),
    "process_group": ("process_group", {}),
}
KINDS = (KeyboardInterrupt, TimeoutError, ConnectionError, SystemExit, TypeError, MemoryError)
SIZES = (3, 3_000, 50_000, 600_000)
ran, wrong = set(), []


def check(serial, tensor):
    """Each call runs at most once, and on the tensor as it was at the call."""
    if serial in ran or not bool((tensor == serial % 1000).all()):
        wrong.append(serial)
    ran.add(serial)
    return tensor


def findings():
    return wrong, psutil.Process().num_fds()


def one_call(draw, serial, tensors, weight):
    tensor = draw.choice(tensors).fill_(serial % 1000)
    how, args = draw.choice(range(7)), (serial, tensor)
    if how < 3:
        back = rpc.rpc_sync(1, check, args)
    elif how == 3:
        back = rpc.rpc_async(1, check, args).then(lambda done: done.wait()).wait()
    elif how == 4:
        back = rpc.rpc_sync(1, echo, ([rpc.remote(1, check, args)],))[0].to_here()
    elif how == 5:
        back = rpc.rpc_sync(0, echo, (rpc.RRef(tensor),)).local_value()
    else:
        with rpc.autograd.context() as context_id:
            back = rpc.rpc_sync(1, torch.mul, (weight, serial % 1000))
            rpc.autograd.backward(context_id, [back.sum()])
            back = rpc.autograd.get_gradients(context_id)[weight]
    return bool((back == serial % 1000).all())


def interrupt_calls(count):
    draw, serial, raised, swallowed = random.Random(count), 0, [], []
    tensors, weight = [torch.empty(size) for size in SIZES], torch.ones(2, requires_grad=True)

    def handler(number, frame):
        while frame is not None and frame.f_code is not one_call.__code__:
            frame = frame.f_back
        if frame is not None or not raised:
            raised.append(draw.choice(KINDS)("from the handler"))
            if len(raised) == 1 and again:
                signal.setitimer(signal.ITIMER_REAL, again)
            raise raised[-1]

    sys.unraisablehook = lambda what: swallowed.append(f"{what.exc_value!r} in {what.object!r}")
    signal.signal(signal.SIGALRM, handler)
    for _ in range(count):
        for _ in range(draw.choice([0, 0, 0, 5])):  # So that a dedicated connection comes back.
            assert rpc.rpc_sync(1, echo, (serial,)) == serial
        raised.clear()
        again = draw.choice([0, 0, 0, 10 ** draw.uniform(-5.3, -4)])  # It hits the clean-up.
        try:
            signal.setitimer(signal.ITIMER_REAL, 10 ** draw.uniform(-5, -2.5))
            while not raised:
                serial += 1
                assert one_call(draw, serial, tensors, weight)
        except BaseException as error:
            signal.setitimer(signal.ITIMER_REAL, 0)
            if not any(error is each for each in raised):
                raise
        else:
            pytest.fail(f"{raised} was swallowed: {swallowed}")
    raised.clear()
    assert all(one_call(draw, serial + more, tensors, weight) for more in range(1, 50))


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    "count", [80, pytest.param(10_000, marks=[pytest.mark.soak, pytest.mark.timeout(1500)])]
)
def test_an_interrupted_call_runs_whole_or_not_at_all_and_both_workers_go_on(transport, count):
    def body(rank):
        backend, options = TRANSPORTS[transport]
        init(rank, backend, backend_options=options)
        if rank.index == 0:
            interrupt_calls(count)
            assert rpc.rpc_sync(1, findings)[0] == []
            assert len(rpc.list_workers()) == 2
            wait_until(lambda: not current.agent().caller.open, "the last answers")
            if count > 1000:  # Idle connections and segments take seconds to close.
                wait_until(lambda: len(os.listdir("/dev/fd")) < 60, "descriptors to be closed")  # noqa: PTH208
        rpc.shutdown()

    run(body, 2, timeout=1400)


def kept_values():
    gc.collect()
    return len(current.agent().refcounts._kept)


def test_an_interrupt_while_a_call_is_copied_keeps_no_rref_alive():
    frame, large = Stream.frame, torch.ones(100_000)

    def interrupted(stream, message):
        if len(message) > 1:
            signal.raise_signal(signal.SIGINT)
        return frame(stream, message)

    def body(rank):
        init(rank)
        if rank.index == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            open_dedicated_connection(1)
            with mock.patch.object(Stream, "frame", interrupted):
                for call in (rpc.rpc_sync, rpc.rpc_sync, rpc.rpc_async, rpc.remote):
                    with pytest.raises(KeyboardInterrupt):
                        call(1, echo, ([large, rpc.RRef("near"), rpc.remote(1, str)],))
            wait_until(lambda: kept_values() == rpc.rpc_sync(1, kept_values) == 0, "the values")
        rpc.shutdown()

    run(body, 2)
