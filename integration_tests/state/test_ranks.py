"""Real ranks: after a resize, nobody is left waiting and nothing is lost."""

import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from integration_tests.harness import run_command, torchrun
from packages.state.tests.datasets import Counting
from packages.state.tests.jobs import Job, advance, all_rows, rows
from packages.state.tests.test_streams import elastic, stock
from torchkeel.state import StateError, end_together, load, reshard, resume, save

EXAMPLES = Path(__file__).parents[2] / "docs/examples/state"


def train(rank, loader):
    """Under DDP, a rank with a step too many would wait until the harness's deadline."""
    model = DistributedDataParallel(torch.nn.Linear(1, 1).to(rank.device))
    seen = []
    for batch in loader:
        model(torch.tensor(batch, device=rank.device).float()[:, None]).sum().backward()
        seen += batch
    dist.barrier()
    return seen


@pytest.mark.parametrize(
    ("sampler", "drop_last"), [("distributed", False), ("stateful", True), ("elastic", False)]
)
def test_all_ranks_reach_the_end_of_the_epoch_together(ranks, sampler, drop_last):
    old = Job(size=109, sampler=sampler, drop_last=drop_last)
    head, states = old.run(2)

    def body(rank):
        loader = old.but(world=3, batch=7, workers=rank.index).loader(rank.index)
        resume(loader, states)
        return train(rank, loader)

    seen = all_rows(head) + rows(ranks.run(body, 3))
    assert len(set(seen)) >= (103 if drop_last else 109)
    assert len(seen) - len(set(seen)) <= (0 if drop_last else 2)


def test_finite_streams_end_together_and_their_states_stay_exact(ranks):
    def make(rank, world):
        return Counting(rank, world, skew=55)

    def failing(rank):
        yield [0]
        yield [1 / rank]

    def body(rank):
        loader = elastic(make, 3)[rank.index]
        head = train(rank, islice(end_together(loader), 5))  # Rank 2 has one batch.
        dist.all_gather_object(states := [None] * 3, loader.state_dict())
        resume(loader := elastic(make, 3, batch=2)[rank.index], states)
        tail = list(end_together(loader))
        with pytest.raises(StateError if rank.index else ZeroDivisionError, match="by zero"):
            list(end_together(failing(rank.index)))
        return head + rows(tail[:-1]), tail[-1], len(tail)

    before_the_end, last, steps = zip(*ranks.run(body, 3), strict=True)
    expected = all_rows(advance(stock(make, 3), None)[0])
    assert len(set(steps)) == 1
    assert sorted(rows(before_the_end) + list(set(rows(last)))) == sorted(expected)


def test_resharded_files_load_where_nothing_of_ours_is_installed(tmp_path):
    loaders = Job(sampler="stateful").loaders()
    head = [list(islice(loader, 2)) for loader in loaders]
    states = [each.state_dict() for each in loaders]
    save(reshard(states, world_size=1, sampler="distributed"), tmp_path / "new")
    script = """if True:
        import sys, torch
        sys.modules["torchkeel"] = None
        from torchdata.stateful_dataloader import StatefulDataLoader, sampler
        order = sampler.StatefulDistributedSampler(range(100), 1, 0, seed=3)
        loader = StatefulDataLoader(range(100), 9, sampler=order)
        loader.load_state_dict(torch.load("new/dataloader_rank_0.pt"))
        print(*torch.cat(list(loader)).tolist())
    """
    tail = run_command([sys.executable, "-c", script], cwd=tmp_path).stdout.split()
    assert sorted(all_rows(head) + list(map(int, tail))) == list(range(100))


def test_a_tensor_parallel_job_resumes_itself_at_another_size(tmp_path):
    seen = {"train": [], "validation": []}
    for processes, steps in ((4, 3), (2, 1000)):
        job = torchrun(processes, EXAMPLES / "self_resuming.py", tmp_path, "--steps", steps)
        lines = [line.split() for line in run_command(job).stdout.splitlines()]
        for split in seen:
            peers = [
                sorted(int(i) for s, tp, *ids in lines if (s, tp) == (split, peer) for i in ids)
                for peer in "01"
            ]
            assert peers[0] == peers[1]
            seen[split] += peers[0]
        latest = max(tmp_path.glob("step-*"))
        assert len(load(latest, key="validation")) == processes // 2
    assert sorted(seen["train"]) == list(range(96))
    assert sorted(seen["validation"]) == list(range(len(seen["validation"])))
