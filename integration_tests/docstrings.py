"""Run the examples in a package's docstrings: `python -m integration_tests.docstrings state`.

An example finds `torch` and its package imported, and starts in an empty folder. One that imports
transformers runs only with `--trainers`.
"""

import argparse
import contextlib
import doctest
import importlib
import inspect
import sys
import tempfile
from pathlib import Path

import torch


def modules(package):
    """Those whose source holds an example."""
    root = Path(package.__file__).parent
    for file in sorted(root.rglob("*.py")):
        if ">>> " in file.read_text():
            parts = file.relative_to(root).with_suffix("").parts
            name = ".".join([package.__name__, *parts]).removesuffix(".__init__")
            yield importlib.import_module(name)


def without_an_example(package):
    public = {name: getattr(package, name) for name in package.__all__}
    functions = {name: each for name, each in public.items() if inspect.isfunction(each)}
    ours = {n: each for n, each in functions.items() if each.__module__.startswith("torchkeel")}
    return [name for name, each in ours.items() if ">>> " not in (each.__doc__ or "")]


def main(name, trainers):
    package = importlib.import_module(f"torchkeel.{name}")
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for module in modules(package):
        # A public name may claim the facade as its module, so the finder must not filter by that.
        tests = doctest.DocTestFinder().find(module, module=False, globs={})
        source = inspect.getsource(module)
        for test in tests:
            code = [example.source for example in test.examples]
            is_here = code and all(line.partition("\n")[0] in source for line in code)
            if is_here and any("transformers" in line for line in code) == trainers:
                test.globs = {"__name__": "__main__", "torch": torch, name: package}
                with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                    runner.run(test)
    print(f"{runner.tries} statements ran, and {runner.failures} failed")
    print("Public functions without an example:", *without_an_example(package))
    return int(bool(runner.failures or not runner.tries))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--trainers", action="store_true")
    sys.exit(main(**vars(parser.parse_args())))
