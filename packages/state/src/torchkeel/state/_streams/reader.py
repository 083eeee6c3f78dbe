"""Read one share of a stream ahead, a window of about 20 milliseconds at a time.

Swapping the random generators and copying the dataset's state cost too much to do for each row,
and between rows the generators belong to the training code. So a `Mark` holds the states at a
window's start, and a resume reads that window again. Doing so also tests the dataset's state: if
the rows come out differently, the stream is replayed from its beginning instead.
"""

import time
from dataclasses import replace
from itertools import compress, islice
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from torchkeel.state._errors import StateError
from torchkeel.state._model.stream import Mark, Share
from torchkeel.state._streams import adoption
from torchkeel.state._streams.fingerprint import fingerprint
from torchkeel.state._streams.rng import Rng
from torchkeel.state._streams.running import Recipe, Running

_WINDOW_SECONDS = 0.016
_MAX_WINDOW = 2**14
_TRIAL_ROWS = 8


class Reader:
    """Holds the undelivered rows of one window. The dataset is built at the first `fill`."""

    def __init__(self, share: Share) -> None:
        self._running: Running | None = None
        self._window = 1
        self._indices: NDArray[np.int64] = np.empty(0, np.int64)
        self._rows: list[Any] = []
        self._marks = [share.mark] if share.mark else []
        self.stop = 0
        self._keep(share)

    def _keep(self, share: Share) -> None:
        self.share, self.saved = share, share.to_dict()

    def fill(self, recipe: Recipe, cursor: int) -> bool:
        """Read on until the window reaches past `cursor`. False if the stream ends before."""
        while self.share.length is None or cursor < self.share.length:
            if self._running is None:
                self._running = self._open(recipe, cursor)
            elif self.stop <= cursor:
                self._read(self._running, cursor, recipe.check_rows)
            else:
                return True
        self._running = None
        return False

    def take(self, below: int) -> tuple[NDArray[np.int64], list[Any]]:
        """Hand over the window's rows with an index below `below`."""
        count = int(self._indices.searchsorted(below))
        indices, rows = self._indices[:count], self._rows
        self._indices, self._rows = self._indices[count:], rows[count:]
        del rows[count:]  # Mostly nothing, so this costs less than a copy.
        return indices, rows

    def _open(self, recipe: Recipe, cursor: int) -> Running:
        mark = self.share.mark
        if mark is None:
            running = self._from_beginning(recipe)
            if recipe.check_rows:
                self._try_out(recipe)
            return running
        if restored := self._from_mark(recipe, mark, cursor):
            return restored
        running = self._from_beginning(recipe)
        adoption.replay(running, self.share.origin, mark.start)
        if not self._reread(running, mark, cursor, recipe.check_rows):
            self._refuse("gives other rows than before the checkpoint")
        return running

    def _from_mark(self, recipe: Recipe, mark: Mark, cursor: int) -> Running | None:
        """The stream after the mark's window, unless the dataset's state does not lead there."""
        if mark.dataset_state is None and mark.iterator_state is None:
            return None
        running = Running(recipe, self.share.origin, self.share.base_seed)
        try:
            running.start(mark.dataset_state, mark.iterator_state)
            # Only now: `iter` may draw random numbers, which the first reading did not do here.
            running.rng = Rng.unpack(mark.rng)
            return running if self._reread(running, mark, cursor, recipe.check_rows) else None
        except LookupError as error:
            # Hugging Face's concatenated datasets cannot load what they saved in a worker.
            if not recipe.check_rows:
                raise  # Nothing would show that the replay is of the same dataset.
            adoption.logger.warning(
                "replaying %s, which failed on its own state: %r",
                adoption.describe(self.share.origin),
                error,
            )
            return None

    def _from_beginning(self, recipe: Recipe) -> Running:
        if self.share.adopted is None:
            running = Running(recipe, self.share.origin, None)
            running.start()
            return running
        running, adopted = adoption.open_adopted(recipe, self.share.origin, self.share.adopted)
        self._keep(replace(self.share, adopted=adopted))
        return running

    def _try_out(self, recipe: Recipe) -> None:
        """Before a stream is first shared or replayed, see that two builds of it begin alike."""
        origin, adopted = self.share.origin, self.share.adopted
        replayed = adopted is not None and not adoption.has_state(adopted) and bool(adopted.rows)
        if not replayed and self.share.slots.modulus == 1:
            return
        beginnings = []
        for trial in range(2):
            running = Running(recipe, origin, self.share.base_seed)
            if replayed and not origin.num_workers:
                running.rng = Rng.seeded(trial)  # What the old process drew is lost.
            running.start(*((adopted.dataset_state, adopted.iterator_state) if adopted else ()))
            with running.active():
                beginnings.append([fingerprint(row) for row in islice(running.rows, _TRIAL_ROWS)])
        if beginnings[0] != beginnings[1]:
            self._refuse(
                f"differs from run to run, so it cannot be {'replayed' if replayed else 'shared'}"
            )

    def _refuse(self, problem: str) -> NoReturn:
        raise StateError(
            f"{adoption.describe(self.share.origin)} {problem}",
            "seed the dataset and leave its files unchanged; if only the rows' content is random "
            "and their order is not, pass ElasticStream(check_rows=False)",
        )

    def _reread(self, running: Running, mark: Mark, cursor: int, check: bool) -> bool:
        with running.active():
            rows = list(islice(running.rows, mark.stop - mark.start))
        if len(rows) < mark.stop - mark.start:
            return False
        if check and (fingerprint(rows[0]), fingerprint(rows[-1])) != (
            mark.first_row,
            mark.last_row,
        ):
            return False
        self._hold(mark.start, rows, cursor)
        return True

    def _read(self, running: Running, cursor: int, check: bool) -> None:
        start, began = self.stop, time.perf_counter()
        # Windows end at multiples of their size, so that those of several streams end together.
        size = self._window - start % self._window
        rng = running.rng.pack()
        with running.active():
            # Many datasets report a stale state until they have yielded, so item 0 has none.
            states = running.states() if start else (None, None)
            reading = time.perf_counter()
            rows = list(islice(running.rows, 1))
            first_row = fingerprint(rows[0]) if rows else 0
            rows += islice(running.rows, size - 1) if rows else ()
            spent = time.perf_counter() - reading
        share = self.share
        if rows:
            # Read ahead, rows that share a buffer would all show its last content.
            suspect = len(rows) > 1 and (check or rows[0] is rows[1])
            if suspect and fingerprint(rows[0]) != first_row:
                raise StateError(
                    f"{adoption.describe(share.origin)} changes a row after yielding it",
                    "yield a copy, which shares no buffer with the next row",
                )
            last_row = fingerprint(rows[-1])
            mark = Mark(start, start + len(rows), first_row, last_row, states[0], states[1], rng)
            rules = tuple(rule for rule in share.rules if rule.below > start)
            share = replace(share, mark=self._lengthened(mark), rules=rules)
        self._keep(share if len(rows) == size else replace(share, length=start + len(rows)))
        self._hold(start, rows, cursor)

        overhead = time.perf_counter() - began - spent
        wanted, expected = max(_WINDOW_SECONDS, 20 * overhead), spent * self._window / size
        if expected < wanted and size == self._window:
            self._window = min(2 * self._window, _MAX_WINDOW)
        elif expected > 4 * wanted:
            self._window = max(self._window // 2, 1)

    def _lengthened(self, mark: Mark) -> Mark:
        """Reach back over short windows: an incomplete state may give one row again by chance."""
        marks = self._marks
        marks.append(mark)
        while len(marks) > 1 and mark.stop - marks[1].start >= _TRIAL_ROWS:
            del marks[0]
        return replace(marks[0], stop=mark.stop, last_row=mark.last_row)

    def _hold(self, start: int, rows: list[Any], cursor: int) -> None:
        """Keep the rows that are this share's to deliver."""
        self.stop = start + len(rows)
        indices = np.arange(start, self.stop)
        modulus, first, stop = self.share.slots
        wanted = indices >= cursor
        if modulus > 1:
            wanted &= (first <= indices % modulus) & (indices % modulus < stop)
        for modulus, first, stop, below in self.share.rules:
            wanted &= (indices >= below) | (indices % modulus < first) | (indices % modulus >= stop)
        if not wanted.all():
            indices, rows = indices[wanted], list(compress(rows, wanted.tolist()))
        self._indices, self._rows = indices, rows
