"""One training job on four packages, in each cell of device, world size, backend and start method.

`roles` launches programs, not functions, so the last test and the demo add it.
"""

import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from integration_tests.harness import run_command, run_ranks
from packages.state.tests.jobs import advance
from torchkeel import contract, debuginfo, rpc, state

GLOBAL_BATCH, STEPS, SAVED_AT, OLD_WORLD_SIZE = 12, 8, 3, 3


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Tanh(), torch.nn.Linear(12, 1))
    return model, list(enumerate(torch.randn(STEPS * GLOBAL_BATCH, 6)))


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def train_step(model, optimizer, rows):
    (model(rows) - rows.sin().sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


class Witness(Dataset):
    """Adds to each sample the epoch that its loader worker sees."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return *self.samples[index], debuginfo.current().get("epoch", -1)


def loader_for(samples, rank, world_size, **options):
    sampler = DistributedSampler(samples, world_size, rank)
    return StatefulDataLoader(
        Witness(samples), GLOBAL_BATCH // world_size, sampler=sampler, **options
    )


def inspect(rows):
    return dict(debuginfo.current()), rows.device.type, rows.sum()


def body(rank, wrapper, backend, start_method, model, samples, states):
    options = rpc.RpcBackendOptions(init_method=rank.init_method())
    rpc.init_rpc(f"rank{rank.index}", backend, rank.index, rank.world_size, options)
    contract.assert_ranks_agree(model.to(rank.device))
    if wrapper == "fsdp":
        fully_shard(model, mesh=init_device_mesh(rank.device.type, (rank.world_size,)))
    else:
        model = DistributedDataParallel(model)
    optimizer = make_optimizer(model)
    contract.audit(model, optimizer).raise_if_any()
    loader = loader_for(
        samples, rank.index, rank.world_size, num_workers=1, multiprocessing_context=start_method
    )
    state.resume(loader, states)

    seen, neighbour = [], (rank.index + 1) % rank.world_size
    with debuginfo.scope(epoch=0):
        for step, (indices, rows, epochs) in enumerate(debuginfo.bind_loader(loader), SAVED_AT):
            assert epochs.unique().tolist() == [0]
            with debuginfo.scope(step=step, trainer=rank.index):
                train_step(model, optimizer, rows := rows.to(rank.device))
                context, device_type, total = rpc.rpc_sync(neighbour, inspect, (rows,))
            assert context == {"epoch": 0, "step": step, "trainer": rank.index}
            assert device_type == rank.device.type
            torch.testing.assert_close(total.cpu(), rows.sum().cpu())
            seen += indices.tolist()
    rpc.shutdown()
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return seen, {name: weight.cpu() for name, weight in weights.items()}


def train_alone(_, model, samples):
    """Not in pytest's process: on a machine with GPUs, its later forks could not use autograd."""
    optimizer = make_optimizer(model)
    alone = DataLoader(samples, GLOBAL_BATCH, sampler=DistributedSampler(samples, 1, 0))
    for _, rows in list(alone)[SAVED_AT:]:
        train_step(model, optimizer, rows)
    return dict(model.state_dict())


@pytest.mark.matrix
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_resized_job_reaches_the_weights_of_one_process(
    ranks, world_size, rpc_backend, start_method, wrapper
):
    model, samples = build()
    old = [loader_for(samples, rank, OLD_WORLD_SIZE) for rank in range(OLD_WORLD_SIZE)]
    head, states = advance(old, SAVED_AT)
    arguments = wrapper, rpc_backend, start_method, model, samples, states
    # CUDA does not survive a fork, so there the start method is that of the loader's workers alone.
    method = start_method if ranks.device_type == "cpu" else None
    results = ranks.run(body, world_size, *arguments, start_method=method)

    seen = [index for batches in head for indices, *_ in batches for index in indices.tolist()]
    assert sorted(sum((tail for tail, _ in results), seen)) == list(range(len(samples)))
    [expected] = run_ranks(train_alone, 1, model, samples, process_group=False)
    for _, weights in results:
        torch.testing.assert_close(weights, expected, atol=1e-4, rtol=1e-3)


NESTED = """
import sys

import torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(12):
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
print(__file__, *sorted(name for name in sys.modules if name.count(".") == 1 and "keel" in name))
"""


def test_the_four_commands_that_hook_imports_run_inside_one_another(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(NESTED)
    tools = Path(sys.executable).parent
    command = [
        *(tools / "torchkeel-rpc", "run", "--", tools / "torchkeel-run", "--standalone"),
        *("--local-addr=127.0.0.1", f"--records={tmp_path / 'records'}", "--no-python"),
        *(tools / "torchkeel-contract", "run", "train.py"),
    ]
    done = run_command(
        [
            *(tools / "torchkeel-roles", "run", "-s", "local_cwd", "--package", project),
            *("--store", tmp_path / "store", "utils.sh", *command),
        ],
        cwd=project,
        env={"TORCHKEEL_ROLES_RECORDS": str(tmp_path / "jobs")},
    )
    assert "train.py torchkeel.contract torchkeel.debuginfo torchkeel.rpc" in done.stderr
    assert f"{project}/train.py" not in done.stderr
    assert list((tmp_path / "records").glob("*.debuginfo"))
