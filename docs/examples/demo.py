"""Kill a job of 4 ranks in mid-epoch, and resume it on 3: with torchdata alone, and with torchkeel.

Both are compared with a run that was never interrupted. Exits 1 unless torchkeel's is exact.
"""

import json
import shutil
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torchx.components.dist import ddp
from torchx.runner import get_runner
from torchx.specs import AppState

from torchkeel.roles import apply

HERE = Path(__file__).resolve().parent
OUT = HERE.parents[1] / "build" / "demo"
STEPS, FAIL_AT, ROUNDING, DEADLINE = 100, 47, 1e-4, 600
LOOPBACK = {
    "PET_LOCAL_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
console = Console()


def launch(name: str, title: str, ranks: int, *args: object, expect=AppState.SUCCEEDED) -> Path:
    """Run train.py through TorchX. The component asks for 4 ranks, and `apply` resizes it."""
    out = OUT / name
    app = ddp("--out", str(out), script=str(HERE / "train.py"), j="1x4", env=dict(LOOPBACK))
    app = apply(app, f"train.nproc_per_node={ranks}", *(f"train.args+={arg}" for arg in args))
    started = time.monotonic()
    with get_runner() as runner, Progress(console=console, transient=True) as bar:
        task = bar.add_task(title, total=STEPS)
        handle = runner.run(app, "local_cwd", {"log_dir": str(OUT / "logs" / name)})
        while not (status := runner.status(handle)).is_terminal():
            bar.update(task, completed=max((entry["step"] for entry in logged(out)), default=0))
            if time.monotonic() > started + DEADLINE:
                break
            time.sleep(0.2)
    if status.state != expect:
        sys.exit(f"{title}: the job is {status.state}, not {expect}; see {OUT / 'logs' / name}")
    console.print(f"{title} [dim]({time.monotonic() - started:.0f} s)")
    return out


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


def main() -> int:
    shutil.rmtree(OUT, ignore_errors=True)
    whole = launch("whole", "Trained on 4 ranks, uninterrupted", 4)
    title = f"Trained on 4 ranks, and killed rank 1 at step {FAIL_AT}"
    killed = launch("killed", title, 4, f"--fail-at={FAIL_AT}", expect=AppState.FAILED)
    checkpoint = max(killed.glob("step-*/model.pt")).parent
    step, resume = int(checkpoint.name.removeprefix("step-")), f"--resume={checkpoint}"
    title = f"Resumed step {step} on 3 ranks with"
    plain = launch("plain", f"{title} load_state_dict", 3, resume, "--plain")
    ours = launch("torchkeel", f"{title} torchkeel, and 2 workers for 1", 3, resume, "--workers=2")

    before = logged(killed, up_to=step)
    runs = {
        "uninterrupted": Run.read(whole, []),
        "load_state_dict": Run.read(plain, before),
        "torchkeel": Run.read(ours, before),
    }
    results = {name: run.compare(runs["uninterrupted"]) for name, run in list(runs.items())[1:]}
    table = Table("resumed with", "lost", "repeated", "distance of the final weights")
    for name, (lost, repeated, distance) in results.items():
        table.add_row(name, str(lost), str(repeated), f"{distance:.1e}")
    console.print(table)
    plot(runs, step, OUT / "demo.png")
    console.print(f"The plot is {OUT / 'demo.png'}", markup=False, soft_wrap=True)

    lost, repeated, distance = results["torchkeel"]
    exact = not lost and not repeated and distance < ROUNDING
    console.print("[green]torchkeel's run is exact." if exact else "[red]torchkeel's run differs.")
    return 0 if exact else 1


if __name__ == "__main__":
    sys.exit(main())
