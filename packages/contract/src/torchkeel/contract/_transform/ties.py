"""Find the broken ties that a comparison of the transformed modules' own tensors cannot show.

There are two kinds: a parameter that is also in a layer outside those modules, and two parameters
that share memory. Reference counts rule both out for nearly every tensor, at almost no cost.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar

from torch import Tensor, nn

from torchkeel.contract._transform.effects import Change, layout, tie_change
from torchkeel.contract._tree import join
from torchkeel.contract._upstream import heap, modules, tensors
from torchkeel.contract._upstream.capture import Scan

# What is counted for an object in a list, and one more for its module.
_ONE_OWNER = next(map(sys.getrefcount, [object()])) + 1
_running = ContextVar("a transform is running", default=False)


def _sharing_memory(aliased: list[Tensor]) -> list[set[int]]:
    by_address = defaultdict(set)
    for tensor in aliased:
        if tensor.requires_grad:
            by_address[tensors.memory(tensor)].add(id(tensor))
    return [keys for keys in by_address.values() if len(keys) > 1]


class HiddenTies:
    """Make it before anything but the scan refers to the tensors. Enter it around the transform."""

    def __init__(self, before: Scan) -> None:
        self._before = before
        counts = list(map(sys.getrefcount, before.tensors))
        self._held_elsewhere: set[int] = set()
        if max(counts, default=0) > _ONE_OWNER:
            pairs = zip(before.tensors, counts, strict=True)
            self._held_elsewhere = {id(t) for t, n in pairs if n > _ONE_OWNER and t.requires_grad}
        self.aliased = before.aliased()
        self._sharing_memory = _sharing_memory(self.aliased) if self.aliased else []

    def __enter__(self) -> None:
        self._token = _running.set(True)

    def __exit__(self, *error: object) -> None:
        _running.reset(self._token)

    def broken(self, after: Scan) -> list[Change]:
        if not (self._sharing_memory or self._held_elsewhere):
            return []
        pairs = [*self._in_memory(after), *self._with_other_layers(after)]
        return [tie_change("untied", pairs)] if pairs else []

    def _in_memory(self, after: Scan) -> Iterator[tuple[str, str]]:
        if not self._sharing_memory:
            return
        old, new = layout(self._before).parameters, layout(after)
        addresses = {id(tensor): tensors.memory(tensor) for tensor in after.tensors}
        now = {name: addresses[r[1]] for name, r in (new.parameters | new.buffers).items()}
        for keys in self._sharing_memory:
            names = [name for name, record in old.items() if record[1] in keys and name in now]
            yield from ((names[0], name) for name in names if now[name] != now[names[0]])

    def _with_other_layers(self, after: Scan) -> Iterator[tuple[str, str]]:
        # A transform that calls this one may tie the layers again, and is checked itself.
        if not self._held_elsewhere or _running.get():
            return
        if not (dropped := self._held_elsewhere - set(map(id, after.tensors))):
            return
        with heap.thawed(self._before.roots[0]):
            alive = [each for each in heap.instances(nn.Module) if "_modules" in vars(each)]
        inside = {*map(id, self._before.modules), *map(id, after.modules)}
        others = [
            (module, attribute, id(tensor))
            for module in alive
            for attribute, tensor in modules.parameters(module)
            if id(tensor) in dropped and id(module) not in inside
        ]
        if not others:
            return
        old = layout(self._before).parameters
        ours = {record[1]: name for name, record in old.items()}
        # Only a layer of the same model counts. One that was swapped out earlier may live on.
        models = ({id(m): name for name, m in model.named_modules()} for model in alive)
        roots = set(map(id, self._before.roots))
        names = max((each for each in models if not roots.isdisjoint(each)), key=len, default={})
        for module, attribute, key in others:
            if id(module) in names and key in ours:
                yield ours[key], join(names[id(module)], attribute)
