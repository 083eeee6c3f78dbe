"""Wrote the files beside it with torchkeel-state 0.1.0, as `python -m` from the root.

They are never written again, since every later release must open them.
"""

from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from packages.state.tests.datasets import Counting, Forgetful, Noisy, Stateless
from packages.state.tests.jobs import Job, advance, all_rows
from packages.state.tests.test_streams import elastic, resumed, stock
from torchkeel.state import for_dcp, reshard

HERE = Path(__file__).parent


def cases():
    for sampler in ("elastic", "indexed"):
        yield sampler, *Job(sampler=sampler, epoch=2).run(2)
    head, states = Job(size=110).run(2)
    yield (
        "resharded",
        head,
        reshard(states, world_size=3, dataset_size=110, batch_size=5, sampler_drop_last=False),
    )
    for make in (Counting, Forgetful, Noisy):
        yield make.__name__, *advance(elastic(make, 2, 2 if make is Counting else 0), 5)
    head, states = advance(stock(Stateless, 2), 3)
    more, states = advance(resumed(elastic(Stateless, 3), states), 4)
    yield "Stateless", head + more, states


if __name__ == "__main__":
    saved = {name: {"seen": all_rows(head), "states": states} for name, head, states in cases()}
    torch.save(saved, HERE / "version-1.pt")
    advance([loader := Job(world=1, workers=1, every=4).loader(0)], 6)
    dcp.save({"dataloader": for_dcp(loader)}, checkpoint_id=HERE / "for-dcp")
