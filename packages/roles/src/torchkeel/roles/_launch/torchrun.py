"""Keep torchrun's options in step with its role, as `dist.ddp` would have written them."""

import re
import shlex
from collections.abc import Mapping

from torchx import specs

from torchkeel.roles._errors import Invalid
from torchkeel.roles._launch.command import BY_HAND, Command, Option

_RANK0 = f"$${{{specs.macros.rank0_env}:=localhost}}:"
_LOOPBACK = re.compile(r"(?:localhost|127\.0\.0\.1|\[::1\])(?::([0-9]+))?")
_DEFAULT_PORT = 29500


def _find(command: Command, name: str) -> Option | None:
    # argparse takes any unique prefix, as in `--nproc`, and the last mention wins.
    options = reversed(command.torchrun()[1])
    return next((o for o in options if len(o.name) > 2 and name.startswith(o.name)), None)


def option(command: Command, name: str) -> str | None:
    found = _find(command, name)
    return found.value if found else None


def with_option(command: Command, name: str, value: str, *, quote: bool = True) -> Command:
    text = shlex.quote(value) if quote else value
    if found := _find(command, name):
        return command.spliced([(found.start, found.end, found.prefix + text)])
    end = command.torchrun()[0].end
    return command.spliced([(end, end, f" --{name} {text}")])


def resize(command: Command, role: specs.Role, old: int, *, min_given: bool) -> Command:
    """Follow `role.num_replicas`, which was `old`, and update a `min_replicas` not given."""
    new = role.num_replicas
    nnodes = option(command, "nnodes") or role.env.get("PET_NNODES", "1")
    bounds = re.fullmatch(r"(?:([0-9]+):)?([0-9]+)", nnodes)
    if bounds is None:
        raise Invalid(f"expected a number after torchrun's --nnodes, found {nnodes!r}; {BY_HAND}")
    most, elastic = int(bounds[2]), bounds[1] is not None
    if not elastic and most not in (old, new):
        raise Invalid(
            f"the role has {old} replicas but torchrun's --nnodes is {most}, "
            f"so the new --nnodes is unclear; {BY_HAND}"
        )
    if min_given:
        least = role.min_replicas or new
        elastic = least != new
    else:
        least = int(bounds[1]) if elastic else new
        if not elastic and role.min_replicas == old:
            role.min_replicas = new
    if least > new:
        raise Invalid(f"expected at least min_replicas ({least}), found {new}; set that too")
    wanted = f"{least}:{new}" if elastic else str(new)
    if wanted != nnodes:
        command = with_option(command, "nnodes", wanted)
    if most == 1 and new > 1:
        return _spread(command, role)
    if new == 1 and (option(command, "rdzv_endpoint") or "").startswith(_RANK0):
        return with_option(command, "rdzv_endpoint", "localhost:0")
    return command


def follow_port(command: Command, ports: Mapping[str, int]) -> Command:
    """Move `dist.ddp`'s rendezvous to the port that the role now calls c10d."""
    if "c10d" in ports and (option(command, "rdzv_endpoint") or "").startswith(_RANK0):
        return with_option(command, "rdzv_endpoint", f"{_RANK0}{ports['c10d']}", quote=False)
    return command


def _spread(command: Command, role: specs.Role) -> Command:
    """Let the nodes of a job written for one find each other, or refuse: they would hang."""

    def setting(name: str) -> str | None:
        found = option(command, name)
        return role.env.get(f"PET_{name.upper()}") if found is None else found

    def refuse(reason: str) -> Invalid:
        return Invalid(f"this torchrun command cannot span nodes: {reason}; {BY_HAND}")

    if setting("standalone") is not None:
        raise refuse("it has --standalone")
    static = (setting("rdzv_backend") or "static") == "static"
    if static and (setting("node_rank") or "0").isdigit():
        raise refuse("every replica would have the same --node_rank")
    endpoint = setting("rdzv_endpoint") or (static and setting("master_addr")) or "localhost"
    local = _LOOPBACK.fullmatch(endpoint)
    if local is None:
        return command
    if not command.in_shell:
        raise refuse(f"its rendezvous is on {endpoint}, and only a shell can look up replica 0")
    port = int(local[1] or 0) or role.port_map.get("c10d", _DEFAULT_PORT)
    return with_option(command, "rdzv_endpoint", f"{_RANK0}{port}", quote=False)
