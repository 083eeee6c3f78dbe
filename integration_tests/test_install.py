"""Each package, built and installed outside the checkout, does its README's job.

The environments borrow torch, which is a gigabyte, and nothing else: a dependency that a package
forgot to declare is missing there.
"""

import importlib.metadata
import re
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from integration_tests.harness import run_command
from integration_tests.test_docs import ROOT, SCRIPTS

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]
NAMES = sorted(folder.name for folder in (ROOT / "packages").iterdir())


@pytest.fixture(scope="session")
def wheels():
    found = {name: list(ROOT.glob(f"dist/torchkeel_{name}-*.whl")) for name in NAMES}
    assert all(found.values()), "build the wheels first, with `python3 noxfile.py -s dist`"
    return {name: wheel for name, [wheel] in found.items()}


class Environment:
    def __init__(self, folder, with_torch):
        self.folder, self.python = folder, folder / "env/bin/python"
        run_command([sys.executable, "-m", "venv", "--without-pip", folder / "env"])
        site = Path(sysconfig.get_path("purelib", vars={"base": folder / "env"}))
        torch = importlib.metadata.distribution("torch")
        for top in {file.parts[0] for file in torch.files} - {".."} if with_torch else ():
            (site / top).symlink_to(torch.locate_file(top))

    def pip(self, *args):
        run_command([sys.executable, "-m", "pip", "--python", self.python, *args], timeout=900)

    def install(self, *requirements):
        self.pip("install", "--no-compile", *requirements)

    def works(self, name):
        work = self.folder / f"{name}-{len(list(self.folder.iterdir()))}"
        work.mkdir()
        (work / "example.py").write_text(SCRIPTS[f"packages/{name}/README.md"])
        env = {"XDG_DATA_HOME": str(work / "data"), "XDG_CONFIG_HOME": str(work / "config")}
        run_command([self.python, "example.py"], cwd=work, env=env)
        if (command := self.python.with_name(f"torchkeel-{name}")).exists():
            assert "Usage" in run_command([command, "--help"]).stdout
        return True

    def importable(self):
        found = "(module.name for module in pkgutil.iter_modules(torchkeel.__path__))"
        script = f"import pkgutil, torchkeel; print(*{found})"
        return run_command([self.python, "-c", script], cwd=self.folder).stdout.split()


def floors(name):
    """The oldest versions that the package allows, but for torch, which `compat` covers."""
    project = tomllib.loads((ROOT / "packages" / name / "pyproject.toml").read_text())["project"]
    pairs = (re.match(r"([\w-]+)>=([\d.]+)", each).groups() for each in project["dependencies"])
    return [f"{package}=={version}" for package, version in pairs if package != "torch"]


@pytest.mark.parametrize("name", NAMES)
def test_a_wheel_works_alone_on_its_oldest_dependencies_and_so_does_a_git_url(
    wheels, tmp_path, name
):
    environment = Environment(tmp_path, with_torch=name != "roles")
    environment.install(wheels[name], *floors(name))
    assert environment.importable() == [name]
    assert environment.works(name)
    url = f"git+{ROOT.as_uri()}#subdirectory=packages/{name}"
    environment.install("--force-reinstall", "--no-deps", url)
    assert environment.works(name)


def test_all_work_together_and_without_one_of_them(wheels, tmp_path):
    environment = Environment(tmp_path, with_torch=True)
    environment.install(*wheels.values())
    assert environment.importable() == NAMES
    assert all(map(environment.works, NAMES))
    environment.pip("uninstall", "--yes", "torchkeel-debuginfo")
    rest = [name for name in NAMES if name != "debuginfo"]
    assert environment.importable() == rest
    assert all(map(environment.works, rest))
