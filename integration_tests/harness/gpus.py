"""Run all GPU tests and the GPU benchmarks from a checkout, with no installation and no index.

One card is enough: its ranks share it. A case may be left out only for a missing package or card,
and is then named. Any other skip, and a case that does not end in time, counts as failed.
Other arguments go to pytest.
"""

import argparse
import contextlib
import faulthandler
import json
import os
import sys
import tempfile
import time
import tomllib
import zipfile
from pathlib import Path

import torch
import torch.distributed as dist

from integration_tests.harness import Rank, RankError, Ranks, start_command
from integration_tests.harness._devices import NO_SHARING

ROOT = Path(__file__).parents[2]
MATRIX = [
    *(f"--world-size={size}" for size in (1, 2, 4)),
    *(f"--rpc-backend={backend}" for backend in ("socket", "process_group")),
]
PROBE_SECONDS, BENCHMARK_SECONDS, SECONDS_TO_START_AND_END = 60, 75, 25


def checkout_environment(site: Path, wheels: Path) -> dict[str, str]:
    """Variables under which the packages, their entry points and the wheels seem installed."""
    sources = []
    (site / "bin").mkdir(parents=True)
    for path in sorted(ROOT.glob("packages/*/pyproject.toml")):
        project = tomllib.loads(path.read_text())["project"]
        sources.append(path.with_name("src"))
        name, version = project["name"], project["version"]
        scripts = project.get("scripts", {})
        groups = {"console_scripts": scripts, **project.get("entry-points", {})}
        (info := site / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        with (info / "entry_points.txt").open("w") as file:
            for group, points in groups.items():
                print(f"[{group}]", *(f"{n} = {v}" for n, v in points.items()), sep="\n", file=file)
        for command, target in scripts.items():
            (script := site / "bin" / command).write_text(
                f"#!{sys.executable}\nimport pkgutil, sys\n"
                f"if __name__ == '__main__':\n    sys.exit(pkgutil.resolve_name({target!r})())\n"
            )
            script.chmod(0o755)
    for wheel in wheels.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)

    def in_front(variable: str, *paths: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))

    return {
        "PYTHONPATH": in_front("PYTHONPATH", ROOT, *sources, site),
        "PATH": in_front("PATH", site / "bin"),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }


def card_names() -> list[str]:
    faulthandler.dump_traceback_later(PROBE_SECONDS, exit=True, file=2)  # A driver can hang.
    try:
        return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    finally:
        faulthandler.cancel_dump_traceback_later()


def probe(device_type: str, timeout: float) -> str | None:
    """Why two ranks cannot add two numbers here, if they cannot."""

    def add(rank: Rank) -> float:
        value = torch.tensor([rank.index + 1.0], device=rank.device)
        dist.all_reduce(value)
        return value.item()

    try:
        sums = Ranks(device_type).run(add, 2, timeout=timeout, env={"NCCL_DEBUG": "WARN"})
    except (RankError, TimeoutError) as error:
        return str(error)
    return None if sums == [3, 3] else f"1 + 2 gave {sums}"


def run_all(commands: list[list[object]], env: dict[str, str], end: float, log: Path) -> list:
    """Run programs side by side. Returns their exit codes, or None for those killed at `end`."""
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(start_command(argv, env=env, cwd=ROOT)) for argv in commands]
        for command in started:
            with contextlib.suppress(TimeoutError):
                command.wait(max(0, end - time.monotonic()), check=False)
        log.write_text("\n".join(command.stdout + command.stderr for command in started))
        return [command.process.poll() for command in started]


def read_outcomes(folder: Path) -> dict[str, dict[str, str]]:
    files = [*folder.glob("*.listed"), *folder.glob("*.outcome")]
    rows = [json.loads(text) for file in files if (text := file.read_text())]
    kinds: dict[str, dict[str, str]] = {"passed": {}, "failed": {}, "not_run": {}}
    for case, kind, detail in sorted({row[0]: row for row in rows}.values()):
        kinds[kind][case] = detail
    return kinds


