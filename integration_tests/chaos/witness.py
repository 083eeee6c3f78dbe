"""Inside a worker: write down what it does, and carry out the faults that the driver orders.

It uses neither torch nor torchkeel, so the history does not depend on what it is to judge.
"""

import ctypes
import json
import os
import signal
import threading
import time
from pathlib import Path


def append(path, kind, **facts):
    with path.open("a") as file:
        file.write(json.dumps({"kind": kind, "time": time.time(), **facts}) + "\n")


def note(kind, **facts):
    env = os.environ
    who = {"node": env["CHAOS_NODE"], "rank": int(env["RANK"]), "attempt": attempt_of(env)}
    append(Path(env["CHAOS_FOLDER"], f"history-{os.getpid()}.jsonl"), kind, **who, **facts)


def attempt_of(env):
    """As the launcher numbers them in its events."""
    return int(env["TORCHKEEL_DEBUGINFO_LAUNCH"].rpartition("-")[2])


def hang():
    time.sleep(3600)


def spin():
    while True:
        pass


def fail():
    raise OSError("unreadable shard")


def freeze_the_node():
    os.kill(os.getppid(), signal.SIGSTOP)
    os.kill(os.getpid(), signal.SIGSTOP)


IN_THE_CODE = {"hang": hang, "spin": spin, "raise": fail, "segfault": lambda: ctypes.string_at(0)}
SIGNALS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "kill node": lambda: os.kill(os.getppid(), signal.SIGKILL),
    "preempt node": lambda: os.kill(os.getppid(), signal.SIGTERM),
    "freeze node": freeze_the_node,
}


def reached(phase):
    """In training, a signal comes a moment later, wherever the worker is by then."""
    env = os.environ
    order = Path(env["CHAOS_FOLDER"], f"order-{phase}-{env['CHAOS_NODE']}-{env['LOCAL_RANK']}")
    if not order.exists():
        return
    action, delay = json.loads(order.read_text())
    order.unlink()

    def strike():
        note("fault", action=action, phase=phase)
        (IN_THE_CODE | SIGNALS)[action]()

    if phase == "training" and action in SIGNALS:
        threading.Timer(delay, strike).start()
    else:
        strike()
