"""Orders of `range(size)`, looked up a block of positions at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchkeel.state._values import derived_seed

Order = Callable[[NDArray[np.int64]], NDArray[np.integer]]
_ROUNDS = 8
_WORD = 2**64 - 1
_FEW = 16  # Below this, Python's ints are faster than an array.


def torch_order(size: int, seed: int, epoch: int) -> Order:
    """`DistributedSampler`'s order. It stays a tensor, since a list costs more than the shuffle."""
    generator = torch.Generator().manual_seed(seed + epoch)
    dtype = torch.int32 if size < 2**31 else torch.int64
    order = torch.randperm(size, generator=generator, dtype=dtype, device="cpu").numpy()
    return lambda positions: order[positions]


def indexed_order(size: int, seed: int, epoch: int) -> Order:
    """An order in constant memory. Saved positions depend on it, so it never changes.

    A Feistel network permutes the next power of four, and is applied again to any value that
    falls outside the dataset, which leaves a permutation of the dataset.
    """
    half = max(3, -(-(size - 1).bit_length() // 2))
    mask = 2**half - 1
    keys = [derived_seed("order", seed, epoch, turn) for turn in range(_ROUNDS)]

    def permute(values: Any) -> Any:
        """Of one int, or of an array of uint64."""
        left, right = values >> half, values & mask
        for key in keys:
            mixed = (right + key) * 0xBF58476D1CE4E5B9 & _WORD
            mixed = (mixed ^ (mixed >> 29)) * 0x94D049BB133111EB & _WORD
            # Addition rather than XOR: with XOR every round would be an even permutation.
            left, right = right, (left + (mixed >> 32)) & mask
        return (left << half) | right

    def look_up(positions: NDArray[np.int64]) -> NDArray[np.integer]:
        values: NDArray[np.uint64] = permute(positions.astype(np.uint64))
        outside = np.flatnonzero(values >= size)
        while outside.size > _FEW:
            values[outside] = permute(values[outside])
            outside = outside[values[outside] >= size]
        for index in outside.tolist():
            value = permute(int(values[index]))
            while value >= size:
                value = permute(value)
            values[index] = value
        return values

    return look_up
