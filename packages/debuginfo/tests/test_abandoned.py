"""The collector closes an abandoned task in the context of whatever happens to run."""

import asyncio
import contextlib
import gc
import weakref

import pytest

from packages.debuginfo.tests.helper import status
from torchkeel.debuginfo import Key, bind, current, pop, push, record, scope
from torchkeel.debuginfo._core import scope_stack

SERVE = scope(phase="serve")
HOOK = Key("abandoned.hook", str)


@pytest.fixture(autouse=True)
def only_the_test_collects():
    gc.disable()
    yield
    gc.enable()


@SERVE
async def decorated(work):
    return await work()


async def shared(work):
    with SERVE:
        return await work()


async def stacked(work):
    with contextlib.ExitStack() as stack:
        stack.enter_context(scope(phase="serve"))
        return await work()


async def shared_and_stacked(work):
    with contextlib.ExitStack() as stack:
        stack.enter_context(SERVE)
        return await work()


async def managed(work):
    @contextlib.contextmanager
    def serving():
        with scope(phase="serve"):
            yield

    with serving():
        return await work()


async def fresh(work):
    with scope(phase="serve"):
        return await work()


async def bound(work):
    with scope(phase="serve"):
        call = bind(work)
    return await call()


async def streamed(work):
    async def stream():
        with scope(phase="serve"):
            yield await work()

    (item,) = [item async for item in stream()]
    return item


WAYS = [decorated, shared, shared_and_stacked, stacked, managed, fresh, bound, streamed]


async def forever():
    await asyncio.Future()


def survivor(abandoned):
    with scope(request="b"):
        assert abandoned() is not None
        gc.collect()
        assert abandoned() is None
        return dict(current())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("relation", ["sibling", "child"])
def test_another_task_keeps_its_values(way, relation):
    async def main():
        async def collect():
            return survivor(abandoned)

        async def hand_on():
            others.append(asyncio.create_task(collect()))
            await forever()

        others = []
        abandoned = weakref.ref(
            asyncio.create_task(way(hand_on if relation == "child" else forever))
        )
        await asyncio.sleep(0)
        return await (others[0] if others else way(collect))

    assert asyncio.run(main()) == {"phase": "serve", "request": "b"}


@pytest.mark.parametrize("way", WAYS)
def test_code_after_the_loop_keeps_its_values(way):
    loop = asyncio.new_event_loop()
    abandoned = weakref.ref(loop.create_task(way(forever)))
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    with SERVE:
        assert survivor(abandoned) == {"phase": "serve", "request": "b"}
    assert current() == {}


def test_code_that_closes_a_loop_keeps_a_scope_that_an_unfinished_task_shares():
    async def spin():
        while True:
            await asyncio.sleep(0)

    loop = asyncio.new_event_loop()
    abandoned = weakref.ref(loop.create_task(shared(spin)))
    loop.run_until_complete(asyncio.sleep(0))
    with SERVE:
        loop.close()
        assert (abandoned(), current()) == (None, {"phase": "serve"})


def test_its_finally_pops_only_what_it_has_pushed_there():
    popped = []

    async def hooked():
        push(HOOK, "a")
        try:
            await forever()
        finally:
            push(HOOK, "cleanup")
            popped.extend([pop(HOOK), pop(HOOK)])

    async def main():
        asyncio.create_task(hooked())  # noqa: RUF006
        await asyncio.sleep(0)
        push(HOOK, "b")
        gc.collect()
        return pop(HOOK), current()

    assert (asyncio.run(main()), popped) == (("b", {}), ["cleanup", None])


def test_a_scope_that_its_cleanup_enters_does_not_reach_the_running_request():
    async def cleans_up():
        mine = scope(request="a")
        with mine:
            pass
        try:
            await forever()
        except BaseException:
            with mine:
                raise

    async def main():
        abandoned = weakref.ref(asyncio.create_task(cleans_up()))
        await asyncio.sleep(0)
        return survivor(abandoned)

    assert asyncio.run(main()) == {"request": "b"}


@pytest.mark.parametrize("way", WAYS[:-1])
def test_a_coroutine_that_its_caller_closes_ends_its_scopes(way):
    for _ in range(2):
        coroutine = way(lambda: asyncio.sleep(0))
        coroutine.send(None)
        assert current() == {"phase": "serve"}
        coroutine.close()
        assert current() == {}


def test_an_asynchronous_generator_that_its_caller_closes_ends_a_shared_scope():
    async def stream():
        with SERVE:
            yield

    async def main():
        for _ in range(2):
            async with contextlib.aclosing(stream()) as items:
                await anext(items)
        return current()

    assert asyncio.run(main()) == {}


async def items(request):
    with scope(request=request):
        yield await asyncio.sleep(0)
        yield


def test_a_generator_that_another_task_of_its_context_closes_ends_its_scope():
    async def then_look(awaitable):
        await awaitable
        return current()

    with asyncio.Runner() as runner:
        stream = items("a")
        assert runner.run(then_look(anext(stream))) == {"request": "a"}
        assert runner.run(then_look(stream.aclose())) == {}


def test_generators_that_a_task_breaks_out_of_do_not_pile_up():
    async def main():
        for request in range(400):
            async for _ in items(request):
                break
            for _ in range(3):
                await asyncio.sleep(0)
        return sum(1 for _ in chain(scope_stack.entered_last()))

    def chain(frame):
        while frame is not None:
            yield frame
            frame = frame.outer

    assert asyncio.run(main()) < 130


def test_the_record_neither_keeps_it_nor_shows_it_once_it_is_gone(tmp_path):
    def shown():
        return [thread["scopes"] for thread in status(tmp_path)["processes"][0]["threads"]]

    async def main():
        abandoned = weakref.ref(asyncio.create_task(fresh(forever)))
        await asyncio.sleep(0)
        before = shown()
        gc.collect()
        return before, abandoned(), shown()

    with record(tmp_path):
        assert asyncio.run(main()) == ([{"phase": "serve"}], None, [])
