import copy
import gc
import pickle
import random

import pytest
import torch

from packages.rpc.tests.helper import Box, echo, eventually, throw
from torchkeel import rpc
from torchkeel.rpc import testing
from torchkeel.rpc._core import current, refcounts

held = {}


@pytest.fixture(autouse=True)
def _start_clean(monkeypatch):
    monkeypatch.setattr(refcounts, "GRACE", 0.5)
    held.clear()
    gc.collect()
    yield
    held.clear()


def hold(reference):
    held[rpc.get_worker_info().name] = reference


def wander(reference, route, content):
    """Pass it on without waiting, so that each hop drops its copy while the next is under way."""
    if not route:
        return reference.rpc_sync().get() == content
    return rpc.remote(route[0], wander, (reference, route[1:], content))


@pytest.mark.parametrize("seed", range(6))
def test_a_value_lives_exactly_as_long_as_its_rrefs_under_reordering(seed):
    draw = random.Random(seed)
    with testing.Cluster(4, reorder=True, seed=seed) as cluster:
        ends = []
        for content in range(40):
            local = draw.random() < 0.3
            box = (
                rpc.RRef(Box(content)) if local else rpc.remote(draw.randrange(4), Box, (content,))
            )
            for _ in range(draw.randrange(3)):
                ends.append(wander(box, draw.choices(range(4), k=draw.randint(1, 5)), content))
        del box
        while ends:
            end = ends.pop().to_here()
            if end is not True:
                ends.append(end)
        eventually(lambda: not Box.alive, "the values to be freed")
        for rank in range(4):
            with cluster.on(f"worker{rank}"):
                eventually(lambda: not current.agent().refcounts.values(), "the refcounts to empty")


def test_a_dead_holder_keeps_nothing_alive(cluster):
    rpc.rpc_sync(2, hold, (rpc.remote(1, Box, (5,)),))
    eventually(lambda: Box.alive, "the value to be made")
    cluster.kill("worker2")
    eventually(lambda: not Box.alive, "the value to be freed")


def test_a_copy_outlives_the_worker_that_made_it():
    with testing.Cluster(3, reorder=True) as cluster:
        with cluster.on("worker2"):
            canary = rpc.remote(1, Box, ("canary",))
            canary.rpc_sync().get()
            rpc.rpc_sync(0, hold, (rpc.remote(1, Box, (5,)),))
        cluster.kill("worker2")
        eventually(lambda: [box.content for box in Box.alive] == [5], "the write-off")
        assert held["worker0"].rpc_sync().get() == 5


def slow_reference(gate):
    return gate.local_value().wait(rpc.RRef(Box("late")))


class Poison:
    def __reduce__(self):
        return throw, (ValueError("poisoned"),)


def test_rrefs_in_a_late_or_unreadable_message_are_freed(cluster):
    gate = rpc.remote(1, Box)
    with pytest.raises(rpc.RpcTimeoutError):
        rpc.rpc_sync(1, slow_reference, (gate,), timeout=0.05)
    with pytest.raises(ValueError, match="poisoned"):
        rpc.rpc_sync(2, echo, ([Poison(), rpc.RRef(Box("unread"))],))
    eventually(lambda: "late" in [box.content for box in Box.alive], "the late value")
    gate.rpc_sync().open()
    gc.collect()
    eventually(lambda: [box.content for box in Box.alive] == [None], "both to be freed")


def test_the_error_of_making_a_value_reaches_every_use(cluster):
    broken = rpc.remote(1, throw, (KeyError("never made"),))
    uses = (broken.to_here, broken.rpc_sync().get, lambda: rpc.rpc_sync(2, broken.to_here))
    for use in uses:
        with pytest.raises(KeyError, match=r"(?s)never made.*worker1"):
            use()


def test_a_proxy_passes_on_any_keyword(cluster):
    table = rpc.remote(1, dict)
    table.rpc_sync().update(name=1, timeout=2, self=3)
    assert table.remote().copy().to_here() == {"name": 1, "timeout": 2, "self": 3}
    with pytest.raises(rpc.RpcError, match="only on the owner, worker 'worker1'"):
        table.local_value()


def test_an_rref_tells_its_owner_and_is_its_own_copy(cluster):
    far, near = rpc.remote(1, list), rpc.RRef([])
    assert far._get_future().wait() is None
    assert (far.owner().name, far.is_owner(), near.is_owner()) == ("worker1", False, True)
    assert (repr(far)[:8], repr(near)[:9]) == ("UserRRef", "OwnerRRef")
    assert (far._get_type(blocking=False).wait(), far._get_type()) == (list, list)
    assert [rpc.rpc_sync(n, rpc.RRef.confirmed_by_owner, (far,)) for n in (0, 1, 2)] == [True] * 3
    assert copy.copy(far) is far
    with pytest.raises(rpc.RpcError, match="travels only in a call"):
        pickle.dumps(far)


def test_backward_without_a_context_works_only_on_the_owner(cluster):
    x = torch.tensor(3.0, requires_grad=True)
    rpc.RRef(x * x).backward()
    assert x.grad == 6
    with pytest.raises(rpc.RpcError, match="needs an autograd context id"):
        rpc.remote(1, torch.neg, (x,)).backward()
