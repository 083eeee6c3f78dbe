"""An ordinary training script, which knows nothing of torchkeel. Arguments are `name=value`."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

options = dict(argument.split("=", 1) for argument in sys.argv[1:])
folder, rank = Path(options["folder"]), int(os.environ["RANK"])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
(folder / f"pid-{attempt}-{rank}").write_text(str(os.getpid()))
if "handles_sigterm" in options:
    signal.signal(signal.SIGTERM, lambda *_: (folder / f"sigterm-{rank}").touch())
dist.init_process_group("gloo")
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
stale = store.check([f"left-by-{earlier}" for earlier in range(attempt)][-1:] or ["nothing"])
store.set(f"left-by-{attempt}", "")


def load(step):
    # FAULTY marks a node, whose ranks change from one attempt to the next.
    is_faulty = os.environ.get("FAULTY", str(options.get("rank") == str(rank))) == "True"
    if is_faulty and step == int(options.get("at", 3)) and attempt < int(options.get("times", 1)):
        (folder / f"struck-{attempt}").write_text(str(rank))
        eval(options["fault"])
    time.sleep(float(options.get("slow", 0)) * is_faulty)
    return torch.ones(4)


def fail():
    raise ValueError("unreadable shard")


weights = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weights], lr=0.01)
for step in range(int(options.get("steps", 6))):
    (weights * load(step)).sum().backward()
    dist.all_reduce(weights.grad)
    optimizer.step()
    if "until" in options:
        time.sleep(0.05)
        dist.all_reduce(stop := torch.tensor(float((folder / options["until"]).exists())))
        if stop:
            break
result = {"attempt": attempt, "world_size": dist.get_world_size(), "stale": stale}
(folder / f"done-{rank}").write_text(json.dumps(result))
dist.destroy_process_group()
