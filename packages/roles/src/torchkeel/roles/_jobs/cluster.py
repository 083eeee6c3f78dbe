"""Which cluster this terminal talks to.

Clusters may share a home folder, and so the records. A job's number means another job on each.
"""

import contextlib
import functools
import importlib
import os
import re
import subprocess

from torchkeel.roles._errors import OverrideError
from torchkeel.roles._jobs.records import Job


def current_cluster(scheduler: str) -> str | None:
    """None if the scheduler has no such name, or does not tell it now."""
    with contextlib.suppress(Exception):
        if scheduler == "slurm":
            return _slurm_cluster(os.environ.get("PATH"), os.environ.get("SLURM_CONF"))
        if scheduler.startswith("kubernetes"):
            config = importlib.import_module("kubernetes.config")
            return str(config.list_kube_config_contexts()[1]["context"]["cluster"])
    return None


@functools.cache
def _slurm_cluster(*_environment: str | None) -> str:
    """Cached, since `wait` asks every two seconds. A failure raises, and so is not cached."""
    command = ["scontrol", "show", "config"]
    text = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    return str(re.findall(r"(?m)^ClusterName\s*=\s*(\S+)", text)[0])


def check_cluster(job: Job) -> None:
    if job.cluster and (found := current_cluster(job.scheduler)) not in (None, job.cluster):
        raise OverrideError(
            f"job {job.id} was submitted to the cluster {job.cluster}, but this terminal uses "
            f"{found}; run the command on {job.cluster}"
        )
