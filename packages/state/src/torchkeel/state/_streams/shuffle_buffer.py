"""The shuffle buffer of `datasets`, in the same order, with a state that holds the buffer.

It works in rounds: fill the buffer, permute it, give out about half and keep the rest. We save the
kept rows, the generator and the source's state as each round begins, and count what is given out.
A resume reads that round's fill again, which also tests the source's state.
"""

import copy
import functools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import iterable_dataset as upstream

from torchkeel.state import _pickles
from torchkeel.state._streams.fingerprint import fingerprint

Keyed = tuple[Any, Any]


class _Rows:
    """The buffer as a list of (key, row)."""

    @staticmethod
    def length(item: Keyed) -> int:
        return 1

    @staticmethod
    def digest(item: Keyed) -> int:
        return fingerprint(item[1])

    @staticmethod
    def split(items: list[Keyed], order: Any, given: int) -> tuple[list[Keyed], list[Keyed]]:
        shuffled = [items[index] for index in order.tolist()]
        return shuffled[:given], shuffled[given:]

    @staticmethod
    def pack(items: list[Keyed]) -> bytes | None:
        try:
            return pickle.dumps([row for _, row in items])
        except (pickle.PicklingError, TypeError, AttributeError):
            return None

    @staticmethod
    def unpack(raw: bytes, fill: list[Keyed]) -> list[Keyed]:
        try:
            rows = _pickles.loads_like(raw, [row for _, row in fill[:16]])
        except _pickles.ForbiddenError as error:
            raise LookupError(f"the shuffle buffer holds {error}, which could run code") from None
        return list(enumerate(rows))


class _Tables:
    """The buffer as a list of (key, Arrow table)."""

    @staticmethod
    def length(item: Keyed) -> int:
        return len(item[1])

    @staticmethod
    def digest(item: Keyed) -> int:
        return fingerprint([len(item[1]), item[1].slice(0, 1).to_pylist()])

    @staticmethod
    def split(items: list[Keyed], order: Any, given: int) -> tuple[list[Keyed], list[Keyed]]:
        key, shuffled = items[-1][0], pa.concat_tables([table for _, table in items]).take(order)
        return [(key, shuffled.slice(0, given))], [(key, shuffled.slice(given))]

    @staticmethod
    def pack(items: list[Keyed]) -> bytes:
        [(_, table)], sink = items, pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return bytes(sink.getvalue())

    @staticmethod
    def unpack(raw: bytes, fill: list[Keyed]) -> list[Keyed]:
        table = pa.ipc.open_stream(raw).read_all()
        table.validate(full=True)
        return [(0, table)]


class SavedShuffle(upstream.BufferShuffledExamplesIterable):  # type: ignore[misc]
    def _init_state_dict(self) -> dict[str, Any]:
        self.ex_iterable._init_state_dict()
        self._state_dict: dict[str, Any] = {"round": None, "given": 0, "type": type(self).__name__}
        return self._state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> Any:
        return upstream._BaseExamplesIterable.load_state_dict(self, state_dict)

    def __iter__(self) -> Iterator[Keyed]:
        return self._rounds(_Rows, self.ex_iterable.__iter__)

    def _iter_arrow(self) -> Iterator[Keyed]:
        return self._rounds(_Tables, lambda: self.ex_iterable.iter_arrow())

    def _rounds(self, form: Any, read: Callable[[], Iterator[Keyed]]) -> Iterator[Keyed]:
        state = self._state_dict or self._init_state_dict()
        generator, saved, skip = copy.deepcopy(self.generator), state["round"], state["given"]
        kept: list[Keyed] = []
        held, packed = 0, None
        if saved:
            generator.bit_generator.state = saved["generator"]
            held, packed = saved["held"], saved["kept"]
            if saved["source"] is not None:
                self.ex_iterable.load_state_dict(saved["source"])
        # A source that has not yielded yet is at its start, whatever its state says.
        position = saved["source"] if saved else None
        source, full = read(), True
        while full:
            fill, total, full = [], held, False
            for item in source:
                fill.append(item)
                total += form.length(item)
                if full := total >= self.buffer_size:
                    break
            ends = [total, *map(form.digest, fill[:1] + fill[-1:])]
            if saved:
                if ends != saved["fill"] or (held and packed is None):
                    raise LookupError("the shuffle buffer cannot be filled as it was")
                kept, saved = form.unpack(packed, fill) if held else [], None
            if not total:
                return
            state["round"] = {
                "source": position,
                "generator": generator.bit_generator.state,
                "held": held,
                "kept": packed,
                "fill": ends,
            }
            held = self.buffer_size // 2 if full else 0
            given, kept = form.split(kept + fill, generator.permutation(total), total - held)
            for count in range(skip, len(given)):
                state["given"] = count + 1
                yield given[count]
            state["given"], skip = len(given), 0
            if full:
                position, packed = self.ex_iterable.state_dict(), form.pack(kept)

    # The base class names itself when it makes a variant.
    def shift_rngs(self, *args: Any, **options: Any) -> Any:
        return converted(super().shift_rngs(*args, **options))

    def shuffle_data_sources(self, *args: Any, **options: Any) -> Any:
        return converted(super().shuffle_data_sources(*args, **options))

    def shard_data_sources(self, *args: Any, **options: Any) -> Any:
        return converted(super().shard_data_sources(*args, **options))

    def reshard_data_sources(self) -> Any:
        return converted(super().reshard_data_sources())


def converted(stage: Any) -> Any:
    if type(stage) is not upstream.BufferShuffledExamplesIterable:
        return stage
    return SavedShuffle(stage.ex_iterable, stage.buffer_size, stage.generator)


@functools.cache
def gives_stock_order() -> bool:
    """Other releases of `datasets` shuffle otherwise. Their streams are replayed instead."""

    def tables() -> Iterator[Keyed]:
        return ((at, pa.table({"id": [at, at + 1, at + 2]})) for at in range(0, 30, 3))

    def order(stage: Any) -> list[Any]:
        stage._init_state_dict()
        rows = [row for _, row in stage]
        stage._init_state_dict()
        return rows + [table.to_pylist() for _, table in stage.iter_arrow()]

    source = upstream.ArrowExamplesIterable(tables, {})
    stock = upstream.BufferShuffledExamplesIterable(source, 7, np.random.default_rng(0))
    return stock.iter_arrow is not None and order(stock) == order(converted(stock))
