"""Scopes as ranges in profiler traces.

The values go into a range's name, since `record_function`'s arguments never reach a trace. A range
that ends under a later session than it began in writes to freed memory, and a scope around an
epoch would. So all ranges are ended when their session stops.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from torch.autograd import profiler

from torchkeel.debuginfo import _torch
from torchkeel.debuginfo._core import observers, scope_stack
from torchkeel.debuginfo._core.frame import Frame
from torchkeel.debuginfo._handle import Handle, Patches, SharedPatches
from torchkeel.debuginfo._text import pairs

# The trace's writer does not escape these in a name, and would write broken JSON.
_JSON_SAFE = str.maketrans({'"': "'", "\\": "/"})


class _Ranges:
    def __init__(self) -> None:
        self._open: dict[Frame, profiler.record_function] = {}

    def entered(self, frame: Frame) -> None:
        if _torch.profiler_enabled() and frame.values and frame not in self._open:
            name = pairs(frame.shown()).translate(_JSON_SAFE)
            self._open[frame] = profiler.record_function(name).__enter__()

    def left(self, frame: Frame) -> None:
        if (opened := self._open.pop(frame, None)) is not None:
            opened.__exit__(None, None, None)

    def unwound(self, frame: Frame, note: str) -> None:
        pass

    def secrets_grew(self) -> None:
        pass

    def end_all(self) -> None:
        with contextlib.suppress(KeyError):
            while True:
                self._open.popitem()[1].__exit__(None, None, None)

    def start(self, original: Callable[..., Any], /, *args: Any) -> None:
        original(*args)
        if (frame := scope_stack.top()) is not None:
            self.entered(frame)

    def stop(self, original: Callable[..., Any], /, *args: Any) -> Any:
        self.end_all()
        return original(*args)


def _apply(patches: Patches) -> None:
    ranges = _Ranges()
    patches.callback(ranges.end_all)
    patches.wrap(profiler.profile, "__exit__", ranges.stop)
    if _torch.PROFILER_START is not None:
        patches.wrap(*_torch.PROFILER_START, ranges.start)
    observers.add(ranges)
    patches.callback(observers.remove, ranges)


_annotating = SharedPatches(_apply)


def annotate_profiler() -> Handle:
    """Show each scope in `torch.profiler` traces, as a range named like `step=3 phase=forward`.

    It lasts until the handle is closed, and costs little while no profiler runs.

    Examples:
        >>> with debuginfo.annotate_profiler(), torch.autograd.profiler.profile() as trace:
        ...     with debuginfo.scope(step=7):
        ...         _ = torch.ones(1)
        >>> trace.function_events[0].name
        'step=7'
    """
    return _annotating.acquire()
