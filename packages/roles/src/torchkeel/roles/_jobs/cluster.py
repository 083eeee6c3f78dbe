"""Which cluster this terminal talks to.

Clusters may share a home folder, and so the records. A job's number means another job on each.
"""

import contextlib
import importlib
import os
import re
import subprocess
import time

from torchkeel.roles._errors import OverrideError
from torchkeel.roles._jobs.records import Job

_TIMEOUT = 30.0
_answers: dict[object, tuple[str | None, float]] = {}


def current_cluster(scheduler: str) -> str | None:
    """None if the scheduler has no such name, or does not tell it now."""
    with contextlib.suppress(Exception):
        if scheduler == "slurm":
            return _slurm_cluster()
        if scheduler.startswith("kubernetes"):
            config = importlib.import_module("kubernetes.config")
            return str(config.list_kube_config_contexts()[1]["context"]["cluster"])
    return None


def _slurm_cluster() -> str | None:
    """A failure is remembered for a while too, since `ls` asks for each job."""
    key = os.environ.get("PATH"), os.environ.get("SLURM_CONF")
    name, failed_until = _answers.get(key, (None, 0.0))
    if name is None and time.monotonic() >= failed_until:
        _answers[key] = (name := _ask_scontrol()), time.monotonic() + _TIMEOUT
    return name


def _ask_scontrol() -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        text = subprocess.check_output(
            ["scontrol", "show", "config"], stderr=subprocess.DEVNULL, text=True, timeout=_TIMEOUT
        )
        return str(re.findall(r"(?m)^ClusterName\s*=\s*(\S+)", text)[0])
    return None


def check_cluster(job: Job) -> None:
    if not job.cluster or (found := current_cluster(job.scheduler)) == job.cluster:
        return
    here = f"uses {found}" if found else f"cannot tell which cluster of {job.scheduler} it uses"
    raise OverrideError(
        f"job {job.id} was submitted to the cluster {job.cluster}, but this terminal {here}; "
        f"run the command on {job.cluster}" + ("" if found else ", once that answers")
    )
