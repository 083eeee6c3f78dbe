"""The sampler's part of a loader state, in each place where torchdata 0.8 to 0.11 put it."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torchkeel.state._values import Fields

SamplerKind = Literal["plain", "distributed", "shuffle", "elastic", "custom"]
NAMES: dict[SamplerKind, str] = {
    "plain": "a sampler without state",
    "distributed": "StatefulDistributedSampler",
    "shuffle": "shuffle=True",
    "elastic": "ElasticSampler",
    "custom": "a custom stateful sampler",
}
ONE_ORDER = ("plain", "distributed", "elastic")
"""The kinds whose ranks can be taken to stride through one order."""
ORDERS = ("torch", "indexed")
BATCHES = "_sampler_iter_yielded"
_SAMPLER, _ITERATOR = "_index_sampler_state", "_sampler_iter_state"
_SAMPLES, _OWN, _OWN_ITERATOR = "samples_yielded", "sampler_state", "sampler_iter_state"
_ELASTIC = "torchkeel.ElasticSampler"


@dataclass(frozen=True, slots=True)
class ElasticPosition:
    """What an `ElasticSampler` saves. It is the same on every rank."""

    position: int
    """Samples dealt in this epoch, over all ranks."""
    epoch: int | None
    """None in a position taken from a stock sampler, which holds under the caller's epoch."""
    world_size: int
    size: int
    seed: int
    shuffle: bool
    order: str
    drop_last: bool

    @classmethod
    def read(cls, fields: Fields) -> "ElasticPosition":
        if fields.data.get("format") != _ELASTIC:
            fields.refuse("format", f"{_ELASTIC!r} (`resume` adopts other samplers' states)")
        fields.check_version("ElasticSampler", 1)
        if fields.typed("order", str) not in ORDERS:
            fields.refuse("order", f"one of {ORDERS}")
        size = fields.count("size")
        return cls(
            position=fields.count("position", most=size),
            epoch=fields.optional_count("epoch"),
            world_size=fields.count("world_size", 1),
            size=size,
            seed=fields.typed("seed", int),
            shuffle=fields.typed("shuffle", bool),
            order=fields.typed("order", str),
            drop_last=fields.typed("drop_last", bool),
        )

    def to_dict(self) -> dict[str, Any]:
        # With workers this runs for every batch, and `asdict` would cost more than the batch.
        return {"format": _ELASTIC, "version": 1, **{k: getattr(self, k) for k in self.__slots__}}


