"""Feeds for loaders that no trainer has split, and a stand-in for such a loader."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from torchkeel.state._attach import map_style
from torchkeel.state._attach.counted import CountedSource, length_of
from torchkeel.state._attach.feed import Feed, Source
from torchkeel.state._attach.streams import Layout, StreamSource
from torchkeel.state._live import behaves_as
from torchkeel.state._lockstep import Ranks


def is_plain(loader: object) -> bool:
    return behaves_as(loader, DataLoader, StatefulDataLoader)


def mean_length(loader: object, ranks: Ranks) -> int | None:
    """Of a stream's loader. Ranks hand each other batches, so that all take the mean."""
    lengths = [each for each in ranks.gather(length_of(loader)) if each is not None]
    return -(-sum(lengths) // len(lengths)) if len(lengths) == ranks.world_size else None


def own_source(loader: Any, ranks: Ranks, fixed: str, check_rows: bool) -> Source:
    """Each rank goes on from a position of its own, so their number cannot change."""
    if is_plain(loader) and isinstance(loader.dataset, IterableDataset):
        layout, length = Layout(Ranks(), ranks), mean_length(loader, ranks)
        return StreamSource(loader, layout, loader.batch_size, length, check_rows, fixed)
    if is_plain(loader) and map_style.can_be_drawn(map_style.sampler_of(loader)[0]):
        return map_style.local_source(loader, fixed)
    return CountedSource(loader, fixed, check_rows)


class FedLoader:
    """Takes its batches from a feed, and passes for the stock loader in all else."""

    def __init__(self, stock: Any, feed: Feed, length: int | None, looks_ahead: bool) -> None:
        self.stock, self.feed, self.length = stock, feed, length
        self._looks_ahead = looks_ahead
        self.held = 0
        """Batches that were read and not yet given out."""

    def __getattr__(self, name: str) -> Any:
        if name == "stock":
            raise AttributeError(name)
        return getattr(self.stock, name)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError(f"the {type(self.stock).__name__} has no length")
        return self.length

    def __bool__(self) -> bool:
        return True

    def batches(self, epoch: int) -> Iterator[Any]:
        batches = self.feed.open(epoch)
        return self._one_ahead(batches) if self._looks_ahead else batches

    def _one_ahead(self, batches: Iterator[Any]) -> Iterator[Any]:
        waiting: list[Any] = []
        for batch in batches:
            waiting.append(batch)
            self.held = 1
            if len(waiting) > 1:
                yield waiting.pop(0)
        self.held = 0
        yield from waiting

    @property
    def is_drained(self) -> bool:
        """Whether the batch that was last given out, and is not yet delivered, was the last."""
        if self._looks_ahead:
            return not self.held
        return self.feed.source.steps_left(self.feed.delivered) == 1
