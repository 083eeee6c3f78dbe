"""Count optimizer steps, so that a job needs no `step` scope."""

import mmap
import time
import weakref

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchkeel.debuginfo import _layout
from torchkeel.debuginfo._core import scope_stack
from torchkeel.debuginfo._torch import never_compiled

_PLACE = slice(_layout.STEPS_AT, _layout.STEPS_AT + _layout.STEPS.size)


class _Steps:
    """A step begins when any optimizer steps again. The count starts at 0 in each process."""

    def __init__(self) -> None:
        self.count = 0
        self.time = 0.0
        self.memory: mmap.mmap | None = None
        self.stepped_in_a_graph = False
        self._last_steps: dict[int, int] = {}
        self._is_the_step = True
        self._hooked = False

    def begin(self, memory: mmap.mmap) -> None:
        self.count, self.time, self.memory, self._is_the_step = 0, 0.0, memory, True
        self._last_steps.clear()
        if not self._hooked:  # For good: a change of the hooks would recompile the optimizer.
            register_optimizer_step_post_hook(_after_step)
            self._hooked = True

    @never_compiled
    def add(self, optimizer: object) -> None:
        # One that steps for the first time shares the present step, unless it is the only one.
        last = self._last_steps.get(id(optimizer), self.count - bool(self._last_steps))
        if id(optimizer) not in self._last_steps:
            weakref.finalize(optimizer, self._last_steps.pop, id(optimizer), None).atexit = False
        self.count = self._last_steps[id(optimizer)] = max(self.count, last + 1)
        top = scope_stack.top()
        self._write(exact=top is None or "step" not in top.values)

    def add_compiled(self) -> None:
        """Steps in a graph leave only a mark, so their count is too low to stand for `step`."""
        if self.stepped_in_a_graph:
            self.stepped_in_a_graph = False
            self.count += 1
            self._write(exact=False)

    def _write(self, exact: bool) -> None:
        self._is_the_step &= exact
        self.time = time.time()
        if (memory := self.memory) is not None:
            try:  # noqa: SIM105 - `suppress` is slow
                memory[_PLACE] = _layout.STEPS.pack(self.count, self.time, self._is_the_step)
            except ValueError:  # Another thread has just closed the record.
                pass


steps = _Steps()


@never_compiled
def _after_step(optimizer: object, args: object, kwargs: object) -> None:
    if torch.compiler.is_compiling():
        # dynamo repeats a store after each call of the graph. It would guard on a value it read.
        steps.stepped_in_a_graph = True
    elif steps.memory is not None:
        steps.add(optimizer)
