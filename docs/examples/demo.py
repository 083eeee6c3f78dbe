"""Launch train.py once, on four local nodes of which one keeps hanging, and only watch.

torchkeel-run names the stuck rank, restarts the workers, and then goes on without that node. The
result is compared with an uninterrupted run, and with what stock torchdata would have done. The
demo exits with 1 unless the job's result is exact.
"""

import json
import linecache
import os
import re
import secrets
import shutil
import socket
import sys
import threading
import warnings
from pathlib import Path

import comparison
import torch
from rich.console import Console
from rich.table import Table
from torchx.components.dist import ddp
from torchx.runner import Runner, get_runner
from torchx.specs import AppDef, AppState

from torchkeel import roles

HERE = Path(__file__).resolve().parent
OUT = HERE.parents[1] / "build" / "demo"
NODES, ROUNDING, DEADLINE = 4, 1e-4, 600
console = Console(highlight=False, markup=False, soft_wrap=True)


def describe_the_job() -> AppDef:
    """TorchX's own component, with the values that it has no option for."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    values = {
        "launcher": "torchkeel-run",
        "min_replicas": NODES - 1,
        "max_restarts": 3,
        "port_map.c10d": free_port,
        "args+": [f"--out={OUT / 'run'}", "--replica=${replica_id}", "--faulty-replica=2"],
        "env": {
            # The defaults are more patient: a minute for a hang, and 30 s for a late node.
            "PET_STALL_TIMEOUT": "5",
            "PET_RDZV_CONF": "last_call_timeout=10",
            "PET_RECORDS": str(OUT / "records"),
            "PET_LOCAL_ADDR": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "OMP_NUM_THREADS": "1",
            "TORCHKEEL_RPC_KEY": secrets.token_hex(),
        },
    }
    app = ddp(script="train.py", j=f"{NODES}x1", tee=0)
    return roles.apply(app, {"train": values}, roles.package(HERE, store=OUT / "store"))


def show_the_log(runner: Runner, handle: str, node: int) -> None:
    """Every node prints the same verdict, so one is enough. The ranks' tracebacks are left out."""
    for line in runner.log_lines(handle, "train", node, should_tail=True):
        if line.startswith("[torchkeel-run]") and node == 0:
            console.print(re.sub(r"/\S+/train.py", "train.py", line.rstrip()), style="yellow")
        elif line.startswith(("training on", "step ")):
            console.print(line.rstrip())


def run_the_job() -> None:
    console.print(f"Launching {NODES} nodes. The disk of one of them keeps hanging.", style="bold")
    with get_runner() as runner:
        handle = roles.run(describe_the_job(), cfg={"log_dir": str(OUT / "logs")}, runner=runner)
        readers = [
            threading.Thread(target=show_the_log, args=(runner, handle, node), daemon=True)
            for node in range(NODES)
        ]
        for reader in readers:
            reader.start()
        status = roles.wait(handle, timeout=DEADLINE)
        for reader in readers:
            reader.join(5)
    if status.state != AppState.SUCCEEDED:
        sys.exit(f"The job is {status.state}. Its logs are in {OUT / 'logs'}")


def named_lines() -> set[str]:
    events = map(json.loads, (OUT / "records" / "events.jsonl").read_text().splitlines())
    suspects = [suspect for event in events for suspect in event.get("suspects", ())]
    return {linecache.getline(s["file"] or "", s["line"] or 0).strip() for s in suspects}


def main() -> int:
    warnings.filterwarnings("ignore", ".*set_vital")  # torchdata calls it in every loader.
    shutil.rmtree(OUT, ignore_errors=True)
    os.environ["TORCHKEEL_ROLES_RECORDS"] = str(OUT / "jobs")
    run_the_job()
    resized_at, ranks = comparison.attempts(OUT / "run")[-1]
    if ranks == NODES:
        sys.exit("The job should have gone on without the faulty node.")
    if named_lines() != {"time.sleep(3600)  # A disk that stops answering."}:
        sys.exit(f"The log should have named the line that hangs, and named {named_lines()}.")
    console.print("The job has finished. Comparing it with an uninterrupted run.", style="bold")
    job, checkpoint = comparison.logged(OUT / "run"), OUT / "run" / f"step-{resized_at:04}.pt"
    runs = {
        "uninterrupted": comparison.stock(NODES),
        "stock torchdata": comparison.stock(ranks, torch.load(checkpoint), before=job),
        "torchkeel": job,
    }
    table = Table("resumed by", "samples lost", "repeated", "distance of the final weights")
    for name in ("stock torchdata", "torchkeel"):
        lost, repeated, distance = runs[name].compare(runs["uninterrupted"])
        table.add_row(name, str(lost), str(repeated), f"{distance:.0e}")
    console.print(table)
    comparison.plot(runs, resized_at, OUT / "demo.png")
    console.print(f"The plot is {OUT / 'demo.png'}")
    console.print(f"To see where the time went: torchkeel-debuginfo report {OUT / 'records'}")

    lost, repeated, distance = job.compare(runs["uninterrupted"])
    if lost or repeated or not distance < ROUNDING:
        console.print("The job differs from an uninterrupted run.", style="red")
        return 1
    console.print("The job ended at the weights of an uninterrupted run.", style="green")
    return 0


if __name__ == "__main__":
    sys.exit(main())
