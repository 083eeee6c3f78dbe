import asyncio
import contextlib
import contextvars
import multiprocessing.pool
import pickle
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from torchkeel.debuginfo import Key, bind, current, install, scope
from torchkeel.debuginfo._core import torch_tls
from torchkeel.debuginfo._propagation import transfer

WAIT = 60


def seen(*_):
    return dict(current())


def in_cpp():
    """What a C++ operator would see."""
    shown = torch_tls.saved()
    return dict(shown[2].values) if shown else {}


def test_a_bound_function_sees_its_values_and_only_those():
    nothing = bind(seen)
    with scope(a=1):
        bound = bind(lambda: (seen(), in_cpp()))
    with scope(b=2):
        assert bound() == ({"a": 1}, {"a": 1})
        assert nothing() == {}
        assert seen() == in_cpp() == {"b": 2}


def test_bind_covers_generators_and_coroutines():
    def generator():
        yield seen()

    async def coroutine():
        await asyncio.sleep(0)
        return seen()

    async def stream():
        yield seen()

    async def main():
        with scope(b=2):
            return [await bound[1](), *[item async for item in bound[2]()], seen()]

    with scope(a=1):
        bound = [bind(function) for function in (generator, coroutine, stream)]
    assert list(bound[0]()) == [{"a": 1}]
    assert asyncio.run(main()) == [{"a": 1}, {"a": 1}, {"b": 2}]


def test_a_value_that_cannot_be_pickled_stays_behind_with_a_warning():
    with scope(a=b"1", a_lock=threading.Lock()), pytest.warns(match="'a_lock'"):
        data = pickle.dumps(bind(seen))
    assert pickle.loads(data)() == {"a": b"1"}


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_value_that_cannot_be_unpickled_is_left_out_with_a_warning():
    with scope(a=1, unloadable=Unloadable()):
        data = pickle.dumps(bind(seen))
    with pytest.warns(match="'unloadable'"):
        assert pickle.loads(data)() == {"a": 1}


def test_values_from_another_release_are_left_out_with_a_warning():
    with pytest.warns(match="upgrade"), transfer.restore(pickle.dumps((1, {"a": 1}))):
        assert seen() == {}


def test_the_propagator_sends_nothing_for_nothing_and_hides_the_callee_threads_values():
    assert transfer.capture() is None
    with scope(a=1):
        data = transfer.capture()
    with scope(b=2):
        with transfer.restore(data):
            assert seen() == {"a": 1}
        with transfer.restore(None):
            assert seen() == {}


def test_install_is_opt_in_and_undone_by_its_last_handle():
    def in_thread():
        result = []
        thread = threading.Thread(target=lambda: result.append(seen()))
        with scope(a=1):
            thread.start()
            thread.join(WAIT)
        return result[0]

    originals = threading.Thread.start, vars(torch._C.Future)["then"]
    assert in_thread() == {}
    first, second = install(), install()
    first.close()
    first.close()
    assert in_thread() == {"a": 1}
    second.close()
    assert (threading.Thread.start, vars(torch._C.Future)["then"]) == originals


def test_a_pool_worker_does_not_keep_the_request_that_started_it():
    at_start = []
    with ThreadPoolExecutor(1, initializer=lambda: at_start.append(seen())) as pool:
        with install(), scope(request="a"):
            assert pool.submit(seen).result(WAIT) == {"request": "a"}
        assert pool.submit(lambda: (seen(), in_cpp())).result(WAIT) == ({}, {})
    assert at_start == [{}]


def test_multiprocessing_thread_pools_carry_values():
    with install():
        with scope(request="a"):
            pool = multiprocessing.pool.ThreadPool(1)
        with pool, scope(request="b"):
            results = [pool.apply(seen), *pool.map(seen, [1]), *pool.imap(func=seen, iterable=[1])]
    assert results == [{"request": "b"}] * 3


def test_callbacks_see_who_added_them_not_who_completed_them():
    results = []
    future = torch.futures.Future()
    with install():
        with scope(request="a"):
            chained = future.then(seen)
            future.add_done_callback(lambda _: results.append(seen()))
        unscoped = future.then(callback=seen)
        with scope(request="b"):
            future.set_result(0)
    assert [chained.wait(), *results, unscoped.wait()] == [{"request": "a"}, {"request": "a"}, {}]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("adapter", ["bind", "install"])
def test_recompute_sees_forwards_values(reentrant, adapter):
    calls = []

    def layer(x):
        calls.append(seen())
        return x.sin()

    x = torch.ones(1, requires_grad=True)
    with scope(phase="forward"):
        if adapter == "bind":
            y = checkpoint(bind(layer), x, use_reentrant=reentrant)
        else:
            with install():
                y = checkpoint(layer, x, use_reentrant=reentrant)
    with scope(phase="backward"):
        y.backward()
    assert calls == [{"phase": "forward"}] * 2
    assert x.grad == x.cos()


def test_without_install_interleaved_tasks_show_cpp_nothing_rather_than_each_other():
    async def request(name):
        with scope(request=name):
            await asyncio.sleep(0)
            return seen(), in_cpp(), bind(in_cpp)()

    async def main():
        return await asyncio.gather(request("a"), request("b"))

    assert asyncio.run(main()) == [({"request": n}, {}, {"request": n}) for n in "ab"]


