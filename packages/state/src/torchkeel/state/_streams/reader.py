"""Read one share of a stream ahead, a window of about 20 milliseconds at a time.

Swapping the random generators and copying the dataset's state cost too much to do for each row,
and between rows the generators belong to the training code. So a `Mark` holds the states at a
window's start, and a resume reads that window again. Doing so also tests the dataset's state: if
the rows come out differently, the stream is replayed from its beginning instead.

A window also ends at a number of bytes. If the dataset's state is dear to copy, several such
windows share one mark.
"""

import time
from dataclasses import replace
from functools import partial
from itertools import compress, islice
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from torchkeel.state._errors import StateError
from torchkeel.state._schema.stream import Mark, Share
from torchkeel.state._streams import adoption, trials
from torchkeel.state._streams.fingerprint import BLANK, fingerprint
from torchkeel.state._streams.rng import Rng
from torchkeel.state._streams.running import Recipe, Running, describe
from torchkeel.state._streams.sizes import size_of

_WINDOW_SECONDS = 0.016
_MAX_WINDOW = 2**14
_MAX_BYTES = 2**25
_CHUNK = 64
_TRANSFER_RATE = 10**9
"""Bytes a second at which a worker's state reaches the main process, roughly."""


class Reader:
    """Holds the undelivered rows of one window. The dataset is built at the first `fill`."""

    def __init__(self, share: Share, readers: int) -> None:
        self._running: Running | None = None
        self._window = min(trials.ROWS, _MAX_WINDOW)
        self._max_bytes = _MAX_BYTES // readers
        self._trial: list[int] | None = None
        self._mark_cost = 0.0
        self._renew_after = 0.0
        self._state_bytes = 0
        self._indices: NDArray[np.int64] = np.empty(0, np.int64)
        self._rows: list[Any] = []
        self._marks: list[Mark] = []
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
                self._read(recipe, self._running, cursor)
            else:
                return True
        if self._running is not None and self.stop == self.share.length:
            self._running.skip(1)  # After a resume it has not seen its end, where it may reset.
            if recipe.on_end:
                recipe.on_end(self._running.rng)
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
        mark, origin = self.share.mark, self.share.origin
        if mark is None:
            if recipe.check_rows and recipe.trainers_seeding is None:
                trials.require_own_part(recipe, origin, same_rng=self.share.adopted is not None)
            running = self._from_beginning(recipe)
            if recipe.check_rows:
                self._try_out(recipe)
            return running
        if restored := self._from_mark(recipe, mark, cursor):
            return restored
        running = self._from_beginning(recipe)
        adoption.replay(running, origin, mark.start)
        if not self._reread(running, mark, cursor, recipe.check_rows):
            self._refuse("gives other rows than before the checkpoint")
        return running

    def _from_mark(self, recipe: Recipe, mark: Mark, cursor: int) -> Running | None:
        """The stream after the mark's window, unless the dataset's state does not lead there."""
        if mark.dataset_state is None and mark.iterator_state is None:
            return None
        if recipe.check_rows and mark.first_row == mark.last_row == BLANK:
            return None  # Nothing would show that the state is incomplete.
        running = Running(recipe, self.share.origin, self.share.base_seed)
        try:
            running.start(mark.dataset_state, mark.iterator_state)
            # Only now: `iter` may draw random numbers, which the first reading did not do here.
            running.rng = Rng.unpack(mark.rng)
            if self._reread(running, mark, cursor, recipe.check_rows):
                return running
        except LookupError as error:
            if not (recipe.check_rows or running.from_hugging_face):
                raise  # Nothing would show that the replay is of the same dataset.
            adoption.logger.warning(
                "replaying %s, which failed on its own state: %r",
                describe(self.share.origin),
                error,
            )
        running.close()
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
        """See that a second build begins alike, now, while seeding the dataset can still help."""
        origin, adopted = self.share.origin, self.share.adopted
        begin = partial(trials.beginning, recipe, origin, self.share.base_seed)
        if adopted is None:
            self._trial = trials.first_reading(recipe, origin)
        elif not adoption.has_state(adopted) and adopted.rows:
            # What an old process without workers drew from its generators is lost.
            rngs = [None if origin.num_workers else Rng.seeded(trial) for trial in range(2)]
            if begin(rngs[0]) != begin(rngs[1]):
                self._refuse("differs from run to run, so it cannot be replayed")
        elif self.share.slots.modulus > 1:
            states = adopted.dataset_state, adopted.iterator_state
            if begin(None, states) != begin(None, states):
                self._refuse("differs from run to run, so it cannot be shared")

    def _needs_state(self, recipe: Recipe, rows: list[Any]) -> bool:
        """Whether the first rows differ from the trial's, in a way that the state accounts for."""
        trial, self._trial = self._trial, None
        if trial is None or [fingerprint(row) for row in rows[: trials.ROWS]] == trial[: len(rows)]:
            return False
        if self.share.slots.modulus > 1:
            self._refuse("differs from run to run, so it cannot be shared")
        if not trials.state_is_complete(recipe, self.share.origin, None):
            self._refuse("differs from run to run, so it could never be resumed")
        return True

    def _refuse(self, problem: str) -> NoReturn:
        raise StateError(
            f"{describe(self.share.origin)} {problem}",
            "seed the dataset and leave its files unchanged; if only the rows' content is random "
            "and their order is not, pass check_rows=False to ElasticStream or attach",
        )

    def _reread(self, running: Running, mark: Mark, cursor: int, check: bool) -> bool:
        """Read the mark's rows again, and hold on only to those that are still to be delivered."""
        start, version = min(max(mark.start, cursor), mark.stop - 1), mark.fingerprint_version
        with running.active():
            rows = list(islice(running.rows, 1))
            if not rows or (check and fingerprint(rows[0], version) != mark.first_row):
                return False
            first_row = fingerprint(rows[0])
            if start > mark.start:
                rows = list(islice(running.rows, start - mark.start - 1, start - mark.start))
            rows += islice(running.rows, mark.stop - start - 1) if rows else ()
        if len(rows) < mark.stop - start:
            return False
        if check and fingerprint(rows[-1], version) != mark.last_row:
            return False
        self._marks = [replace(mark, first_row=first_row, fingerprint_version=2)]
        self._hold(start, rows, cursor)
        return True

    def _read(self, recipe: Recipe, running: Running, cursor: int) -> None:
        start, began = self.stop, time.perf_counter()
        # Windows end at multiples of their size, so that those of several streams end together.
        size = self._window - start % self._window
        rng, renew = running.rng.pack(), self._renew_after <= 0
        with running.active():
            copying = time.perf_counter()
            states = running.states() if renew else (None, None)
            reading = time.perf_counter()
            rows = list(islice(running.rows, 1))
            first_row = fingerprint(rows[0]) if rows else 0
            ended = not rows or self._read_on(running, rows, size)
            spent = time.perf_counter() - reading
        share = self.share
        if rows:
            # Read ahead, rows that share a buffer would all show its last content.
            suspect = len(rows) > 1 and (recipe.check_rows or rows[0] is rows[1])
            if suspect and fingerprint(rows[0]) != first_row:
                raise StateError(
                    f"{describe(share.origin)} changes a row after yielding it",
                    "yield a copy, which shares no buffer with the next row",
                )
            # Many datasets report a stale state until they have yielded, so item 0 mostly has none.
            if not start and not self._needs_state(recipe, rows):
                states = None, None
            mark = Mark(
                start,
                start + len(rows),
                first_row,
                fingerprint(rows[-1]),
                states[0],
                states[1],
                rng,
            )
            rules = tuple(rule for rule in share.rules if rule.below > start)
            share = replace(share, mark=self._lengthened(mark, renew), rules=rules)
        self._keep(replace(share, length=start + len(rows)) if ended else share)
        self._hold(start, rows, cursor)

        if renew:
            self._mark_cost = reading - copying
            if running.from_hugging_face:
                self._state_bytes = size_of(states, 32)
        if len(rows) < size:
            self._renew_after = (20 * self._mark_cost if renew else self._renew_after) - spent
        else:
            self._renew_after = 0
            self._resize(running, time.perf_counter() - began - spent, spent, size)

    def _read_on(self, running: Running, rows: list[Any], size: int) -> bool:
        """Add rows up to `size`, or until the bytes are used up. True if the stream ended."""
        left = self._max_bytes - (each := size_of(rows[0]))
        chunk = size if isinstance(rows[0], int | float) else _CHUNK  # Only these cannot grow.
        while (count := min(size - len(rows), left // each, chunk)) > 0:
            before = len(rows)
            rows += islice(running.rows, count)
            if len(rows) < before + count:
                return True
            each = size_of(rows[-1])
            left -= count * each
        return False

    def _resize(self, running: Running, overhead: float, spent: float, size: int) -> None:
        overhead += self._state_bytes / _TRANSFER_RATE
        wanted, expected = max(_WINDOW_SECONDS, 20 * overhead), spent * self._window / size
        most = _MAX_WINDOW
        if running.from_hugging_face:  # Its rows are slow enough to pay for short windows.
            most = min(most, max(512, self._state_bytes // 256))
        if expected < wanted and size == self._window and 2 * size <= most:
            self._window *= 2
        elif expected > 4 * wanted:
            self._window = max(self._window // 2, 1)

    def _lengthened(self, mark: Mark, renewed: bool) -> Mark:
        """Reach back over short windows: an incomplete state may give one row again by chance."""
        marks = self._marks
        if renewed:
            marks.append(mark)
        while len(marks) > 1 and mark.stop - marks[1].start >= trials.ROWS:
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
