"""Whole programs: the examples, and ones written for torch's RPC."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from integration_tests.harness import run_command, torchrun
from integration_tests.rpc.helper import start

EXAMPLES = Path(__file__).parents[2] / "docs/examples/rpc"


def learned(output):
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    return last < first / 4


def test_the_parameter_server_learns_under_torchrun():
    assert learned(run_command(torchrun(3, EXAMPLES / "parameter_server.py"), timeout=280).stdout)


@pytest.mark.parametrize("name", ["two_stages", "embedding_ddp"])
def test_an_example_learns(name, tcp_url):
    def body(rank):  # Forked ranks save importing torch and its optimizers four times.
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": tcp_url.rpartition(":")[2]}
    with start(body, 3, env=env) as job:
        job.results()
        assert learned("".join(map(job.output, range(3))))


@pytest.mark.soak
def test_the_learner_learns_though_an_actor_is_killed():
    output = run_command([sys.executable, EXAMPLES / "actor_learner.py"], timeout=280).stdout
    assert learned(output)
    assert "1 actor replaced" in output


WRITTEN_FOR_TORCH = """
import sys

import torch
import torch.distributed.autograd as dist_autograd
import torch.distributed.rpc as rpc
import torch.multiprocessing as mp
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer
from torch.distributed.rpc import RRef, TensorPipeRpcBackendOptions, rpc_sync
from torch.distributed.rpc.functions import async_execution


@async_execution
def fetch(reference: RRef[int]):
    return reference.rpc_async().bit_length()


def main(rank, url):
    options = TensorPipeRpcBackendOptions(num_worker_threads=4, init_method=url)
    rpc.init_rpc(f"w{rank}", rpc.BackendType.TENSORPIPE, rank, 2, options)
    assert rpc.is_available() and rpc.api._all_gather(rank) == {"w0": 0, "w1": 1}
    if rank == 0:
        module = RemoteModule("w1/cpu", torch.nn.Linear, (1, 1))
        optimizer = DistributedOptimizer(torch.optim.SGD, module.remote_parameters(), lr=0.25)
        with dist_autograd.context() as context_id:
            dist_autograd.backward(context_id, [module(torch.ones(1)).square().sum()])
            optimizer.step(context_id)
        solved = module(torch.ones(1)).abs().item() < 1e-6
        print(solved, rpc_sync("w1", fetch, (RRef(255),)), rpc.init_rpc.__module__, sys.argv[2:])
    rpc.shutdown()


if __name__ == "__main__":
    children = mp.start_processes(main, (sys.argv[1],), join=False, start_method=METHOD)
    main(1, sys.argv[1])
    children.join()
"""

# As in a torch built without RPC; and its Python modules cannot be imported either.
WITHOUT_TORCHS_RPC = """
import sys

class Hide:
    def find_spec(self, name, path=None, target=None):
        if name == "torch.distributed":
            del sys.modules["torch._C"]._rpc_init, sys.modules["torch._C"]._dist_autograd_init
        elif gone and name.startswith(gone):
            raise ModuleNotFoundError(name)

gone = ()
sys.meta_path.insert(0, Hide())
import torch
assert not torch.distributed.rpc.is_available()
gone = ("torch.distributed.rpc", "torch.distributed.autograd", "torch.distributed.nn.api")
gone += ("torch.distributed.optim.optimizer",)
for name in [name for name in sys.modules if name.startswith(gone)]:
    del sys.modules[name]
del torch.distributed.rpc
import torchkeel.rpc
torchkeel.rpc.patch_torch()
"""


def test_run_patches_an_unedited_module_and_the_processes_that_it_spawns(tmp_path):
    (tmp_path / "old.py").write_text(WRITTEN_FOR_TORCH.replace("METHOD", "'spawn'"))
    argv = [sys.executable, "-m", "torchkeel.rpc", "run", "-m", "old", (tmp_path / "s").as_uri()]
    done = run_command([*argv, "--help", "-x"], cwd=tmp_path)
    assert done.stdout == "True 8 torchkeel.rpc._api ['--help', '-x']\n"


def test_all_works_when_torch_has_no_rpc(tmp_path):
    script = WITHOUT_TORCHS_RPC + WRITTEN_FOR_TORCH.replace("METHOD", "'fork'")
    (tmp_path / "old.py").write_text(script)
    done = run_command([sys.executable, "old.py", (tmp_path / "s").as_uri()], cwd=tmp_path)
    assert done.stdout == "True 8 torchkeel.rpc._api []\n"
