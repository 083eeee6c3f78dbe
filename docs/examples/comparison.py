"""Compare runs of train.py by what their ranks logged, and by their final weights."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.figure import Figure


def logged(out: Path, up_to: float = float("inf")) -> list[dict]:
    """What the ranks logged. A line that is still being written is left out."""
    lines = [line for log in out.glob("rank_*.jsonl") for line in log.read_text().split("\n")[:-1]]
    return [entry for entry in map(json.loads, lines) if entry["step"] <= up_to]


@dataclass
class Run:
    log: list[dict]
    weights: torch.Tensor

    @classmethod
    def read(cls, out: Path, before: list[dict]) -> "Run":
        tensors = torch.load(out / "final.pt").values()
        return cls(before + logged(out), torch.cat([tensor.flatten() for tensor in tensors]))

    def compare(self, reference: "Run") -> tuple[int, int, float]:
        """Samples lost, samples repeated, and the relative distance between the final weights."""
        seen, wanted = (Counter(i for e in r.log for i in e["samples"]) for r in (self, reference))
        distance = (self.weights - reference.weights).norm() / reference.weights.norm()
        return (wanted - seen).total(), (seen - wanted).total(), distance.item()

    def curves(self) -> tuple[list[int], list[float], list[int]]:
        """Steps, the mean loss at each, and the repeats up to it."""
        steps = sorted({entry["step"] for entry in self.log})
        losses, repeats, seen = [], [], Counter()
        for step in steps:
            entries = [entry for entry in self.log if entry["step"] == step]
            seen.update(index for entry in entries for index in entry["samples"])
            losses.append(sum(entry["loss"] for entry in entries) / len(entries))
            repeats.append(seen.total() - len(seen))
        return steps, losses, repeats


def plot(runs: dict[str, Run], resumed_at: int, path: Path) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    loss, repeated = figure.subplots(1, 2)
    styles = [("lightgrey", 5), ("tab:red", 1.2), ("tab:blue", 1.2)]
    for (name, run), (color, width) in zip(runs.items(), styles, strict=True):
        steps, losses, repeats = run.curves()
        loss.plot(steps[19:], losses[19:], color=color, linewidth=width, label=name)
        repeated.plot(steps, repeats, color=color, linewidth=width)
    for axes, label in ((loss, "loss"), (repeated, "samples trained on twice")):
        axes.axvline(resumed_at, color="black", linestyle=":", label="4 ranks become 3")
        axes.set(xlabel="step", ylabel=label)
    loss.legend()
    figure.savefig(path, dpi=110)
