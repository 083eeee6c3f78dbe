"""Compute lazy values side by side, once each.

All waiting happens on one event loop: the caller's for `apply_async`, and a private one on its own
thread for `apply`, which so works whatever its thread is doing. A plain function gets a daemon
thread. Nothing can interrupt it, but nothing waits for it after a failure either.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
import math
import threading
import weakref
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torchkeel.roles._errors import OverrideError, log, printable

T = TypeVar("T")
Progress = Callable[[str, str], object]

DEFAULT_TIMEOUT = 3600.0
_GRACE = 2.0  # for cancelled coroutines to clean up
_USE_ASYNC = "use `await apply_async(...)`"

# A coroutine can be awaited only once, yet the app that holds it may be applied again, also at the
# same time. Each future gives a list of the coroutine's result, or an empty one.
_awaited: "weakref.WeakKeyDictionary[Any, concurrent.futures.Future[list[Any]]]" = (
    weakref.WeakKeyDictionary()
)


@dataclass(frozen=True, slots=True)
class Work:
    """A lazy value, the places that want it, and what to do with its result."""

    value: Any
    label: str
    error: Callable[[str], OverrideError]
    accept: Callable[[Any], None]
    paths: frozenset[tuple[str | int, ...]] = frozenset()


# The lazy value that this thread or task is computing.
computing: contextvars.ContextVar[Work | None] = contextvars.ContextVar("computing", default=None)


class Deferred:
    """A function given to `defer`. Its first result serves every `apply`; a failure does not."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self._turn: dict[None, concurrent.futures.Future[list[Any]]] = {}

    def remember(self, result: Any) -> None:
        """Take the result of the same function in another role."""
        known: concurrent.futures.Future[list[Any]] = concurrent.futures.Future()
        known.set_result([result])
        self._turn.setdefault(None, known)

    async def result(self, evaluate: Callable[[Any], Awaitable[Any]]) -> Any:
        while True:
            mine: concurrent.futures.Future[list[Any]] = concurrent.futures.Future()
            mine.set_running_or_notify_cancel()  # so that no other waiter can cancel it
            shared = self._turn.setdefault(None, mine)
            if shared is mine:
                try:
                    mine.set_result([await evaluate(self.function)])
                except BaseException:
                    del self._turn[None]
                    mine.set_result([])
                    raise
            if results := await asyncio.wrap_future(shared):
                return results[0]


def is_lazy(value: object) -> bool:
    future = isinstance(value, concurrent.futures.Future | Deferred)
    return future or callable(value) or inspect.isawaitable(value)


def identity(value: Any) -> Hashable:
    """Each `builder.build` is a new object, yet the same lazy value."""
    if isinstance(value, Deferred):
        return Deferred, identity(value.function)
    return (id(value.__self__), value.__func__) if inspect.ismethod(value) else id(value)


def discard(value: object) -> None:
    """Drop a lazy value unused, without Python's "never awaited" warning."""
    if inspect.iscoroutine(value) and inspect.getcoroutinestate(value) == inspect.CORO_CREATED:
        value.close()


def seconds(timeout: float | None) -> float:
    if timeout is None:
        return DEFAULT_TIMEOUT
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
        raise OverrideError(f"timeout: expected seconds, 0 or more, found {timeout!r}")
    return timeout


def in_thread(function: Callable[[], T]) -> "concurrent.futures.Future[T]":
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function())
        except StopIteration as error:  # asyncio cannot carry it
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    run = contextvars.copy_context().run
    try:
        threading.Thread(target=run, args=(call,), name="torchkeel-roles", daemon=True).start()
    except RuntimeError:  # a limit on threads: the values then take turns
        run(call)
    return future


async def _once(coroutine: Any) -> Any:
    mine: concurrent.futures.Future[list[Any]] = concurrent.futures.Future()
    mine.set_running_or_notify_cancel()  # so that no other waiter can cancel it
    shared = _awaited.setdefault(coroutine, mine)
    if shared is mine:
        results = []
        try:
            if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
                results.append(await coroutine)
        finally:
            mine.set_result(results)
    if not (results := await asyncio.wrap_future(shared)):
        raise Explained("this coroutine is used up; pass its function instead")
    return results[0]


