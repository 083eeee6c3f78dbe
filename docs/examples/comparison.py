"""Compare a job of train.py with what stock torchdata does, which is worked out in one process."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import train
from matplotlib.figure import Figure


@dataclass
class Run:
    steps: dict[int, tuple[float, list[int]]]
    """The loss and the samples of each step that counted toward the weights."""
    weights: dict[str, torch.Tensor]

    def compare(self, reference: "Run") -> tuple[int, int, float]:
        """Samples lost, samples repeated, and the relative distance between the final weights."""
        seen, wanted = (
            Counter(index for _, samples in run.steps.values() for index in samples)
            for run in (self, reference)
        )
        ours, theirs = (
            torch.cat([tensor.flatten() for tensor in run.weights.values()])
            for run in (self, reference)
        )
        distance = (ours - theirs).norm() / theirs.norm()
        return (wanted - seen).total(), (seen - wanted).total(), distance.item()


def attempts(out: Path) -> list[tuple[int, int]]:
    """The step that each attempt started from, and its number of ranks."""
    names = (log.stem.split("-") for log in out.glob("from-*-rank-0-of-*.jsonl"))
    return sorted(((int(name[1]), int(name[-1])) for name in names), key=lambda a: (a[0], -a[1]))


def logged(out: Path) -> Run:
    """What the job did. Steps after a checkpoint are replaced by those of the next attempt."""
    steps = {}
    for start, ranks in attempts(out):
        steps = {step: entry for step, entry in steps.items() if step <= start}
        for log in out.glob(f"from-{start:04}-rank-*-of-{ranks}.jsonl"):
            for step, loss, samples in map(json.loads, log.read_text().splitlines()):
                total, so_far = steps.get(step, (0.0, []))
                steps[step] = total + loss / ranks, so_far + samples
    return Run(steps, torch.load(max(out.glob("step-*.pt")))["model"])


def stock(ranks: int, checkpoint: dict | None = None, before: Run | None = None) -> Run:
    """Train on the batches of all ranks at once, after each rank's own `load_state_dict`."""
    model, optimizer = train.build(checkpoint)
    loaders = [train.make_loader(train.Text(), rank, ranks) for rank in range(ranks)]
    steps = {}
    if checkpoint and before:
        steps = {step: entry for step, entry in before.steps.items() if step <= checkpoint["step"]}
        for rank, loader in enumerate(loaders):
            loader.load_state_dict(checkpoint["loaders"][rank])
    for step, batches in enumerate(zip(*loaders, strict=True), len(steps) + 1):
        indices, rows = map(torch.cat, zip(*batches, strict=True))
        steps[step] = train.train_step(model, optimizer, rows), indices.tolist()
    return Run(steps, model.state_dict())


def plot(runs: dict[str, Run], resized_at: int, path: Path) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    loss, repeated = figure.subplots(1, 2)
    styles = [("lightgrey", 5), ("tab:red", 1.2), ("tab:blue", 1.2)]
    for (name, run), (color, width) in zip(runs.items(), styles, strict=True):
        steps, seen, repeats = sorted(run.steps), Counter(), []
        for step in steps:
            seen.update(run.steps[step][1])
            repeats.append(seen.total() - len(seen))
        losses = [run.steps[step][0] for step in steps]
        loss.plot(steps[19:], losses[19:], color=color, linewidth=width, label=name)
        repeated.plot(steps, repeats, color=color, linewidth=width)
    for axes, label in ((loss, "loss"), (repeated, "samples trained on twice")):
        axes.axvline(resized_at, color="black", linestyle=":", label="4 nodes become 3")
        axes.set(xlabel="step", ylabel=label)
    loss.legend()
    figure.savefig(path, dpi=110)
