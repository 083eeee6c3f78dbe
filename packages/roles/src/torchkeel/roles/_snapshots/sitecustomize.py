"""Keeps a packaged job's imports off the live project. Each job folder gets a copy of this file.

An editable install points the job's Python at the project as it is today, by a `.pth` file or by
an import hook, and the submitter cannot see the job's environment. So the job's own Python runs
this at start-up, by way of PYTHONPATH. It may be any Python 3.8+, without torchkeel.
"""

# pathlib would slow the start of every process of the job.
# ruff: noqa: PTH110, PTH113, PTH119, PTH120, PTH123, PTH208

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


class PackagedCodeFinder:
    """Asks the other finders, and answers with the job's copy of what they found."""

    def __init__(self, folder: str, sources: list[str]) -> None:
        self._folder, self._sources = folder, sources
        # An environment may lie inside the project, and a project under /usr.
        prefixes = {os.path.realpath(each) + "/" for each in (sys.prefix, sys.base_prefix)}
        prefixes = {p for p in prefixes if not any(f"{s}/".startswith(p) for s in sources)}
        self._installed = (f"{folder}/", os.path.dirname(os.__file__) + "/", *prefixes)

    def _live(self, path: str) -> str | None:
        """The real path, unless it belongs to the job folder or to an installed package."""
        if path.startswith(self._installed) or "/site-packages" in path or "/dist-packages" in path:
            return None
        real = os.path.realpath(path)
        return None if f"{real}/".startswith(self._installed) else real

    def _in_folder(self, real: str) -> str | None:
        for source in self._sources:
            if f"{real}/".startswith(f"{source}/"):
                return self._folder + real[len(source) :]
        return None

    def _from_other_checkout(self, real: str, depth: int) -> str | None:
        """The copy of a file of, say, the main work tree, when another was packaged."""
        parts = real.split("/")
        if "/".join(parts[:-depth]) == os.path.realpath(sys.path[0]):
            return None  # beside a script from elsewhere
        for at in range(2, len(parts) - depth + 1):
            copy = "/".join([self._folder, *parts[at:]])
            # One common name may be chance, as with utils.py.
            if (
                os.path.isfile(copy)
                and len(_names("/".join(parts[:at])) & _names(self._folder)) > 1
            ):
                return copy
        return None

    def search_path(self, entry: str) -> str:
        copy = (real := self._live(entry)) and self._in_folder(real)
        return copy if copy and os.path.exists(copy) else entry

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        finders: list[object] = list(sys.meta_path)
        for finder in finders[finders.index(self) + 1 :]:
            find = getattr(finder, "find_spec", None)
            if spec := find and find(name, path, target):
                return self._packaged(spec)
        return None

    def _packaged(self, spec: ModuleSpec) -> ModuleSpec | None:
        real = self._live(spec.origin) if spec.has_location and spec.origin else None
        if real is None:
            return spec
        is_package = spec.submodule_search_locations is not None
        depth = spec.name.count(".") + 1 + is_package
        copy = self._in_folder(real) or self._from_other_checkout(real, depth)
        if copy is None:
            return spec
        if not os.path.isfile(copy):
            raise ModuleNotFoundError(
                f"{spec.name} is not in the job's package, and {real} is a live file; "
                "ship it with a line '!PATH' in .torchxignore, or link its folder with --link",
                name=spec.name,
            )
        from importlib.util import spec_from_file_location

        inside = [os.path.dirname(copy)] if is_package else None
        return spec_from_file_location(spec.name, copy, submodule_search_locations=inside)


def _names(folder: str) -> set[str]:
    common = (".", "__", "README", "LICENSE")
    names = os.listdir(folder) if os.access(folder, os.R_OK) else []
    return {name for name in names if not name.startswith(common)}


def _start() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    with open(f"{here}/sources", "rb") as file:
        finder = PackagedCodeFinder(os.path.dirname(here), os.fsdecode(file.read()).split("\0"))
    mine = os.path.basename(here)
    sys.path[:] = [finder.search_path(p) for p in sys.path if os.path.basename(p) != mine]
    sys.meta_path.insert(0, finder)
    # This file hides the environment's own sitecustomize, which must still run.
    spec = PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
