"""The future of a call: torch's, but awaitable, interruptible and true to error types."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import queue
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import torch

from torchkeel.rpc import _upstream
from torchkeel.rpc._core.clock import FOREVER, log
from torchkeel.rpc._core.failure import Failure
from torchkeel.rpc._errors import RpcError
from torchkeel.rpc._interrupts import from_signal_handler

T = TypeVar("T")
S = TypeVar("S")

_Callback = tuple[contextvars.Context, Callable[[Any], Any], "Future[Any] | None", bool]
"""Its context, the function, the future for its result, and its grad mode."""


class Future(torch.futures.Future[T]):
    """Callbacks run in order, each with the context and grad mode in which it was added."""

    failure: Failure | None = None
    _value: Any = None
    _done = False
    _callbacks: list[_Callback] | None = None
    _waiters: tuple[queue.SimpleQueue[Any], ...] = ()
    _failure_waiters: tuple[queue.SimpleQueue[Any], ...] = ()

    def __init__(self) -> None:
        _upstream.init_future(self)
        self._lock = threading.Lock()

    def done(self) -> bool:
        return self._done

    def wait(self) -> T:
        if not self._done:
            self.join(FOREVER)
        if self.failure is not None:
            raise self.failure.error()
        return self._value  # type: ignore[no-any-return]

    def value(self) -> T:
        if not self._done:
            raise RpcError("the future is not done yet; call wait() instead of value()")
        return self.wait()

    def join(self, timeout: float) -> bool:
        """Wait without raising. Returns whether it is done."""
        waiter: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with self._lock:
            if self._done:
                return True
            self._waiters += (waiter,)
        try:
            waiter.get(timeout=min(max(timeout, 0), FOREVER))
        except queue.Empty:
            with self._lock:
                self._waiters = tuple(other for other in self._waiters if other is not waiter)
        return self._done

    def then(self, callback: Callable[[Any], S]) -> Future[S]:
        child: Future[S] = Future()
        self._add(callback, child)
        return child

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._add(callback, None)

    def set_result(self, result: T) -> None:
        self._set(result, None)

    def set_exception(self, result: Any) -> None:
        if not isinstance(result, Exception):
            raise TypeError(f"set_exception: expected an Exception, found {result!r}")
        self._set(None, Failure(result))

    def __await__(self) -> Generator[Any, None, T]:
        if not self._done:
            loop, finished = asyncio.get_running_loop(), asyncio.Event()

            def wake(_: object) -> None:
                with contextlib.suppress(RuntimeError):  # The loop may have closed.
                    loop.call_soon_threadsafe(finished.set)

            self._add(wake, None)
            yield from finished.wait().__await__()
        return self.wait()

    def settle(self, value: Any, failure: Failure | None = None) -> bool:
        """Complete it and run the callbacks, unless it is done already."""
        callbacks = self.mark(value, failure)
        if callbacks:
            run_callbacks(self, callbacks)
        return callbacks is not None

    def _set(self, value: Any, failure: Failure | None) -> None:
        if not self.settle(value, failure):
            raise RpcError("Future can only be marked completed once")

    def mark(self, value: Any, failure: Failure | None) -> list[_Callback] | None:
        """Complete it. Returns the callbacks that are to be run, or None if it was done."""
        with self._lock:
            if self._done:
                return None
            self._value, self.failure, self._done = value, failure, True
        callbacks = self._callbacks
        if callbacks:
            self._callbacks = None
        for waiter in self._waiters if failure is None else self._waiters + self._failure_waiters:
            waiter.put(failure)
        _upstream.complete_future(self, value, None if failure is None else failure.throw)
        return callbacks or []

    def _add(self, callback: Callable[[Any], Any], child: Future[Any] | None) -> None:
        if not callable(callback):
            raise TypeError(f"incompatible function arguments: {callback!r} is not callable")
        entry = (contextvars.copy_context(), callback, child, torch.is_grad_enabled())
        with self._lock:
            if not self._done:
                if self._callbacks is None:
                    self._callbacks = []
                self._callbacks.append(entry)
                return
        run_callbacks(self, [entry])


def run_callbacks(first: Future[Any], callbacks: list[_Callback]) -> None:
    # A loop, since a chain of `then` may be longer than the stack allows.
    work = [(first, entry) for entry in reversed(callbacks)]
    while work:
        future, (context, callback, child, grad) = work.pop()
        value = failure = None
        try:
            if grad is torch.is_grad_enabled():
                value = context.run(callback, future)
            else:
                with torch.set_grad_enabled(grad):
                    value = context.run(callback, future)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if from_signal_handler(error):
                raise
            if child is None:
                log.exception("a future's callback failed")
            else:
                failure = _callback_failure(error, future.failure)
        if child is not None:
            work.extend((child, entry) for entry in reversed(child.mark(value, failure) or ()))


def fail_callbacks(callbacks: list[_Callback], failure: Failure) -> None:
    """Fail the futures that `then` made, at any depth, and run nothing."""
    while callbacks:
        if (child := callbacks.pop()[2]) is not None:
            callbacks += child.mark(None, failure) or ()


collecting = threading.local()
"""torch's private `_wait_all` gathers this thread's asynchronous calls in its `future_list`."""


def collected(future: Future[T]) -> Future[T]:
    if (futures := collecting.__dict__.get("future_list")) is not None:
        futures.append(future)
    return future


def _callback_failure(error: BaseException, parent: Failure | None) -> Failure:
    """A call's error keeps its type. The callback's own becomes a RuntimeError, as in torch."""
    failure = Failure.caught(error, "in a future's callback")
    if parent is not None and parent.is_like(error):
        return parent
    if not isinstance(error, RuntimeError) and not Failure.came_from_afar(error):
        failure = Failure(RpcError(f"a callback raised {error!r}"), failure.origin)
    failure.warn_if_unseen("a future's callback")
    return failure


def wait_all(futures: list[Any]) -> list[Any]:
    """As `torch.futures.wait_all`, but a failed call of ours ends the wait at once."""
    futures = list(futures)
    news: queue.SimpleQueue[Any] = queue.SimpleQueue()
    ours = [future for future in futures if type(future) is Future]
    for future in ours:
        with future._lock:
            future._failure_waiters += (news,)
        if future.failure is not None:
            raise future.failure.error()
    # The last is likely to finish last, so this thread is woken about once.
    for future in reversed(ours):
        with future._lock:
            if future._done:
                continue
            future._waiters += (news,)
        _await_news(news)
    if len(ours) < len(futures):
        theirs: Any = torch.futures.collect_all([f for f in futures if type(f) is not Future])
        theirs.add_done_callback(news.put)
        _await_news(news)
        theirs.wait()
    return [future.wait() for future in futures]


def _await_news(news: queue.SimpleQueue[Any]) -> None:
    if isinstance(failure := news.get(), Failure):
        raise failure.error()
