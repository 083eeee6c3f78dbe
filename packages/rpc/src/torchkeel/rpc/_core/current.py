"""Which agent the module's functions address.

A process has one worker, except with an in-process backend, where the context decides.
"""

from __future__ import annotations

import os
import threading
from contextvars import ContextVar

from torchkeel.rpc._core.agent import Agent
from torchkeel.rpc._errors import InitError, RpcError

bound: ContextVar[Agent | None] = ContextVar("torchkeel.rpc.agent", default=None)
served: ContextVar[bool] = ContextVar("torchkeel.rpc.served", default=False)
"""Whether this runs on behalf of another worker."""
default: Agent | None = None
"""The agent of threads that are bound to none."""
running: list[Agent] = []
_lock = threading.Lock()

ALREADY = "RPC is already initialized in this process; call shutdown() first"


def find() -> Agent | None:
    found = bound.get()
    if found is not None:
        # What still runs for a closed agent must not act as a later one.
        return None if found.endpoint.closed else found
    return default or (running[0] if len(running) == 1 else None)


def agent() -> Agent:
    found = bound.get() or default or find()
    if found is not None and not found.endpoint.closed:
        return found
    if running and bound.get() is None:
        raise RpcError(
            "this thread belongs to none of the process's workers; "
            "start it with target=contextvars.copy_context().run"
        )
    raise RpcError(
        "RPC has not been initialized, or was shut down. Current RPC agent is not set! "
        "Did you initialize the RPC framework in this process? Call init_rpc first."
    )


def register(new: Agent) -> None:
    """Make it the agent of all that it serves, and of the process unless it is one of several."""
    global default
    new.endpoint.context.run(bound.set, new)
    new.endpoint.context.run(served.set, True)
    with _lock:
        if not new.endpoint.backend.in_process:
            if default is not None:
                raise InitError(ALREADY)
            default = new
        running.append(new)
    new.on_stop.append(lambda: _forget(new))


def _forget(closed: Agent) -> None:
    global default
    if closed in running:
        running.remove(closed)
    if default is closed:
        default = None


def _forget_in_child() -> None:
    global default
    for inherited in running:
        inherited.endpoint.closed = True
    running.clear()
    default = None
    bound.set(None)


os.register_at_fork(after_in_child=_forget_in_child)
