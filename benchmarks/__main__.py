"""Run the benchmarks, print their tables, and write JSON, Markdown and plots."""

import argparse
import importlib
import sys
from pathlib import Path

from benchmarks import report

HERE = Path(__file__).parent


def main() -> int:
    packages = sorted(folder.name for folder in (HERE.parent / "packages").iterdir())
    known = [name for name in packages if (HERE / f"{name}.py").exists()]
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PACKAGE", help=f"of {known}; all by default")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--docs", action="store_true", help="also update docs/benchmarks.md")
    parser.add_argument(
        "--compare",
        nargs=2,
        type=Path,
        metavar=("OLD", "NEW"),
        help="run nothing; exit 1 if a figure of the second results.json is worse",
    )
    parser.add_argument("--tolerance", type=float, default=0.2, help="for --compare (0.2 is 20%%)")
    options = parser.parse_args()
    if unknown := sorted(set(options.names) - set(known)):
        parser.error(f"no benchmarks for {unknown}; choose from {known}")

    if options.compare:
        try:
            old, new = (report.read(path) for path in options.compare)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"--compare needs two results.json files of this command: {error!r}")
        worse = list(report.regressions(old, new, options.tolerance))
        print("\n".join(worse) or "No regression.")
        return 1 if worse else 0

    results = {}
    for name in options.names or known:
        results[name] = []
        module = importlib.import_module(f"benchmarks.{name}")
        for figure in module.figures():
            print(f"{name}: measured {figure.work}", file=sys.stderr, flush=True)
            results[name].append(figure)
        report.show(name, results[name])
        report.write(results, options.out)
        if options.docs:
            report.update_docs(name, results[name], module.__doc__, HERE.parent / "docs")
    print(f"Results and plots are in {options.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
