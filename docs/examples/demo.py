"""A job of 4 ranks hangs. Name the stuck rank, kill it, and resume on 3 with nothing lost.

The resume is done with torchdata alone and with torchkeel, and both are compared with a run that
was never interrupted. Exits 1 unless torchkeel's is exact.
"""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from comparison import Run, logged, plot
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torchx.components.dist import ddp
from torchx.runner import get_runner
from torchx.specs import AppState

from torchkeel import roles

HERE = Path(__file__).resolve().parent
OUT = HERE.parents[1] / "build" / "demo"
STEPS, HANG_AT, ROUNDING, DEADLINE = 100, 47, 1e-4, 600
ENV = {
    "TORCHKEEL_RPC_KEY": secrets.token_hex(),
    "PET_LOCAL_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
console = Console()


def launch(name: str, title: str, ranks: int, *args: str, hangs: bool = False) -> Path:
    """Package and run train.py. The component asks for 4 ranks, and `apply` resizes it."""
    out = OUT / name
    env = {**ENV, "TORCHKEEL_DEBUGINFO_DIR": str(out / "records")}
    app = roles.apply(
        ddp(script="train.py", j="1x4"),
        {"train": {"nproc_per_node": ranks, "args+": [f"--out={out}", *args], "env": env}},
        roles.package(HERE, store=OUT / "store"),
    )
    started = time.monotonic()
    with get_runner() as runner, Progress(console=console, transient=True) as bar:
        task = bar.add_task(title, total=STEPS)
        handle = runner.run(app, "local_cwd", {"log_dir": str(OUT / "logs" / name)})
        watching = hangs
        while not (state := runner.status(handle)).is_terminal():
            step = max((entry["step"] for entry in logged(out)), default=0)
            bar.update(task, completed=step)
            if watching and step == HANG_AT - 1:
                watching = not kill_the_stuck_rank(out / "records")
            if time.monotonic() > started + DEADLINE:
                break
            time.sleep(0.2)
    if watching or state.state != (AppState.FAILED if hangs else AppState.SUCCEEDED):
        sys.exit(f"{title}: the job is {state.state}; see {OUT / 'logs' / name}")
    console.print(f"{title} [dim]({time.monotonic() - started:.0f} s)")
    return out


def status(*args: str | Path) -> str:
    command = [sys.executable, "-m", "torchkeel.debuginfo", "status", "--stalled-after=3", *args]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=60).stdout


def kill_the_stuck_rank(records: Path) -> bool:
    """Ask `status`, as an operator would. False while it names nobody."""
    view = json.loads(status(records, "--json"))
    if not view["suspects"]:
        return False
    console.print("$ torchkeel-debuginfo status records", style="bold")
    console.out(status(records), highlight=False)
    [suspect] = view["suspects"]
    if suspect["rank"] != 1:
        sys.exit("status named another rank than the one that hangs")
    [pid] = (process["pid"] for process in view["processes"] if process["id"] == suspect["id"])
    os.kill(pid, signal.SIGKILL)
    return True


def main() -> int:
    shutil.rmtree(OUT, ignore_errors=True)
    whole = launch("whole", "Trained on 4 ranks, uninterrupted", 4)
    title = f"Trained on 4 ranks until one hung at step {HANG_AT}, and killed it"
    killed = launch("killed", title, 4, f"--hang-at={HANG_AT}", hangs=True)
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
    held_out = [entry["held_out"] for entry in logged(ours) if "held_out" in entry][-1]
    console.print(
        "Over RPC, the {worker} saw step={step} and a held-out loss of {loss:.2f}".format(
            **held_out
        )
    )
    plot(runs, step, OUT / "demo.png")
    console.print(f"The plot is {OUT / 'demo.png'}", markup=False, soft_wrap=True)

    lost, repeated, distance = results["torchkeel"]
    exact = not lost and not repeated and distance < ROUNDING
    console.print("[green]torchkeel's run is exact." if exact else "[red]torchkeel's run differs.")
    return 0 if exact else 1


if __name__ == "__main__":
    sys.exit(main())
