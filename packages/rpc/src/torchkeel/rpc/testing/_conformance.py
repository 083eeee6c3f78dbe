"""Run the conformance suite in other processes, so that a backend that hangs can be ended."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import cloudpickle

from torchkeel.rpc import _options, _registry
from torchkeel.rpc._errors import InitError, RpcError


@dataclass(frozen=True, slots=True)
class CheckResult:
    """How one claim about a backend fared."""

    claim: str
    outcome: Literal["passed", "failed", "skipped"]
    detail: str
    """Why it failed or was skipped."""
    seconds: float


def check_backend(
    name: str,
    *,
    backend_options: Mapping[str, Any] | None = None,
    timeout: float = 120,
    progress: Callable[[CheckResult], object] | None = None,
) -> list[CheckResult]:
    """Run the conformance suite on a backend, with three ranks on this host.

    What the backend does not declare is skipped. It cannot show that strangers are kept out.

    Args:
        name: A built-in, installed or registered backend.
        backend_options: As in `RpcBackendOptions`.
        timeout: Seconds for each check.
        progress: Called with each result as it comes.

    Raises:
        InitError: The backend is unknown, fails to load, or refuses these options.
    """
    name = _registry.canonical(name)
    order = (name, _registry.load(name), dict(backend_options or {}))
    seconds = _options.seconds("timeout", timeout) or float("inf")
    packed = cloudpickle.dumps((*order, seconds))  # type: ignore[no-untyped-call]
    reading, writing = os.pipe()
    argv = [sys.executable, "-m", f"{__package__}._runner", str(writing)]
    results, refusal = [], ""
    with (
        os.fdopen(reading) as lines,
        subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=2, pass_fds=[writing], start_new_session=True
        ) as runner,
    ):
        os.close(writing)
        try:
            assert runner.stdin is not None
            with contextlib.suppress(BrokenPipeError), runner.stdin:
                runner.stdin.write(pickle.dumps(sys.path) + packed)
            for line in lines:
                claim, outcome, detail, seconds = json.loads(line)
                if outcome == "refused":
                    refusal = detail
                    continue
                results.append(CheckResult(claim, outcome, detail, seconds))
                if progress is not None:
                    progress(results[-1])
            if code := runner.wait(60):
                raise RpcError(f"the checks of backend {name!r} ended with code {code}; see stderr")
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(runner.pid, signal.SIGKILL)
    if refusal:
        raise InitError(refusal)
    return results
