"""An iterator with a state that costs no Python call per item."""

import itertools
from collections.abc import Iterator
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class BlockSource(Protocol[T_co]):
    def blocks(self) -> Iterator[Iterator[T_co]]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class BlockIterator(itertools.chain[T], Generic[T]):
    """Chains a source's blocks in C. The source reads its position off its current block."""

    _source: BlockSource[T]

    @classmethod
    def over(cls, source: BlockSource[T]) -> "BlockIterator[T]":
        iterator: Any = cls.from_iterable(source.blocks())
        iterator._source = source
        return iterator  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, Any]:
        return self._source.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._source.load_state_dict(state_dict)