def test_a_task_that_hid_its_loop_for_a_while_still_shows_cpp_nothing():
    async def main():
        loop = asyncio.get_running_loop()
        asyncio._set_running_loop(None)
        with scope(library=1):
            asyncio._set_running_loop(loop)
        with scope(request="a"):
            return torch_tls.saved()

    assert asyncio.run(main()) is None


def test_scopes_in_another_requests_context_leave_cpp_to_the_running_task():
    def reply():
        with scope(phase="reply"):
            with scope(part=1):
                pass
            return in_cpp()

    async def main():
        with scope(request="a"):
            other = contextvars.copy_context()
        with scope(request="b"):
            found = [other.run(reply), in_cpp()]
            await asyncio.sleep(0)
            return [*found, other.run(reply), in_cpp()]

    with install():
        found = asyncio.run(main())
    assert found == [{"request": "a", "phase": "reply"}, {"request": "b"}] * 2


@pytest.mark.parametrize("closes_in_the_loop", [False, True])
def test_the_step_that_installs_leaves_its_values_to_nobody(closes_in_the_loop):
    async def main():
        handle = stack.enter_context(install())
        with scope(request="a"):
            await asyncio.sleep(0)
        if closes_in_the_loop:
            handle.close()
        await asyncio.sleep(0)
        return in_cpp()

    with contextlib.ExitStack() as stack:
        assert (asyncio.run(main()), in_cpp()) == ({}, {})


def test_a_task_does_not_get_the_values_around_its_loop_for_its_own_once_install_ends():
    async def main():
        with scope(request="a"):
            handle.close()
            await asyncio.sleep(0)
            return in_cpp()

    with install() as handle, scope(request="none yet"):
        assert asyncio.run(main()) == {}


def test_a_task_keeps_its_values_after_the_scope_ends():
    async def later():
        await asyncio.sleep(0)
        return seen(), in_cpp()

    async def main():
        with install():
            with scope(a=1):
                task = asyncio.create_task(later())
            return await task, in_cpp()

    assert asyncio.run(main()) == (({"a": 1}, {"a": 1}), {})


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
def test_an_eager_task_does_not_leave_its_values_with_its_creator():
    async def child():
        with scope(request="b"):
            await asyncio.sleep(0)

    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        with scope(request="a"):
            task = asyncio.create_task(child())
            found = in_cpp()
        await task
        return found

    with install():
        assert asyncio.run(main()) == {"request": "a"}


def test_no_value_reaches_another_request_under_load():
    request = Key("propagation.request", int)
    chance = random.Random(0)

    def look():
        return request.get(None), in_cpp().get(request.name)

    def backward():
        x = torch.ones(1, requires_grad=True)
        found = []
        x.register_hook(lambda _: found.append(look()))
        x.sum().backward()
        return found[0]

    async def through_a_future():
        future = torch.futures.Future()
        chained = future.then(lambda _: look())
        with request.scope(-1):
            await asyncio.to_thread(future.set_result, 0)
        return chained.wait()

    async def hops():
        loop = asyncio.get_running_loop()
        ways = [
            lambda: asyncio.to_thread(look),
            lambda: asyncio.to_thread(backward),
            lambda: loop.run_in_executor(pool, look),
            lambda: asyncio.create_task(through_a_future()),
        ]
        return {(await chance.choice(ways)(), look(), backward()) for _ in range(5)}

    async def serve(number):
        if number is None:
            return await hops()
        with request.scope(number):
            return await hops()

    numbers = [None if n % 5 == 0 else n for n in range(200)]

    async def main():
        return await asyncio.gather(*map(serve, numbers))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with install(), ThreadPoolExecutor(4) as pool, ThreadPoolExecutor(2) as loops:
            runs = [loops.submit(asyncio.run, main()) for _ in range(2)]
            for run in runs:
                assert run.result(240) == [{((n, n),) * 3} for n in numbers]
    finally:
        sys.setswitchinterval(interval)


NAMES = [*"abcdefghi", None]


def switching_request(name, switch, found):
    """It lets the others run inside its scope, and again after it."""
    with scope(request=name) if name else contextlib.nullcontext():
        yield switch()
        found.append((name, in_cpp()))
    yield switch()
    found.append((None, in_cpp()))


def check_switching(found):
    assert len(found) == 2 * len(NAMES)
    assert [cpp.get("request") for _, cpp in found] == [name for name, _ in found]
    assert torch_tls.saved() is None


def test_cpp_follows_trios_tasks():
    trio = pytest.importorskip("trio")
    found = []

    async def request(name):
        for pause in switching_request(name, trio.lowlevel.checkpoint, found):
            await pause

    async def main():
        async with trio.open_nursery() as nursery:
            for name in NAMES:
                nursery.start_soon(request, name)

    with scope(service="s"):
        trio.run(main)
        assert in_cpp() == {"service": "s"}
    check_switching(found)


def test_cpp_follows_greenlets_and_another_tracer_still_runs():
    greenlet = pytest.importorskip("greenlet")
    found, events, hub = [], [], greenlet.getcurrent()
    requests = [switching_request(name, hub.switch, found) for name in NAMES]
    before = greenlet.settrace(lambda event, _: events.append(event))
    try:
        tasks = [greenlet.greenlet(lambda r=request: list(r)) for request in requests]
        for task in tasks * 3:
            task.switch()
    finally:
        greenlet.settrace(before)
    check_switching(found)
    assert len(events) == 6 * len(NAMES)
