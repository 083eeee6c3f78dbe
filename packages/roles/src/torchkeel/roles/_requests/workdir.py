"""Start a role's processes in the job's copy of a snapshot."""

import os
from pathlib import Path
from typing import Any

from torchx import specs

from torchkeel.roles._requests.slurm import replicas_of


def enter_locally(request: Any, role: specs.Role, folder: Path) -> None:
    for index, replica in enumerate(request.role_params[role.name]):
        values = specs.macros.Values(str(folder), request.app_id, str(index), "TORCHX_RANK0_HOST")
        _reroot(role, values, replica.args, replica.env)
        # TorchX has put the launch directory on PATH, where it would find the live files.
        if path := replica.env.get("PATH"):
            entries = (str(folder) if e == replica.cwd else e for e in path.split(os.pathsep))
            replica.env["PATH"] = os.pathsep.join(entries)
        replica.cwd = replica.env["PWD"] = str(folder)


def enter_on_slurm(request: Any, role: specs.Role, folder: Path) -> None:
    for index, replica in enumerate(replicas_of(request, role)):
        values = specs.macros.Values(
            str(folder), specs.macros.app_id, str(index), "SLURM_JOB_NODELIST_HET_GROUP_0"
        )
        _reroot(role, values, replica.args, replica.env)
        # Where a node lacks the folder, `srun --chdir` would carry on in /tmp.
        enter = 'cd "$0" && PATH="$PATH:$PWD" && exec "$@"'
        replica.args = ["-c", enter, str(folder), replica.entrypoint, *replica.args]
        replica.entrypoint = "sh"


def _reroot(role: specs.Role, values: Any, args: list[str], env: dict[str, str]) -> None:
    """Expand `${img_root}` anew: TorchX took it to be the image or the launch directory."""
    for index, template in enumerate(role.args, len(args) - len(role.args)):
        if "img_root" in template:
            args[index] = values.substitute(template)
    for name, template in role.env.items():
        if "img_root" in template:
            env[name] = values.substitute(template)
