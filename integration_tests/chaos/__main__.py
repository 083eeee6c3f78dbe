"""Take unattended jobs through seeded faults under torchkeel-run, and check their histories."""

import argparse
import random
import shutil
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.table import Table

from integration_tests.chaos import driver, oracle
from integration_tests.chaos.driver import Shape

SHAPES = {
    "ddp": Shape(("rpc",), 2, 4),
    "fsdp": Shape(("fsdp", "workers"), 2, 3),
    "stream": Shape(("stream",), 2, 3),
    "stream-in-workers": Shape(("stream", "workers", "rpc"), 2, 3),
    "two-ranks-a-node": Shape((), 1, 2, ranks_per_node=2),
}
FAULTS = [
    *((action, "training") for action in ("kill", "freeze", "hang", "spin", "raise", "segfault")),
    *((action, "training") for action in ("kill node", "preempt node", "freeze node")),
    *((action, "save") for action in ("kill", "freeze", "hang", "kill node")),
    *[("join", "training")] * 3,
    *[("kill", "start"), ("kill", "load"), ("kill node", "rendezvous")],
]
LEAST_FAULTS = 100
SLOW = ("hang", "load")
"""It takes five minutes, so only one job gets it."""


def one_job(name, seed, out):
    faults = FAULTS + [SLOW] * (name == "fsdp")
    random.Random(f"{name} {seed}").shuffle(faults)
    problems = []
    try:
        driver.run(out / name, SHAPES[name], faults, f"{name} {seed}")
    except TimeoutError as error:
        problems.append(str(error).partition("\n")[0])  # The logs are in the folder.
    verdict = oracle.check(oracle.History.read(out / name))
    verdict.problems += problems
    print(f"{name}: {verdict.faults.total()} faults", *verdict.problems, sep="\n  ", flush=True)
    return verdict


def show(verdicts):
    faults, totals = Counter(), Counter()
    for verdict in verdicts:
        faults.update(verdict.faults)
        totals.update(verdict.totals)
    table = Table("fault", "during", "count", "victim named")
    for action, phase in sorted({key[:2] for key in faults}):
        named, unnamed = faults[action, phase, True], faults[action, phase, False]
        table.add_row(action, phase, str(named + unnamed), str(named))
    Console().print(table)
    for name, count in {"faults": faults.total(), **totals}.items():
        print(f"{count:8,} {name}")


def main():
    parser = argparse.ArgumentParser(prog="nox -s soak --", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=SHAPES, action="append", help="one kind of job")
    parser.add_argument("--jobs", type=int, default=5, help="how many run at once")
    parser.add_argument("--out", type=Path, default=Path("build/soak"), help="for the histories")
    options = parser.parse_args()
    out, names = options.out.resolve(), list(dict.fromkeys(options.only or SHAPES))
    for name in names:
        shutil.rmtree(out / name, ignore_errors=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        verdicts = list(pool.map(lambda name: one_job(name, options.seed, out), names))
    show(verdicts)
    if not options.only and sum(verdict.faults.total() for verdict in verdicts) < LEAST_FAULTS:
        sys.exit(f"fewer than {LEAST_FAULTS} faults were struck")
    return int(any(verdict.problems for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
