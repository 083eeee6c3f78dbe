"""Mark the memory that `to_empty` returns, and see later whether the marks were overwritten.

Writes through `.data` move no version counter, and fresh memory often holds zeros, so nothing else
can tell. The marks are values that survive a cast to 16 bits, a copy or sharding, and are harmless
as weights or indices. Only a few elements are written, so untouched pages stay unallocated.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from torchkeel.contract._upstream import modules, values

_FLOATS = [n / 2**17 for n in (109, 83, 101, 71)]
_BITS = [int(bit) for bit in "10011010001110110101110000101101"]
# A forward blends running statistics with the batch's, so their marks must outlast some of those.
STATISTICS = ("running_mean", "running_var")
_LARGE = 2.0**40


def _marks(name: str, data: Tensor) -> list[float]:
    if 0 in data.stride() or data.is_complex():
        return []
    if not data.is_floating_point():
        fewest = len(_BITS) if data.dtype == torch.bool else 8  # Fewer could match by chance.
        return list(_BITS[: data.numel()]) if data.numel() >= fewest else []
    if name in STATISTICS and data.dtype != torch.float16 and data.numel() > 1:
        return [value * _LARGE for value in _FLOATS[: data.numel()]]
    return _FLOATS[: data.numel()] if data.element_size() > 1 else []


def _ends(data: Tensor, count: int) -> Iterator[Tensor]:
    flat = data.data.as_strided((data.numel(),), (1,))
    yield flat[:count]
    if len(flat) >= 2 * count:
        yield flat[-count:]


def write(root: nn.Module, recurse: bool) -> None:
    for module in root.modules() if recurse else [root]:
        for name, tensor in (*modules.parameters(module), *modules.buffers(module)):
            data = values.local(tensor)
            if marks := _marks(name, data):
                for end in _ends(data, len(marks)):
                    end.copy_(torch.tensor(marks, device="cpu"))


def remaining(name: str, tensor: Tensor) -> tuple[bool, bool]:
    """Whether the marks are still at the tensor's start, and at its end."""
    data = values.local(tensor)
    if not (marks := _marks(name, data)):
        return False, False
    found = [_matches(end.tolist(), marks) for end in _ends(data, len(marks))]
    return found[0], found[-1]


def _matches(found: list[float], marks: list[float]) -> bool:
    if found == marks or marks[0] <= 1:
        return found == marks
    left = [value / mark for value, mark in zip(found, marks, strict=True)]
    return left[0] > 1e-6 and max(left) - min(left) < 0.05 * left[0]
