"""The states of all ranks of a job, and the shape that they should take."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchkeel.state._errors import StateError
from torchkeel.state._schema.facts import DISTRIBUTED
from torchkeel.state._schema.loader import LoaderState, StateDict, read
from torchkeel.state._schema.stream import is_consumer, read_consumer
from torchkeel.state._values import MAX_RANKS, brief, derived_seed, optional, spans

Saved = Sequence[Mapping[str, Any]]


class Loaded(list[StateDict]):
    """States by rank, and what their files told about them."""

    def __init__(
        self,
        states: Iterable[StateDict] = (),
        places: Sequence[str] = (),
        *,
        shared: bool = False,
        world_size: int | None = None,
        whole_batches: bool = False,
        counted: bool = False,
    ) -> None:
        super().__init__(states)
        self.places = places
        self.shared = shared
        self.world_size = world_size
        self.whole_batches = whole_batches
        self.counted = counted
        """Each rank wrote a file of its own, so a missing last one leaves no trace."""


@dataclass(frozen=True, slots=True)
class Job:
    """What the old job saved."""

    states: tuple[LoaderState, ...]
    """One per rank, or one that stands for all."""
    places: tuple[str, ...]
    known_world_size: int | None
    batch_size: int | None
    shared: bool = False
    """All ranks load one file, so they cannot be given different states."""
    whole_batches: bool = False
    """The trainer counts batches on several ranks, whatever the state counts."""
    counted: bool = False

    @property
    def first(self) -> LoaderState:
        return self.states[0]

    @property
    def world_size(self) -> int:
        if self.known_world_size is None:
            raise StateError(
                "one state does not tell how many ranks the job had",
                "pass the states of all ranks, or `old_world_size` (1 for a single process)",
                self.places[0],
            )
        return self.known_world_size

    @property
    def unconfirmed(self) -> bool:
        """Files were counted, and neither they nor the caller say that none is missing."""
        return self.counted and self.known_world_size is None

    @property
    def shows_order(self) -> bool:
        """The ranks are known to stride through one order."""
        return bool(self.first.sampler.elastic) or self.first.facts.order == DISTRIBUTED

    def require_count(self, call: Callable[..., str], advice: str = "") -> None:
        """`call` spells the caller's call with further arguments."""
        if self.unconfirmed:
            found = len(self.states)
            raise StateError(
                f"the states of {found} ranks were found, but the checkpoint does not record how "
                "many the job had, and the last may have died before it wrote",
                f"pass `old_world_size`. If it was {found}: {call(old_world_size=found)}"
                + (advice and f". {advice}"),
                self.places[-1],
            )

    def need_batch_size(self, why: str) -> int:
        if self.batch_size is None:
            raise StateError(
                f"{why}, so the position depends on the old batch size, which is not recorded",
                "pass `old_batch_size` (1 for batch_size=None)",
                self.places[0],
            )
        return self.batch_size

    def only(self, rank: int) -> "Job":
        """One rank as a job of its own, for samplers that do not deal from a common order."""
        state, place = self.states[rank], self.places[rank]
        return replace(self, states=(state,), places=(place,), known_world_size=1)

    def require_same(self, problem: str, describe: Callable[[LoaderState], Hashable]) -> None:
        if len(self.states) == 1:
            return
        groups = defaultdict(list)
        for rank, state in enumerate(self.states):
            groups[describe(state)].append(rank)
        if len(groups) > 1:
            odd = min(groups.values(), key=len)[0]
            listed = [f"rank {spans(ranks)}: {value}" for value, ranks in groups.items()]
            raise StateError(
                f"{problem} ({', '.join(listed[:6])}{', ...' if len(listed) > 6 else ''})",
                "use the states of one checkpoint, which all ranks saved at one step",
                self.places[odd],
            )

    def template(self, rank: int) -> LoaderState:
        """The old state from which a new rank takes all that is not its position."""
        state = self.states[rank % len(self.states)]
        seed = state.base_seed
        if rank >= len(self.states) and self.first.base_seed != self.states[-1].base_seed:
            seed = derived_seed("rank", rank, seed or 0)  # As before, no two ranks share a seed.
        return replace(state, base_seed=seed, batch_size=None)


