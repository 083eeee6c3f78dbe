"""What a stream's dataset carries from one pass into the next, outside any state of its own.

It may count its passes, keep a generator, or shuffle a list in place. A new process builds it as
it was at first, and would get the first epoch's order again. So we note which of its attributes a
pass changes, and save them as they are between passes.
"""

from collections import defaultdict
from typing import Any

from torchkeel.state._attach import generators
from torchkeel.state._streams.fingerprint import fingerprint
from torchkeel.state._values import same

_LONGEST = 10**5
Values = dict[str, Any]


class Carried:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._lists = {
            name: list(value)
            for name, value in self._attributes.items()
            if type(value) is list and len(value) <= _LONGEST
        }
        self._names: set[str] = set()
        self._before: Values = {}

    @property
    def _attributes(self) -> dict[str, Any]:
        return getattr(self.dataset, "__dict__", {})

    def begin_pass(self) -> None:
        self._before = {name: self._read(name) for name in self._attributes}

    def end_pass(self) -> None:
        self._names |= {n for n, value in self._before.items() if not same(value, self._read(n))}

    def save(self) -> Values:
        return {name: value for name in self._names if (value := self._read(name)) is not None}

    def restore(self, saved: Values) -> None:
        self._names |= set(saved)
        for name, (kind, state) in saved.items():
            now, value = self._read(name), self._attributes.get(name)
            if now is None or now[0] != kind or value is None:
                continue
            if kind == "int":
                self._attributes[name] = state
            elif kind != "order":
                generators.restore([value], [(kind, state)])
            elif len(state) == len(value):
                value[:] = [self._lists[name][index] for index in state]

    def _read(self, name: str) -> tuple[str, Any] | None:
        """Its kind, and plain data. None for what we cannot save."""
        value = self._attributes.get(name)
        if type(value) is int:
            return "int", value
        if type(value) is list and name in self._lists:
            order = _order(value, self._lists[name])
            return None if order is None else ("order", order)
        return generators.state_of(value)


def _order(items: list[Any], first: list[Any]) -> list[int] | None:
    """Where each item stood at first, if they are the same items or copies of them."""
    if len(items) != len(first):
        return None
    for key in (id, fingerprint):
        places = defaultdict(list)
        for index in reversed(range(len(first))):
            places[key(first[index])].append(index)
        order = [found.pop() for item in items if (found := places[key(item)])]
        if len(order) == len(first):
            return order
    return None
