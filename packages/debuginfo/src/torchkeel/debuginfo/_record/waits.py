"""Tell from a stack whether a thread waits for other ranks, and for which."""

import dis
import functools
import itertools
import re
import threading
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchkeel.debuginfo import _c10d, _layout, _stacks

_COLLECTIVE = re.compile(
    r"_?(all_|reduce|gather|scatter|broadcast|barrier|monitored_barrier)(?!.*object)"
)
_SAME_SIZE_ON_ALL = frozenset({"all_reduce", "broadcast", "reduce"})
_SET_UP = re.compile(r"(init|new|_new|split)_.*group|_store_based_barrier")
_DEVICE_WAITS = frozenset({"item", "cpu", "to", "tolist", "synchronize", "_cuda_synchronize"})
_CALLEES = _DEVICE_WAITS | _c10d.COMMUNICATING_CALLS | {"run_backward", "wait", "wait_tensor"}
_CALLEES |= {"sleep", "get", "multi_get", "waitpid", "system"}
_POLLS = frozenset({"is_completed"})
_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader")
_DEBUGGERS = ("bdb", "pdb", "ipdb", "pudb", "code", "IPython", "debugpy", "pydevd", "_pydevd")
_PROMPTS = frozenset({"interaction", "interact", "do_wait_suspend", "wait_for_client"})
_DTYPES = {
    torch.float32: "Float",
    torch.float64: "Double",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.int64: "Long",
    torch.int32: "Int",
    torch.uint8: "Byte",
    torch.bool: "Bool",
}
"""As the flight recorder spells them."""
_JOINS = ("subprocess", "multiprocessing.", "concurrent.futures")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MOST_FRAMES = 40


class Place(NamedTuple):
    """Where one function of a stack stands."""

    frame: FrameType
    offset: int
    line: int

    @property
    def module(self) -> str:
        return str(self.frame.f_globals.get("__name__"))

    @property
    def function(self) -> str:
        return self.frame.f_code.co_name

    def __str__(self) -> str:
        return _stacks.frame_text(self.frame.f_code.co_filename, self.line, self.function)


def stack_of(frame: FrameType | None) -> list[Place]:
    """Outermost first."""
    places = []
    while frame is not None:
        places.append(Place(frame, frame.f_lasti, frame.f_lineno or 0))
        frame = frame.f_back
    return places[::-1]


def spell(stack: Sequence[Place], most: int = _MOST_FRAMES) -> list[str]:
    return _stacks.shortened([str(place) for place in stack], most)


def wait_of(stack: Sequence[Place]) -> dict[str, Any] | None:
    """The kind is one of these:

    collective  in a collective of a known group
    peer        in a send or a receive
    unknown     waiting for some rank, as in `work.wait()`
    possible    in a call that either waits for ranks or works, such as a backward pass
    """
    if not stack:
        return None
    place = stack[-1]
    if place.module == "torch._ops" and len(stack) > 1:
        place = stack[-2]
    module, function = place.module, place.function
    if module == "torch.distributed.distributed_c10d":
        if function in ("send", "recv"):
            return _wait("peer", function, place.frame)
        if _COLLECTIVE.match(function):
            return _wait("collective", function, place.frame)
        for caller in stack:  # Newer releases of torch connect in a function for each backend.
            if caller.function == _c10d.NEW_GROUP_HELPER:
                return _connecting(caller.frame)
        if _SET_UP.match(function):
            return _wait("unknown", "set-up of a process group")
    if module == "torch.distributed.rendezvous":
        return _wait("unknown", "set-up of a process group")
    receiver, callee = _call_at(place.frame.f_code, place.offset)
    if callee == "run_backward":
        return _wait("possible", "backward")
    if callee in _DEVICE_WAITS or (callee == "wait" and module == "torch.futures"):
        return _wait("possible", f"{callee}()")
    if callee in _c10d.COMMUNICATING_CALLS:
        return _wait("unknown", callee.lstrip("_"))
    if callee in ("wait", "wait_tensor") and place.frame is stack[-1].frame and receiver != "os":
        # Python's own `wait` methods have frames of their own, so this one is torch's, in C++.
        in_pipeline = module.startswith("torch.distributed.pipelining")
        return _wait("peer", "send or recv") if in_pipeline else _wait("unknown", "wait()")
    return _wait("unknown", "wait()") if callee == "wait_tensor" else None