@dataclass(frozen=True, slots=True)
class SamplerState:
    """The sampler as of the loader's last snapshot."""

    kind: SamplerKind
    """`plain` saves nothing itself: sequential, `DistributedSampler` and torch's random samplers
    look alike. `distributed` is `StatefulDistributedSampler`, and `shuffle` is `shuffle=True`."""
    batches_yielded: int
    samples_yielded: int | None
    """None where only batches are counted: `batch_size=None`, or another batch sampler."""
    state: Any = None
    iterator_state: Any = None
    elastic: ElasticPosition | None = None
    legacy: bool = False
    """Written by torchdata 0.8 to 0.10."""
    _batching: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def own_count(self) -> int | None:
        """The count that torchdata's stateful samplers keep beside the loader's."""
        holder = {"distributed": self.state, "shuffle": self.iterator_state}.get(self.kind)
        return None if holder is None else int(holder["yielded"])

    @property
    def count(self) -> int:
        """The loader's own count: samples where it has them, else batches."""
        return self.batches_yielded if self.samples_yielded is None else self.samples_yielded

    @property
    def epoch(self) -> int | None:
        """None unless the sampler records it."""
        if self.elastic:
            return self.elastic.epoch
        epoch = self.state.get("epoch") if self.kind == "distributed" else None
        return epoch if isinstance(epoch, int) else None

    @property
    def generator(self) -> Any:
        """The state from which `shuffle=True` draws this epoch's order."""
        return self.iterator_state["generator"]

    def _with_generator(self, generator: Any) -> "SamplerState":
        return replace(self, iterator_state={**self.iterator_state, "generator": generator})

    def _with_elastic(self, elastic: ElasticPosition) -> "SamplerState":
        known = self.iterator_state if self.elastic else {}
        own = {**known, **elastic.to_dict()}
        return replace(self, kind="elastic", state=None, iterator_state=own, elastic=elastic)

    def _with_epoch(self, epoch: int | None) -> "SamplerState":
        """After 0.11, torchdata's distributed sampler refuses a state without its epoch."""
        if self.kind != "distributed" or epoch is None:
            return self
        return replace(self, state={**self.state, "epoch": epoch})

    def _as_kind(self, kind: SamplerKind) -> "SamplerState":
        """The state for another of the stock samplers that deal in `DistributedSampler`'s order."""
        if kind == self.kind:
            return self
        own = {"yielded": 0} if kind == "distributed" else None
        return replace(self, kind=kind, state=own, iterator_state=None, elastic=None)

    def _at(self, samples: int, batches: int, counts_samples: bool) -> "SamplerState":
        """Moved to a position, with every counter in agreement."""
        own, iterator = self.state, self.iterator_state
        if self.kind == "distributed":
            own = {**own, "yielded": samples}
        elif self.kind == "shuffle":
            iterator = {**iterator, "yielded": samples}
        return replace(
            self,
            batches_yielded=batches,
            samples_yielded=samples if counts_samples else None,
            state=own,
            iterator_state=iterator,
            legacy=False,
        )


def read(core: Fields) -> SamplerState:
    outer, inner = core.any(_SAMPLER), core.any(_ITERATOR)
    legacy = (
        inner is None
        and isinstance(outer, dict)
        and _SAMPLES in outer
        and outer.keys() <= {_SAMPLES, _OWN, _OWN_ITERATOR}
    )
    if legacy or (outer is None and isinstance(inner, dict) and _SAMPLES in inner):
        holder, keys = core.child(_SAMPLER if legacy else _ITERATOR), (_OWN, _OWN_ITERATOR)
        samples, batching = holder.count(_SAMPLES), dict(holder.data)
    else:
        holder, keys, samples, batching = core, (_SAMPLER, _ITERATOR), None, {}
        if inner is not None:
            core.typed(_ITERATOR, dict)
    own, iterator = (holder.data.get(key) for key in keys)

    kind: SamplerKind = "plain" if own is None and iterator is None else "custom"
    elastic = None
    if iterator is None and isinstance(own, dict) and "yielded" in own:
        kind = "distributed"
        holder.child(keys[0]).count("yielded")
    elif own is None and isinstance(iterator, dict):
        if str(iterator.get("format")) == _ELASTIC:
            kind, elastic = "elastic", ElasticPosition.read(holder.child(keys[1]))
        elif iterator.keys() >= {"yielded", "generator"}:
            kind = "shuffle"
            holder.child(keys[1]).count("yielded")
            if not hasattr(iterator["generator"], "dtype"):
                holder.child(keys[1]).refuse("generator", "a tensor")
    return SamplerState(
        kind, core.count(BATCHES), samples, own, iterator, elastic, legacy, batching
    )


def write(sampler: SamplerState) -> dict[str, Any]:
    outer, inner = sampler.state, sampler.iterator_state
    if sampler.samples_yielded is not None:
        batching = {**sampler._batching, _SAMPLES: sampler.samples_yielded}
        for key, value in ((_OWN, outer), (_OWN_ITERATOR, inner)):
            if value is not None:
                batching[key] = value
            elif batching.get(key) is not None:
                del batching[key]
        outer, inner = (batching, None) if sampler.legacy else (None, batching)
    return {_SAMPLER: outer, _ITERATOR: inner, BATCHES: sampler.batches_yielded}