class Resolution:
    def __init__(self, work: Mapping[Any, Work], timeout: float, progress: Progress | None) -> None:
        if progress is not None and not callable(progress):
            raise OverrideError(f"progress: expected a function, found {progress!r:.100}")
        self._pending: dict[Hashable, Work] = dict(work)
        self._timeout = timeout
        self._progress = progress
        self._blocked: asyncio.AbstractEventLoop | None = None
        self._driven: set[asyncio.AbstractEventLoop] = set()

    def run(self) -> None:
        """Block until every value is accepted, from any thread."""
        if not self._pending:
            return
        with contextlib.suppress(RuntimeError):
            self._blocked = asyncio.get_running_loop()
        for work in self._pending.values():
            if self._would_deadlock(work.value):
                raise work.error(f"is a task of the loop that `apply` would block; {_USE_ASYNC}")
        outcome: concurrent.futures.Future[None] = concurrent.futures.Future()
        interrupted: concurrent.futures.Future[None] = concurrent.futures.Future()

        async def main() -> None:
            task = asyncio.ensure_future(self.run_async())
            asyncio.wrap_future(interrupted).add_done_callback(lambda _: task.cancel())
            # The caller hears now: `asyncio.run` goes on to wait for its executor's threads.
            try:
                await task
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

        caller = threading.current_thread()

        def turn_loop() -> None:
            if self._blocked and threading.current_thread() is caller:
                outcome.set_exception(OverrideError(f"cannot start a thread; {_USE_ASYNC}"))
            else:
                asyncio.run(main())

        in_thread(turn_loop)
        try:
            # The loop keeps the time, unless a coroutine blocks it.
            patience = min(self._timeout + 0.2, threading.TIMEOUT_MAX)
            if not concurrent.futures.wait([outcome], patience).done and (
                late := list(self._pending.values())
            ):
                raise self._timed_out(late)
            outcome.result()
        finally:
            if not outcome.done():
                interrupted.set_result(None)
                concurrent.futures.wait([outcome], _GRACE / 4)

    async def run_async(self) -> None:
        tasks = [asyncio.ensure_future(self._one(key)) for key in list(self._pending)]
        if not tasks:
            return
        try:
            limit = None if math.isinf(self._timeout) else self._timeout
            done, late = await asyncio.wait(tasks, timeout=limit, return_when="FIRST_EXCEPTION")
            for task in tasks:
                if task in done:
                    task.result()
            if late:
                raise self._timed_out(list(self._pending.values()))
        finally:
            for task in tasks:
                task.cancel()
                task.add_done_callback(lambda t: t.cancelled() or t.exception())
            await asyncio.wait(tasks, timeout=_GRACE)

    def _timed_out(self, late: list[Work]) -> OverrideError:
        first, *others = late
        also = f", nor did {', '.join(work.label for work in others)}" if others else ""
        remedy = f", or {_USE_ASYNC} if it needs the running loop" if self._blocked else ""
        return first.error(
            f"timed out: gave no value in {self._timeout:g} s{also}; raise the timeout{remedy}"
        )

    async def _one(self, key: Hashable) -> None:
        work, state = self._pending[key], "failed"
        self._report(work, "started")
        computing.set(work)
        try:
            try:
                value = await self._evaluate(work.value)
            except asyncio.CancelledError:
                if (task := asyncio.current_task()) and task.cancelling():
                    state = "cancelled"
                    raise
                raise work.error("was cancelled before it gave a value") from None
            except Explained as error:
                raise work.error(str(error)) from error.__cause__
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                foreign = self._blocked and "different" in str(error) and "loop" in str(error)
                remedy = f"; {_USE_ASYNC}" if foreign else ""
                raise work.error(f"failed with {type(error).__name__}: {error}{remedy}") from error
            work.accept(value)
            state = "done"
            del self._pending[key]
        finally:
            self._report(work, state)

    def _report(self, work: Work, state: str) -> None:
        log.info("%s: %s", printable(work.label), state)
        if self._progress is not None:
            self._progress(work.label, state)

    def _would_deadlock(self, value: object) -> bool:
        return asyncio.isfuture(value) and not value.done() and value.get_loop() is self._blocked

    async def _evaluate(self, value: Any) -> Any:
        if isinstance(value, Deferred):
            return await value.result(self._evaluate)
        if callable(value) and not inspect.isawaitable(value):
            if inspect.iscoroutinefunction(value):
                value = value()
            else:
                value = await asyncio.wrap_future(in_thread(value))
        while True:  # `lambda: build(tag)` may return something to wait for
            if isinstance(value, concurrent.futures.Future):
                value = await asyncio.wrap_future(value)
            elif asyncio.isfuture(value):
                value = await self._task(value)
            elif inspect.iscoroutine(value):
                value = await _once(value)
            elif inspect.isawaitable(value):
                value = await value
            else:
                return value

    async def _task(self, task: "asyncio.Future[Any]") -> Any:
        home = task.get_loop()
        if task.done():
            return task.result()
        if home is asyncio.get_running_loop():
            try:
                await asyncio.wait([task])
            finally:
                if task.cancel():
                    await asyncio.wait([task], timeout=_GRACE)
            return task.result()
        if self._would_deadlock(task):
            raise Explained(f"is a task of the loop that `apply` would block; {_USE_ASYNC}")
        if home.is_closed():
            raise Explained(f"is a task of a closed loop; inside that loop, {_USE_ASYNC}")
        if not home.is_running() and home not in self._driven:
            # Nobody turns this loop, so turn it for all of its tasks that we wait for.
            self._driven.add(home)
            values = [work.value for work in self._pending.values()]
            tasks = {task, *(v for v in values if asyncio.isfuture(v) and v.get_loop() is home)}
            try:
                turn = functools.partial(home.run_until_complete, asyncio.wait(tasks))
                await asyncio.wrap_future(in_thread(turn))
            except asyncio.CancelledError:
                home.call_soon_threadsafe(task.cancel)
                raise
            return task.result()
        finished: concurrent.futures.Future[None] = concurrent.futures.Future()
        finished.set_running_or_notify_cancel()
        home.call_soon_threadsafe(task.add_done_callback, lambda _: finished.set_result(None))
        try:
            await asyncio.wrap_future(finished)
        except asyncio.CancelledError:
            with contextlib.suppress(RuntimeError):  # its loop has closed since
                home.call_soon_threadsafe(task.cancel)
            raise
        return task.result()


class Explained(Exception):
    """A failure whose message needs no exception's name before it."""
