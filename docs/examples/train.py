"""Train a small byte-level language model with DDP, on the source of Python's standard library.

The script goes on from its newest checkpoint, on however many ranks it finds:

    torchkeel-run --nproc-per-node 4 --max-restarts 3 train.py --out run
"""

import argparse
import json
import sysconfig
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from torchkeel import contract, debuginfo, rpc, state

SAMPLES, LENGTH, GLOBAL_BATCH, SAVE_EVERY = 2400, 64, 24, 20


class Text(Dataset):
    def __init__(self, held_out: bool = False, faulty: bool = False) -> None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py"))
        text = bytearray(b"".join(file.read_bytes() for file in files)[: 2 * SAMPLES * LENGTH])
        halves = torch.frombuffer(text, dtype=torch.uint8).long().view(2, SAMPLES, LENGTH)
        self.rows, self.faulty, self.reads = halves[int(held_out)], faulty, 0

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[int, torch.Tensor]:
        self.reads += 1
        if self.faulty and self.reads > 160:
            time.sleep(3600)  # A disk that stops answering.
        return index, self.rows[index]


class LanguageModel(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.zeros(LENGTH - 1, width))
        self.block = nn.TransformerEncoderLayer(width, 4, 4 * width, 0, "gelu", batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each byte from those before it."""
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH - 1)
        hidden = self.block(self.bytes(rows[:, :-1]) + self.positions, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), rows[:, 1:].flatten())


def build(checkpoint: dict | None) -> tuple[LanguageModel, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = LanguageModel()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
    return model, optimizer


def make_loader(text: Text, rank: int, world_size: int) -> StatefulDataLoader:
    sampler = DistributedSampler(text, world_size, rank)
    return StatefulDataLoader(text, GLOBAL_BATCH // world_size, sampler=sampler)


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, rows: torch.Tensor) -> float:
    loss = model(rows)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def evaluate(weights: dict[str, torch.Tensor]) -> str:
    """Runs on the evaluator, where the caller's scope is still in force."""
    model = LanguageModel()
    model.load_state_dict(weights)
    with torch.no_grad():
        loss = model(Text(held_out=True).rows[::50])
    return f"step {debuginfo.current()['step']}: the held-out loss is {loss:.2f}"


def save(out: Path, step: int, model: nn.Module, optimizer, loader) -> None:
    """The file gets its name only once it is whole, so a kill cannot leave half a checkpoint."""
    loaders = [None] * dist.get_world_size()
    dist.all_gather_object(loaders, loader.state_dict())
    if dist.get_rank() == 0:
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save({**saved, "loaders": loaders, "step": step}, out / "partial")
        (out / "partial").replace(out / f"step-{step:04}.pt")


def main(out: Path, faulty: bool) -> None:
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    rpc.init_rpc("evaluator" if rank == world_size - 1 else f"trainer{rank}")
    out.mkdir(parents=True, exist_ok=True)
    newest = max(out.glob("step-*.pt"), default=None)
    checkpoint = torch.load(newest) if newest else None
    model, optimizer = build(checkpoint)
    loader = make_loader(Text(faulty=faulty), rank, world_size)
    done = 0
    if checkpoint:
        state.resume(loader, checkpoint["loaders"])
        done = checkpoint["step"]
    if rank == 0:
        print(f"training on {world_size} ranks, from step {done + 1}", flush=True)

    contract.assert_ranks_agree(model)
    ddp = DistributedDataParallel(model)
    contract.audit(ddp, optimizer).raise_if_any()

    with (out / f"from-{done:04}-rank-{rank}-of-{world_size}.jsonl").open("w", buffering=1) as log:
        for step, (indices, rows) in enumerate(loader, done + 1):
            with debuginfo.scope(step=step):
                loss = train_step(ddp, optimizer, rows)
                print(json.dumps([step, loss, indices.tolist()]), file=log)
                if step % SAVE_EVERY == 0:
                    save(out, step, model, optimizer, loader)
                    if rank == 0:
                        print(rpc.rpc_sync("evaluator", evaluate, [model.state_dict()]), flush=True)
    rpc.shutdown()
    del ddp  # torch can deadlock if DDP outlives its process group.
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--replica", type=int, help="the number of this node")
    parser.add_argument("--faulty-replica", type=int, default=-1, help="this node keeps hanging")
    options = parser.parse_args()
    main(options.out, faulty=options.replica == options.faulty_replica)
