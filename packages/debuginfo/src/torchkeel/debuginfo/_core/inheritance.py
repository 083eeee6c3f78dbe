"""What a new thread or forked process sees of the scopes in which it was started.

Nothing tells a helper of one request from a worker that goes on to serve the next. So it sees each
value only until the scope that gave it ends. That scope's frame gets a flag in shared memory, which
threads, forked processes and C++ can all read. The workers of a known pool inherit nothing.
"""

import asyncio
import mmap
import os
import sys
import threading
from collections.abc import Mapping
from types import FrameType
from typing import NamedTuple

from torchkeel.debuginfo._core import scope_stack
from torchkeel.debuginfo._core.frame import NOBODY, Frame
from torchkeel.debuginfo._core.values import encode
from torchkeel.debuginfo._torch import never_compiled

_ABSENT = object()


class EndFlag:
    """A byte that is set when a scope ends."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.byte = memoryview(mmap.mmap(-1, 1))

    def __call__(self, _task: object = None) -> None:
        if self.pid == os.getpid():  # After `os.fork`, the child leaves its copy of the scope.
            self.byte[0] = 1


class _Group(NamedTuple):
    """Values that end together. The C++ header reads the first two fields."""

    encoded: bytes
    flags: tuple[memoryview, ...]
    """The values count while none is set. The last one belongs to the new thread or process."""
    values: dict[str, object]

    def holds(self) -> bool:
        return not any(flag[0] for flag in self.flags)


class Inherited(Frame):
    """The root of the stack of a new thread or process."""

    __slots__ = ("groups",)
    expires = True
    groups: list[_Group]

    @property
    def own(self) -> dict[str, object]:
        return {n: v for group in self.groups if group.holds() for n, v in group.values.items()}

    def keep_only(self, allowed: Mapping[str, object]) -> None:
        for group in self.groups:
            if any(allowed.get(name, _ABSENT) is not value for name, value in group.values.items()):
                group.flags[-1][0] = 1


@never_compiled
def inherit() -> Inherited | None:
    """The present values, each for as long as its scope stays open. None if there are none."""
    top = scope_stack.top()
    if top is None or not (values := top.values):
        return None
    given: list[tuple[tuple[memoryview, ...], dict[str, object]]] = []
    holder = None  # A bound function outlives its scopes, so its call stands in for them.
    for frame in top.ancestry():
        if isinstance(frame, Inherited):
            given += [(group.flags, group.values) for group in frame.groups if group.holds()]
            continue
        if frame.runner != NOBODY:
            holder = frame
        if frame.own:
            given.append(((_flag_of(holder).byte,), frame.own))
    groups, seen = [], set[str]()
    for flags, own in given:
        visible = {name: value for name, value in own.items() if name not in seen}
        seen.update(own)
        groups.append(_Group(encode(visible), (*flags, memoryview(bytearray(1))), visible))

    root = scope_stack.detached({}, top.quoted_secrets(values), Inherited)
    root.groups = groups[::-1]
    root.link, root.merged, root.entry._plain = (b"", root.groups), None, False
    return root


def _flag_of(frame: Frame | None) -> EndFlag:
    new = EndFlag()
    if frame is None:
        # A task outlives its scopes too. With no task, nothing says how long the values hold.
        if asyncio._get_running_loop() is not None and (task := asyncio.current_task()):
            task.add_done_callback(new)
        else:
            new()
        return new
    # Nothing is called between the test and the store, so no other thread runs there.
    flag = frame.on_exit
    if flag is None or flag.pid != new.pid:
        flag = frame.on_exit = new
    if frame.runner == NOBODY:  # Its own thread has left it meanwhile.
        flag()
    return flag  # type: ignore[no-any-return]


_forking: dict[int, Inherited | None] = {}


def _module(frame: FrameType | None) -> str:
    return "" if frame is None else str(frame.f_globals.get("__name__"))


def _before_fork() -> None:
    caller = sys._getframe().f_back
    package, _, module = _module(caller).rpartition(".")
    # The child of a bare `os.fork` is still inside its `with` blocks, and leaves them by itself.
    if module != "popen_fork":  # Of multiprocessing, or of a fork of it such as billiard.
        return
    starting = [f"{package}.{name}" for name in ("popen_fork", "context", "process")]
    while caller is not None and _module(caller) in starting:
        caller = caller.f_back
    pools = ("concurrent.futures.process", f"{package}.pool", f"{package}.managers")
    _forking[threading.get_ident()] = None  # This stands, should `inherit` fail.
    if _module(caller) not in pools:
        _forking[threading.get_ident()] = inherit()


def _in_child() -> None:
    if threading.get_ident() in _forking:
        scope_stack.replace_all(_forking[threading.get_ident()])
    _forking.clear()


def watch_forks() -> None:
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _forking.pop(threading.get_ident(), None),
        after_in_child=_in_child,
    )
