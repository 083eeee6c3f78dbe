"""Mend the states that stock torchdata resumes wrongly, even with nothing changed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchkeel.state._errors import StateError
from torchkeel.state._schema.loader import LoaderState, parse


def repair(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the state that torchdata 0.11 resumes correctly. A sound state comes back equal.

    It corrects the stale count of a `StatefulDistributedSampler`, and converts the states of
    torchdata 0.8 to 0.10. `reshard` and `resume` do so too.

    Examples:
        After a state from the end of an epoch, stock torchdata leaves the next epoch empty.

        >>> from torchdata.stateful_dataloader import StatefulDataLoader
        >>> from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler
        >>> def make_loader():
        ...     sampler = StatefulDistributedSampler(range(8), num_replicas=1, rank=0)
        ...     return StatefulDataLoader(range(8), 2, sampler=sampler)
        >>> epoch = list(loader := make_loader())
        >>> for saved in (loader.state_dict(), state.repair(loader.state_dict())):
        ...     (new := make_loader()).load_state_dict(saved)
        ...     print(len(list(new)), "batches")
        0 batches
        4 batches
    """
    return mend(parse(state_dict), None)[0].to_dict()


def mend(
    state: LoaderState, place: str | None, shares_generator: bool | None = None
) -> tuple[LoaderState, list[str]]:
    """The mended state, and what stock torchdata would have done wrong.

    `shares_generator` is None where the loader cannot be seen.
    """
    faults: list[str] = []
    if state.iterable:
        return state, faults
    if state.sampler.legacy:
        faults.append("written by torchdata 0.8 to 0.10: 0.11 restarts the epoch")
        state = _migrate(state, place, shares_generator)
    sampler = state.sampler
    count, own = sampler.count, sampler.own_count
    counts_samples = sampler.samples_yielded is not None
    if sampler.kind == "distributed" and state.finished and not state.num_workers and own:
        faults.append("saved after the epoch ended: torchdata leaves the next epoch empty")
        return replace(state, sampler=sampler._at(0, 0, counts_samples), snapshot_step=0), faults
    if own is not None and own != count:
        if own and count:
            raise StateError(
                f"samples_yielded is {count}, but the sampler's own state says {own}",
                "neither can be trusted, so use another checkpoint",
                place,
            )
        effect = "restarts the epoch" if count else "skips samples or the whole epoch"
        faults.append(f"the sampler's own count is stale: torchdata {effect}")
        state = replace(state, sampler=sampler._at(count, sampler.batches_yielded, counts_samples))
    if not state.num_workers:  # A batch that raised counts as consumed, as torchdata has it.
        state = replace(state, snapshot_step=sampler.batches_yielded)
    if sampler.batches_yielded != state.snapshot_step:
        raise StateError(
            f"the sampler is at step {sampler.batches_yielded} and the loader at step "
            f"{state.snapshot_step}, as after in_order=False or a batch that raised",
            "use a checkpoint from before that",
            place,
        )
    return state, faults


def _migrate(state: LoaderState, place: str | None, shares_generator: bool | None) -> LoaderState:
    sampler = replace(state.sampler, legacy=False)
    count = sampler.count
    if not count and sampler.batches_yielded:
        raise StateError(
            "torchdata 0.8 to 0.10 lost the position of this state, saved right after a load",
            "use the checkpoint that was loaded",
            place,
        )
    if count and not sampler.batches_yielded:
        # Until its first batch, the old batch sampler still described the epoch before.
        if sampler.kind == "shuffle" and not state.steps_since_snapshot:
            return replace(state, sampler=sampler, finished=True)
        if sampler.kind in ("shuffle", "custom"):
            raise StateError(
                "torchdata 0.8 to 0.10 saved the sampler of the epoch before this one",
                "use a later checkpoint",
                place,
            )
        sampler = sampler._at(0, 0, counts_samples=True)
    if sampler.kind == "shuffle":
        sampler = sampler._with_generator(_generator_at_shuffle(state, place, shares_generator))
    return replace(state, sampler=sampler)


def _generator_at_shuffle(state: LoaderState, place: str | None, shared: bool | None) -> Any:
    """In its first epoch, the old loader saved a `generator=` and only then drew a seed from it."""
    import torch

    saved = state.sampler.generator
    try:
        generator = torch.Generator().set_state(saved)
    except (RuntimeError, TypeError) as error:
        raise StateError(f"the generator is damaged: {error}", "save again", place) from None
    unused = torch.Generator().manual_seed(generator.initial_seed()).get_state().equal(saved)
    if shared is None and unused and state.sampler.count and not state.num_workers:
        raise StateError(
            "torchdata 0.8 to 0.10 wrote this state in its first epoch, and the order depends on "
            "whether the loader was given a generator",
            "call resume(loader, states) in the script, which sees the loader",
            place,
        )
    seed = torch.empty((), dtype=torch.int64).random_(generator=generator).item()
    drew = seed == state.base_seed if state.num_workers else shared and unused
    return generator.get_state() if drew else saved
