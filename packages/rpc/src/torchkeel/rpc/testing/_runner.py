"""The process that runs the checks. It imports torch once, and forks fresh ranks for each check.

It reads its order from stdin, and writes one line of JSON per check to the descriptor in argv.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import os
import pickle
import secrets
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torchkeel.rpc import _api, _registry
from torchkeel.rpc._core import current
from torchkeel.rpc._errors import InitError
from torchkeel.rpc.testing._checks import CHECKS, WORLD, Rank

_FLAGS = ("survives_lost_peer", "adds_peers", "in_process")


def _probe(worker: Rank) -> None:
    try:
        worker.init(world_size=1)
    except InitError as error:
        # With a cause, it is a crash inside the backend, and so a finding.
        if worker.backend_options and error.__cause__ is None:
            (worker.folder.parent / "refusal").write_text(str(error), errors="replace")
        raise
    flags = {flag: bool(getattr(current.agent().endpoint.backend, flag)) for flag in _FLAGS}
    _api.shutdown()
    (worker.folder.parent / "flags").write_text(json.dumps(flags))


def _run_rank(body: Callable[[Rank], None], worker: Rank) -> None:
    outcome = ""
    try:
        body(worker)
    except BaseException as error:
        outcome = f"rank {worker.rank}: {''.join(traceback.format_exception_only(error)).strip()}"
    (worker.folder / f"partial{worker.rank}").write_text(outcome, errors="replace")
    (worker.folder / f"partial{worker.rank}").replace(worker.folder / f"outcome{worker.rank}")


def _fork(body: Callable[[Rank], None], workers: list[Rank]) -> int:
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        threads = [threading.Thread(target=_run_rank, args=(body, worker)) for worker in workers]
        for thread in threads:
            thread.start()
        while os.getppid() == parent:  # Stay, so that no rank's exit disturbs another's count.
            time.sleep(1)
    finally:
        os._exit(0)


def _run(body: Callable[[Rank], None], workers: list[Rank], awaited: int, timeout: float) -> str:
    """Returns what went wrong, if anything did."""
    groups = [workers] if workers[0].in_process else [[worker] for worker in workers]
    pids = [_fork(body, group) for group in groups]
    files = [worker.folder / f"outcome{worker.rank}" for worker in workers[:awaited]]
    deadline, ended = time.monotonic() + timeout, set()
    try:
        while time.monotonic() < deadline:
            outcomes = [file.read_text() for file in files if file.exists()]
            if any(outcomes) or len(outcomes) == len(files):
                return next(filter(None, outcomes), "")
            for rank, pid in enumerate(pids[:awaited]):
                if (status := os.waitpid(pid, os.WNOHANG))[0]:
                    ended.add(pid)
                    return f"rank {rank} died with code {os.waitstatus_to_exitcode(status[1])}"
            time.sleep(0.01)
        stuck = [rank for rank, file in enumerate(files) if not file.exists()]
        return f"ranks {stuck} had not finished after {timeout:g} s"
    finally:
        for pid in set(pids) - ended:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def main() -> None:
    sys.path[:] = pickle.load(sys.stdin.buffer)
    name, factory, options, timeout = pickle.load(sys.stdin.buffer)
    if factory is not None and not _registry.is_backend_registered(name):
        _registry.register_backend(name, factory)
    os.environ["TORCHKEEL_RPC_KEY"] = secrets.token_hex(32)
    torch.set_num_threads(1)
    # Its first use imports sympy, which each forked rank would otherwise do again.
    warm = torch.ones(1, requires_grad=True)
    torch.autograd.grad([warm * 2], [warm], [torch.ones(1)])
    gc.freeze()  # Or each rank's first collection would copy most of torch's pages.
    with (
        os.fdopen(int(sys.argv[1]), "w") as results,
        tempfile.TemporaryDirectory(prefix="rpc-check-") as root,
    ):
        tempfile.tempdir = root  # For what killed ranks leave behind.

        def report(claim: str, outcome: str, detail: str = "", seconds: float = 0) -> None:
            print(json.dumps([claim, outcome, detail, seconds]), file=results, flush=True)

        def attempt(claim: str, body: Any, ranks: int, awaited: int, in_process: bool) -> bool:
            worker = functools.partial(Rank, name, options, folder=Path(tempfile.mkdtemp()))
            start = time.monotonic()
            workers = [worker(rank, in_process=in_process) for rank in range(ranks)]
            fault = _run(body, workers, awaited, timeout)
            if (refusal := Path(root, "refusal")).exists():
                report(claim, "refused", refusal.read_text())
                sys.exit()
            report(claim, "failed" if fault else "passed", fault, time.monotonic() - start)
            return not fault

        if not attempt("one worker starts and stops", _probe, 1, 1, False):
            for check in CHECKS:
                report(check.claim, "skipped", "the backend does not start")
            return
        flags = json.loads(Path(root, "flags").read_text())
        flags["processes"] = flags["survives_lost_peer"] and not flags["in_process"]
        for check in CHECKS:
            if check.needs is None or flags[check.needs]:
                awaited = WORLD - check.loses_a_rank
                attempt(check.claim, check.body, WORLD, awaited, flags["in_process"])
            elif check.needs == "processes" and flags["in_process"]:
                report(check.claim, "skipped", "a thread cannot be stopped")
            else:
                flag = check.needs.replace("processes", "survives_lost_peer")
                report(check.claim, "skipped", f"the backend does not declare {flag}")


if __name__ == "__main__":
    main()
