"""Compile speedups/ into the wheel where that is possible. The package works without it."""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MODULE = f"torchkeel/debuginfo/_speedups{sysconfig.get_config_var('EXT_SUFFIX')}"


def compile_to(target: Path, sources: Path) -> None:
    linking = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-fno-plt"]
    command = [
        *shlex.split(os.environ.get("CC") or "cc"),
        *("-O2", "-shared", "-fPIC", "-fvisibility=hidden", *linking),
        *shlex.split(os.environ.get("CFLAGS", "")),
        *(f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")),
        *map(str, sorted(sources.glob("*.c"))),
        f"-o{target}",
    ]
    subprocess.run(command, check=True, timeout=300)


class Speedups(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        editable, in_place = version == "editable", Path(self.root, "src", MODULE)
        # Beside its place, so that it can be renamed: another process may have the old one loaded.
        self._scratch = tempfile.TemporaryDirectory(dir=self.root if editable else None)
        built = Path(self._scratch.name, in_place.name)
        try:
            compile_to(built, Path(self.root, "speedups"))
        except (OSError, subprocess.SubprocessError) as error:
            self.app.display_warning(
                f"torchkeel-debuginfo: scopes will run in Python, and slower: {error}; "
                "install a C compiler and Python's headers, and then this package again"
            )
            if editable:
                in_place.unlink(missing_ok=True)
            return
        if editable:
            built.replace(in_place)
        else:
            build_data["force_include"][str(built)] = MODULE
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
