"""Opt-in patches, after which values follow work without a `bind` at each call."""

import asyncio
import concurrent.futures
import multiprocessing.pool
import queue
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from torchkeel.debuginfo import _torch
from torchkeel.debuginfo._core import inheritance, scope_stack, torch_tls
from torchkeel.debuginfo._errors import warn_once
from torchkeel.debuginfo._handle import Handle, Patches, SharedPatches
from torchkeel.debuginfo._propagation import loader
from torchkeel.debuginfo._propagation.bind import Bound
from torchkeel.debuginfo._propagation.transfer import Adopted

Original = Callable[..., Any]
_COMMON = "_torchkeel_common_values"


def _bind_argument(original: Original, self: object, /, *args: Any, **kwargs: Any) -> Any:
    """Bind the function that a method takes first, by position or by name."""
    frame = scope_stack.top()
    if args:
        args = (Bound(args[0], frame), *args[1:])
    else:
        for name in kwargs.keys() & {"fn", "func", "callback"}:
            kwargs[name] = Bound(kwargs[name], frame)
    return original(self, *args, **kwargs)


def _without_values(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """A pool's workers outlive the request that happens to start them."""
    with Adopted(None):
        return original(*args, **kwargs)


def _submit(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    return _bind_argument(lambda *a, **k: _without_values(original, *a, **k), *args, **kwargs)


def _submit_to_pool(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    frame = scope_stack.top()
    for name in ("callback", "error_callback"):
        if kwargs.get(name) is not None:
            kwargs[name] = Bound(kwargs[name], frame)
    return _bind_argument(original, *args, **kwargs)


def _start_thread(original: Original, thread: threading.Thread) -> Any:
    # A plain timer runs one function for its starter. Any other thread may go on to serve others,
    # and so may a timer that repeats, or that another timer has set.
    runs_once = type(thread).run is threading.Timer.run
    if runs_once and isinstance(threading.current_thread(), threading.Timer):
        return original(thread)
    frame = scope_stack.top() if runs_once else inheritance.inherit()
    if frame is not None and frame.values and thread.ident is None:
        run = Bound(thread.run, frame)

        def run_once() -> None:
            del thread.run  # Or the thread would refer to itself.
            run()

        thread.run = run_once  # type: ignore[method-assign]
    return original(thread)


def _put(original: Original, jobs: object, /, *args: Any, **kwargs: Any) -> Any:
    """Keep on the queue the values that all who ever put to it had in common."""
    values = (scope_stack.top() or scope_stack.NOTHING).values
    common = vars(jobs).setdefault(_COMMON, dict(values))
    for name, value in common.copy().items():
        if name not in values or values[name] is not value:
            common.pop(name, None)
    return original(jobs, *args, **kwargs)


def _get(original: Original, jobs: object, /, *args: Any, **kwargs: Any) -> Any:
    """A thread that takes others' work is a shared worker, even while its starter is running."""
    job = original(jobs, *args, **kwargs)
    *_, root = (scope_stack.top() or scope_stack.NOTHING).ancestry()
    if isinstance(root, inheritance.Inherited):
        root.keep_only(vars(jobs).get(_COMMON, {}))
    return job


def _run_handle(original: Original, handle: Any) -> None:
    """Every step of every task runs through here, so here torch's TLS follows the task."""
    before = torch_tls.saved()
    torch_tls.show(scope_stack.in_context(handle._context))
    try:
        original(handle)
    finally:
        torch_tls.end_step(before)


def _create_task(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """An eager task takes its first step inside this call."""
    saved = torch_tls.saved()
    try:
        return original(*args, **kwargs)
    finally:
        torch_tls.restore(saved)


def _set_loops_refresh(on: bool) -> None:
    torch_tls.refreshed_loops = (asyncio.BaseEventLoop,) if on else ()
    if asyncio._get_running_loop() is not None:
        torch_tls.restore(None)  # This step began under the other rule.


def _apply(patches: Patches) -> None:
    patches.wrap(threading.Thread, "start", _start_thread)
    patches.wrap(queue.Queue, "put", _put)
    patches.wrap(queue.Queue, "get", _get)
    patches.wrap(concurrent.futures.ThreadPoolExecutor, "submit", _submit)
    patches.wrap(concurrent.futures.ProcessPoolExecutor, "submit", _submit)
    patches.wrap(concurrent.futures.Future, "add_done_callback", _bind_argument)
    patches.wrap(multiprocessing.pool.Pool, "__init__", _without_values)
    for name in ("apply_async", "map_async", "starmap_async"):
        patches.wrap(multiprocessing.pool.Pool, name, _submit_to_pool)
    for name in ("map", "starmap", "imap", "imap_unordered"):
        patches.wrap(multiprocessing.pool.Pool, name, _bind_argument)

    patches.wrap(asyncio.Handle, "_run", _run_handle)
    patches.wrap(asyncio.BaseEventLoop, "create_task", _create_task)
    _set_loops_refresh(True)
    patches.callback(_set_loops_refresh, False)

    patches.wrap(DataLoader, "__iter__", loader.iterate_if_possible)
    for site in (*_torch.FUTURE_CALLBACKS, *_torch.CHECKPOINTS):
        if site is None:
            warn_once(
                "install",
                "install: this torch hides its futures or checkpoints; bind() their functions, "
                "and see `torchkeel-debuginfo doctor`",
            )
        else:
            patches.wrap(*site, _bind_argument)


_installed = SharedPatches(_apply)


def install() -> Handle:
    """Pass values on to threads, pools, callbacks and loaders, until the handle is closed.

    It patches threads, thread and process pools, callbacks of `concurrent.futures` and torch
    futures, asyncio's event loop, activation checkpointing and `DataLoader`. A new thread sees each
    value until that value's scope ends; `bind` its target to keep the values for longer. You may
    call `install` several times. The patches are removed when the last handle is closed.

    Examples:
        >>> from concurrent.futures import ThreadPoolExecutor
        >>> with debuginfo.install(), ThreadPoolExecutor(1) as pool, debuginfo.scope(request="r1"):
        ...     pool.submit(debuginfo.current).result()
        {'request': 'r1'}
    """
    return _installed.acquire()
