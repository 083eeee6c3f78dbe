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
from torchkeel.state import load, reshard, resume, save

EXAMPLES = Path(__file__).parents[2] / "docs/examples/state"


def train(rank, loader, join=False):
    """Under DDP, a rank with a step too many would wait until the harness's deadline."""
    model = DistributedDataParallel(torch.nn.Linear(1, 1).to(rank.device))
    seen = []
    with model.join(enable=join):
        for batch in loader:
            model(torch.tensor(batch, device=rank.device).float()[:, None]).sum().backward()
            seen += batch
    dist.barrier()
    return seen


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("sampler", ["distributed", "stateful", "elastic"])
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


def test_finite_streams_end_under_ddps_join(ranks):
    def make(rank, world):
        return Counting(rank, world, skew=40)

    head, states = advance(stock(make, 2), 3)

    def body(rank):
        resume(loader := elastic(make, 4)[rank.index], states)
        return train(rank, loader, join=True)

    seen = all_rows(head) + rows(ranks.run(body, 4))
    assert sorted(seen) == sorted(all_rows(advance(stock(make, 2), None)[0]))


def test_resharded_files_load_where_nothing_of_ours_is_installed(tmp_path):
    loaders = Job(sampler="stateful").loaders()
    head = [list(islice(loader, 2)) for loader in loaders]
    save(reshard([each.state_dict() for each in loaders], world_size=1), tmp_path / "new")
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
