"""Every task of the project: `python3 noxfile.py --list`. Only Python 3.11+ is needed.

An environment with torch weighs a gigabyte, so sessions share one: `env` owns it, and the others
call its interpreter.
"""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 - this runs on whatever `python3` is
    sys.exit(f"torchkeel needs Python 3.11 or newer; this is {sys.version.split()[0]}.")

import tomllib

ROOT = Path(__file__).resolve().parent
ENVS = ROOT / ".nox"
PACKAGES = [
    "state",
    "debuginfo",
    "rpc",
    "contract",
    "roles",
]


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


def install(session: nox.Session, *groups: str) -> None:
    """Install torch, the packages (editable) and dependency groups, unless nothing changed."""
    folders = [ROOT / "packages" / name for name in PACKAGES]
    wanted = requirements(*groups)
    projects = [tomllib.loads((f / "pyproject.toml").read_text())["project"] for f in folders]
    torch = requirements("torch")
    digest = hashlib.sha256(repr((ROOT, torch, wanted, projects)).encode()).hexdigest()
    stamp = Path(session.virtualenv.location) / f"installed-{'-'.join(groups)}"
    if stamp.exists() and stamp.read_text() == digest:
        return
    session.log("Installing; the first time takes a few minutes")
    session.install(*torch)
    session.install(*torch, *wanted, *(f"--editable={folder}" for folder in folders))
    stamp.write_text(digest)


def run(session: nox.Session, tool: str, *args: str) -> None:
    """Run a tool of the shared environment, as if that were activated."""
    scripts = ENVS / "env" / "bin"
    path = f"{scripts}{os.pathsep}{os.environ['PATH']}"
    session.run(str(scripts / tool), *args, env={"PATH": path}, external=True)


def add(session: nox.Session, group: str) -> None:
    """Add a dependency group that few sessions need to the shared environment."""
    run(session, "python", "-m", "pip", "install", "--quiet", *requirements("torch", group))


@nox.session(reuse_venv=True)
def env(session: nox.Session) -> None:
    """Make or update the shared environment, .nox/env."""
    install(session, "dev")


@nox.session(python=False, requires=["env"])
def demo(session: nox.Session) -> None:
    """Kill a training job, and resume it on another number of ranks."""
    run(session, "python", "docs/examples/demo.py")


@nox.session(python=False, requires=["env"])
def tests(session: nox.Session) -> None:
    """Run the unit and integration tests. Arguments after `--` go to pytest."""
    run(session, "pytest", "--numprocesses=auto", "--dist=worksteal", *session.posargs)


@nox.session(python=False, requires=["env"])
def lint(session: nox.Session) -> None:
    """Check style, format and the direction of imports."""
    run(session, "ruff", "check")
    run(session, "ruff", "format", "--check")
    run(session, "lint-imports")
    for name in PACKAGES:
        run(session, "lint-imports", f"packages/{name}/pyproject.toml")


@nox.session(python=False, requires=["env"])
def types(session: nox.Session) -> None:
    """Check the source with mypy --strict."""
    run(session, "mypy", "--strict", *(f"--package=torchkeel.{name}" for name in PACKAGES))


@nox.session(python=False, requires=["env"])
def bench(session: nox.Session) -> None:
    """Run the benchmarks beside their peers. See `-- --help`."""
    add(session, "bench")
    run(session, "python", "-m", "benchmarks", *session.posargs)


@nox.session(reuse_venv=True)
def trainers(session: nox.Session) -> None:
    """Test against third-party trainers and datasets, in an environment of their own."""
    install(session, "trainers")
    session.run("pytest", "--numprocesses=auto", "-m", "trainers", *session.posargs)
