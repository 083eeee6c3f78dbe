"""Make TorchX's Slurm request say what the role says."""

import os
import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from torchx import specs

from torchkeel.roles._errors import OverrideError, log, printable
from torchkeel.roles._schedulers import sbatch_options
from torchkeel.roles._schedulers.sbatch_environment import SbatchEnvironment
from torchkeel.roles._schedulers.sbatch_flags import KNOWN, Flags
from torchkeel.roles._snapshots.store import IMPORT_HOOK
from torchkeel.roles._values.secrets import flag_before, spans

_PLAIN = re.compile(r"[\w@%+=:./${}-]*", re.ASCII)
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def replicas_of(request: Any, role: specs.Role) -> list[Any]:
    own = re.compile(rf"{re.escape(role.name)}-[0-9]+")
    found = [replica for name, replica in request.replicas.items() if own.fullmatch(name)]
    if not found:
        raise OverrideError("found no replica of this role in TorchX's request", role=role.name)
    return found


def in_container(request: Any) -> bool:
    return any("container-image" in replica.srun_opts for replica in request.replicas.values())


def set_flags(request: Any, role: specs.Role, flags: Flags, set_fields: Collection[str]) -> None:
    if role.min_replicas is not None and role.min_replicas < role.num_replicas:
        problem = (
            f"Slurm would drop it: the job waits for {role.num_replicas} nodes, and ends when one "
            f"fails; set {role.name}.min_replicas={role.num_replicas}, or lower num_replicas"
        )
        raise OverrideError(problem, role=role.name, field="min_replicas")
    # TorchX puts some of its options on sbatch's command line, which would beat ours.
    request.cmd[:] = [w for w in request.cmd if not w.startswith(tuple(f"--{f}=" for f in flags))]
    on_line = dict(word[2:].partition("=")[::2] for word in request.cmd if word.startswith("--"))
    replicas, environment = replicas_of(request, role), SbatchEnvironment.of(request)
    given = {flag: True if v is None else v for flag, v in replicas[0].sbatch_opts.items()}
    options = sbatch_options.overridden(given, flags)
    defaults, unset = sbatch_options.exported(on_line | options, flags, os.environ)
    whole = defaults | on_line | options
    for flag, problem in sbatch_options.contradictions(role, flags, whole, set_fields):
        raise OverrideError(problem, role=role.name, field=f"slurm.{flag}")
    taken = [replica.sbatch_opts.get("nodelist") for replica in request.replicas.values()]
    if flags.get("nodelist") and flags["nodelist"] in taken:
        problem = "names another role's node, but each replica needs its own; use slurm.exclude"
        raise OverrideError(problem, role=role.name, field="slurm.nodelist")
    options |= defaults
    if export := options.pop("export", None):
        unset |= {"SBATCH_EXPORT"} & os.environ.keys()
        if replicas[0] is next(iter(request.replicas.values())):
            environment.export = _without_secrets(str(export), environment)
        elif "export" in flags and _without_secrets(str(export), environment) != environment.export:
            problem = "Slurm reads it from the first role alone; set it for all, with '*'"
            raise OverrideError(problem, role=role.name, field="slurm.export")
    for flag, value in whole.items():
        name = "" if flag in KNOWN else flag
        if flag != "export" and spans(str(value), name, environment.known):
            problem = "holds a secret, which Slurm would show to every user; pass it in env.NAME"
            raise OverrideError(problem, role=role.name, field=f"slurm.{flag}")
    for name in sorted(name for name in unset if name.startswith("SBATCH_")):
        log.info("$%s is withheld from sbatch, since it would win over the job", printable(name))
    environment.install(request, unset)
    name = str(options.pop("job-name", ""))
    for index, replica in enumerate(replicas):
        replica.sbatch_opts = {
            f: None if v is True else _directive(str(v)) for f, v in options.items()
        }
        if name:  # TorchX reads the replica's number off the end of the name
            replica.name = _directive(f"{name}-{index}")
        if "open-mode" in options:  # srun opens the replicas' logs
            replica.srun_opts["open-mode"] = options["open-mode"]


