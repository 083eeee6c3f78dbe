"""A DDP step whose ranks write down what they saw."""

import json

from packages.roles.tests.helper import AWKWARD, write_tree

ENV = {f"V{n}": value for n, value in enumerate(AWKWARD)}
SCRIPT = """
import json, os, pathlib, sys
import torch, torch.distributed as dist
import settings

dist.init_process_group("gloo")
model = torch.nn.Linear(1, 1, bias=False)
wrapped = torch.nn.parallel.DistributedDataParallel(model)
wrapped(torch.tensor([[float(dist.get_rank())]])).sum().backward()
seen = dict(args=sys.argv[1:], env=dict(os.environ), version=settings.VERSION)
seen["gradient"] = model.weight.grad.item()
pathlib.Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(seen))
dist.barrier()
dist.destroy_process_group()
"""


def write_code(folder):
    return write_tree(folder, {"train.py": SCRIPT, "settings.py": "VERSION = 'submitted'"})


def check_ranks(folder, world_size):
    """What each rank saw, given that the job was handed AWKWARD and ENV."""
    ranks = [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]
    assert len(ranks) == world_size
    for seen in ranks:
        assert seen["version"] == "submitted"
        assert abs(seen["gradient"] - (world_size - 1) / 2) < 1e-6
        assert seen["args"] == ["--own", *AWKWARD, seen["env"]["LOCAL_RANK"]]
        assert {name: seen["env"][name] for name in ENV} == ENV
    return ranks
