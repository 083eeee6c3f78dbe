"""Run one case on real ranks, and score what `status` says of it."""

import faulthandler
import random
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

from integration_tests.debuginfo.campaign.faults import KINDS
from integration_tests.debuginfo.campaign.job import SIZES, Case, Trainer
from integration_tests.harness import is_running, start_ranks, wait_until
from torchkeel import debuginfo

STALLED_AFTER = 3
PATIENCE = 12


@dataclass(frozen=True)
class Result:
    case: Case
    score: str
    """`right`, `nobody` or `wrong`. A wrong cause or line counts as wrong."""
    report: debuginfo.Report | None


def draw(kind, layout, backend, seed=0, **changes):
    chance = random.Random(f"{seed} {kind} {layout} {backend}")
    drawn = {"culprit": chance.randrange(SIZES[layout]), "step": chance.randrange(3, 8)}
    return Case(kind, layout, backend, **drawn | {"reads_loss": chance.random() < 0.7} | changes)


def all_cases(backend, seed):
    fitting = {name: kind for name, kind in KINDS.items() if backend in kind.backends}
    return [
        draw(name, lay, backend, seed) for name, kind in fitting.items() for lay in kind.layouts
    ]


def _rank(rank, case, folder):
    faulthandler.disable()  # The harness's. A job has none unless it asks.
    warnings.simplefilter("ignore")
    with debuginfo.record(folder / "records"):
        Trainer(case, folder, rank.index, rank.device).run(rank.init_method())


def run(case, gpus=(), stalled_after=STALLED_AFTER):
    """Ask twice a second from the moment of the fault. One wrong answer is enough to fail."""
    kind = KINDS[case.kind]
    with tempfile.TemporaryDirectory(prefix="case-") as name:
        folder = Path(name)
        env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}  # As torchrun sets it.
        options = {"process_group": False, "gpus": gpus, "env": env, "timeout": 240}
        with start_ranks(_rank, case.world_size, case, folder, **options) as job:
            struck = (folder / "struck").exists
            wait_until(lambda: struck() or not all(map(is_running, job.pids)), "the fault", 200)
            assert struck(), job.results()
            if kind.cause is None:
                return _watch_a_healthy_job(case, folder / "records", job, stalled_after)
            if kind.timeout < 60:
                wait_until(lambda: not all(map(is_running, job.pids)), "a timeout", 200)
            return _watch_a_fault(case, folder / "records", stalled_after)


def _watch_a_healthy_job(case, records, job, stalled_after):
    busy = None
    while any(map(is_running, job.pids)):
        report = debuginfo.status(records, stalled_after=stalled_after)
        if report.is_finding:
            return Result(case, "wrong", report)
        busy = report if report.verdict == "busy" else busy
        time.sleep(0.5)
    job.results()
    return Result(case, "right", busy)


def _watch_a_fault(case, records, stalled_after):
    right, since = 0, time.monotonic()
    while True:
        time.sleep(0.5)
        report = debuginfo.status(records, stalled_after=stalled_after)
        if any(suspect.rank != case.culprit for suspect in report.suspects):
            return Result(case, "wrong", report)
        right = right + 1 if _is_right(case, report) else 0
        if right == 3:
            return Result(case, "right", report)
        if not report.is_finding and report.quiet < 1:  # The innocent are still running ahead.
            since = min(time.monotonic(), since + 0.45)
        if not right and time.monotonic() > since + stalled_after + PATIENCE:
            return Result(
                case, "nobody" if report.is_finding and not report.suspects else "wrong", report
            )


def _is_right(case, report):
    kind = KINDS[case.kind]
    if [suspect.cause for suspect in report.suspects] != [kind.cause]:
        return False
    if kind.cause in ("killed", "stopped", "mismatch", "left-early"):
        return True  # These leave no trace on a line of their own.
    lines = {line for *_, line in kind.act.__code__.co_lines()}
    (suspect,) = report.suspects
    return suspect.file == kind.act.__code__.co_filename and suspect.line in lines
