"""Refuse a job whose script is not in its package, before it has waited in a queue."""

import os
import posixpath
from pathlib import Path

from torchx import specs

from torchkeel.roles._errors import Invalid, nearest
from torchkeel.roles._launch.command import Command
from torchkeel.roles._launch.scripts import scripts
from torchkeel.roles._snapshots.contents import Contents


def check_scripts(command: Command, contents: Contents) -> None:
    for script in scripts(command):
        if script.is_module:
            _check_module(script.name, contents)
        else:
            _check_file(script.name.removeprefix(f"{specs.macros.img_root}/"), contents)


def _check_file(name: str, contents: Contents) -> None:
    if set(name) & set("$`*?~"):  # the shell or TorchX has the last word
        return
    path = contents.inside(name) if name.startswith("/") else posixpath.normpath(name)
    if path is not None and not contents.holds(path):
        raise _missing(name, path, contents)


def _check_module(name: str, contents: Contents) -> None:
    """A module that the project knows nothing of may be installed where the job runs."""
    stem, top = name.replace(".", "/"), name.partition(".")[0]
    roots = ("", "src/")
    paths = [f"{root}{stem}{end}" for root in roots for end in (".py", "/__main__.py")]
    if any(map(contents.holds, paths)):
        return
    for path in paths:
        if (contents.origin.source / path).exists():
            raise _missing(name, path, contents)
    for root in roots:
        if f"{root}{top}/__init__.py" in contents.files:
            raise _missing(name, f"{root}{stem}.py", contents)


def _missing(name: str, path: str, contents: Contents) -> Invalid:
    source = contents.origin.source
    if path.startswith("../"):
        remedy = "package a folder that holds it, or give an absolute path"
    elif os.path.lexists(Path(source, path)):
        parts = path.split("/")
        top = next(
            p for at in range(len(parts)) if not contents.holds(p := "/".join(parts[: at + 1]))
        )
        remedy = f"it is ignored or newer; to ship it, add '!/{top}' to .torchxignore"
    elif close := nearest(
        path, [file for file in contents.files if file.endswith(Path(path).suffix)]
    ):
        remedy = f"did you mean {close[0]!r}?"
    else:
        remedy = "give its path from there, or an absolute path to a file that the job can see"
    return Invalid(f"{name} is not in the package of {source}; {remedy}")
