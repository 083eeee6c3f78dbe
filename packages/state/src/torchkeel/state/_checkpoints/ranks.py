"""A loader's saved states in the order of their ranks, with none missing."""

from dataclasses import replace

from torchkeel.state._checkpoints import naming, trainers
from torchkeel.state._checkpoints.dcp import Distributed
from torchkeel.state._checkpoints.search import Checkpoint, Loader, Member
from torchkeel.state._errors import StateError
from torchkeel.state._schema.job import Loaded, read_job
from torchkeel.state._schema.loader import read
from torchkeel.state._values import MAX_RANKS, spans


def states_of(checkpoint: Checkpoint, loader: Loader) -> Loaded:
    """The checked states, with all that their files tell about the job."""
    members = ranked(checkpoint, loader)
    first = members[0]
    _refuse_mixed_stream(loader)
    one_per_rank = bool(first.digits) and lone_rank(checkpoint, loader) is None
    recorded = trainers.recorded_world_size(loader)
    if one_per_rank and recorded not in (None, len(members)):
        raise StateError(
            f"it records {recorded} ranks, but holds the states of {len(members)}",
            "pass the state of every data-parallel rank, once",
            first.place,
        )
    # One file, or one distributed checkpoint, is written whole. Several may lack the last.
    counted = one_per_rank and loader.files.after is not None
    states = [member.state for member in members]
    if trainers.epoch_ended(loader):
        states = [replace(read(m.state, m.place), finished=True).to_dict() for m in members]
    loaded = Loaded(
        states,
        [member.place for member in members],
        shared=not first.digits,
        world_size=len(members) if one_per_rank and not counted else recorded,
        counted=counted,
        whole_batches=naming.is_accelerates(loader.files.before),
    )
    read_job(loaded)
    return loaded


def lone_rank(checkpoint: Checkpoint, loader: Loader) -> int | None:
    """Its rank, if one file was named out of those of several ranks."""
    if checkpoint.is_folder or len(loader.members) > 1 or checkpoint.counts[loader.files] == 1:
        return None
    return int(loader.members[0].digits)


def ranked(checkpoint: Checkpoint, loader: Loader) -> list[Member]:
    first = loader.members[0]
    if not first.digits:
        return loader.members
    if lone_rank(checkpoint, loader) is not None and read(first.state, first.place).sampler.elastic:
        return loader.members  # Any rank of an ElasticSampler speaks for all.
    by_rank: dict[int, Member] = {}
    for member in loader.members:
        if (other := by_rank.setdefault(int(member.digits), member)) is not member:
            raise StateError(
                f"rank {int(member.digits)} is also in {other.place}",
                "keep one state for each rank",
                member.place,
            )
    expected = max(max(by_rank) + 1, checkpoint.counts[loader.files])
    if missing := [rank for rank in range(min(expected, MAX_RANKS)) if rank not in by_rank]:
        raise _missing(checkpoint, loader, missing)
    return [by_rank[rank] for rank in range(expected)]


def _missing(checkpoint: Checkpoint, loader: Loader, ranks: list[int]) -> StateError:
    example = checkpoint.root / loader.files.name(ranks[0], loader.width)
    remedy = "pass one for each data-parallel rank, numbered from 0"
    if not loader.last_key and not checkpoint.is_folder and example.exists():
        remedy = "this file was left out, so pass the files of all ranks, or their folder"
    elif not loader.last_key and not naming.named_rank(loader.files.name(0)):
        remedy += f", or if the number in {loader.files} is a step, the file of one step"
    return StateError(f"the state of rank {spans(ranks)} is missing", remedy, str(example))


def _refuse_mixed_stream(loader: Loader) -> None:
    first = loader.members[0]
    if isinstance(first.document, Distributed) and not first.digits and not first.pickled:
        fetchers = [key for key in first.document.names if "fetcher_ended" in key]
        if any(key[: len(loader.path)] == loader.path for key in fetchers):
            raise StateError(
                "dcp.save has mixed the fields of different ranks' streams into one state",
                "next time, save {'dataloader': for_dcp(loader)}",
                first.place,
            )
