"""Run the benchmarks, print their tables, and write JSON, Markdown and plots."""

import argparse
import importlib
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.compare import changes

HERE = Path(__file__).parent


def compare(paths: list[Path], names: list[str], tolerance: float) -> int:
    if not 0 <= tolerance < 1:
        raise ValueError(f"--tolerance should be at least 0 and below 1, found {tolerance}")
    (old_machine, old), (new_machine, new) = map(report.read, paths)
    if names:
        if absent := [name for name in names if not old.get(name)]:
            raise ValueError(f"{paths[0]} has no figures of {', '.join(absent)}")
        old, new = ({name: results.get(name, ()) for name in names} for results in (old, new))
    if old_machine != new_machine:
        print(f"Only ratios carry over from {old_machine!r} to {new_machine!r}.")
    found = sorted(changes(old, new, tolerance), key=lambda change: change.worse)
    for change in found:
        print(f"{'WORSE' if change.worse else 'ok   '} {change.text}")
    worse, total = sum(change.worse for change in found), sum(map(len, old.values()))
    print(f"{worse or 'No'} regression{'s' * (worse > 1)} in {total} figures.")
    return 1 if worse else 0


def main(arguments: list[str] | None = None) -> int:
    packages = sorted(folder.name for folder in (HERE.parent / "packages").iterdir())
    known = [name for name in packages if (HERE / f"{name}.py").exists()] + ["launcher"]
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="PACKAGE", help=f"of {known}, or gpu; by default all but gpu"
    )
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--docs", action="store_true", help="also update docs/benchmarks.md")
    parser.add_argument("--no-plots", action="store_true", help="do without matplotlib")
    parser.add_argument(
        "--compare",
        nargs=2,
        type=Path,
        metavar=("OLD", "NEW"),
        help="run nothing; exit 1 if a figure of the second results.json is worse or gone",
    )
    parser.add_argument("--tolerance", type=float, default=0.2, help="for --compare (0.2 is 20%%)")
    options = parser.parse_args(arguments)
    if unknown := sorted(set(options.names) - {*known, "gpu"}):
        parser.error(f"no benchmarks for {unknown}; choose from {known}, or gpu")

    if options.compare:
        try:
            return compare(options.compare, options.names, options.tolerance)
        except ValueError as error:
            parser.error(str(error))

    results = {}
    for name in options.names or known:
        results[name] = []
        module = importlib.import_module(f"benchmarks.{name}")
        for figure in module.figures():
            print(f"{name}: measured {figure.work}", file=sys.stderr, flush=True)
            results[name].append(figure)
            report.write(results, options.out)  # A later figure may never come.
        report.show(name, results[name])
        if not options.no_plots:
            report.plot(results[name], options.out / f"{name}.png")
        if options.docs:
            report.update_docs(name, results[name], module.__doc__, HERE.parent / "docs")
    print(f"The results are in {options.out}")
    return 0


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main())
