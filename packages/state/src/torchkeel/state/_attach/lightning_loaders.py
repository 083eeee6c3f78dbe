"""The source for a training loader, in the order that Lightning gives it."""

from typing import Any

from torch.utils import data
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from torchkeel.state._attach import map_style, streams
from torchkeel.state._attach.feed import Source
from torchkeel.state._attach.loaders import is_plain, mean_length, own_source
from torchkeel.state._attach.map_style import Dealing, MapSource, Shuffling
from torchkeel.state._live import behaves_as
from torchkeel.state._lockstep import Ranks
from torchkeel.state._map_style.sampler import ElasticSampler
from torchkeel.state._streams import hugging_face
from torchkeel.state._streams.ranks import global_place


def source_for(original: Any, loader: Any, ranks: Ranks, check_rows: bool) -> Source:
    """`original` is the user's loader, and `loader` has the sampler that Lightning put in."""
    if not is_plain(loader):
        reason = f"its {type(loader).__name__} is not a plain DataLoader"
    elif isinstance(loader.dataset, data.IterableDataset):
        if layout := _layout(loader.dataset, ranks):
            length = mean_length(loader, ranks)
            return streams.StreamSource(loader, layout, loader.batch_size, length, check_rows)
        reason = (
            "its stream was handed its rank or ignores it, so another rank's cannot be built "
            "(use split_dataset_by_node, or ask torch.distributed in __iter__)"
        )
    elif source := _map_source(original, loader, ranks):
        return source
    else:
        reason = f"its {type(map_style.sampler_of(loader)[0]).__name__} has no known split by rank"
    return own_source(loader, ranks, reason, check_rows)


def _layout(dataset: Any, ranks: Ranks) -> streams.Layout | None:
    place = ranks.rank, ranks.world_size
    if hugging_face.is_stream(dataset) and (hugging_face.node_of(dataset) or (0, 1)) == place:
        layout = streams.Layout(ranks, ranks, hugging_face.for_node)
    elif global_place() == place and streams.asks_for_its_rank(dataset, ranks):
        layout = streams.Layout(ranks, ranks, pretends_rank=True)
    else:
        layout = None
    return layout if all(ranks.gather(layout is not None)) else None


def _map_source(original: Any, loader: Any, ranks: Ranks) -> MapSource | None:
    sampler, batch_size = map_style.sampler_of(loader)
    users = map_style.sampler_of(original)[0]
    # Lightning replaces these two by a DistributedSampler, and wraps any other.
    replaceable = isinstance(users, data.RandomSampler | data.SequentialSampler)
    spare = users if replaceable and map_style.can_be_drawn(users) else None
    wraps = sampler is not users and type(sampler).__name__ == "DistributedSamplerWrapper"
    strided = behaves_as(sampler, data.DistributedSampler, StatefulDistributedSampler)
    strided |= behaves_as(sampler, ElasticSampler) and sampler.order == "torch"
    if strided or wraps:
        if (sampler.rank, sampler.num_replicas) != (ranks.rank, ranks.world_size):
            return None
        if len(sampler.dataset) != len(users if wraps else loader.dataset):
            return None
        shuffling = Shuffling(
            users if wraps else None, sampler.seed if sampler.shuffle else None, spare
        )
    elif ranks.world_size > 1:
        return None
    elif map_style.is_sequential(sampler, loader.dataset):
        shuffling = Shuffling(spare_sampler=spare)
    else:
        shuffling = Shuffling(sampler, None, spare)
    if shuffling.sampler is not None and not map_style.can_be_drawn(shuffling.sampler):
        return None
    drop_last = batch_size is not None and loader.batch_sampler.drop_last
    cuts = (strided or wraps) and sampler.drop_last
    dealing = Dealing(ranks, batch_size or 1, drop_last, strided=True, cuts=cuts)
    return MapSource(loader, shuffling, dealing, batch_size is None)
