"""sbatch flags, and the repairs that a role needs to reach Slurm as written."""

import re
import shlex
import warnings
from collections.abc import Mapping
from typing import Any

from torchx import specs

from torchkeel.roles._errors import Invalid, OverrideError, nearest, printable
from torchkeel.roles._values.kinds import TEXT, OneOf, Scalar

VALUE = OneOf((TEXT, Scalar(bool)), optional=False)

_SWITCHES = frozenset(
    """contiguous exclusive get-user-env hold ignore-pbs nice no-kill no-requeue overcommit
    oversubscribe propagate quiet reboot requeue spread-job stepmgr use-min-nodes verbose
    """.split()  # noqa: SIM905
)
_KNOWN = _SWITCHES | frozenset(
    """account acctg-freq array batch bb bbf begin chdir cluster-constraint clusters comment
    constraint container container-id core-spec cores-per-socket cpu-freq cpus-per-gpu
    cpus-per-task deadline delay-boot dependency distribution error exclude export export-file
    extra extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task
    gres gres-flags hint input job-name kill-on-invalid-dep licenses mail-type mail-user mcs-label
    mem mem-bind mem-per-cpu mem-per-gpu mincpus network nodefile nodelist nodes ntasks
    ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output partition
    prefer priority profile qos reservation segment signal sockets-per-node switches thread-spec
    threads-per-core time time-min tmp tres-bind tres-per-task uid wait wait-all-nodes wckey
    container-image container-mounts container-name container-workdir container-env
    """.split()  # noqa: SIM905
)
# sbatch refuses these together with what TorchX sets.
_DISPLACES = {"mem-per-cpu": "mem", "mem-per-gpu": "mem", "no-requeue": "requeue"}
_PLAIN = re.compile(r"[\w@%+=:./${}-]*", re.ASCII)


def flag_name(name: str) -> str:
    """The flag as sbatch spells it. Sites add their own, so only a near miss is refused."""
    flag = name.removeprefix("--").replace("_", "-")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]+", flag):
        raise Invalid(f"expected the long name of an sbatch flag, such as qos, found {name!r}")
    if flag not in _KNOWN and not name.startswith("--") and (close := nearest(flag, _KNOWN, 0.8)):
        raise Invalid(
            f"no sbatch flag {name!r}; did you mean {' or '.join(map(repr, close))}? "
            f"if your site has it, write slurm.--{flag}"
        )
    return flag


def flag_value(flag: str, value: str | bool) -> str | bool:
    """Text, True for a flag without a value, or False to leave the flag out."""
    if isinstance(value, bool):
        return value
    if not value.isprintable():
        raise Invalid("expected one line of printable text, which is all that #SBATCH can hold")
    if flag in _SWITCHES or flag not in _KNOWN:
        switch = {"": True, "true": True, "yes": True, "false": False, "no": False}
        return switch.get(value.lower(), value)
    return value


def replicas_of(request: Any, role: specs.Role) -> list[Any]:
    own = re.compile(rf"{re.escape(role.name)}-[0-9]+")
    found = [replica for name, replica in request.replicas.items() if own.fullmatch(name)]
    if not found:
        raise OverrideError("found no replica of this role in TorchX's request", role=role.name)
    return found


def patch(request: Any, role: specs.Role, flags: Mapping[str, str | bool]) -> None:
    _warn_of_losses(role)
    for flag in flags:
        # TorchX puts some of its options on sbatch's command line, which would beat ours.
        request.cmd[:] = [word for word in request.cmd if not word.startswith(f"--{flag}=")]
    for replica in replicas_of(request, role):
        for flag, value in flags.items():
            if value is False:
                replica.sbatch_opts.pop(flag, None)
                continue
            if _DISPLACES.get(flag) not in flags:
                replica.sbatch_opts.pop(_DISPLACES.get(flag), None)
            replica.sbatch_opts[flag] = None if value is True else _directive(value)
        _protect(replica)


def _directive(value: str) -> str:
    if re.search(r"""[\s"'\\#]""", value):
        return '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return value


def _protect(replica: Any) -> None:
    # `srun --export` splits at commas and strips quotes, so such values go through `env`.
    fragile = [name for name, value in replica.env.items() if not _PLAIN.fullmatch(name + value)]
    command = [replica.entrypoint, *replica.args]
    if fragile:
        command = ["env", *(f"{name}={replica.env.pop(name)}" for name in fragile), *command]
    if ":" in command:  # to srun, a lone colon starts the next component
        command = ["sh", "-c", f"exec {shlex.join(command)}"]
    replica.entrypoint, *replica.args = command


def _warn_of_losses(role: specs.Role) -> None:
    losses = []
    if role.mounts:
        losses.append("mounts: Slurm drops them, and the job sees its node's own file system")
    if role.min_replicas is not None and role.min_replicas < role.num_replicas:
        losses.append(f"min_replicas: Slurm ignores it, and waits for {role.num_replicas} nodes")
    for loss in losses:
        warnings.warn(f"{printable(role.name)}.{loss}", stacklevel=2)
