"""Find the ties that consist of shared memory, which a comparison of identities cannot show."""

from collections import defaultdict

from torch import Tensor

from torchkeel.contract._transform.effects import Change, layout, tie_change
from torchkeel.contract._upstream import tensors
from torchkeel.contract._upstream.capture import Scan


def _sharing_memory(aliased: list[Tensor]) -> list[set[int]]:
    by_address = defaultdict(set)
    for tensor in aliased:
        if tensor.requires_grad:
            by_address[tensors.memory(tensor)].add(id(tensor))
    return [keys for keys in by_address.values() if len(keys) > 1]


class HiddenTies:
    """Make it before the backup, which holds every tensor's memory a second time."""

    def __init__(self, before: Scan) -> None:
        self._before = before
        self.aliased = before.aliased()
        self._sharing_memory = _sharing_memory(self.aliased) if self.aliased else []

    def broken(self, after: Scan) -> list[Change]:
        if not self._sharing_memory:
            return []
        old, new = layout(self._before).parameters, layout(after)
        addresses = {id(tensor): tensors.memory(tensor) for tensor in after.tensors}
        now = {name: addresses[r[1]] for name, r in (new.parameters | new.buffers).items()}
        pairs: list[tuple[str, str]] = []
        for keys in self._sharing_memory:
            names = [name for name, record in old.items() if record[1] in keys and name in now]
            pairs += ((names[0], name) for name in names if now[name] != now[names[0]])
        return [tie_change("untied", pairs)] if pairs else []
