"""In the training script: restore a loader from the states of a job of any shape."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from torchkeel.state._errors import StateError
from torchkeel.state._indexed import plan as indexed
from torchkeel.state._indexed.sampler import ElasticSampler, position_of, require_same_order
from torchkeel.state._live import Live, look_at, reads_everything
from torchkeel.state._model.job import Job, Plan, Saved, Shape, read_job
from torchkeel.state._model.sampler import SamplerState
from torchkeel.state._reshard import warn_of_repeats
from torchkeel.state._streams import plan as streams
from torchkeel.state._streams.dataset import ElasticStream

_ONE_ORDER = {"plain", "distributed", "elastic"}
_NAMES = {
    "plain": "a sampler without state",
    "distributed": "StatefulDistributedSampler",
    "shuffle": "shuffle=True",
    "elastic": "ElasticSampler",
    "custom": "a custom stateful sampler",
}


@dataclass(frozen=True, slots=True)
class Resumed:
    """What `resume` found."""

    epoch: int | None
    """The epoch to go on with, or None if the state does not record it."""
    samples_consumed: int | None
    """By all old ranks in that epoch. None where a state does not show it."""
    repeated: int
    """Above 0 only with `allow_repeats`. It counts batches where their size is not known."""
    old_world_size: int


def resume(
    loader: StatefulDataLoader[Any],
    saved: Saved | Mapping[str, Any],
    *,
    old_batch_size: int | None = None,
    old_world_size: int | None = None,
    allow_repeats: bool = False,
    drop_worker_states: bool = False,
) -> Resumed:
    """Use in place of `loader.load_state_dict(saved[rank])`, on any ranks, workers and batch size.

    `saved` holds the states of all old ranks. The new shape is read from the loader, and no
    collective runs. The loader is unchanged if this raises. With a stock sampler, call
    `set_epoch` as before: its state records neither epoch nor seed.

    The other arguments are those of `reshard`.
    """
    live = look_at(loader)
    job = read_job(saved, old_world_size, old_batch_size)
    if loader.num_workers and not loader.in_order:
        raise StateError(
            "with in_order=False the delivered batches are not the first ones",
            "use in_order=True, before and after a checkpoint",
        )
    iterable = isinstance(loader.dataset, IterableDataset)
    if iterable != job.first.iterable:
        kinds = ["a map-style", "an iterable"]
        raise StateError(
            f"the state is of {kinds[not iterable]} dataset, but the loader has {kinds[iterable]}",
            "pass the state of this loader; `key` picks one in load()",
            job.places[0],
        )
    shape = Shape(
        world_size=live.world_size,
        num_workers=loader.num_workers,
        batch_size=live.batch_size,
        dataset_size=live.size,
        drop_last=live.drop_last,
        counts_samples=live.counts_samples,
        allow_repeats=allow_repeats,
        drop_worker_states=drop_worker_states,
    )
    rank = live.rank or 0
    if isinstance(loader.dataset, ElasticStream):
        plan = streams.plan(job, shape, loader.dataset.seed)
        job = replace(job, known_world_size=len(job.states))
    else:
        job = _check_ranks(job, live)
        if iterable and streams.is_elastic(job.first):
            raise StateError("an ElasticStream saved this state", "wrap the dataset in one again")
        plan = streams.keep(job, shape) if iterable else _plan_indexed(job, shape, live, loader)

    state = plan.state_for(rank).to_dict()
    warn_of_repeats(plan)
    loader.load_state_dict(state)
    for part in (loader.dataset, live.sampler):
        if isinstance(part, ElasticStream | ElasticSampler):
            part._epoch.pin(plan.epoch)
        elif isinstance(part, DistributedSampler) and plan.epoch is not None:
            part.set_epoch(plan.epoch)
    return Resumed(plan.epoch, plan.consumed, plan.repeated, job.world_size)


def _check_ranks(job: Job, live: Live) -> Job:
    """Refuse a change of ranks that the sampler cannot follow, or that cannot be seen."""
    if job.known_world_size is None and reads_everything(live):
        return replace(job, known_world_size=1)
    if live.resizable or job.world_size == (live.world_size or 1):
        return job
    name = type(live.sampler).__name__
    if job.first.iterable:
        problem = "a plain iterable dataset shows neither its rank nor their number"
        remedy = "wrap it in ElasticStream"
    elif live.world_size is None:
        problem = f"the loader's {name} has no rank"
        remedy = "use DistributedSampler, or if each rank has data of its own, pass [its state]"
    else:
        problem = f"{name} may deal to {live.world_size} ranks in another order"
        remedy = "keep the number of ranks, or use DistributedSampler or ElasticSampler"
    raise StateError(f"the states are of {job.world_size} ranks, but {problem}", remedy)


def _plan_indexed(job: Job, shape: Shape, live: Live, loader: Any) -> Plan:
    shares = loader.generator is not None and loader.generator is getattr(
        live.sampler, "generator", None
    )
    job = indexed.in_step(job, shares)
    first, saved = job.first, job.first.sampler
    under_way = first.batches_yielded and not first.finished
    if live.unrepeatable and under_way:
        raise StateError(
            f"the order of the loader's {type(live.sampler).__name__} was not saved and cannot be "
            "drawn again",
            "use shuffle=True with `batch_size`, or a DistributedSampler, from the next epoch on",
        )
    one_order = live.resizable and saved.kind in _ONE_ORDER
    if not one_order and live.kind not in (None, saved.kind):
        raise StateError(
            f"the state is of {_NAMES[saved.kind]}, but the loader has {_NAMES[live.kind]}",
            "build the loader as the old job did",
            job.places[0],
        )
    if live.batch_size is None and saved.kind != "plain":
        # A custom batch sampler's counters are its own, however much they look like others.
        custom = [replace(s, sampler=replace(s.sampler, kind="custom")) for s in job.states]
        job = replace(job, states=tuple(custom))
    if job.batch_size is None and loader.batch_sampler is None and saved.samples_yielded is None:
        job = replace(job, batch_size=1 if live.batch_size == 1 else None)
    if not one_order:
        own = job.only(min(live.rank or 0, len(job.states) - 1))
        plan = indexed.plan(own, replace(shape, world_size=None))
        total = plan.consumed and plan.consumed * job.world_size
        return replace(plan, state_for=lambda _: plan.state_for(0), consumed=total)

    if saved.elastic:
        require_same_order(saved.elastic, live.sampler)
    elif (
        live.kind == "elastic"
        and under_way
        and live.sampler.shuffle
        and live.sampler.order != "torch"
    ):
        raise StateError(
            "a stock sampler's position means other samples in the indexed order",
            'finish this epoch with order="torch"',
        )

    def convert(sampler: SamplerState) -> SamplerState:
        if live.kind == "elastic":
            return sampler.with_elastic(position_of(live.sampler, epoch=sampler.epoch))
        return sampler.as_kind(live.kind or "plain")

    shape = replace(shape, sampler_drop_last=bool(getattr(live.sampler, "drop_last", False)))
    alike = live.kind == saved.kind and live.counts_samples == (saved.samples_yielded is not None)
    return indexed.plan(job, shape, None if alike else convert, live.kind == "elastic")
