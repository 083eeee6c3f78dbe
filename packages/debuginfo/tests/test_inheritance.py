"""A thread or process that one request starts never shows that request to a later one."""

import asyncio
import contextlib
import multiprocessing
import queue
import threading

import pytest

from torchkeel.debuginfo import Key, bind, current, export, install, scope

WAIT = 60
TOKEN = Key("inheritance.token", str, secret=True)
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
kinds = pytest.mark.parametrize(
    "kind", [threading.Thread, multiprocessing.get_context("fork").Process]
)


@pytest.fixture(autouse=True)
def installed():
    with install():
        yield


@pytest.fixture
def start():
    """Starts a worker inside `own` scopes, and returns a function that asks what it sees."""

    def serve(pipe, own, look):
        with contextlib.ExitStack() as scopes:
            for values in own:
                scopes.enter_context(scope(**values))
            while pipe.poll(WAIT) and pipe.recv():
                pipe.send(look())

    def start(kind, own=(), look=export):
        near, far = multiprocessing.Pipe()
        (worker := kind(target=serve, args=(far, own, look))).start()
        stack.callback(worker.join, WAIT)
        stack.callback(near.send, False)
        return lambda: near.send(True) or (near.poll(WAIT) and near.recv())

    with contextlib.ExitStack() as stack:
        yield start


@kinds
@pytest.mark.parametrize("depth", [0, 1, 300])
def test_a_worker_sees_each_value_until_its_scope_ends(start, kind, depth):
    own = {"level": depth - 1} if depth else {}
    with scope(service="s"):
        with scope(request="a"), TOKEN.scope("hunter2"):
            ask = start(kind, [{"level": level} for level in range(depth)])
            assert ask() == {"service": "s", "request": "a", TOKEN.name: "<secret>"} | own
        with scope(request="b"):
            assert ask() == {"service": "s"} | own
    assert ask() == own


@kinds
def test_a_secret_that_has_expired_stays_hidden_in_a_value_that_has_not(start, kind):
    with scope(url="a?t=hunter2"):
        with TOKEN.scope("hunter2"):
            ask = start(kind)
        assert ask() == {"url": "a?t=<secret>"}


@kinds
def test_a_workers_own_worker_follows_the_first_scope(start, kind):
    asks = []
    with scope(request="a"):
        middle = threading.Thread(target=lambda: asks.append(start(kind)))
        middle.start()
        middle.join(WAIT)
        assert asks[0]() == {"request": "a"}
    assert asks[0]() == {}


@kinds
def test_a_bound_call_lends_its_values_until_it_returns(start, kind):
    def job():
        ask = start(kind)
        return ask, ask()

    with scope(request="a"):
        bound = bind(job)
    ask, during = bound()
    assert (during, ask()) == ({"request": "a"}, {})


def test_a_task_that_outlives_its_scope_lends_its_values_until_it_ends(start):
    async def handler():
        ask = start(threading.Thread)
        return ask, ask()

    async def main():
        with scope(request="a"):
            task = asyncio.create_task(handler())
        return await task

    ask, during = asyncio.run(main())
    assert (during, ask()) == ({"request": "a"}, {})


@pytest.mark.parametrize("kind", [queue.Queue, queue.PriorityQueue])
def test_a_queues_worker_drops_its_starters_values_at_another_requests_job(kind):
    jobs, answers = kind(), queue.SimpleQueue()

    def serve():
        for _ in range(2):
            jobs.get(timeout=WAIT)
            answers.put(export())

    def ask():
        jobs.put(1)
        return answers.get(timeout=WAIT)

    with scope(service="s"):
        with scope(request="b"):
            as_b = bind(ask)
        with scope(request="a"):
            threading.Thread(target=serve).start()
            assert [ask(), as_b()] == [{"service": "s", "request": "a"}, {"service": "s"}]


def test_timers_and_bound_functions_keep_their_values_after_the_scope():
    ended, bound, seen = threading.Event(), threading.Event(), []

    def look():
        ended.wait(WAIT)
        seen.append(dict(current()))

    def bind_inside():
        later = bind(look)
        bound.set()
        later()

    with scope(request="a"):
        threads = [threading.Thread(target=target) for target in (bind(look), bind_inside)]
        threads.append(threading.Timer(0, look))
        for thread in threads:
            thread.start()
        bound.wait(WAIT)
    ended.set()
    for thread in threads:
        thread.join(WAIT)
    assert seen == [{"request": "a"}] * 3


@pytest.mark.parametrize("rearms", [False, True])
def test_a_timer_that_repeats_does_not_keep_its_first_request(rearms):
    seen, ended = [], threading.Event()

    class Repeating(threading.Timer):
        def run(self):
            self.function()

    def look():
        ended.wait(60)
        seen.append(dict(current()))

    def rearm():
        timer = threading.Timer(0, look)
        timer.start()
        timer.join()

    timer = threading.Timer(0, rearm) if rearms else Repeating(0, look)
    with install():
        with scope(request="first"):
            timer.start()
        ended.set()
        timer.join()
    assert seen == [{}]
