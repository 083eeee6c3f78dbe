"""Run a program under a deadline, and end all that it started."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from integration_tests.harness import _processes


@dataclass(frozen=True, slots=True)
class Command:
    """A running program. Its output goes to files, which no descendant can hold us on."""

    process: subprocess.Popen[bytes]
    _directory: Path

    @property
    def stdout(self) -> str:
        return (self._directory / "stdout").read_text(errors="replace")

    @property
    def stderr(self) -> str:
        return (self._directory / "stderr").read_text(errors="replace")

    def wait(self, timeout: float = 180, check: bool = True) -> subprocess.CompletedProcess[str]:
        try:
            code = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(self._describe(f"was still running after {timeout} s")) from None
        if check and code:
            raise AssertionError(self._describe(f"exited with code {code}"))
        return subprocess.CompletedProcess(self.process.args, code, self.stdout, self.stderr)

    def _describe(self, what: str) -> str:
        return f"{self.process.args} {what}\n{self.stdout}\n{self.stderr}"


@contextlib.contextmanager
def start_command(
    argv: Sequence[object], *, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> Iterator[Command]:
    """Start a program. Leaving the block ends it and its descendants."""
    mark = _processes.new_mark()
    with (
        tempfile.TemporaryDirectory(prefix="command-") as name,
        Path(name, "stdout").open("wb") as stdout,
        Path(name, "stderr").open("wb") as stderr,
        subprocess.Popen(
            [str(argument) for argument in argv],
            env={**_processes.environment(mark), **(env or {})},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield Command(process, Path(name))
        finally:
            _processes.end_all({process.pid}, mark)


def run_command(
    argv: Sequence[object], *, timeout: float = 180, check: bool = True, **options: Any
) -> subprocess.CompletedProcess[str]:
    """Run a program to its end. Options are those of `start_command`."""
    with start_command(argv, **options) as command:
        return command.wait(timeout, check)


def torchrun(world_size: int, *args: object) -> list[object]:
    """The command line of a torchrun job on loopback, with a port of the kernel's choice."""
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={world_size}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--rdzv-conf=is_host=1",
        "--local-addr=127.0.0.1",
        *args,
    ]
