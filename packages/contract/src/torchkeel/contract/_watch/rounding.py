"""16-bit weights whose updates are lost to rounding.

Values are compared, because a step at a rate of 0 moves a tensor's version and a fused step does
not. A weight that stands still under a warm-up proves nothing, so there the largest update that the
peak rate could make is tried on it instead.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchkeel.contract._inventory import Slot
from torchkeel.contract._upstream import values
from torchkeel.contract._watch.steps import steps_as_torch_does

_NARROW = (torch.bfloat16, torch.float16)
# An element moves by about the learning rate at most.
_NORMALIZING = (torch.optim.Adam, torch.optim.Adamax, torch.optim.NAdam)
_CHUNK = 1 << 15


@dataclass(slots=True)
class _Still:
    fingerprint: int
    rates: list[float] = field(default_factory=list)
    peak: float | None = None
    had_gradient: bool = False
    growing: bool = False
    """Its update follows the gradient's size, and that began at 0, as behind LoRA's zero half."""
    by_torch: bool = True
    stays_at_peak: bool = False
    is_noise: bool = False


class Rounding:
    """`moving` holds the ids of parameters that moved, or will at the peak rate."""

    def __init__(self) -> None:
        self.moving: set[int] = set()
        self._still: dict[int, _Still] = {}

    def before_step(self, parameters: list[Tensor]) -> None:
        for tensor in parameters:
            key = id(tensor)
            is_new = tensor.dtype in _NARROW and key not in self.moving and key not in self._still
            if is_new and tensor.requires_grad and values.local(tensor).numel():
                self._still[key] = _Still(values.fingerprint(tensor))

    def after_step(self, optimizer: Optimizer) -> None:
        if not self._still:
            return
        rule = getattr(optimizer, "optim", optimizer)  # ZeroRedundancyOptimizer's own.
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                still = self._still.get(id(tensor))
                if still and _moves(tensor, still, rule, group):
                    self.moving.add(id(tensor))
                    del self._still[id(tensor)]

    def excuse_noise(self, slots: list[Slot]) -> None:
        """A bias before a norm has no true gradient. It gets rounding errors, and need not move."""
        if not self._still:
            return
        weights = {slot.node: slot.tensor for slot in slots if slot.attribute == "weight"}
        for slot in slots:
            still, weight = self._still.get(id(slot.tensor)), weights.get(slot.node)
            if still and slot.attribute == "bias" and weight is not None:
                still.is_noise = still.is_noise or _is_noise(slot.tensor, weight)

    def verdicts(self) -> dict[int, str]:
        """For each that had gradients and stood still: why that is doubtful, or "" if it is not."""
        return {key: _doubt(still) for key, still in self._still.items() if still.had_gradient}


def _moves(tensor: Tensor, still: _Still, rule: Optimizer, group: dict[str, Any]) -> bool:
    if values.fingerprint(tensor) != still.fingerprint:
        return True
    still.rates.append(rate := float(group.get("lr") or 0))
    if (scheduled := group.get("max_lr", group.get("initial_lr"))) is not None:
        still.peak = float(scheduled)
    elif rate < (given := _given_rate(rule)):
        still.peak = given
    if tensor.grad is None:
        return False
    if not (still.had_gradient or values.nonzero([tensor.grad])[0]):
        still.growing = not isinstance(rule, _NORMALIZING)
        return False
    still.had_gradient = True
    # Another optimizer may keep what was rounded off, or round at random.
    still.by_torch = steps_as_torch_does(rule)
    knows_rule = still.by_torch and isinstance(rule, (*_NORMALIZING, torch.optim.SGD))
    if still.peak is None or rate >= still.peak or not knows_rule or tensor.grad.is_sparse:
        return False
    would_move = _would_move(tensor, tensor.grad, still.peak, rule, group)
    if would_move and scheduled is None and rate <= still.rates[0]:
        still.stays_at_peak = False  # A warm-up by the epoch, or a rate that was lowered for good.
        return False
    still.stays_at_peak = True
    return would_move


def _given_rate(rule: Optimizer) -> float:
    """A warm-up by hand climbs to the rate that the optimizer was built with, if it was given."""
    rate = rule.defaults.get("lr")
    if len({float(group.get("lr") or 0) for group in rule.param_groups}) > 1:
        return 0
    # By identity: a script's own 1e-3 is another object than torch's default.
    for cls in type(rule).__mro__:
        defaults = getattr(vars(cls).get("__init__"), "__defaults__", None) or ()
        if any(rate is default for default in defaults):
            return 0
    return float(rate or 0)


def _would_move(
    tensor: Tensor, grad: Tensor, peak: float, rule: Optimizer, group: dict[str, Any]
) -> bool:
    weights, grads = (values.local(t).reshape(-1) for t in (tensor, grad))
    for start in range(0, len(weights), _CHUNK):
        weight, slope = (flat[start : start + _CHUNK].float().abs() for flat in (weights, grads))
        decay = group.get("weight_decay", 0) * weight
        if isinstance(rule, _NORMALIZING):
            update = peak * (slope.sign() + decay)
        else:
            update = peak * (slope + decay) / max(1 - group.get("momentum", 0), 1e-3)
        # Towards 0, where the representable values lie closer.
        if not (weight - update).to(tensor.dtype).float().equal(weight):
            return True
    return False


def _doubt(still: _Still) -> str:
    rates, peak = still.rates, still.peak
    if still.is_noise:
        return "16-bit and did not move, but their gradients look like rounding noise"
    if not still.by_torch:
        return "16-bit and did not move, but the optimizer is not torch's and may make up for it"
    if still.growing:
        return "16-bit and did not move, but their gradients began at 0; watch more steps"
    rising = len(rates) < 2 or rates[-1] > max(rates[:-1])
    if max(rates) > 0 and not rising and max(rates) >= (peak or 0):
        return ""
    if peak and (rates[0] == peak == max(rates) or (still.stays_at_peak and max(rates) <= peak)):
        return ""
    return "16-bit and did not move, but the learning rate may not have peaked; watch more steps"


def _is_noise(bias: Tensor, weight: Tensor) -> bool:
    if bias.grad is None or weight.grad is None:
        return False
    sizes = [values.sample(grad).square().mean() for grad in (bias.grad, weight.grad)]
    return bool(sizes[0] < sizes[1] / 400)
