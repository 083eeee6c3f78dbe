"""What an `ElasticStream` saves in each worker. Only plain data, so `weights_only` reads it."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from torchkeel.state._values import Fields, brief

_FORMAT = "torchkeel.ElasticStream"


class Origin(NamedTuple):
    """Who a stream believes it is. With no workers, it sees no worker info."""

    rank: int
    world_size: int
    worker: int = 0
    num_workers: int = 0


class Slots(NamedTuple):
    """The items i of a stream with `first <= i % modulus < stop`."""

    modulus: int = 1
    first: int = 0
    stop: int = 1


WHOLE = Slots()


class Rule(NamedTuple):
    """The items of these slots with an index below `below` were delivered."""

    modulus: int
    first: int
    stop: int
    below: int


@dataclass(frozen=True, slots=True)
class Adopted:
    """Where a stock loader left a stream. That point is the stream's item 0."""

    dataset_state: Any
    iterator_state: Any
    base_seed: int | None
    batches: int
    """Delivered by the old rank, over all of its workers."""
    batched: bool
    batch_size: int | None
    drop_last: bool
    rows: int | None
    """Delivered by this stream. None until counted, if some worker may have run out."""


@dataclass(frozen=True, slots=True)
class Mark:
    """The states from which items `start` to `stop` were read, and fingerprints of two of them."""

    start: int
    stop: int
    first_row: int
    last_row: int
    dataset_state: Any
    iterator_state: Any
    rng: list[Any]
    fingerprint_version: int = 2


@dataclass(frozen=True, slots=True)
class Share:
    """A consumer's part of a stream."""

    origin: Origin
    slots: Slots = WHOLE
    rules: tuple[Rule, ...] = ()
    adopted: Adopted | None = None
    mark: Mark | None = None
    length: int | None = None
    """Known once reading has reached the end."""

    @property
    def base_seed(self) -> int | None:
        return self.adopted.base_seed if self.adopted else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "mark": self.mark and _plain(self.mark),
            "length": self.length,
            "origin": list(self.origin),
            "slots": list(self.slots),
            "rules": [list(rule) for rule in self.rules],
            "adopted": self.adopted and _plain(self.adopted),
        }


@dataclass(frozen=True, slots=True)
class Consumer:
    """One worker's shares, and for each the index below which it has delivered its slots."""

    place: Origin
    epoch: int | None
    seed: int
    rows: int | None
    """Delivered in this epoch; the sum over all consumers is the job's. None if not known."""
    shares: tuple[Share, ...] | None
    """None at the start of an epoch, which lays its streams out afresh."""
    cursors: tuple[int, ...] = ()
    balance: bool = True

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "version": 2,
            "place": list(self.place),
            "epoch": self.epoch,
            "seed": self.seed,
            "rows": self.rows,
            "shares": None if self.shares is None else [share.to_dict() for share in self.shares],
            "cursors": list(self.cursors),
            **({} if self.balance else {"balance": False}),
        }


def _plain(record: Adopted | Mark) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def is_consumer(state: object) -> bool:
    return isinstance(state, dict) and str(state.get("format")) == _FORMAT


def read_consumer(state: object, place: str | None) -> Consumer:
    top = Fields({"dataset_iter_state": state}, place)
    if not is_consumer(state):
        top.refuse("dataset_iter_state", "an ElasticStream's (`resume` adopts other states)")
    own = top.child("dataset_iter_state")
    own.check_version("ElasticStream", 2)
    shares = None
    if own.any("shares") is not None:
        listed = _items(own, "shares")
        shares = tuple(_read_share(listed.child(key)) for key in listed.data)
    return Consumer(
        place=_read_origin(own, "place"),
        epoch=own.optional_count("epoch"),
        seed=own.typed("seed", int),
        rows=own.optional_count("rows"),
        shares=shares,
        cursors=tuple(_counts(own, "cursors", len(shares or ()))),
        balance="balance" not in own.data or own.typed("balance", bool),
    )


def _items(holder: Fields, key: str) -> Fields:
    items = {f"[{index}]": item for index, item in enumerate(holder.typed(key, list))}
    return Fields(items, holder.place, f"{holder.path}{key}")


def _counts(holder: Fields, key: str, length: int) -> list[int]:
    items = _items(holder, key)
    if len(items.data) != length:
        holder.refuse(key, f"{length} ints")
    return [items.count(index) for index in items.data]


def _read_origin(holder: Fields, key: str) -> Origin:
    origin = Origin(*_counts(holder, key, 4))
    if origin.rank >= origin.world_size or origin.worker >= max(1, origin.num_workers):
        holder.refuse(key, "a rank, world size, worker and worker count")
    return origin


def _read_slots(holder: Fields, key: str, length: int) -> list[int]:
    modulus, first, stop, *_ = counts = _counts(holder, key, length)
    if not first < stop <= modulus:
        holder.refuse(key, f"a range of slots out of {brief(modulus)}")
    return counts


def _read_share(share: Fields) -> Share:
    adopted = mark = None
    if share.any("adopted") is not None:
        a = share.child("adopted")
        adopted = Adopted(
            dataset_state=a.any("dataset_state"),
            iterator_state=a.any("iterator_state"),
            base_seed=a.optional_count("base_seed"),
            batches=a.count("batches"),
            batched=a.typed("batched", bool),
            batch_size=a.optional_count("batch_size", 1),
            drop_last=a.typed("drop_last", bool),
            rows=a.optional_count("rows"),
        )
    if share.any("mark") is not None:
        m = share.child("mark")
        mark = Mark(
            start=m.count("start"),
            stop=m.count("stop", m.count("start") + 1),
            first_row=m.count("first_row"),
            last_row=m.count("last_row"),
            dataset_state=m.any("dataset_state"),
            iterator_state=m.any("iterator_state"),
            rng=m.typed("rng", list),
            fingerprint_version=m.optional_count("fingerprint_version", 1) or 1,
        )
    rules = _items(share, "rules")
    return Share(
        origin=_read_origin(share, "origin"),
        slots=Slots(*_read_slots(share, "slots", 3)),
        rules=tuple(Rule(*_read_slots(rules, key, 4)) for key in rules.data),
        adopted=adopted,
        mark=mark,
        length=share.optional_count("length"),
    )
