"""Apply, submit, and wait."""

import atexit
import contextlib
import math
import time
from collections.abc import Callable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

from torchx import specs

from torchkeel.roles._errors import OverrideError, explained, log
from torchkeel.roles._overrides.apply import apply
from torchkeel.roles._overrides.layers import Layer
from torchkeel.roles._overrides.plan import discard_all
from torchkeel.roles._status import interval, statuses
from torchkeel.roles._submission import Submission

if TYPE_CHECKING:
    from torchx.runner.api import Runner

# A local job lives only as long as its runner, and only that runner knows its state.
_runners: dict[str, "Runner"] = {}


def run(
    app: specs.AppDef,
    *layers: Layer,
    scheduler: str = "local_cwd",
    cfg: Mapping[str, Any] | None = None,
    workspace: str | None = None,
    runner: "Runner | None" = None,
    timeout: float | None = None,
    progress: Callable[[str, str], object] | None = None,
) -> specs.AppHandle:
    """`apply` the layers and submit the result. On any failure, nothing is submitted.

    A packaged job runs in its own folder on `local_cwd` and Slurm. A container scheduler receives
    the snapshot as its workspace.

    Args:
        app: What a component returned.
        *layers: As for `apply`.
        scheduler: A TorchX scheduler's name.
        cfg: Its options. As with TorchX's `Runner`, no `.torchxconfig` is read.
        workspace: TorchX's own workspace, for a job without `package`.
        runner: The runner to submit with. Without one, follow the job with `wait`; a local job
            then ends with this process.
        timeout: As for `apply`.
        progress: As for `apply`.
    """
    try:
        with explained("cfg: expected a mapping of the scheduler's options"):
            options = dict(cfg or {})
        submission = Submission(runner or _new_runner(), scheduler, options, workspace)
        submission.check()
    except BaseException:
        discard_all(layers)
        raise
    handle = submission.submit(apply(app, *layers, timeout=timeout, progress=progress))
    if runner is None:
        if not _runners:
            atexit.register(_close_runners)
        _runners[handle] = submission.runner
    return handle


def wait(handle: specs.AppHandle, *, timeout: float | None = None) -> specs.AppStatus:
    """Wait for the end of a job that `run` submitted without a `runner`, and return its status.

    With a `timeout`, raises `OverrideError` after so many seconds, and leaves the job running.
    """
    with explained("expected a handle that `run` returned"):
        specs.parse_app_handle(handle)
    if timeout is not None and not (isinstance(timeout, Real) and not math.isnan(timeout)):
        raise OverrideError(f"timeout: expected seconds, found {timeout!r:.100}")
    runner = _runners.get(handle) or _new_runner()
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    for status in statuses(runner, handle):
        if not status.is_terminal():
            if (left := deadline - time.monotonic()) <= 0:
                raise OverrideError(
                    f"{handle}: still {status.state} after {timeout:g} s; wait again, or cancel it"
                )
            time.sleep(min(interval(handle), left))
    return status


def _new_runner() -> "Runner":
    from torchx.runner.api import get_runner

    return get_runner()


def _close_runners() -> None:
    while _runners:
        handle, runner = _runners.popitem()
        with contextlib.suppress(OSError), runner:  # its log folder may be gone by now
            status = runner.status(handle) if handle.startswith("local_cwd:") else None
            if status and not status.is_terminal():
                log.warning("%s ends with this process; call wait() to let it finish", handle)
