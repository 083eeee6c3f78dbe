"""Start a role's processes in the job's copy of a snapshot, and keep them off the live files."""

import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchx import specs

from torchkeel.roles._errors import OverrideError
from torchkeel.roles._schedulers.slurm import replicas_of
from torchkeel.roles._snapshots.build import Contents

_SCRIPT = re.compile(r"""(?<![^\s'"])/[^\s'";&|<>]+\.(?:py|sh)(?![^\s'";&|<>])""")


@dataclass(frozen=True, slots=True)
class Workdir:
    role: specs.Role
    contents: Contents
    folder: Path

    def enter_locally(self, request: Any) -> None:
        for index, replica in enumerate(request.role_params[self.role.name]):
            values = self._values(request.app_id, index, "TORCHX_RANK0_HOST")
            replica.args = self._redirect(values, replica.args, replica.env)
            # TorchX has put the launch directory on PATH, where it would find the live files.
            entries = replica.env["PATH"].split(os.pathsep)
            entries = [str(self.folder) if entry == replica.cwd else entry for entry in entries]
            replica.env["PATH"] = os.pathsep.join(entries)
            replica.cwd = replica.env["PWD"] = str(self.folder)

    def enter_on_slurm(self, request: Any) -> None:
        for index, replica in enumerate(replicas_of(request, self.role)):
            values = self._values(specs.macros.app_id, index, "SLURM_JOB_NODELIST_HET_GROUP_0")
            command = self._redirect(values, [replica.entrypoint, *replica.args], replica.env)
            # Where a node lacks the folder, `srun --chdir` would carry on in /tmp.
            enter = 'cd "$0" && PATH="$PATH:$PWD" && exec "$@"'
            replica.entrypoint, replica.args = "sh", ["-c", enter, str(self.folder), *command]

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
        given = env.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
        paths = given.split(os.pathsep) if given else []
        # An editable install shows in our own sys.path, and would import the live files.
        copies = [self._copy_of(path) or path for path in paths]
        copies += filter(None, map(self._copy_of, sys.path[1:]))
        if copies != paths:
            env["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(copies))
        return [self._copy_of(command[0]) or command[0], *map(self._argument, command[1:])]

    def _argument(self, word: str) -> str:
        """Scripts only: any other absolute path may well be where the job is meant to write."""
        if word.endswith((".py", ".sh")) and (copy := self._copy_of(word)):
            return copy

        def replace(found: re.Match[str]) -> str:
            copy = self._copy_of(found[0])
            if copy and shlex.quote(str(self.folder)) != str(self.folder):
                raise OverrideError(
                    f"{found[0]} is the live file, not its snapshot; give a relative path",
                    role=self.role.name,
                )
            return copy or found[0]

        return _SCRIPT.sub(replace, word)

    def _copy_of(self, path: str) -> str | None:
        """The job's copy of an absolute path, if the snapshot holds that file or folder."""
        if not path.startswith("/"):
            return None
        real, source = Path(os.path.realpath(path)), self.contents.source
        if not real.is_relative_to(source):
            return None
        inside, files = str(real.relative_to(source)), self.contents.files
        if inside == "." or inside in files or any(f.startswith(f"{inside}/") for f in files):
            return str(self.folder / inside)
        return None
