"""Programs on TorchRL, which is written for torch's RPC and knows nothing of ours."""

import sys

import torch
import torch.multiprocessing as mp
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.distributed import rpc
from torchrl.collectors.distributed import RPCCollector
from torchrl.data import LazyMemmapStorage, RemoteTensorDictReplayBuffer
from torchrl.envs import PendulumEnv


def collector():
    for sync in (True, False):
        layer = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(layer.weight)
        torch.nn.init.zeros_(layer.bias)
        policy = TensorDictModule(Policy(layer), in_keys=["th"], out_keys=["action"])
        batches = RPCCollector(
            [PendulumEnv] * 2,
            policy,
            frames_per_batch=20,
            total_frames=160,
            launcher="mp",
            sync=sync,
            tcp_port=29500 + sync,
        )
        actions = []
        for batch in batches:
            assert batch.numel() == 20
            actions.append(batch["action"].mean().item())
            layer.bias.data.fill_(1)
            batches.update_policy_weights_()
        batches.shutdown()
        torch.distributed.is_initialized() and torch.distributed.destroy_process_group()
        assert (len(actions), actions[0], actions[-1]) == (8, 0, 1), actions


class Policy(torch.nn.Sequential):
    def forward(self, angle):
        return super().forward(angle.unsqueeze(-1))


class Buffer(RemoteTensorDictReplayBuffer):
    def __init__(self, capacity):
        super().__init__(storage=LazyMemmapStorage(capacity), batch_size=8)


def buffer_worker(rank):
    options = rpc.TensorPipeRpcBackendOptions(init_method="tcp://127.0.0.1:29500")
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        buffer, numbers = rpc.remote("w1", Buffer, (100,)), torch.arange(50)
        rows = TensorDict({"x": numbers, "y": 2 * numbers}, [50])
        rpc.rpc_sync(buffer.owner(), Buffer.extend, (buffer, rows))
        buffer.rpc_sync().add(rows[7])
        for sample in (rpc.rpc_sync("w1", Buffer.sample, (buffer, 8)), buffer.rpc_sync().sample()):
            assert len(sample) == 8
            assert torch.equal(sample["y"], 2 * sample["x"])
    rpc.shutdown()


def replay_buffer():
    mp.start_processes(buffer_worker, nprocs=2, start_method="fork")


if __name__ == "__main__":
    {"collector": collector, "replay_buffer": replay_buffer}[sys.argv[1]]()
    print("done on", rpc.rpc_sync.__module__)