def _without_secrets(export: str, environment: SbatchEnvironment) -> str:
    """sbatch takes the value of a bare name from its environment."""
    items = []
    for item in export.split(","):
        name, _, value = item.partition("=")
        if spans(value, name, environment.known) and _NAME.fullmatch(name):
            environment.exported[name], item = value, name
        items.append(item)
    return ",".join(items)


def _directive(value: str) -> str:
    if re.search(r"""[\s"'\\#]""", value):
        return '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return value


def wrap_commands(
    request: Any, role: specs.Role, folder: Path | None, setup: Sequence[str]
) -> None:
    """Let each replica take its secrets, enter the job folder and run the set-up lines."""
    environment, mine = SbatchEnvironment.of(request), replicas_of(request, role)
    for replica in mine:
        vars(replica)["_torchkeel_forgets"] = _wrap(replica, environment, folder, setup)
    carriers = environment.carriers
    for replica in request.replicas.values():
        # srun gives every replica the whole environment, with the secrets of other roles.
        forgets = vars(replica).get("_torchkeel_forgets", set(carriers))
        if foreign := [word for name in carriers if name not in forgets for word in ("-u", name)]:
            replica.entrypoint, replica.args = "env", [*foreign, replica.entrypoint, *replica.args]
            forgets.update(carriers)
    if export := environment.export:
        if "ALL" not in export.upper().split(",") and carriers:
            items = [item for item in export.split(",") if item.upper() not in ("NONE", "NIL")]
            export = ",".join([*items, *carriers])
        next(iter(request.replicas.values())).sbatch_opts["export"] = _directive(export)
    environment.install(request, ())


def _wrap(
    replica: Any, environment: SbatchEnvironment, folder: Path | None, setup: Sequence[str]
) -> set[str]:
    """Returns the variables that carry this replica's secrets, which it unsets once read."""
    used: set[str] = set()
    # `srun --export` splits at commas, strips quotes, and may prefer the submitter's value.
    fragile = {
        name: replica.env.pop(name)
        for name, value in list(replica.env.items())
        if not (_NAME.fullmatch(name) and _PLAIN.fullmatch(value))
        or os.environ.get(name, value) != value
        or spans(value, name, environment.known)
    }
    command = [replica.entrypoint, *replica.args]
    values = {name: environment.word(value, name, used) for name, value in fragile.items()}
    words = [environment.word(w, flag_before(command, at), used) for at, w in enumerate(command)]
    lines = [environment.word(line, "", used) for line in setup]
    if not (used or folder or setup or ":" in command):  # to srun, a colon starts a component
        prefix = ["env", *(f"{name}={value}" for name, value in fragile.items())] if fragile else []
        replica.entrypoint, *replica.args = prefix + command
        return used
    steps = [f"export {name}={word}" for name, word in values.items() if _NAME.fullmatch(name)]
    plain = []
    if ":" not in command and words == list(map(shlex.quote, command)):
        plain, words = command, ['"$@"']  # which spares a dry run's reader a level of quotes
    if odd := [f"{shlex.quote(n)}={word}" for n, word in values.items() if not _NAME.fullmatch(n)]:
        words = ["env", *odd, *words]
    if folder:  # where a node lacks the folder, `srun --chdir` would carry on in /tmp
        steps.append('cd "$0"')
    steps += [f"eval {line}" for line in lines]
    if folder:
        hook = f'"$0/{IMPORT_HOOK}${{PYTHONPATH:+:$PYTHONPATH}}"'
        steps.append(f'export PATH="$PATH:$0" PYTHONPATH={hook}')
    forget = "".join(f"-u {name} " for name in sorted(used))
    steps.append(f"exec {f'env {forget}' if used else ''}{' '.join(words)}")
    replica.entrypoint, replica.args = (
        "bash",
        ["-ec", "; ".join(steps), str(folder or "bash"), *plain],
    )
    return used
