"""Hand secrets to sbatch in its environment, which Slurm keeps private and drops with the job.

TorchX writes every value into a script that others can read, and that echoes itself into the log.
It starts sbatch with this process's environment, which other threads and later jobs share. So the
request's command gets a prefix: a shell that reads the variables from a nameless file of mode 0600,
which this process holds open, and then becomes sbatch. That works under any TorchX runner.
"""

import os
import shlex
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any, Self

from torchx import specs

from torchkeel.roles._values.secrets import secrets_in, spans


class SbatchEnvironment:
    def __init__(self, known: set[str]) -> None:
        self.known = known  # the secrets of all roles, which may stand in other values too
        self.exported: dict[str, str] = {}  # the secrets within --export, by name
        self._carriers: dict[str, str] = {}  # from each other secret to its variable
        self.export: str | None = None  # the job's --export, without the names of secrets
        self._unset: set[str] = set()
        self._file: int | None = None
        self._prefix: list[str] = []

    @classmethod
    def of(cls, request: Any) -> Self:
        """The roles of one request share one."""
        if "_torchkeel_environment" not in vars(request):
            values = [(replica.env, replica.args) for replica in request.replicas.values()]
            request._torchkeel_environment = cls(secrets_in(values))
        found: Self = request._torchkeel_environment
        return found

    def word(self, text: str, name: str, used: set[str]) -> str:
        """The text as one shell word, with a variable for each secret. `used` gains their names."""
        word, position = "", 0
        for start, end in spans(text, name, self.known):
            pieces = text[start:end].split(specs.macros.app_id)  # the batch script expands that
            carriers = [self._carrier(piece) for piece in pieces]
            used.update(carriers)
            word += shlex.quote(text[position:start]) if start > position else ""
            word += specs.macros.app_id.join(f'"${carrier}"' for carrier in carriers)
            position = end
        return word + (shlex.quote(text[position:]) if position < len(text) or not word else "")

    def _carrier(self, secret: str) -> str:
        return self._carriers.setdefault(
            secret, f"TORCHKEEL_ROLES_CARRIED_SECRET_{len(self._carriers)}"
        )

    @property
    def carriers(self) -> list[str]:
        return list(self._carriers.values())

    def install(self, request: Any, unset: Iterable[str]) -> None:
        self._unset.update(unset)
        prefix = ["env", *(w for name in sorted(self._unset) for w in ("-u", name))]
        prefix = prefix if self._unset else []
        if secrets := self.exported | {name: value for value, name in self._carriers.items()}:
            if self._file is None:
                with tempfile.TemporaryFile() as file:
                    self._file = os.dup(file.fileno())
                weakref.finalize(request, os.close, self._file)
            lines = (f"export {name}={shlex.quote(v)}\n" for name, v in secrets.items())
            with open(self._file, "wb", closefd=False) as writer:
                writer.seek(0)
                writer.write(os.fsencode("".join(lines)))
                writer.truncate()
            # bash, unlike dash, passes on exported functions such as `module`.
            reader = ["bash", "-c", '. "$0" && exec "$@"', f"/proc/{os.getpid()}/fd/{self._file}"]
            prefix += reader
        request.cmd[: len(self._prefix)] = self._prefix = prefix
