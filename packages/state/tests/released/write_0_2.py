"""Wrote the folder 0.2.0 beside it, as `python -m` from the root, with Accelerate and `datasets`.

The files are never written again, since every later release must open them.
"""

from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.utils.data import DataLoader

from packages.state.tests.datasets import Counting, Noisy
from packages.state.tests.jobs import Job, advance, all_rows
from packages.state.tests.test_streams import elastic, resumed
from torchkeel.state import attach, for_dcp

HERE = Path(__file__).with_name("0.2.0")


def shuffled(rank, world):
    from datasets import Dataset
    from datasets.distributed import split_dataset_by_node

    stream = Dataset.from_dict({"id": range(120)}).to_iterable_dataset(4)
    return split_dataset_by_node(stream.shuffle(seed=0, buffer_size=10), rank, world)


def cases():
    head, _ = advance(loaders := Job(world=2, epoch=2).loaders(), 2)
    yield "record", head, [for_dcp(loader).state_dict() for loader in loaders]
    head, states = advance(elastic(Noisy, 1), 4)
    more, states = advance(resumed(elastic(Noisy, 2, stream={"balance": False}), states), 3)
    yield "stream", head + more, states
    yield "buffer", *advance(elastic(shuffled, 1), 9)


def write_position():
    from accelerate import Accelerator

    attach(accelerator := Accelerator(cpu=True))
    loaders = DataLoader(range(120), 4, shuffle=True), DataLoader(Counting(0, 1), 4)
    seen = [torch.cat(list(islice(accelerator.prepare(each), 5))).tolist() for each in loaders]
    with TemporaryDirectory() as folder:
        accelerator.save_state(folder)
        name = "torchkeel_position_0.pt"
        (HERE / name).write_bytes(Path(folder, name).read_bytes())
    return seen


if __name__ == "__main__":
    HERE.mkdir()
    saved = {name: {"seen": all_rows(head), "states": states} for name, head, states in cases()}
    torch.save(saved | {"attach": write_position()}, HERE / "states.pt")