@dataclass(frozen=True, slots=True)
class Shape:
    """The new job. None means the same as before for a size, and not known for a flag."""

    world_size: int | None = None
    num_workers: int | None = None
    batch_size: int | None = None
    dataset_size: int | None = None
    sampler_drop_last: bool | None = None
    drop_last: bool | None = None
    counts_samples: bool | None = None
    allow_repeats: bool = False
    drop_worker_states: bool = False

    def workers_for(self, state: LoaderState) -> int:
        return state.num_workers if self.num_workers is None else self.num_workers

    def changes_world(self, job: Job) -> bool:
        return self.world_size is not None and self.world_size != job.world_size

    def changes_batch(self, job: Job) -> bool:
        return self.batch_size not in (None, job.batch_size)


@dataclass(frozen=True, slots=True)
class Plan:
    """A way to go on. States are made on demand, since a training script needs only its own."""

    state_for: Callable[[int], LoaderState]
    consumed: int | None
    repeated: int = 0
    epoch: int | None = None
    unit: str = "samples"


def read_job(
    saved: Saved | Mapping[str, Any],
    old_world_size: int | None = None,
    old_batch_size: int | None = None,
) -> Job:
    """Parse all states, and settle how many ranks there were. A bare dict leaves that open."""
    old_world_size = optional("old_world_size", old_world_size, most=MAX_RANKS)
    old_batch_size = optional("old_batch_size", old_batch_size)
    bare = isinstance(saved, Mapping)
    dicts: Any = [saved] if bare else saved
    if not isinstance(dicts, Sequence) or isinstance(dicts, str | bytes) or not dicts:
        raise StateError(
            f"expected a list of loader states by rank, found {brief(saved)}",
            "`load` reads one from files",
        )
    files = saved if isinstance(saved, Loaded) and len(saved.places) == len(saved) else Loaded()
    places = tuple(files.places or (f"rank {rank}" for rank in range(len(dicts))))
    states = tuple(map(read, dicts, places))
    job = Job(states, places, None, None, files.shared, files.whole_batches, files.counted)
    job.require_same("the states are of different loaders", _describe_loader)
    job.require_same("the states record different `num_ranks`", lambda state: state.world_size)
    job.require_same("the states record different jobs", lambda state: state.facts)

    elastic = job.first.sampler.elastic
    claims = {
        "the number of states": len(states) if len(states) > 1 or files.counted else None,
        "the checkpoint": files.world_size,
        "the state's num_ranks": job.first.world_size,
        "the state's record": job.first.facts.world_size,
        "the stream's state": _stream_world_size(job),
        "the sampler's state": elastic.world_size if elastic else None,
        "`old_world_size`": old_world_size,
    }
    if elastic and len(states) <= elastic.world_size:
        del claims["the number of states"]  # Any of its ranks speak for all.
    said = {source: size for source, size in claims.items() if size is not None}
    if len(set(said.values())) > 1:
        listed = ", ".join(f"{size} by {source}" for source, size in said.items())
        raise StateError(
            f"the old number of ranks is {listed}",
            "pass the state of every data-parallel rank, once",
            places[-1] if files else None,
        )
    world_size = next(iter(said.values()), None if bare or files.shared else 1)
    if files.counted and list(said) == ["the number of states"]:
        world_size = None

    recorded = job.first.batch_size
    if recorded and old_batch_size not in (None, recorded):
        raise StateError(
            f"`old_batch_size` is {old_batch_size}, but the state records {recorded}",
            "leave it out",
            places[0],
        )
    return replace(job, known_world_size=world_size, batch_size=old_batch_size or recorded)


def _stream_world_size(job: Job) -> int | None:
    """An `ElasticStream` records it. For a list, the stream's plan names the missing ranks."""
    saved = job.first.workers[0].iterator_state
    if job.counted and is_consumer(saved):
        return read_consumer(saved, job.places[0]).place.world_size
    return None


def _describe_loader(state: LoaderState) -> str:
    if state.iterable:
        return "an iterable dataset"
    counted = "batches" if state.sampler.samples_yielded is None else "samples"
    return f"a {state.sampler.kind} sampler that counts {counted}"
