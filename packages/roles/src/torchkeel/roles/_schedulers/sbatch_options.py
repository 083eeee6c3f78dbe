"""The sbatch options of one replica as a whole: TorchX's, the overrides, and exported variables."""

import re
from collections.abc import Collection, Iterator, Mapping

from torchx import specs

from torchkeel.roles._errors import Invalid, OverrideError
from torchkeel.roles._schedulers.sbatch_flags import SWITCHES, UNUSABLE, Flags, flag_value

_GPUS = ("gpus", "gpus-per-node", "gpus-per-task", "gres", "tres-per-task")
# sbatch refuses two of a group, or obeys only one.
_RIVALS = (
    ("mem", "mem-per-cpu", "mem-per-gpu"),
    ("cpus-per-task", "cpus-per-gpu"),
    ("requeue", "no-requeue"),
    ("exclusive", "oversubscribe"),
    ("core-spec", "thread-spec"),
    *(("hint", flag) for flag in ("ntasks-per-core", "threads-per-core", "extra-node-info")),
)
_NEEDS = {
    "mail-user": "mail-type",
    "kill-on-invalid-dep": "dependency",
    "gpus-per-socket": "sockets-per-node",
}
_NEED_GPUS = ("cpus-per-gpu", "mem-per-gpu", "gpu-bind", "gpu-freq")
# The variables of sbatch's manual, with their flags.
_VARIABLES = {
    f"SBATCH_{flag.upper().replace('-', '_')}": flag
    for flag in """account acctg-freq batch clusters constraint container container-id core-spec
    cpus-per-gpu delay-boot distribution error exclusive export get-user-env gpu-bind gpu-freq gpus
    gpus-per-node gpus-per-task gres gres-flags hint ignore-pbs input job-name mem-bind mem-per-cpu
    mem-per-gpu network no-kill no-requeue open-mode output overcommit partition power profile qos
    requeue reservation signal spread-job thread-spec threads-per-core tres-bind tres-per-task
    use-min-nodes wait wait-all-nodes wckey
    """.split()  # noqa: SIM905
} | {
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_DEBUG": "verbose",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_REQ_SWITCH": "switches",
    "SBATCH_TIMELIMIT": "time",
    "SLURM_CLUSTERS": "clusters",
    "SLURM_HINT": "hint",
}
# Inside an allocation these describe it, and the new job's srun would obey them.
_INHERITED = re.compile(r"SLURM_(NTASKS.*|NPROCS|NNODES|MEM_PER_.*|CPU_BIND.*)")


def overridden(options: Flags, flags: Flags) -> Flags:
    """TorchX's options under ours, which also displace their rivals among TorchX's."""
    kept = {flag: value for flag, value in options.items() if not _rivals(flag, value, flags)}
    return {flag: value for flag, value in (kept | flags).items() if value is not False}


def _rivals(flag: str, value: str | bool, options: Flags) -> list[str]:
    names = {other for group in _RIVALS if flag in group for other in group}
    if _gpus(flag, value) is not None:
        names |= {other for other in options if _gpus(other, options[other]) is not None}
    return sorted(name for name in names - {flag} if options.get(name, False) is not False)


def exported(
    options: Flags, named: Collection[str], environ: Mapping[str, str]
) -> tuple[Flags, set[str]]:
    """The defaults that exported variables add, and the variables that sbatch must not see.

    To sbatch, a variable beats the script. Here it only fills in what the job does not say.
    """
    defaults: Flags = {}
    unset = set(filter(_INHERITED.fullmatch, environ))
    for name, text in environ.items():
        if name not in _VARIABLES and not name.startswith("SBATCH_"):
            continue
        flag = _VARIABLES.get(name) or name.removeprefix("SBATCH_").lower().replace("_", "-")
        if flag == "clusters" and text:
            raise OverrideError(f"${name} {UNUSABLE[flag]}, and unset it")
        taken = flag in options or flag in named or flag == "job-name"
        try:
            flag_value(flag, "yes" if flag in SWITCHES else text)
        except Invalid:
            taken = True
        if taken or _rivals(flag, text, options):
            unset.add(name)
        elif name in _VARIABLES and flag not in SWITCHES and text:
            defaults[flag] = text  # written out, since another role may have the variable unset
        elif name in _VARIABLES and flag in SWITCHES and re.fullmatch(r"|yes|[1-9][0-9]*", text):
            defaults[flag] = True
    return defaults, unset


def contradictions(
    role: specs.Role, flags: Flags, options: Flags, set_fields: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Each of our `flags` that cannot hold among all `options`, with the reason and the remedy."""
    has_gpus = "gpus-per-socket" in options or any(_gpus(*item) for item in options.items())
    for flag, value in flags.items():
        if value is False:
            continue
        if rivals := _rivals(flag, value, options):
            yield flag, f"cannot be combined with --{rivals[0]}; keep one of them"
        if flag in _NEEDS and _NEEDS[flag] not in options:
            yield flag, f"does nothing without --{_NEEDS[flag]}; set slurm.{_NEEDS[flag]} too"
        if flag in _NEED_GPUS and not has_gpus:
            yield flag, "does nothing without a GPU; set resource.gpu too"
        if role.resource.gpu > 0 and (gpus := _gpus(flag, value)) not in (None, role.resource.gpu):
            yield flag, f"asks for {gpus} GPUs, but resource.gpu is {role.resource.gpu}; set that"
    # A flag wins over the component's default, but not silently over another override.
    for field, group, wanted in (
        ("resource.memMB", _RIVALS[0], role.resource.memMB),
        ("resource.cpu", _RIVALS[1], role.resource.cpu),
    ):
        for flag in group if field in set_fields and wanted > 0 else ():
            if flags.get(flag) and (flag != group[0] or _amount(str(flags[flag])) != wanted):
                yield flag, f"contradicts {field}={wanted}; set one of them"
    if flags.get("no-requeue") and role.max_retries > 0:
        yield "no-requeue", f"forbids the {role.max_retries} of max_retries; set one of them"
    if flags.get("nodelist") and role.num_replicas > 1:
        yield "nodelist", f"names one node for {role.num_replicas} replicas; use slurm.exclude"
    if flags.get("nodelist") in str(options.get("exclude")).split(","):
        yield "nodelist", "names a node that --exclude rules out; keep one of them"
    if _seconds(options.get("time-min")) > _seconds(options.get("time")) > 0:
        yield "time-min", f"is longer than --time={options['time']}; lower it"


def _gpus(flag: str, value: str | bool) -> int | None:
    """How many GPUs the flag asks for, if it is about them."""
    if flag not in _GPUS or not isinstance(value, str):
        return None
    items = value.split(",")
    if flag in ("gres", "tres-per-task"):
        items = [item for item in items if re.match(r"(gres[:/])?gpu\b", item)]
    counts = [re.split("[:=]", item)[-1] for item in items]
    return sum(int(count) if count.isdecimal() else 1 for count in counts) if counts else None


def _amount(text: str) -> float | None:
    """A count, or a size in Slurm's megabytes."""
    found = re.fullmatch(r"([0-9]+)([KMGT]?)B?", text.upper())
    return int(found[1]) * 1024.0 ** ("KMGT".index(found[2] or "M") - 1) if found else None


def _seconds(text: object) -> int:
    found = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", str(text))
    if found is None:
        return 0
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(p * unit for p, unit in zip(parts, units, strict=False))
