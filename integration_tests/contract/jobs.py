"""Run many small jobs, each forked from one process that has done the slow imports."""

import atexit
import importlib
import json
import os
import runpy
import signal
import sys
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

from integration_tests.harness import run_ranks

SCRIPTS = Path(__file__).with_name("scripts")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Job:
    script: Path
    flags: tuple = ()
    ranks: int = 1
    options: tuple | None = ()
    """Those of `run`, or None for a job that is not watched."""
    env: tuple = ()


@dataclass(frozen=True)
class Result:
    codes: list
    outputs: list
    report: dict | None
    states: list
    folder_names: list

    @property
    def findings(self):
        assert self.report is not None, self.outputs
        return {finding["code"]: finding["names"] for finding in self.report["findings"]}

    @property
    def unchecked(self):
        return "\n".join(self.report["unchecked"])


def run_jobs(jobs, imports=(), timeout=280):
    jobs = list(dict.fromkeys(jobs))
    [results] = run_ranks(
        _serve, 1, jobs, imports, process_group=False, timeout=timeout, env=OFFLINE
    )
    return dict(zip(jobs, results, strict=True))


def _serve(rank, jobs, imports):
    warnings.resetwarnings()
    for name in ("torchkeel.contract._cli", "torchkeel.contract._run.ending", *imports):
        module, _, attribute = name.partition(":")
        getattr(importlib.import_module(module), attribute or "__name__")
    return [_run(job, rank.directory / str(index)) for index, job in enumerate(jobs)]


def _run(job, folder):
    folder.mkdir()
    pids = [os.fork() or _be_rank(job, rank, folder) for rank in range(job.ranks)]
    codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    report = folder / "report.json"
    return Result(
        codes,
        [(folder / f"output{rank}").read_text() for rank in range(job.ranks)],
        json.loads(report.read_text()) if report.exists() else None,
        [path.read_text() for path in sorted(folder.glob("rank*.txt"))],
        sorted(path.name for path in folder.iterdir()),
    )


def _be_rank(job, rank, folder):
    leave, code = os._exit, 1
    try:
        signal.alarm(150)
        atexit._clear()
        output = os.open(folder / f"output{rank}", os.O_WRONLY | os.O_CREAT)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(folder)
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
        if job.ranks > 1:
            sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(job.ranks))
            os.environ.update(sizes, RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0")
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", OMP_NUM_THREADS="1")
        os.environ.update(job.env)
        sys.argv = [str(job.script), str(folder), *job.flags]
        if job.options is None:
            sys.path.insert(0, str(job.script.parent))
            runpy.run_path(str(job.script), run_name="__main__")
        else:
            sys.argv = ["-", "run", "--json", "report.json", *job.options, *sys.argv]
            sys.modules["torchkeel.contract._cli"].main()
        code = 0
    except SystemExit as end:
        code = end.code
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        leave(code or 0)
