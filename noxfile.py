"""Every task of the project: `python3 noxfile.py --list`. Only Python 3.11+ is needed.

An environment with torch weighs a gigabyte, so sessions share one: `env` owns it, and the others
call its interpreter.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 - this runs on whatever `python3` is
    sys.exit(f"torchkeel needs Python 3.11 or newer; this is {sys.version.split()[0]}.")

import tomllib

ROOT = Path(__file__).resolve().parent
ENVS = ROOT / ".nox"
PACKAGES = ["state", "debuginfo", "rpc", "contract", "roles"]
WORLD_SIZES = [1, 2, 4]
RPC_BACKENDS = ["socket", "process_group"]  # inproc does not leave its process.
NO_DRIVER = "found no NVIDIA driver (nvidia-smi), so there is no GPU to test on"
PARALLEL = ["--numprocesses=auto", "--dist=worksteal"]


def rerun_with_nox() -> None:
    """Install nox in an environment of its own, since a system Python often refuses pip."""
    home = ENVS / "_nox"
    python = home / "bin" / "python"
    if not (home / "bin" / "nox").exists():
        print(f"Installing nox in {home}", flush=True)
        for step in (
            [sys.executable, "-m", "venv", "--clear", home],
            [python, "-m", "pip", "install", "--quiet", "nox>=2025.2.9"],
        ):
            if subprocess.run(step).returncode:
                sys.exit(
                    "Could not install nox. It needs Python's venv module and a package index."
                )
    os.execv(python, [python, "-m", "nox", "--noxfile", __file__, *sys.argv[1:]])


if __name__ == "__main__":
    rerun_with_nox()

import nox  # noqa: E402

nox.needs_version = ">=2025.2.9"
# uv would ignore pip's configuration, and with it a choice of torch's CPU build.
nox.options.default_venv_backend = "venv"
nox.options.sessions = ["tests", "lint", "types"]


def requirements(*groups: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(nox.project.load_toml(ROOT / "pyproject.toml"), *groups)


def install(session: nox.Session, group: str, torch: Sequence[str] | None = None) -> None:
    """Install torch, the packages (editable) and a dependency group, unless nothing changed."""
    folders = [ROOT / "packages" / name for name in PACKAGES]
    wanted = requirements(group)
    torch = requirements("torch") if torch is None else torch
    projects = [tomllib.loads((f / "pyproject.toml").read_text())["project"] for f in folders]
    digest = hashlib.sha256(repr((ROOT, torch, wanted, projects)).encode()).hexdigest()
    stamp = Path(session.virtualenv.location) / "installed"
    if stamp.exists() and stamp.read_text() == digest:
        return
    session.log("Installing; the first time takes a few minutes")
    if torch:
        session.install(*torch)
    done = session.run_install(
        *("python", "-m", "pip", "install", *torch, *wanted),
        *(f"--editable={folder}" for folder in folders),
        silent=True,
    )
    if done is not None:  # None under --no-install.
        stamp.write_text(digest)


def run(session: nox.Session, tool: str, *args: str) -> None:
    """Run a tool of the shared environment, as if that were activated."""
    scripts = ENVS / "env" / "bin"
    path = f"{scripts}{os.pathsep}{os.environ['PATH']}"
    session.run(str(scripts / tool), *args, env={"PATH": path}, external=True)


def add(session: nox.Session, group: str) -> None:
    """Add a dependency group that few sessions need to the shared environment."""
    run(session, "python", "-m", "pip", "install", "--quiet", *requirements("torch", group))


shared = nox.session(python=False, requires=["env"])


@nox.session(reuse_venv=True)
def env(session: nox.Session) -> None:
    """Make or update the shared environment, .nox/env."""
    install(session, "dev")


@shared
def demo(session: nox.Session) -> None:
    """Launch a job with a node that keeps hanging, and watch it survive by itself."""
    run(session, "python", "docs/examples/demo.py", *session.posargs)


@shared
def tests(session: nox.Session) -> None:
    """Run the unit and integration tests. Arguments after `--` go to pytest."""
    run(session, "pytest", *PARALLEL, *session.posargs)


@shared
def coverage(session: nox.Session) -> None:
    """Run the tests, follow their child processes, and list the lines that none reached."""
    run(session, "coverage", "erase")
    run(session, "coverage", "run", "-m", "pytest", *PARALLEL, *session.posargs)
    run(session, "coverage", "combine", "--quiet")
    run(session, "coverage", "report", "--show-missing")


@shared
@nox.parametrize("start_method", ["fork", "forkserver", "spawn"])
@nox.parametrize("rpc_backend", RPC_BACKENDS)
@nox.parametrize("world_size", WORLD_SIZES)
@nox.parametrize("device", [nox.param(each, tags=[each]) for each in ("cpu", "cuda")])
def matrix(
    session: nox.Session, device: str, world_size: int, rpc_backend: str, start_method: str
) -> None:
    """Run the packages together in one cell. `-s matrix -t cpu` runs all cells without a GPU."""
    if device == "cuda":
        if not shutil.which("nvidia-smi"):
            session.skip(NO_DRIVER)
        count = [ENVS / "env/bin/python", "-c", "import torch; print(torch.cuda.device_count())"]
        if (cards := int(subprocess.check_output(count, timeout=300))) < world_size:
            session.skip(f"needs {world_size} GPUs, and torch sees {cards}")
    run(
        session,
        *("pytest", "-m", "gpu" if device == "cuda" else "not gpu"),
        f"--world-size={world_size}",
        f"--rpc-backend={rpc_backend}",
        f"--start-method={start_method}",
        "integration_tests/test_together.py",
        *session.posargs,
    )


@shared
def lint(session: nox.Session) -> None:
    """Check style, format and the direction of imports."""
    run(session, "ruff", "check")
    run(session, "ruff", "format", "--check")
    for folder in (".", *(f"packages/{name}" for name in PACKAGES)):
        run(session, "lint-imports", "--no-logo", f"{folder}/pyproject.toml")


@shared
def types(session: nox.Session) -> None:
    """Check the source with mypy --strict."""
    run(session, "mypy", "--strict", *(f"--package=torchkeel.{name}" for name in PACKAGES))


@shared
def docs(session: nox.Session) -> None:
    """Build the manual, strictly, into build/site. `-- serve` shows it."""
    add(session, "docs")
    run(session, "mkdocs", *(session.posargs or ["build"]), "--strict")


@shared
def bench(session: nox.Session) -> None:
    """Run the benchmarks beside their peers. See `-- --help`."""
    add(session, "bench")
    apart = ("--quiet", "--no-deps", "--upgrade", f"--target={ENVS / 'ft_launcher'}")
    run(session, "python", "-m", "pip", "install", *apart, *requirements("ft-launcher"))
    run(session, "python", "-m", "benchmarks", *session.posargs)


@shared
def upstream(session: nox.Session) -> None:
    """Run torch's own RPC tests, the differential test and TorchRL against torchkeel.rpc."""
    add(session, "upstream")
    run(session, "pytest", *PARALLEL, "-m", "upstream", *session.posargs)


