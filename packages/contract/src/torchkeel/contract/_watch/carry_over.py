"""Gradients that carry over from one optimizer step to the next.

That takes three things: a step used the gradient, a later backward added to it while it was not
zero, and the sum reached the next step. The last keeps a GAN out, which adds to its critic's old
gradients and then drops them. In a healthy loop, the gradient is gone or zero by the next backward,
and nothing more is done.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchkeel.contract._upstream import values

# Set on a gradient that a step has used. A reference would keep it from being freed, a weak one
# would make `swap_tensors` fail, and its `id` is soon another's.
_TAG = "_torchkeel_used"


@dataclass(slots=True)
class _Used:
    parameter: Tensor
    version: int
    left: int | None
    """A suspect's fingerprint after the step, since a write through `.data` moves no version."""
    edited: bool = False
    """The script wrote into it before the backward, so it may mean to keep it."""
    total: Tensor | None = None
    """A sample, once a backward has added to it."""


class CarryOver:
    """`certain` and `doubtful` hold the ids of parameters."""

    def __init__(self) -> None:
        self.certain: set[int] = set()
        self.doubtful: set[int] = set()
        self._used: dict[int, _Used] = {}
        self._before: dict[int, int] = {}

    def before_foreign_step(self, parameters: Iterable[Tensor]) -> None:
        """An optimizer that is not torch's may accumulate: it has used only what it has moved."""
        self._before = {id(p): values.fingerprint(p) for p in parameters if p.requires_grad}

    def after_step(self, parameters: Iterable[Tensor]) -> None:
        before, self._before = self._before, {}
        for parameter in parameters:
            key, grad = id(parameter), parameter.grad
            if grad is None or (key in before and before[key] == values.fingerprint(parameter)):
                continue
            vars(grad)[_TAG] = True
            is_suspect = key in self.certain or key in self.doubtful
            left = values.fingerprint(grad) if is_suspect else None
            self._used[key] = _Used(parameter, values.version(grad), left)

    def before_backward(self) -> None:
        kept = [
            (used, grad)
            for used in self._used.values()
            if (grad := used.parameter.grad) is not None and _TAG in vars(grad)
        ]
        self._used = {}
        for (used, grad), nonzero in zip(kept, values.nonzero([g for _, g in kept]), strict=True):
            if not nonzero:
                del vars(grad)[_TAG]
                continue
            version = values.version(grad)
            used.edited |= version != used.version and used.total is None
            if not (used.edited or used.left is None or used.left == values.fingerprint(grad)):
                used.edited = True
                self.certain.discard(id(used.parameter))  # It may have done so all along.
                self.doubtful.add(id(used.parameter))
            used.version, used.left = version, None
            self._used[id(used.parameter)] = used

    def after_backward(self) -> None:
        for used in self._used.values():
            grad = used.parameter.grad
            if grad is not None and (
                _TAG not in vars(grad) or values.version(grad) != used.version
            ):
                vars(grad)[_TAG] = True
                used.version, used.total = values.version(grad), values.sample(grad)

    def clipped(self, parameters: Iterable[Tensor]) -> None:
        """Clipping changes a gradient, and does not clear it."""
        for parameter in parameters:
            used, grad = self._used.get(id(parameter)), parameter.grad
            if used and grad is not None and _TAG in vars(grad):
                used.version, used.left = values.version(grad), None
                if used.total is not None:
                    used.total = values.sample(grad)

    def at_step(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            used, grad = self._used.pop(id(parameter), None), parameter.grad
            in_place = grad is not None and vars(grad).pop(_TAG, False)
            if used is None or used.total is None or grad is None:
                continue
            now = values.sample(grad)
            untouched = in_place and values.version(grad) == used.version and now.equal(used.total)
            if untouched or _is_scaled(used.total, now, grad.dtype):
                (self.doubtful if used.edited else self.certain).add(id(parameter))
            elif in_place and values.nonzero([grad])[0]:
                self.doubtful.add(id(parameter))  # Reduced by hand, or overwritten.

    def close(self) -> None:
        for used in self._used.values():
            if (grad := used.parameter.grad) is not None:
                vars(grad).pop(_TAG, None)
        self._used = {}


def _is_scaled(old: Tensor, new: Tensor, dtype: torch.dtype) -> bool:
    """Whether it is the same gradient but for a factor, as after unscaling or averaging."""
    if old.shape != new.shape or old.count_nonzero() < 4 or not new.any():
        return False
    return bool((old / old.norm() - new / new.norm()).norm() < 4 * torch.finfo(dtype).eps)
