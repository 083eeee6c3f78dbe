"""Strike real jobs with known faults, and count how often `status` is right."""

import argparse
import contextlib
import io
import re
import sys
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from rich.console import Console
from rich.table import Table

from integration_tests.debuginfo.campaign import trial
from integration_tests.debuginfo.campaign.faults import KINDS

LEAST_RIGHT = 0.9


def attempt(case):
    try:
        return trial.run(case)
    except Exception:
        return trial.Result(case, "wrong", traceback.format_exc())


def main():
    parser = argparse.ArgumentParser(prog="nox -s faults --", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a pattern for KIND-LAYOUT-BACKEND")
    parser.add_argument("--jobs", type=int, default=4, help="how many run at once")
    options = parser.parse_args()
    cases = [case for name in ("gloo", "queued") for case in trial.all_cases(name, options.seed)]
    cases = [case for case in cases if re.search(options.only, str(case))]
    counts = {}
    # The harness repeats what ranks printed, and a struck job prints much.
    with ThreadPoolExecutor(options.jobs) as pool, contextlib.redirect_stderr(io.StringIO()):
        for result in pool.map(attempt, cases):
            jobs = "faults" if KINDS[result.case.kind].cause else "healthy"
            counts.setdefault((result.case.backend, jobs), Counter())[result.score] += 1
            print(f"{result.score:6} {result.case}", flush=True)
            if result.score != "right":
                print(f"{result.case!r}\n{result.report}\n", flush=True)
    table = Table("backend", "jobs", "right", "nobody", "wrong")
    for key, count in counts.items():
        table.add_row(*key, *(str(count[score]) for score in ("right", "nobody", "wrong")))
    Console().print(table)
    good = [not c["wrong"] and c["right"] >= LEAST_RIGHT * c.total() for c in counts.values()]
    return 0 if good and all(good) else 1


if __name__ == "__main__":
    sys.exit(main())
