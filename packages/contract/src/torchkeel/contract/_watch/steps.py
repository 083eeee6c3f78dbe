"""Count the steps of a job's optimizers, without keeping any of them, or its state, alive."""

import weakref
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer


def steps_as_torch_does(optimizer: Optimizer) -> bool:
    return type(optimizer).step.__module__.startswith("torch.")


@dataclass(slots=True)
class Stepped:
    optimizer: weakref.ref[Optimizer]
    kind: str
    parameters: list[Tensor]
    steps: int = 0


class Steps:
    """Optimizers that take turns count side by side. One that replaces another counts on."""

    def __init__(self) -> None:
        self.count = 0
        self.current: dict[int, Stepped] = {}
        self._replaced: list[Stepped] = []
        self._earlier = 0

    def start(self, optimizer: Optimizer, parameters: list[Tensor]) -> Stepped:
        entry = self.current.get(id(optimizer))
        if entry is None or entry.optimizer() is not optimizer:
            gone = [key for key, each in self.current.items() if each.optimizer() is None]
            self._earlier += max((self.current[key].steps for key in gone), default=0)
            self._replaced += map(self.current.pop, gone)
            entry = Stepped(weakref.ref(optimizer), type(optimizer).__name__, parameters)
            self.current[id(optimizer)] = entry
        entry.parameters = parameters
        return entry

    def finish(self, entry: Stepped) -> None:
        entry.steps += 1
        self.count = max(self.count, self._earlier + entry.steps)

    def all(self) -> list[Stepped]:
        return [*self._replaced, *self.current.values()]

    def held(self) -> list[Tensor]:
        """The optimized tensors. One is there twice only if it is optimized twice."""
        found = [tensor for entry in self.current.values() for tensor in entry.parameters]
        former = {id(tensor): tensor for entry in self._replaced for tensor in entry.parameters}
        keys = set(map(id, found))
        return [*(tensor for key, tensor in former.items() if key not in keys), *found]
