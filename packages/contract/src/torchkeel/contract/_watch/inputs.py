"""Hashes of the batches that enter DDP or FSDP, by data-parallel group and step."""

import functools
import hashlib
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from torchkeel.contract._tree import layers
from torchkeel.contract._upstream import ddp, fsdp, modules, tensors, values
from torchkeel.contract._watch.replicas import group_key, is_distributed, short_hash

_DEEPEST = 8
_PLAIN = (str, bytes, int, float)


class Batch(NamedTuple):
    everything: str
    arrays: str
    """Without the likes of a step's number, which change even if the data does not."""
    shares: str
    """Of the inner layers' inputs that have the size of one rank's share of the batch."""


class Inputs:
    def __init__(self) -> None:
        self.steps: defaultdict[str, list[Batch]] = defaultdict(list)
        self.unsynchronized = False
        """A step followed a forward under `no_sync`, or local SGD is on."""
        self._forwards: deque[tuple[list[str], Batch]] = deque(maxlen=16)
        self._trained_on: list[tuple[list[str], Batch]] = []
        self._skipping_sync = False
        # During the first step, a fingerprint of the first inner input of each size.
        self._inner: dict[tuple[int, ...], int] = {}

    def module_ran(self, module: nn.Module, inputs: Any) -> None:
        kind: type = type(module)
        if _may_take_batches(kind) and is_distributed() and (groups := _groups(module)):
            self._batch_entered(module, inputs, groups)
        elif not self.steps and inputs[0] and values.is_ordinary(first := inputs[0][0]):
            with values.unobserved():
                if (size := _rows_and_positions(first)) not in self._inner:
                    self._inner[size] = values.fingerprint(first)

    def _batch_entered(
        self, module: nn.Module, inputs: object, groups: list[dist.ProcessGroup]
    ) -> None:
        self._skipping_sync = any(map(ddp.skips_sync, layers(module)))
        with values.unobserved():
            leaves = list(_leaves(inputs, _DEEPEST))
            hashes = list(map(_hash_leaf, leaves))
            wholes = {_rows_and_positions(leaf) for leaf in leaves if values.is_ordinary(leaf)}
        arrays = [h for h, leaf in zip(hashes, leaves, strict=True) if not isinstance(leaf, _PLAIN)]
        counts = [group.size() for group in groups]
        counts.append(math.prod(counts))
        shares = [value for size, value in self._inner.items() if _is_share(size, wholes, counts)]
        self._inner.clear()
        batch = Batch(*map(short_hash, (hashes, arrays, shares)))
        self._forwards.append((list(map(group_key, groups)), batch))

    def before_backward(self) -> None:
        self._trained_on += self._forwards
        self._forwards.clear()

    def after_step(self) -> None:
        self.unsynchronized |= self._skipping_sync
        for key in {key for keys, _ in self._trained_on for key in keys}:
            batches = [batch for keys, batch in self._trained_on if key in keys]
            self.steps[key].append(Batch(*map(short_hash, zip(*batches, strict=True))))
        self._trained_on.clear()


@functools.lru_cache(maxsize=1024)
def _may_take_batches(cls: type) -> bool:
    return issubclass(cls, (*ddp.KINDS, *fsdp.kinds())) or modules.is_compile_wrapper(cls)


def _groups(module: nn.Module) -> list[dist.ProcessGroup]:
    """If the module is where a batch enters DDP or FSDP."""
    found = []
    for layer in layers(module):
        if isinstance(layer, ddp.KINDS) and (group := ddp.group_of(layer)):
            found.append(group)
        elif isinstance(layer, fsdp.kinds()):
            found += fsdp.root_groups(layer)
    return [group for group in found if group.size() > 1]


def _rows_and_positions(tensor: Tensor) -> tuple[int, ...]:
    """The sizes that ranks could split. The last dimension of floats holds features."""
    return tuple(tensor.shape[: min(2, max(1, tensor.ndim - tensor.is_floating_point()))])


def _is_share(part: tuple[int, ...], wholes: Iterable[tuple[int, ...]], counts: list[int]) -> bool:
    return any(
        some < whole and abs(some * count - whole) < count
        for size in wholes
        for some, whole in (*zip(part, size, strict=False), (math.prod(part), math.prod(size)))
        for count in counts
    )


def _leaves(value: Any, depth: int) -> Iterator[object]:
    if isinstance(value, (Tensor, *_PLAIN)) or hasattr(value, "tobytes"):
        yield value
    elif depth and not callable(value):
        if isinstance(value, Mapping):
            value = list(value.values())
        elif not isinstance(value, list | tuple):
            value = list(getattr(value, "__dict__", {}).values())
        for item in value:
            yield from _leaves(item, depth - 1)


def _hash_leaf(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return tensors.digest(leaf if leaf.is_nested else values.local(leaf))
    if hasattr(leaf, "tobytes"):
        return hashlib.sha256(leaf.tobytes()).hexdigest()
    return short_hash(leaf)
