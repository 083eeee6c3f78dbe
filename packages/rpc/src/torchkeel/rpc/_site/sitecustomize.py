"""`torchkeel-rpc run` puts this folder on PYTHONPATH, so every Python that it starts runs this.

It patches torch once the program imports torch, so a program that never does pays nothing.
"""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any


class _AfterTorch:
    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_patch(module: object) -> None:
                load(module)
                _patch()

            spec.loader.exec_module = load_and_patch
        return spec


def _patch() -> None:
    try:
        rpc = importlib.import_module("torchkeel.rpc")
    except ModuleNotFoundError:  # A child that runs in another environment.
        return
    rpc.patch_torch()


def _run_the_one_that_this_hides() -> None:
    others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _run_the_one_that_this_hides()
