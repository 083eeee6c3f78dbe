"""Mark the memory that `to_empty` returns, and see later whether the marks were overwritten.

Writes through `.data` move no version counter, and fresh memory often holds zeros, so nothing else
can tell. The marks are values that survive a cast to 16 bits, a copy or sharding, and are harmless
as weights or indices. Only a few elements are written, so untouched pages stay unallocated.
"""

import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from torchkeel.contract._inventory import Inventory, members
from torchkeel.contract._report import Notes
from torchkeel.contract._tree import join, walk
from torchkeel.contract._upstream import modules, tensors, values

_FLOATS = [n / 2**17 for n in (109, 83, 101, 71)]
_BITS = [int(bit) for bit in "10011010001110110101110000101101"]
# A forward blends running statistics with the batch's, so their marks must outlast some of those.
_STATISTICS = ("running_mean", "running_var")
_LARGE = 2.0**40


def _marks(name: str, data: Tensor) -> list[float]:
    if 0 in data.stride():
        return []
    if not data.is_floating_point():
        fewest = len(_BITS) if data.dtype == torch.bool else 8  # Fewer could match by chance.
        return list(_BITS[: data.numel()]) if data.numel() >= fewest else []
    if name in _STATISTICS and data.dtype != torch.float16 and data.numel() > 1:
        return [value * _LARGE for value in _FLOATS[: data.numel()]]
    return _FLOATS[: data.numel()] if data.element_size() > 1 else []


def _data(tensor: Tensor) -> Tensor:
    """A rotary table is often complex, and is marked as its pairs of floats."""
    data = values.local(tensor).data
    if data.is_complex():
        return torch.view_as_real(data.conj() if data.is_conj() else data)
    return data


def _ends(data: Tensor, count: int) -> Iterator[Tensor]:
    flat = data.as_strided((data.numel(),), (1,))
    yield flat[:count]
    if len(flat) >= 2 * count:
        yield flat[-count:]


def _own(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*modules.parameters(module), *modules.buffers(module)]


class Markers:
    def __init__(self) -> None:
        self.modules: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        """Those that `to_empty` reached, each with a name in case it is in no model."""
        self._called: set[int] = set()
        # The id of each tensor that has no room for marks. Only its version can speak for it.
        self._unmarked: dict[tuple[int, str], int] = {}
        # Those that still had marks at the first step, and whether at their start or only the end.
        self._unwritten: dict[tuple[int, str], bool] = {}

    def write(self, root: nn.Module, recurse: bool) -> None:
        for node in walk(root, f"[{modules.plain_type(root)}]"):
            if node.parent and not recurse:
                break
            self.modules[id(node.module)] = weakref.ref(node.module), node.name
            for name, tensor in _own(node.module):
                data = _data(tensor)
                if marks := _marks(name, data):
                    for end in _ends(data, len(marks)):
                        end.copy_(torch.tensor(marks, device="cpu"))
                elif data.numel():
                    self._unmarked[id(node.module), name] = id(tensor)

    def module_ran(self, module: nn.Module) -> None:
        self._called.add(id(module))

    def before_first_step(self, models: Iterable[Inventory]) -> None:
        for node, attribute, tensor in members(models) if self.modules else ():
            if any(left := _remaining(attribute, tensor)):
                self._unwritten[id(node.module), attribute] = left[0]

    def check(self, models: Iterable[Inventory], trained: set[int], notes: Notes) -> None:
        """`trained` has the ids of the parameters that the optimizers have updated."""
        inside = set()
        for node, attribute, tensor in members(models) if self.modules else ():
            inside.add(id(tensor))
            place, name = (id(node.module), attribute), join(node.name, attribute)
            if self._unmarked.get(place) == id(tensor) and tensors.is_unwritten(tensor):
                notes.skip("too small to mark, and torch counted no write since to_empty", name)
            if (at_start := self._unwritten.get(place)) is None:
                continue
            hidden = id(tensor) in trained or attribute in _STATISTICS
            if at_start and (hidden or _remaining(attribute, tensor)[0]):
                notes.find("uninitialized", name)
            elif at_start:
                notes.skip("not written between to_empty and the first step, but later", name)
            else:
                notes.skip("written only in part after to_empty", name)
        # A frozen teacher is no model of any optimizer, and still computes with what it holds.
        for key, (reference, prefix) in self.modules.items():
            if key in self._called and (module := reference()) is not None:
                for attribute, tensor in _own(module):
                    if id(tensor) not in inside and _remaining(attribute, tensor)[0]:
                        notes.find("uninitialized", join(prefix, attribute))


def _remaining(name: str, tensor: Tensor) -> tuple[bool, bool]:
    """Whether the marks are still at the tensor's start, and at its end."""
    data = _data(tensor)
    if not (marks := _marks(name, data)):
        return False, False
    found = [_matches(end.tolist(), marks) for end in _ends(data, len(marks))]
    return found[0], found[-1]


def _matches(found: list[float], marks: list[float]) -> bool:
    if found == marks or marks[0] <= 1:
        return found == marks
    left = [value / mark for value, mark in zip(found, marks, strict=True)]
    return left[0] > 1e-6 and max(left) - min(left) < 0.05 * left[0]
