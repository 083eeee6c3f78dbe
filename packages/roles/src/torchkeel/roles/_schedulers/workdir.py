"""Start a role's processes in the job's copy of a snapshot, and keep them off the live files."""

import functools
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchx import specs

from torchkeel.roles._errors import Invalid, log, printable
from torchkeel.roles._schedulers.live_code import keeping_hook
from torchkeel.roles._schedulers.slurm import replicas_of
from torchkeel.roles._snapshots.contents import Contents
from torchkeel.roles._snapshots.store import IMPORT_HOOK

_START = r"(?:(?<![\w./~$})*-])|(?<=file://))(?!//)"
_CODE, _CONFIG = (".py", ".sh"), (".yaml", ".yml", ".toml")


def python_path(contents: Contents) -> list[str]:
    """The submitter's import path, as far as the job needs to be told it."""
    given = list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    # An editable install shows in our own sys.path.
    shipped = [p for p in sys.path[1:] if (inside := contents.inside(p)) and contents.holds(inside)]
    return list(dict.fromkeys([*given, *shipped]))


@dataclass(frozen=True)
class Workdir:
    role: specs.Role
    contents: Contents
    folder: Path
    python_path: Sequence[str]
    _search_paths: dict[str, str] = field(default_factory=dict)
    _copies: dict[str, str | None] = field(default_factory=dict)

    def enter_locally(self, request: Any) -> None:
        for index, replica in enumerate(request.role_params[self.role.name]):
            # TorchX has put the launch directory on PATH, where it would find the live files.
            entries = replica.env["PATH"].split(os.pathsep)
            entries = [str(self.folder) if entry == replica.cwd else entry for entry in entries]
            inherited = os.environ.get("PATH", "")
            if self._search_path(inherited) != inherited:
                entries.append(inherited)
            replica.env["PATH"] = os.pathsep.join(entries)
            values = self._values(request.app_id, index, "TORCHX_RANK0_HOST")
            replica.args = self._redirect(values, replica.args, replica.env)
            paths = (str(self.folder / IMPORT_HOOK), replica.env.get("PYTHONPATH"))
            replica.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
            replica.cwd = replica.env["PWD"] = str(self.folder)

    def enter_on_slurm(self, request: Any) -> None:
        for index, replica in enumerate(replicas_of(request, self.role)):
            values = self._values(specs.macros.app_id, index, "SLURM_JOB_NODELIST_HET_GROUP_0")
            command = [replica.entrypoint, *replica.args]
            replica.entrypoint, *replica.args = self._redirect(values, command, replica.env)

    def _values(self, app_id: str, replica: int, rank0_env: str) -> specs.macros.Values:
        return specs.macros.Values(str(self.folder), app_id, str(replica), rank0_env)

    def _redirect(
        self, values: specs.macros.Values, command: list[str], env: dict[str, str]
    ) -> list[str]:
        # TorchX took `${img_root}` to be the image or the launch directory.
        for index, template in enumerate(self.role.args, len(command) - len(self.role.args)):
            if "img_root" in template:
                command[index] = values.substitute(template)
        for name, template in self.role.env.items():
            if "img_root" in template:
                env[name] = values.substitute(template)
            if name not in ("PATH", "PYTHONPATH"):
                env[name] = self.redirected(env[name])
        for name, value in self._inherited.items():
            env.setdefault(name, value)
        paths = list(self.python_path)
        if "PYTHONPATH" in env:
            paths = [env["PYTHONPATH"], *(p for p in paths if self.contents.inside(p))]
        if paths:
            env["PYTHONPATH"] = self._search_path(os.pathsep.join(paths))
        path = env.get("PATH", os.environ.get("PATH", ""))
        if self._search_path(path) != path:
            env["PATH"] = self._search_path(path)
        return keeping_hook(list(map(self.redirected, command)), self.folder / IMPORT_HOOK)

    def _search_path(self, text: str) -> str:
        if text not in self._search_paths:  # the same for each of a thousand replicas
            entries = [(entry, self.contents.inside(entry)) for entry in text.split(os.pathsep)]
            self._search_paths[text] = os.pathsep.join(
                str(self.folder / inside) if inside and self.contents.holds(inside) else entry
                for entry, inside in entries
            )
        return self._search_paths[text]

    @functools.cached_property
    def _inherited(self) -> dict[str, str]:
        """The submitter's variables that name a shipped file, which the job would inherit."""
        return {
            name: self.redirected(value)
            for name, value in os.environ.items()
            if name != "_" and self.contents.inside(value) in self.contents.files
        }

    def redirected(self, text: str) -> str:
        """The text with the job's copy in the place of each absolute path to a shipped file."""
        head, equals, tail = text.partition("=")
        if copy := self._copy_of(text):
            return copy
        if equals and " " not in head and (copy := self._copy_of(tail)):
            return f"{head}={copy}"

        def replace(found: re.Match[str]) -> str:
            copy = self._copy_of(found[0])
            if copy and " " in text and shlex.quote(str(self.folder)) != str(self.folder):
                raise Invalid(f"{found[0]} is the live file, not its copy; give a relative path")
            return copy or found[0]

        text = re.sub(r"""(?<=['"=])/[^'"]* [^'"]*(?=['"])""", replace, text)
        return re.sub(rf"""{_START}/[^\s'";&|<>,:=()\[\]{{}}]+""", replace, text)

    def _copy_of(self, path: str) -> str | None:
        if path not in self._copies:
            inside, copy = self.contents.inside(path), None
            if inside is not None and (inside in self.contents.files or inside in self._inputs):
                copy = str(self.folder / inside) + "/" * path.endswith("/")
                if not inside.endswith(_CODE + _CONFIG):  # it might have been meant for output
                    note = f"{self.role.name}: {path} is shipped, so the job gets its copy, {copy}"
                    log.warning("%s; to use the live one, add --link", printable(note))
            self._copies[path] = copy
        return self._copies[path]

    @functools.cached_property
    def _inputs(self) -> set[str]:
        """The folders of code and configuration. Any other may well be where the job writes."""
        files = [Path(file) for file in self.contents.files if file.endswith(_CODE + _CONFIG)]
        folders = {str(file.parent) for file in files if not file.parent.name.startswith(".")}
        code = {file.parent for file in files if file.suffix in _CODE}
        return folders | {str(parent) for folder in code for parent in folder.parents}
