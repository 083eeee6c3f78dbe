"""sbatch's flags, one at a time: their names, their values, and those that cannot work.

TorchX makes each replica one component of a heterogeneous job, with one node and one task, starts
them all with one `srun`, and reads the job's number from sbatch's output.
"""

import re

from torchkeel.roles._errors import Invalid, nearest
from torchkeel.roles._values.kinds import TEXT, OneOf, Scalar

VALUE = OneOf((TEXT, Scalar(bool)), optional=False)
Flags = dict[str, str | bool]

SWITCHES = frozenset(
    """contiguous exclusive get-user-env help hold ignore-pbs nice no-kill no-requeue overcommit
    oversubscribe parsable propagate quiet reboot requeue spread-job stepmgr test-only usage
    use-min-nodes verbose version wait
    """.split()  # noqa: SIM905
)
KNOWN = SWITCHES | frozenset(
    """account acctg-freq array batch bb bbf begin chdir cluster-constraint clusters comment
    constraint container container-id core-spec cores-per-socket cpu-freq cpus-per-gpu
    cpus-per-task deadline delay-boot dependency distribution error exclude export export-file
    extra extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task
    gres gres-flags hint input job-name kill-on-invalid-dep licenses mail-type mail-user mcs-label
    mem mem-bind mem-per-cpu mem-per-gpu mincpus network nodefile nodelist nodes ntasks
    ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output partition
    power prefer priority profile qos reservation segment signal sockets-per-node switches
    tasks-per-node thread-spec threads-per-core time time-min tmp tres-bind tres-per-task uid
    wait-all-nodes wckey wrap
    container-image container-mounts container-name container-workdir container-env
    """.split()  # noqa: SIM905
)

_COPIES = "would start unconnected copies of each replica"
_TASKS = f"{_COPIES}; set nproc_per_node on a torchrun role, or else num_replicas"
_NODES = f"{_COPIES}; set num_replicas, each of which gets a node"
_ONLY_ONE = {"nodes": _NODES} | dict.fromkeys(
    ("ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-core", "ntasks-per-socket"), _TASKS
)
_REASONS = {
    "ntasks-per-gpu": _TASKS,
    "nodefile": _NODES,
    "array": "makes jobs that TorchX cannot follow; sweep with `torchkeel-roles rerun --set`",
    "clusters cluster-constraint": "makes a job that TorchX cannot follow; submit on that cluster",
    "chdir": "would hide the job's logs from TorchX; use -cfg job_dir=DIR",
    "output error": "moves only the batch script's log; to place all logs, use -cfg job_dir=DIR",
    "input": "is not the input of each replica; redirect it in the command",
    "wrap": "replaces TorchX's script; set entrypoint and args, or slurm.setup",
    "wait": "blocks the submission; use `torchkeel-roles run --wait`",
    "test-only help usage version": "submits nothing; use `torchkeel-roles run --dryrun`",
    "quiet": "hides the job's number from TorchX; leave it out",
    "export-file": "replaces the job's environment; set env.NAME, or slurm.export",
    "contiguous segment spread-job switches use-min-nodes": (
        "does nothing, since each replica is allocated its one node apart; try slurm.constraint"
    ),
}
UNUSABLE = {flag: reason for flags, reason in _REASONS.items() for flag in flags.split()}


def flag_name(name: str) -> str:
    """The flag as sbatch spells it. Sites add their own, so only a near miss is refused."""
    flag = name.removeprefix("--").replace("_", "-")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]+", flag):
        raise Invalid(f"expected the long name of an sbatch flag, such as qos, found {name!r}")
    if flag in KNOWN:
        return flag
    if longer := sorted(known for known in KNOWN if known.startswith(flag)):
        # sbatch would take the abbreviation, past all of our checks.
        raise Invalid(f"no sbatch flag {name!r}; did you mean {' or '.join(map(repr, longer))}?")
    if not name.startswith("--") and (close := nearest(flag, KNOWN, 0.8)):
        raise Invalid(
            f"no sbatch flag {name!r}; did you mean {' or '.join(map(repr, close))}? "
            f"if your site has it, write slurm.--{flag}"
        )
    return flag


def flag_value(flag: str, value: str | bool) -> str | bool:
    """Text, True for a flag without a value, or False to leave the flag out."""
    if isinstance(value, str):
        if not value.isprintable():
            raise Invalid("expected one line of printable text, which is all that #SBATCH can hold")
        if flag in SWITCHES or flag not in KNOWN:
            switch = {"": True, "true": True, "yes": True, "false": False, "no": False}
            value = switch.get(value.lower(), value)
    if flag == "kill-on-invalid-dep" and value is True:
        return "yes"
    if value is not False:
        _check(flag, value)
    return value


def _check(flag: str, value: str | bool) -> None:
    if flag in UNUSABLE:
        raise Invalid(f"--{flag} {UNUSABLE[flag]}")
    if flag in KNOWN - SWITCHES and value in (True, ""):
        raise Invalid(f"expected a value for --{flag}; to leave it out, put ~ before its path")
    if flag in _ONLY_ONE and value not in ("1", "1-1"):
        raise Invalid(f"--{flag}={value} {_ONLY_ONE[flag]}")
    if flag == "nodelist" and re.search(r"[,/ ]|\[.*-", str(value)):
        raise Invalid(
            f"every replica would take all of {value}; set num_replicas, "
            "and narrow the nodes with slurm.exclude or slurm.constraint"
        )
    if flag == "signal" and re.match(r"R?BR?:", str(value), re.IGNORECASE):
        raise Invalid("B: signals only TorchX's batch script, which then dies; leave B: out")
