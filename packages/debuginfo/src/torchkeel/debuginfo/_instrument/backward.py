"""Tie each node of the autograd graph to the module whose forward made it.

Module backward hooks will not do: they forbid in-place operators, and miss a parent's own code.
Nor will sequence numbers, which are per thread. So as each module begins and ends, the graph is
walked from its inputs or outputs, and the nodes that nobody has claimed yet are given hooks.
"""

from collections.abc import Iterable
from typing import Any

import torch

from torchkeel.debuginfo import _torch
from torchkeel.debuginfo._core import scope_stack, torch_tls
from torchkeel.debuginfo._core.scopes import Scope
from torchkeel.debuginfo._instrument import compiled
from torchkeel.debuginfo._instrument.findings import Reporter, first_flaw

_CLAIMED = "torchkeel.debuginfo"


def fence(tensors: Iterable[torch.Tensor]) -> None:
    """What made a model's inputs is not the model's."""
    for tensor in tensors:
        if tensor.grad_fn is not None:
            _metadata(tensor.grad_fn)[_CLAIMED] = True


def claim(tensors: Iterable[torch.Tensor], module: str, scope: Scope, reporter: Reporter) -> None:
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
    step = reporter.present_step()
    while nodes:
        node = nodes.pop()
        # A leaf's node is shared by all steps, and computes nothing.
        if node is None or hasattr(node, "variable") or _CLAIMED in _metadata(node):
            continue
        if compiled.is_watch(node):  # From here on, the graph checks itself.
            continue
        _metadata(node)[_CLAIMED] = True
        hooks = _NodeHooks(module, node.name(), step, scope, reporter)
        node.register_prehook(hooks.before)
        node.register_hook(hooks.after)
        nodes += [following for following, _ in node.next_functions]


def _metadata(node: Any) -> dict[str, bool]:
    return node.metadata  # type: ignore[no-any-return]


class _NodeHooks:
    def __init__(
        self, module: str, operator: str, step: object, scope: Scope, reporter: Reporter
    ) -> None:
        self._module, self._operator, self._step = module, operator, step
        self._scope, self._reporter = scope, reporter

    def before(self, arriving: object) -> None:
        if self._reporter.active:
            self._scope._enter(self)
            # If the node raises, `after` never runs. torch restores its own state around each
            # node, so the frame counts only while the TLS still leads to it.
            scope_stack.keep_top_while(
                lambda f: _torch.backward_id() != -1 and torch_tls.leads_to(f)
            )

    def after(self, produced: object, arriving: object) -> None:
        scope_stack.leave(self)
        reporter = self._reporter
        if not (reporter.active and reporter.checking and (found := first_flaw(produced))):
            return
        if reporter.watches(self._module):
            how = f"made by {self._operator}"
            if earlier := first_flaw(arriving):
                found, how = earlier, "in the gradient that reached it, from the loss or a hook"
            reporter.report(self._module, "backward", found, how, self._step)
