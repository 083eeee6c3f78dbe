"""Iterable datasets as users write them. None knows of torchkeel."""

import os
import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info


class Stateless(IterableDataset):
    """range(size), split among ranks and workers. `skew` makes the later parts shorter."""

    def __init__(self, rank, world, size=120, skew=0):
        self.rank, self.world, self.size, self.skew = rank, world, size, skew

    def part(self):
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        index = self.rank * workers + worker
        return range(index, self.size - index * self.skew, self.world * workers)

    def __iter__(self):
        return iter(self.part())


class Counting(Stateless):
    at = 0

    def __iter__(self):
        for row in self.part()[self.at :]:
            self.at += 1
            yield row
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class OwnIterator(Counting):
    def __iter__(self):
        return self

    def __next__(self):
        if self.at >= len(self.part()):
            raise StopIteration
        self.at += 1
        return self.part()[self.at - 1]


class Packing(Counting):
    """Documents of uneven length, cut into rows of four tokens with a carried buffer."""

    buffer = ()

    def __iter__(self):
        documents = self.part()
        while True:
            while len(self.buffer) >= 4:
                row, self.buffer = self.buffer[:4], self.buffer[4:]
                yield tuple(row)
            if self.at == len(documents):
                return
            document = documents[self.at]
            self.buffer = [*self.buffer, *(document * 10 + i for i in range(document % 7))]
            self.at += 1

    def state_dict(self):
        return {"at": self.at, "buffer": list(self.buffer)}

    def load_state_dict(self, state):
        self.at, self.buffer = state["at"], state["buffer"]


class Noisy(Counting):
    """Draws from all three global generators."""

    def __iter__(self):
        for row in super().__iter__():
            yield row, random.random(), float(np.random.normal()), torch.rand(()).item()


class GloballyShuffled(Stateless):
    def __iter__(self):
        return iter(random.sample(self.part(), len(self.part())))


class Forgetful(Counting):
    """A shuffle buffer that its state leaves out."""

    def __iter__(self):
        rng, buffer = random.Random(0), []
        for row in super().__iter__():
            buffer.append(row)
            if len(buffer) == 10:
                yield buffer.pop(rng.randrange(10))
        yield from buffer


class Unrepeatable(Stateless):
    def __iter__(self):
        return iter(random.Random(os.urandom(8)).sample(self.part(), len(self.part())))