@shared
def faults(session: nox.Session) -> None:
    """Strike jobs with known faults, and score `status`. Then let torchkeel-run recover them."""
    run(session, "python", "-m", "integration_tests.debuginfo.campaign", *session.posargs)
    if not session.posargs:
        run(session, "pytest", "--numprocesses=3", "--dist=worksteal", "-m", "faults")


@shared
def soak(session: nox.Session) -> None:
    """Take jobs through over 100 faults. Then run the long tests, such as a million calls."""
    run(session, "python", "-m", "integration_tests.chaos", *session.posargs)
    if not session.posargs:
        run(session, "pytest", "-m", "soak")


@shared
def slurm(session: nox.Session) -> None:
    """Run jobs on a three-node Slurm in a network namespace. It needs root."""
    run(session, "pytest", "-m", "slurm", *session.posargs)


@nox.session(reuse_venv=True)
def dist(session: nox.Session) -> None:
    """Build every sdist and wheel into dist/, and check them."""
    session.install(*requirements("build"))
    folder = ROOT / "dist"
    shutil.rmtree(folder, ignore_errors=True)
    for name in PACKAGES:
        # `build` makes the wheel from the sdist, and so tests both.
        session.run("python", "-m", "build", f"--outdir={folder}", f"packages/{name}", silent=True)
    session.run("twine", "check", "--strict", *sorted(folder.iterdir()))
    for wheel in folder.glob("*.whl"):
        if not wheel.name.endswith("-py3-none-any.whl"):
            session.error(f"{wheel.name} is tied to a Python or a platform")
        with zipfile.ZipFile(wheel) as archive:
            licences = [archive.read(n) for n in archive.namelist() if n.endswith("/LICENSE")]
        if licences != [(ROOT / "LICENSE").read_bytes()]:
            session.error(f"{wheel.name} does not carry the repository's LICENSE")


@nox.session(python=False, requires=["env", "dist"], name="install")
def install_(session: nox.Session) -> None:
    """Run each wheel installed outside the checkout, alone and with the others."""
    run(session, "pytest", "-m", "install", *session.posargs)


@nox.session(reuse_venv=True)
def trainers(session: nox.Session) -> None:
    """Test against third-party trainers and datasets, in an environment of their own."""
    install(session, "trainers")
    session.run("pytest", *PARALLEL, "-m", "trainers", *session.posargs)


@nox.session(reuse_venv=True, venv_backend="micromamba|venv")
@nox.parametrize(("python", "torch"), [("3.11", "2.10.0"), ("3.13", "2.14.1"), ("3.12", "2.16.0")])
def compat(session: nox.Session, torch: str) -> None:
    """Run the tests on another Python and torch."""
    # PyPI has only CUDA builds, of several gigabytes. conda-forge has CPU builds of older ones.
    if session.venv_backend == "micromamba" and torch != "2.16.0":
        session.conda_install(f"pytorch-cpu={torch}", "numpy", channel="conda-forge")
        install(session, "test", [])
    else:
        install(session, "test", [f"torch=={torch}"])
    session.run("pytest", *PARALLEL, *session.posargs)


@nox.session(name="compat-torchx")
def compat_torchx(session: nox.Session) -> None:
    """Run the tests of roles on torchx-nightly, and without torch."""
    project = nox.project.load_toml(ROOT / "packages/roles/pyproject.toml")["project"]
    others = [name for name in project["dependencies"] if not name.startswith("torchx")]
    session.install("torchx-nightly", *others, *requirements("pytest"), "kubernetes")
    session.install("--no-deps", "--editable=packages/roles")
    session.run("pytest", "packages/roles", *session.posargs)


@nox.session(reuse_venv=True, venv_params=["--system-site-packages"])
def gpu(session: nox.Session) -> None:
    """Run the GPU tests, then the benchmarks. `-- --gpus N` fails with fewer cards."""
    # Before gigabytes are installed for nothing.
    if not shutil.which("nvidia-smi"):
        session.error(NO_DRIVER)
    # No version is named, so the runner's own torch serves, or else PyPI's CUDA build.
    install(session, "gpu", [])
    session.run("python", "-m", "integration_tests.harness.gpus", "--minutes=60", *session.posargs)
    session.run("python", "-m", "benchmarks", "--out=build/gpu/cpu-benchmarks")