def parse(arguments: list[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="python -m integration_tests.harness.gpus", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("--rehearse", action="store_true", help="run the same cases on the CPU, with gloo")
    add("--gpus", type=int, default=1, help="fail with fewer cards than this")
    add("--minutes", type=float, default=8, help="the limit of the whole run (default: 8)")
    add("--workers", type=int, help="cases at a time (default: by the cards and cores)")
    add("--wheels", type=Path, default=ROOT / "build/wheels", help="packages to bring along")
    add("--out", type=Path, default=ROOT / "build/gpu", help="for tests.json and the logs")
    add("--no-benchmarks", action="store_true")
    return parser.parse_known_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    options, for_pytest = parse(arguments)
    start, out = time.monotonic(), options.out.absolute()
    end = start + 60 * options.minutes - SECONDS_TO_START_AND_END
    out.mkdir(parents=True, exist_ok=True)
    for stale in ("tests.json", "results.json"):
        (out / stale).unlink(missing_ok=True)
    cards = [] if options.rehearse else card_names()
    count = len(cards)
    if not options.rehearse and count < max(options.gpus, 1):
        print(
            f"error: expected {max(options.gpus, 1)} GPUs or more, and torch {torch.__version__} "
            f"sees {count}; --rehearse runs the same cases on the CPU"
        )
        return 1
    print(f"torch {torch.__version__} on {', '.join(cards) or 'the CPU'}", flush=True)
    # On one card the cores are the limit: a case has up to four ranks, and a waiting rank spins.
    workers = options.workers or (count if count > 1 else min(4, (os.cpu_count() or 1) // 4) or 1)

    failed = {}
    with tempfile.TemporaryDirectory(prefix="gpus-") as name:
        env = checkout_environment(Path(name, "site"), options.wheels)
        if options.rehearse:
            env["CUDA_VISIBLE_DEVICES"] = ""
        if problem := probe("cuda" if count else "cpu", min(PROBE_SECONDS, end - start)):
            what = "share this card" if count == 1 else "communicate"
            failed["the first all_reduce"] = f"two ranks cannot {what}:\n{problem}"
            env[NO_SHARING] = "1"  # On one card, the cases of one rank still tell something.
        print(f"The first all_reduce {'failed' if problem else 'passed'}", flush=True)

        (outcomes := Path(name, "outcomes")).mkdir()
        pytest = [sys.executable, "-m", "pytest", "-v", "-m", "", "-p", "no:cacheprovider"]
        pytest += ["-p", "integration_tests.harness._gpu_plugin", f"--outcomes={outcomes}"]
        pytest += [f"--cards={count}", *MATRIX, *for_pytest]
        reserved = 0 if options.no_benchmarks else BENCHMARK_SECONDS
        codes = run_all([pytest] * workers, env, end - reserved, out / "tests.log")
        kinds = read_outcomes(outcomes)
        if not kinds["failed"] and (set(codes) - {0, 1} or not kinds["passed"]):
            failed["pytest"] = f"no case passed, or a worker broke off; see {out / 'tests.log'}"

        if not options.no_benchmarks:
            bench = [sys.executable, "-m", "benchmarks", "gpu", "--no-plots", f"--out={out}"]
            (code,) = run_all([bench], env, end, log := out / "benchmarks.log")
            print(log.read_text())
            if code != 0:
                failed["the benchmarks"] = (
                    "they did not end in time" if code is None else f"see {log}"
                )

    kinds["failed"] |= failed
    code, seconds = int(bool(kinds["failed"])), round(time.monotonic() - start)
    summary = {"cards": cards, "torch": torch.__version__, "exit_code": code, "seconds": seconds}
    (out / "tests.json").write_text(json.dumps(summary | kinds, indent=1))
    for case, reason in kinds["not_run"].items():
        print(f"not run: {case}: {reason}")
    for case, reason in kinds["failed"].items():
        print(f"error: {case}: {reason[-1000:]}")
    counts = ", ".join(f"{len(cases)} {kind.replace('_', ' ')}" for kind, cases in kinds.items())
    print(f"{counts}, in {seconds} s; see {out / 'tests.json'}")
    return code


if __name__ == "__main__":
    sys.exit(main())
