"""`torchkeel-contract run` puts this folder on PYTHONPATH, to reach the ranks that a script starts.

It leaves `sys.path` again, and hands over to the `sitecustomize` that it hides.
"""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _start() -> None:
    here = [index for index, entry in enumerate(sys.path) if Path(entry) == Path(__file__).parent]
    # One that comes earlier has run already, and may be what is running this one.
    later = [entry for index, entry in enumerate(sys.path) if here and index > here[0]]
    for index in reversed(here):
        later = [entry for entry in later if entry != sys.path[index]]
        del sys.path[index]
    try:
        process = importlib.import_module("torchkeel.contract._run.process")
    except ModuleNotFoundError:  # A child that runs in another environment.
        pass
    else:
        process.start_in_child()
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
