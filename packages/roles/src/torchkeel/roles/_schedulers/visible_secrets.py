"""Refuse a secret that a cluster would show to its other users."""

from collections.abc import Mapping

from torchx import specs

from torchkeel.roles._errors import OverrideError
from torchkeel.roles._values.secrets import certain_secrets_in, hide, secrets_in

_ON_THIS_MACHINE = ("local", "docker")
_ALLOW = "allow_visible_secrets"


def check_secrets(role: specs.Role, scheduler: str, variables: Mapping[str, str]) -> None:
    """`variables` are those that the scheduler's request holds for this role."""
    if scheduler in _ON_THIS_MACHINE or str(role.metadata.get(_ALLOW)).lower() == "true":
        return
    anyway = f"to submit it anyway, set {role.name}.metadata.{_ALLOW}=true"
    command = [role.entrypoint, *map(str, role.args)]
    known = certain_secrets_in([variables, command])
    places = [(at, word.find(s)) for at, word in enumerate(command) for s in known if s in word]
    if places:
        at, start = min(places)
        before = [*command[:at], command[at][:start]]
        shown = " ".join(hide(before, known=secrets_in([variables, command])))[-30:]
        raise OverrideError(
            f"the command holds a secret after {shown.strip()!r}, and other users of a node can "
            f"read it with ps; let the program read it from a variable or a file, or {anyway}",
            role=role.name,
            field="args",
        )
    if scheduler == "slurm":  # where variables travel in sbatch's private environment
        return
    remedy = "let the job read it from the cluster's own secret store"
    if scheduler == "kubernetes":
        remedy = (
            "put it in a Kubernetes secret and set "
            f"{role.name}.pod.containers.0.envFrom+={{secretRef: {{name: NAME}}}}"
        )
    for name, value in variables.items():
        if any(secret in value for secret in known):
            raise OverrideError(
                f"holds a secret, which {scheduler} shows to everyone who may read the job; "
                f"{remedy}, or {anyway}",
                role=role.name,
                field=f"env.{name}",
            )
