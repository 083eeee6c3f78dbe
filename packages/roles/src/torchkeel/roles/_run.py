"""Apply, submit, and wait."""

import functools
import math
import time
from collections.abc import Callable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

from torchx import specs

from torchkeel.roles._errors import OverrideError, explained
from torchkeel.roles._jobs import records
from torchkeel.roles._jobs.status import interval, job_status, scheduler_status, statuses
from torchkeel.roles._overrides.apply import apply
from torchkeel.roles._overrides.layers import Layer
from torchkeel.roles._overrides.plan import discard_all
from torchkeel.roles._submission import Submission

if TYPE_CHECKING:
    from torchx.runner.api import Runner

_submitted: dict[str, tuple[records.Job, "Runner"]] = {}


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

    The job is recorded, for `torchkeel-roles ls`, `logs`, `cancel` and `rerun`.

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

    Examples:
        >>> import os
        >>> from torchx import specs
        >>> os.environ["TORCHKEEL_ROLES_RECORDS"] = os.path.abspath("records")  # Optional.
        >>> app = specs.AppDef("job", [specs.Role("train", image="", entrypoint="true")])
        >>> handle = roles.run(app, "train.num_replicas=2", scheduler="local_cwd")
        >>> handle
        'local_cwd://torchx/job-...'
        >>> roles.wait(handle).state.name
        'SUCCEEDED'
    """
    try:
        with explained("cfg: expected a mapping of the scheduler's options"):
            options = dict(cfg or {})
        submission = Submission(runner or _new_runner(), scheduler, options, workspace)
        submission.check()
    except BaseException:
        discard_all(layers)
        raise
    job = submission.submit(apply(app, *layers, timeout=timeout, progress=progress))
    _submitted[str(job.handle)] = job, submission.runner
    return str(job.handle)


def wait(handle: specs.AppHandle, *, timeout: float | None = None) -> specs.AppStatus:
    """Wait for the end of a job that `run` submitted, and return its status.

    With a `timeout`, raises `OverrideError` after so many seconds, and leaves the job running.

    Examples:
        >>> import os
        >>> from torchx import specs
        >>> os.environ["TORCHKEEL_ROLES_RECORDS"] = os.path.abspath("records")  # Optional.
        >>> app = specs.AppDef("job", [specs.Role("train", image="", entrypoint="true")])
        >>> roles.wait(roles.run(app, "train.entrypoint=false"), timeout=60).state.name
        'FAILED'
    """
    with explained("expected a handle that `run` returned"):
        specs.parse_app_handle(handle)
    if timeout is not None and not (isinstance(timeout, Real) and not math.isnan(timeout)):
        raise OverrideError(f"timeout: expected seconds, found {timeout!r:.100}")
    if handle in _submitted:
        read = functools.partial(job_status, *_submitted[handle])
    elif handle.startswith("local_cwd:"):  # another process's
        read = functools.partial(job_status, records.find(handle), _new_runner())
    else:
        read = functools.partial(scheduler_status, _new_runner(), handle)
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    for status in statuses(handle, read):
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
