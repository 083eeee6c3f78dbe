"""Train a small byte-level language model with DDP, on the source of Python's standard library.

torchrun --nproc-per-node 4 train.py --out run
torchrun --nproc-per-node 3 train.py --out more --resume run/step-0040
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
    def __init__(self, held_out: bool = False) -> None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py"))
        text = bytearray(b"".join(file.read_bytes() for file in files)[: 2 * SAMPLES * LENGTH])
        halves = torch.frombuffer(text, dtype=torch.uint8).long().view(2, SAMPLES, LENGTH)
        self.rows = halves[int(held_out)]

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[int, torch.Tensor]:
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


def evaluate(weights: dict[str, torch.Tensor]) -> dict:
    """Runs on the evaluation worker, where the caller's scopes are still in force."""
    model = LanguageModel()
    model.load_state_dict(weights)
    with torch.no_grad():
        loss = model(Text(held_out=True).rows[::50])
    return {**debuginfo.current(), "loss": loss.item(), "worker": rpc.get_worker_info().name}


def save(folder: Path, step: int, model: nn.Module, optimizer, loader) -> None:
    folder.mkdir(exist_ok=True)
    torch.save(loader.state_dict(), folder / f"loader_rank_{dist.get_rank()}.pt")
    dist.barrier()  # The weights come last, and so mark a checkpoint as complete.
    if dist.get_rank() == 0:
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        saved["ranks"] = dist.get_world_size()
        torch.save(saved, folder / "model.partial")
        (folder / "model.partial").rename(folder / "model.pt")


def main(options: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    rpc.init_rpc("evaluator" if rank == world_size - 1 else f"trainer{rank}")
    torch.manual_seed(0)
    model, text = LanguageModel(), Text()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    sampler = DistributedSampler(text, world_size, rank)
    batch_size = GLOBAL_BATCH // world_size
    loader = StatefulDataLoader(text, batch_size, sampler=sampler, num_workers=options.workers)

    done = 0
    if options.resume:
        saved = torch.load(options.resume / "model.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]
        if options.plain:
            loader.load_state_dict(torch.load(options.resume / f"loader_rank_{rank}.pt"))
        else:
            state.resume(loader, state.load(options.resume), old_world_size=saved["ranks"])

    contract.assert_ranks_agree(model)
    ddp = DistributedDataParallel(model)
    contract.audit(ddp, optimizer).raise_if_any()

    options.out.mkdir(parents=True, exist_ok=True)
    with (options.out / f"rank_{rank}.jsonl").open("w", buffering=1) as log:
        for step, (indices, rows) in enumerate(loader, done + 1):
            with debuginfo.scope(step=step, trainer=rank):
                if step == options.hang_at and rank == 1:
                    time.sleep(3600)  # A file server that never answers.
                loss = ddp(rows)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                entry = {"step": step, "loss": loss.item(), "samples": indices.tolist()}
                if step % SAVE_EVERY == 0:
                    save(options.out / f"step-{step:04}", step, model, optimizer, loader)
                    if rank == 0:
                        entry["held_out"] = rpc.rpc_sync(
                            "evaluator", evaluate, (model.state_dict(),)
                        )
                print(json.dumps(entry), file=log)
    if rank == 0:
        torch.save(model.state_dict(), options.out / "final.pt")
    rpc.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--resume", type=Path, help="a checkpoint's folder")
    parser.add_argument("--plain", action="store_true", help="resume with load_state_dict")
    parser.add_argument("--hang-at", type=int, metavar="STEP", help="rank 1 hangs there")
    main(parser.parse_args())
