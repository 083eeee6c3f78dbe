"""The epoch of a sampler or stream, and the guards that keep it from changing silently."""

from typing import Any

from torchkeel.state._errors import StateError
from torchkeel.state._values import checked

_VALUE, _CHOSEN, _PINNED = range(3)
_OR_NEXT = 2


class Epoch:
    """`cells` holds three ints: a list, or a tensor in memory that workers share."""

    def __init__(self, cells: Any) -> None:
        self.cells = cells

    @property
    def value(self) -> int:
        return int(self.cells[_VALUE])

    def set(self, epoch: int) -> None:
        epoch = checked("epoch", epoch, 0)
        if self.cells[_PINNED] and epoch != self.value:
            if not (self.cells[_PINNED] == _OR_NEXT and epoch == self.value + 1):
                raise mismatch(self.value, epoch)
            self.cells[_PINNED] = 1
        self.cells[_VALUE], self.cells[_CHOSEN] = epoch, 1

    def pin(self, epoch: int | None, or_next: bool = False) -> None:
        """Take a restored epoch, and refuse any other until iteration starts."""
        self.cells[_PINNED] = 0 if epoch is None else _OR_NEXT if or_next else 1
        if epoch is not None:
            self.cells[_VALUE], self.cells[_CHOSEN] = epoch, 1

    def start(self) -> int:
        self.cells[_PINNED] = 0
        return self.value

    def adopt(self, saved: int | None) -> None:
        """Take a loaded state's epoch, unless the caller has chosen one."""
        if saved is not None and not self.cells[_CHOSEN]:
            self.cells[_VALUE] = saved

    def require(self, epoch: int) -> None:
        if epoch != self.value:
            raise mismatch(epoch, self.value)


def mismatch(held: int, asked: int) -> StateError:
    return StateError(
        f"the loader's position is in epoch {held}, but set_epoch({asked}) was called",
        "restore it with resume() and go on from `Resumed.epoch`, and call set_epoch before "
        "the loader's state_dict() or iter(), which start the epoch",
    )
