"""A loader that we cannot look into. It is replayed, and must give the same batch again."""

from collections.abc import Iterable, Sequence, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

from torchkeel.state._attach.feed import Source, Steps
from torchkeel.state._attach.position import Position
from torchkeel.state._errors import StateError
from torchkeel.state._streams.fingerprint import fingerprint
from torchkeel.state._streams.rng import Rng


def length_of(loader: object) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(loader) if isinstance(loader, Sized) else None
    return None


class CountedSource(Source):
    kind, batch_size, per_step = "counted", 1, 1

    def __init__(self, loader: Iterable[Any], fixed: str, check_rows: bool) -> None:
        self._loader, self.fixed, self._check_rows = loader, fixed, check_rows

    def steps_left(self, position: Position) -> int | None:
        length = length_of(self._loader)
        return None if length is None else max(length - position.steps, 0)

    def open(self, start: Position, ranks: Sequence[Position | None]) -> Steps:
        if start.cursor is None:
            rng, batches = Rng.current().pack(), iter(self._loader)
        else:
            outer = Rng.unpack(rng := start.cursor["rng"]).swap_in()
            try:
                batches = iter(self._loader)
                last = [fingerprint(b) for b in islice(batches, start.steps - 1, start.steps)]
            finally:
                outer.swap_in()
            if not last or (self._check_rows and last != [start.cursor["last"]]):
                raise StateError(
                    f"the {type(self._loader).__name__} gives another batch at step {start.steps} "
                    "than before the checkpoint",
                    "seed it and keep its batch size; if only the batches' content is random, "
                    "pass check_rows=False to attach",
                )
        return ((batch, {"rng": rng, "last": fingerprint(batch)}) for batch in batches)