def doing(stack: Sequence[Place]) -> str | None:
    """What a thread is in that is no wait for a rank, if its stack shows it.

    That is `debugger`, `loader`, `exit`, `child`, `store`, `sleep`, or `poll` for its own work.
    """
    found = None
    for place in stack:
        function = place.function
        if function in _PROMPTS and place.module.startswith(_DEBUGGERS):
            return "debugger"
        if function == "_try_get_data" and place.module.startswith(_LOADERS):
            found = "loader"
        elif function == "destroy_process_group" and place.module.startswith("torch."):
            found = "exit" if place.frame.f_locals.get("group") is None else found
    if found is not None or not stack:
        return found
    modules = (place.module for place in reversed(stack))
    if next((m for m in modules if m not in ("threading", "selectors")), "").startswith(_JOINS):
        return "child"
    code = stack[-1].frame.f_code
    receiver, callee = _call_at(code, stack[-1].offset)
    if receiver == "os" and callee in ("wait", "waitpid", "system"):
        return "child"
    if callee in ("get", "multi_get"):  # Python's queues have frames of their own.
        return "store"
    if not _POLLS.isdisjoint(code.co_names):
        return "poll"
    return "sleep" if callee == "sleep" else None


def waits_for_a_thread(stack: Sequence[Place]) -> bool:
    """Whether what matters is happening on another thread, as a GPU's backward pass does."""
    return bool(stack) and (
        stack[-1].module == threading.__name__
        or _call_at(stack[-1].frame.f_code, stack[-1].offset)[1] == "run_backward"
    )


def _connecting(call: FrameType) -> dict[str, Any]:
    wait = _wait("unknown", "set-up of a process group")
    arguments = call.f_locals
    if members := arguments.get("global_ranks_in_group"):
        wait.update(group=str(arguments.get("group_name")), members=_layout.spell_ranks(members))
    return wait


def joining_as(stack: Sequence[Place]) -> tuple[int, int] | None:
    """The rank and world size that were passed to `init_process_group`, while that runs."""
    for place in stack:
        if place.function == "init_process_group" and place.module.startswith("torch."):
            rank, size = (place.frame.f_locals.get(name) for name in ("rank", "world_size"))
            if type(rank) is int and type(size) is int and 0 <= rank < size <= _layout.MOST_RANKS:
                return rank, size
    return None


def _wait(kind: str, operation: str, call: FrameType | None = None) -> dict[str, Any]:
    wait: dict[str, Any] = {"kind": kind, "operation": operation, "group": None, "peer": None}
    if call is None:
        return wait
    arguments = dict(call.f_locals)
    tensor: Any = arguments.get("tensor")
    try:
        group: Any = arguments.get("group") or dist.group.WORLD
        wait["group"] = group.group_name
        if operation in _SAME_SIZE_ON_ALL and type(tensor) in _PLAIN:
            wait.update(
                size=tensor.nbytes, elements=tensor.numel(), dtype=_DTYPES.get(tensor.dtype)
            )
        if kind == "peer":
            side = "dst" if operation == "send" else "src"
            peer, in_group = arguments.get(side), arguments.get(f"group_{side}")
            if peer is None and in_group is not None:
                peer = dist.get_global_rank(group, in_group)
            wait["peer"] = None if peer is None else int(peer)
    except (AttributeError, RuntimeError, TypeError, ValueError):  # The group is destroyed.
        pass
    if kind == "collective" and wait["group"] is None:
        wait["kind"] = "unknown"
    return wait


def _call_at(code: CodeType, offset: int) -> tuple[str, str]:
    """For a call `a.b.c()` that may block: `b` and `c`."""
    # Most beats find a busy job on a new line, and disassembling its function takes milliseconds.
    return ("", "") if _CALLEES.isdisjoint(code.co_names) else _read_call(code, offset)


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.lru_cache(maxsize=1024)
def _read_call(code: CodeType, offset: int) -> tuple[str, str]:
    """From bytecode: there may be no source."""
    before = [i for i in _instructions(code) if i.offset <= offset][-64:]
    if not before or not before[-1].opname.startswith(("CALL", "PRECALL")):
        return "", ""
    call = before[-1].positions
    for receiver, instruction in reversed(list(itertools.pairwise(before))):
        at = instruction.positions
        if instruction.opname not in ("LOAD_METHOD", "LOAD_ATTR", "LOAD_SUPER_ATTR"):
            continue
        # `a.b` and `a.b(c.d)` begin in the same column; `c.d` does not.
        if at and call and (at.lineno, at.col_offset) == (call.lineno, call.col_offset):
            return str(receiver.argval), str(instruction.argval)
    return "", ""


def will_raise_on(frame: FrameType) -> bool:
    """Whether the handler that a frame stands in ends by raising, as a `finally` does."""
    ahead = (i.opname for i in _instructions(frame.f_code) if i.offset > frame.f_lasti)
    ends = ("POP_EXCEPT", "RERAISE", "RAISE_VARARGS")
    return next((name for name in ahead if name in ends), ends[0]) != ends[0]
