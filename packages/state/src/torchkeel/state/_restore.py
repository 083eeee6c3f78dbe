"""Put a state into a live loader, and see that nothing undoes it before the first batch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import DistributedSampler

from torchkeel.state import _upstream
from torchkeel.state._epochs import mismatch
from torchkeel.state._errors import StateError
from torchkeel.state._live import Live
from torchkeel.state._map_style.position import rank_length
from torchkeel.state._map_style.sampler import ElasticSampler
from torchkeel.state._schema.loader import LoaderState, WorkerState, parse
from torchkeel.state._streams.dataset import ElasticStream


def require_recorded_order(state: LoaderState, live: Live) -> None:
    """In mid-epoch, the position means other samples if any of these has changed."""
    if state.finished or state.iterable or not state.batches_yielded:
        return
    now = live.facts
    if now.shuffle is None and live.known_order:
        now = replace(now, shuffle=False)
    for name in ("size", "shuffle", "seed") if now.shuffle else ("size", "shuffle"):
        saved, found = getattr(state.facts, name), getattr(now, name)
        if saved is not None and found is not None and saved != found:
            raise StateError(
                f"the sampler's {name} is {found!r}, but was {saved!r} when saved, so the position "
                "means other samples",
                "restore that, or start a new epoch without the state",
            )


def is_at_end(live: Live, consumed: int | None) -> bool:
    """Whether that many samples leave the ranks of a distributed sampler no batch."""
    if not (consumed and live.size and live.world_size and live.batch_size):
        return False
    left = rank_length(max(live.size - consumed, 0), live.world_size, bool(live.facts.drop_last))
    return left < (live.batch_size if live.drop_last else 1)


def restore(loader: Any, live: Live, state: LoaderState, epoch: int | None, at_end: bool) -> None:
    """`at_end` says that the epoch has no batch left, so that the caller may begin the next."""
    running = _upstream.running_iterator(loader)
    if running is not None and not _upstream.is_own_loader(loader):
        raise StateError(
            f"the {type(loader).__name__} is iterating and has read a batch ahead",
            "call resume() before iter(loader), or use attach(accelerator)",
        )
    sampler, replayed = live.sampler, _batches_to_replay(state)
    if replayed:
        state = _at_start(state)
        workers = (WorkerState(),) * len(state.workers)
        state = replace(state, workers=workers, last_yielded=len(workers) - 1)
    known = sampler.epoch if epoch is None and live.kind == "distributed" else epoch
    loader.load_state_dict(replace(state, sampler=state.sampler._with_epoch(known)).to_dict())
    if running is not None:
        _upstream.redirect_iterator(running, loader)
    if replayed:
        _upstream.around_next_iterator(loader, partial(_replay, replayed))
    elif isinstance(loader.dataset, ElasticStream):
        loader.dataset._epoch.pin(epoch)
    elif isinstance(sampler, DistributedSampler):
        if isinstance(sampler, ElasticSampler):
            sampler._epoch.pin(epoch, or_next=at_end)
        elif epoch is not None:
            sampler.set_epoch(epoch)
        held = epoch if state.batches_yielded and not state.finished else None
        _upstream.around_next_iterator(loader, _EpochGuard(sampler, held, at_end))


def _at_start(state: LoaderState) -> LoaderState:
    sampler = state.sampler._at(0, 0, state.sampler.samples_yielded is not None)
    return replace(state, sampler=sampler, snapshot_step=0, steps_since_snapshot=0)


def _batches_to_replay(state: LoaderState) -> int:
    """Of an iterable dataset without a state.

    torchdata would replay them too, but counts them twice, so that the next resume skips too many.
    """
    if not state.iterable or state.finished or any(each.has_state for each in state.workers):
        return 0
    return state.batches_yielded


def _replay(batches: int, saved: dict[str, Any], start: Callable[[Any], Any]) -> Any:
    iterator = start(saved)
    if (found := sum(1 for _ in islice(iterator, batches))) < batches:
        raise StateError(
            f"the state is after {batches} batches, but the dataset gives only {found}",
            "resume on the same dataset, or start a new epoch without the state",
        )
    return iterator


class _EpochGuard:
    """Looks at the epoch as the pass starts, since `set_epoch` may come after `resume`."""

    def __init__(self, sampler: Any, epoch: int | None, at_end: bool) -> None:
        self.sampler, self.epoch, self.at_end = sampler, epoch, at_end

    def __call__(self, saved: dict[str, Any], start: Callable[[Any], Any]) -> Any:
        state, chosen = parse(saved), self.sampler.epoch
        if self.epoch not in (None, chosen):
            if not (self.at_end and chosen - 1 == self.epoch):
                raise mismatch(self.epoch or 0, chosen)
            state = _at_start(state)
            if elastic := state.sampler.elastic:
                elastic = replace(elastic, position=0, epoch=chosen)
                state = replace(state, sampler=state.sampler._with_elastic(elastic))
        return start(replace(state, sampler=state.sampler._with_epoch(chosen)).to_dict())
