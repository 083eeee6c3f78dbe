"""Refuse to resize a role whose torchrun call stands in a shell script, which we cannot edit."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from torchx import specs

from torchkeel.roles._errors import Invalid
from torchkeel.roles._launch import torchrun
from torchkeel.roles._launch.command import Command
from torchkeel.roles._launch.shell import commands

_LONGEST_SCRIPT = 1 << 20
_SCRIPT = re.compile(r"[\w./-]+\.(?:sh|bash|slurm|sbatch)\b")


def check_size(command: Command, role: specs.Role, folder: Path) -> None:
    """A script may choose among several calls, so it passes if any of them can fit."""
    if command.mentions_torchrun or "PET_NNODES" in role.env:
        return
    texts = _script_files(command.script, folder)
    calls = [(name, call) for name, text in texts.items() for call in _calls(text)]
    if not calls or any("PET_NNODES" in text for text in (command.script, *texts.values())):
        return
    if all(_is_standalone(call) for _, call in calls):  # replicas that are meant to be independent
        return
    if not any(_can_fit(call, role.num_replicas) for _, call in calls):
        raise Invalid(
            f"{calls[0][0]} starts torchrun for another number of nodes than {role.num_replicas}, "
            "and a script file is not edited; let it take --nnodes from a variable that you set "
            "with env.NAME, make torchrun the role's own command, or pass it --standalone if the "
            "replicas are independent"
        )


def _script_files(command: str, folder: Path) -> dict[str, str]:
    """The text of each script that the command names, directly or through another script."""
    texts: dict[str, str] = {}
    waiting = [command]
    while waiting:
        text = re.sub(r"(?m)^\s*#.*", "", waiting.pop()).replace(f"{specs.macros.img_root}/", "")
        for name in _SCRIPT.findall(text):
            with contextlib.suppress(OSError):
                if name not in texts and (folder / name).is_file():
                    with (folder / name).open(errors="replace") as file:
                        texts[name] = file.read(_LONGEST_SCRIPT)
                    waiting.append(texts[name])
    return texts


def _calls(text: str) -> Iterator[Command]:
    for line in text.replace("\\\n", " ").splitlines():
        for words in commands(line) or ():
            call = Command("sh", ("-c", " ".join(word.raw for word in words)))
            if call.mentions_torchrun:
                yield call


def _is_standalone(call: Command) -> bool:
    with contextlib.suppress(Invalid):
        return torchrun.option(call, "standalone") is not None
    return False


def _can_fit(call: Command, nodes: int) -> bool:
    if _is_standalone(call):
        return nodes == 1
    try:
        nnodes = torchrun.option(call, "nnodes")
    except Invalid:  # such as options that a variable holds
        return True
    bounds = re.fullmatch(r"(?:([0-9]+):)?([0-9]+)", nnodes or "1")
    return bounds is None or int(bounds[1] or bounds[2]) <= nodes <= int(bounds[2])
