"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from torchkeel.roles._overrides.layers import Assignment, Layer

Sets = Annotated[
    list[str] | None,
    Option("--set", metavar="ROLE.PATH=VALUE", help="An override. These win over files."),
]
Files = Annotated[
    list[Path] | None,
    Option("--file", "-f", metavar="FILE", help="Overrides in YAML, JSON or TOML."),
]
Cfg = Annotated[
    list[str] | None,
    Option("-cfg", "--scheduler_args", metavar="K=V,...", help="Scheduler options."),
]
Dryrun = Annotated[bool, Option("--dryrun", help="Print the request with secrets hidden.")]
Wait = Annotated[
    bool, Option("--wait", "--log", "--tee_logs", help="Stream logs; exit 1 if the job fails.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object, for scripts.")]


def layers_of(sets: list[str] | None, files: list[Path] | None, flag: str = "--set") -> list[Layer]:
    numbered = enumerate(sets or (), 1)
    return [*(files or ()), *(Assignment(text, f"{flag} {number}") for number, text in numbered)]
